"""How the CPU runs threads: plain loops, suspension, deadlocks and interruption."""

import re
import signal
import threading

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.lowering.backends.cpu import backend, scheduler
from bytewarp.lowering.intrinsics import emulation

pytestmark = pytest.mark.cpu


def waiting_lines(kernel, error):
    """Return the lines of a deadlock, counted from the kernel's decorator."""
    places = [error.location, *(location for _, location in error.related)]
    return sorted({place.visible()[0].line - kernel.__wrapped__.__code__.co_firstlineno for place in places})


@pytest.mark.parametrize("rounds", [1, 16])
def test_a_kernel_that_never_waits_is_a_vectorised_loop(rounds):
    @bw.kernel
    def saxpy(a, x, y):
        i = bw.global_id()
        if i < len(y):
            for _ in range(rounds):
                y[i] += a * x[i]

    x, y = np.arange(1000, dtype=np.float32), np.ones(1000, np.float32)
    saxpy[4, 256](2.0, x, y)
    np.testing.assert_array_equal(y, 2 * rounds * x + 1)
    text = saxpy.compile(2.0, x, y, arch="cpu").stages["optimised llvm"]
    assert "bytewarp_run_units" not in text and re.search(r"<\d+ x float>", text)


@pytest.mark.parametrize(("dtype", "part"), [(np.complex64, "float"), (np.complex128, "double")])
def test_a_loop_over_complex_numbers_is_vectorised(dtype, part):
    @bw.kernel
    def root(z, out):
        i = bw.global_id()
        if i < len(out):
            out[i] = np.sqrt(z[i].real * z[i].imag)

    z = (np.arange(1000) * (1 + 4j)).astype(dtype)
    out = np.zeros(1000, z.real.dtype)
    root[4, 256](z, out)
    np.testing.assert_array_equal(out, 2 * np.arange(1000))
    assert re.search(rf"<\d+ x {part}> @llvm.sqrt", root.compile(z, out, arch="cpu").stages["optimised llvm"])


def test_a_gather_is_single_loads():
    @bw.kernel(boundscheck=False)
    def take(x, where, out):
        i = bw.global_id()
        if i < len(out):
            out[i] = np.sqrt(x[where[i]])

    x, where, out = np.arange(1000.0) ** 2, np.random.default_rng(0).permutation(1000), np.zeros(1000)
    take[4, 256](x, where, out)
    np.testing.assert_array_equal(out, where)
    assert "masked.gather" not in take.compile(x, where, out, arch="cpu").stages["optimised llvm"]


@pytest.mark.parametrize("shift", [0, 6, 2**31 - 40])
def test_guards_hold_thread_by_thread_at_the_edges_of_rows(shift):
    def mark(i, j, out, shift):
        wrapped = np.int32(j) + np.int32(shift % 2**31)
        if i < 1 or 3 * j - i >= 170 or not 0 <= j + shift % 7 - 4 < out.shape[1] or wrapped < 0:
            return
        out[i, j + shift % 7 - 4] = 100 * i + j

    @bw.kernel
    def kernel(out, shift: bw.Const):
        mark(bw.global_id(1), bw.global_id(), out, shift)

    out, expected = np.zeros((2, 4, 60), np.int64)
    kernel[(4, 2), (16, 2)](out, shift)
    with np.errstate(over="ignore"):
        for i, j in np.ndindex(4, 64):
            mark(i, j, expected, shift)
    np.testing.assert_array_equal(out, expected)


def test_values_survive_suspension_in_loops_and_branches():
    def compute(x, t, wait):
        a, b, flag, view = x[t], np.float32(t), t % 3 == 0, x[t % 4 :]
        for i in range(5):
            for j in range(i):
                a, b = b + view[j], a
                if j % 2:
                    wait()
            flag = not flag
            wait()
        return a + 2 * b + flag

    @bw.kernel
    def kernel(x, out):
        out[bw.thread_idx.x] = compute(x, bw.thread_idx.x, bw.sync_threads)

    x, out = np.arange(40, dtype=np.float32) ** 2, np.zeros(40, np.float32)
    kernel[1, 40](x, out)
    assert list(out) == [compute(x, t, lambda: None) for t in range(40)]


def test_a_deadlock_shows_every_line_where_threads_wait():
    @bw.kernel
    def stuck(x):
        if bw.thread_idx.x < 16:
            x[0] = bw.warp.shuffle(x[0], 0)
        elif bw.thread_idx.x < 64:
            bw.sync_threads()
        else:
            bw.sync_threads(1, 64)

    for _ in range(2):
        with pytest.raises(bw.KernelError, match="deadlock.*other lanes of its warp") as caught:
            stuck[3, 96](np.zeros(1, np.float32))
        assert waiting_lines(stuck, caught.value) == [3, 5, 7]
        assert caught.value.thread == (0, 0, 0)


def test_a_grid_sync_that_a_block_skips_is_a_deadlock():
    @bw.kernel
    def stuck(x):
        if bw.block_idx.x:
            bw.grid.sync()

    with pytest.raises(bw.KernelError, match="deadlock") as caught:
        stuck[2, 8](np.zeros(1))
    assert waiting_lines(stuck, caught.value) == [3] and caught.value.block == (1, 0, 0)


