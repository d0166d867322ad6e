"""A kernel that waits sees what others write meanwhile, and one that never ends can be stopped."""

import signal
import threading
import time

import numpy as np
import pytest

import bytewarp as bw


def plain(flag, value):
    while flag[0] != value:
        pass


def counting(flag, value):
    tries = 0
    while True:
        if flag[0] == value:
            return tries
        tries += 1


def writing_elsewhere(flag, value):
    scratch = bw.local(2, np.int32)
    while not flag[0] == value:
        scratch[value & 1] += 1


def acquiring(flag, value):
    while bw.atomic.load(flag, 0, "acquire", "system") != value:
        pass


def fencing(flag, value):
    while bw.atomic.load(flag, 0, scope="system") != value:
        pass
    bw.fence("system")


@pytest.mark.parametrize("wait", [plain, counting, writing_elsewhere])
@pytest.mark.parametrize("dtype", [np.int32, np.float64, np.bool_])
def test_a_plain_load_in_a_spin_loop_sees_another_warp(wait, dtype):
    @bw.kernel
    def meet(flag, out):
        if bw.thread_idx.x == 0:
            wait(flag, 1)
            out[0] = 5
        elif bw.thread_idx.x == 32:
            flag[0] = 1

    out = np.zeros(1, np.int32)
    meet[1, 64](np.zeros(1, dtype), out)
    assert out[0] == 5


@pytest.mark.cpu
def test_a_plain_spin_loop_that_nothing_ends_is_reported():
    @bw.kernel
    def stuck(flag):
        flag[1] = counting(flag, 1)

    with pytest.raises(bw.KernelError, match="waits in a spin loop"):
        stuck[1, 1](np.zeros(2, np.int32))


def relay(wait):
    @bw.kernel
    def receive(flag, data, out):
        for step in bw.unroll(4):
            wait(flag, step + 1)
            bw.atomic.store(out, step, data[0], "release", "system")

    return receive


@pytest.mark.parametrize("wait", [plain, acquiring, fencing])
def test_data_that_the_host_writes_during_a_launch_is_seen(wait):
    flag, data, out = (bw.pinned(n, np.int32) for n in (1, 1, 4))
    flag[:] = data[:] = out[:] = 0

    def send():
        for step in range(4):
            data[0], flag[0] = 10 * (step + 1), step + 1
            deadline = time.monotonic() + 30
            while not out[step] and time.monotonic() < deadline:
                time.sleep(1e-3)

    kernel = relay(wait)
    assert ".nc" not in kernel.compile(flag, data, out, arch="sm_90").ptx
    (sender := threading.Thread(target=send)).start()
    kernel[1, 1](flag, data, out)
    bw.synchronize()
    sender.join()
    assert out.tolist() == [10, 20, 30, 40]


def test_a_kernel_that_acquires_nothing_keeps_the_read_only_cache():
    @bw.kernel
    def count(x, counts):
        bw.atomic.add(counts, x[bw.global_id()], 1)
        bw.grid.sync()

    assert "ld.global.nc" in count.compile(np.zeros(4, np.int32), np.zeros(4, np.int32), arch="sm_90").ptx


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def short_loops(n):
    total = np.uint64(1)
    for _ in range(200):
        for _ in range(200):
            for _ in range(200):
                for _ in range(200):
                    for _ in range(200):
                        if n < 10:
                            return total
                        total = total * total + np.uint64(n)
    return total


@pytest.mark.cpu
@pytest.mark.parametrize("endless", [fibonacci, short_loops])
def test_ctrl_c_stops(endless):
    @bw.kernel(max_depth=100)
    def run(out, n):
        out[0] = endless(n)

    out = np.zeros(1, np.uint64)
    for _ in range(3):
        run[1, 1](out, 1)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run[1, 1](out, 80)
    out[0] = 0
    run[1, 1](out, 1)
    assert out[0] == 1