@pytest.fixture
def impatient(monkeypatch):
    """Have threads that only spin count as a deadlock at once."""
    monkeypatch.setattr(scheduler, "SPIN_SECONDS", -1)
    monkeypatch.setattr(backend, "_scheduler_code", backend._scheduler_code.__wrapped__)
    monkeypatch.setenv("BYTEWARP_CACHE_SIZE", "0")


def test_a_lock_that_is_never_released_is_a_deadlock(impatient):
    @bw.kernel
    def greedy(lock):
        while bw.atomic.compare_and_swap(lock, 0, 0, 1):
            pass

    with pytest.raises(bw.KernelError, match="deadlock.*spin loop") as caught:
        greedy[2, 2](np.zeros(1, np.int32))
    assert waiting_lines(greedy, caught.value) == [2]


@pytest.mark.parametrize(
    "wait", [lambda: None, bw.warp.sync, lambda: bw.sync_threads(2, 32), lambda: bw.sync_any(True, 2, 32)]
)
def test_polling_for_a_warp_whose_barrier_cannot_fill_is_a_deadlock(impatient, wait):
    @bw.kernel
    def stuck(flag):
        if bw.thread_idx.x < 32:
            bw.sync_threads(1, 96)
            bw.atomic.store(flag, 0, 1)
        while not bw.atomic.load(flag, 0):
            wait()

    with pytest.raises(bw.KernelError, match="deadlock.*at a barrier") as caught:
        stuck[2, 64](np.zeros(1, np.int32))
    assert waiting_lines(stuck, caught.value)[0] == 3


@pytest.mark.parametrize("wait", [lambda: None, bw.warp.sync])
def test_threads_that_take_turns_through_one_spin_loop_are_no_deadlock(impatient, wait):
    @bw.kernel
    def rally(turn, rounds):
        side = bw.thread_idx.x // 32
        for stroke in range(side, rounds, 2):
            while bw.atomic.load(turn, 0) != stroke:
                wait()
            bw.warp.sync()
            if bw.thread_idx.x % 32 == 0:
                bw.atomic.add(turn, 0, 1)

    @bw.kernel
    def pair(turn, rounds):
        for stroke in range(bw.thread_idx.x, rounds, 2):
            while bw.atomic.load(turn, 0) != stroke:
                pass
            bw.atomic.add(turn, 0, 1)

    for launch in (rally[1, 64], pair[1, 2]):
        turn = np.zeros(1, np.int32)
        launch(turn, 1000)
        assert turn[0] == 1000


def test_a_failed_check_is_reported_and_not_the_deadlock_that_follows():
    @bw.kernel
    def fails(x):
        assert bw.thread_idx.x < 32, "too far"
        bw.sync_threads(1, 64)

    with pytest.raises(bw.KernelError, match="too far") as caught:
        fails[1, 64](np.zeros(1))
    assert not caught.value.related


@pytest.mark.parametrize("with_barrier", [False, True])
def test_ctrl_c_stops_an_endless_kernel(with_barrier):
    @bw.kernel
    def endless(x):
        while x[0] >= 0:
            x[1] += 1
            if with_barrier:
                bw.sync_threads()

    endless[2, 32](np.array([-1, 0]))
    x = np.zeros(2, np.int64)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        endless[2, 32](x)
    endless[2, 32](np.array([-1, 0]))


def test_scratch_memory_starts_zeroed_in_each_scope():
    scopes = ("thread", "warp", "warpgroup", "block")

    @bw.kernel
    def count(out):
        for scope in scopes:
            emulation.scratch(scope, "count", 1, np.int32)[0] += 1
        emulation.sync_warpgroup()
        emulation.wait_until(lambda: emulation.scratch("block", "count", 1, np.int32)[0] == 256)
        for k, scope in enumerate(scopes):
            out[bw.global_id(), k] = emulation.scratch(scope, "count", 1, np.int32)[0]

    out = np.zeros((8 * 256, 4), np.int32)
    count[8, 256](out)
    assert (out == [1, 32, 128, 256]).all()


def test_large_local_arrays_do_not_need_the_stack():
    @bw.kernel
    def fill(out):
        own = bw.local(60_000, np.int64)
        for k in range(len(own)):
            own[k] = k * bw.thread_idx.x
        out[bw.thread_idx.x] = own[out[bw.thread_idx.x]]

    out = np.full(3, 59_999)
    fill[1, 3](out)
    assert list(out) == [0, 59_999, 119_998]


def fibonacci(n, wait):
    wait()
    return n if n < 2 else fibonacci(n - 1, wait) + fibonacci(n - 2, wait)


def test_recursion_works_beside_barriers_but_cannot_hold_one():
    @bw.kernel
    def recur(out, wait: bw.Const):
        out[bw.thread_idx.x] = fibonacci(bw.thread_idx.x, wait)
        bw.sync_threads()

    out = np.zeros(8, np.int64)
    recur[1, 8](out, bw.global_id)
    assert list(out) == [0, 1, 1, 2, 3, 5, 8, 13]
    with pytest.raises(bw.CompileError, match="recursive function cannot wait"):
        recur[1, 8](out, bw.sync_threads)
