"""The sanitizer on kernels that synchronise by hand. Each runs clean as it is, and is reported with a step left out."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.kernels import fft, fft_convolve, matmul
from tests.examples import test_programs as examples
from tests.jit.kernels.gemm import test_hopper as hopper

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("sanitized")]


def lock(data, flag, bug: bw.Const):
    while bw.atomic.compare_and_swap(flag, 0, 0, 1, "acquire"):
        pass
    data[0] += 1
    bw.atomic.store(flag, 0, 0, "relaxed" if bug else "release")


def publish(data, flag, before, after, scope="device"):
    """The last block to finish reads what all have written."""
    if bw.thread_idx.x == 0:
        data[bw.block_idx.x] = 1
        if before:
            bw.fence(scope)
        if bw.atomic.add(flag, 0, 1) == bw.grid_dim.x - 1:
            if after:
                bw.fence()
            data[9] = data[0] + data[1]


def fence_before(data, flag, bug: bw.Const):
    publish(data, flag, not bug, True)


def fence_after(data, flag, bug: bw.Const):
    publish(data, flag, True, not bug)


def fence_scope(data, flag, bug: bw.Const):
    publish(data, flag, True, True, "block" if bug else "device")


def exchange(step):
    staged, t = bw.shared(64, np.int32), bw.thread_idx.x
    staged[t] = t
    return step(staged, t)


def warp_sync(data, flag, bug: bw.Const):
    data[bw.global_id()] = exchange(lambda s, t: (bw.warp.shuffle(t, 0) if bug else bw.warp.sync(), s[t ^ 1])[1])


def warp_sync_reach(data, flag, bug: bw.Const):
    data[bw.global_id()] = exchange(lambda s, t: (bw.warp.sync(), s[t ^ (32 if bug else 16)])[1])


def group_sync(data, flag, bug: bw.Const):
    data[bw.global_id()] = exchange(lambda s, t: (bw.warp.Group(8).sync(), s[t ^ (8 if bug else 4)])[1])


def named_barrier(data, flag, bug: bw.Const):
    staged, t = bw.shared(32, np.int32), bw.thread_idx.x
    if t < 32:
        if bug:
            bw.arrive(1, 64)
        staged[t] = t
        if not bug:
            bw.arrive(1, 64)
    else:
        bw.sync_threads(1, 64)
        data[bw.global_id()] = staged[t - 32]


def mbarrier_ring(data, flag, bug: bw.Const):
    staged, (full, empty), t = bw.shared(32, np.int32), (bw.mbarrier(), bw.mbarrier()), bw.thread_idx.x
    if t == 0:
        full.init(32)
        empty.init(32)
    bw.sync_threads()
    for turn in range(3):
        if t < 32:
            empty.wait(turn & 1 ^ 1)
            staged[t] = turn
            full.arrive()
        else:
            full.wait(turn & 1)
            if bug:
                empty.arrive()
            data[bw.global_id()] += staged[63 - t]
            if not bug:
                empty.arrive()


def grid_sync(data, flag, bug: bw.Const):
    i = bw.global_id()
    data[i] = 1
    (bw.sync_threads if bug else bw.grid.sync)()
    bw.atomic.add(flag, 0, data[127 - i])


def cluster_sync(data, flag, bug: bw.Const):
    staged, t = bw.shared(64, np.int32), bw.thread_idx.x
    staged[t] = t
    bw.cluster.arrive("relaxed" if bug else "release")
    bw.cluster.wait()
    data[bw.global_id()] = bw.cluster.map(staged, 1 - bw.cluster.rank())[t]
    bw.cluster.sync()


def neighbouring_bytes(data, flag, bug: bw.Const):
    data.view(np.uint8)[bw.global_id()] = 1
    if bw.global_id() == 0:
        data.view(np.uint16)[63 if bug else 64] = 2


def early_return(data, flag, bug: bw.Const):
    staged, t = bw.shared(64, np.int32), bw.thread_idx.x
    staged[t] = t
    if t >= 40:
        return
    if not bug:
        bw.sync_threads()
    data[bw.global_id()] = staged[63 - t]


KERNELS = [lock, fence_before, fence_after, fence_scope, warp_sync, warp_sync_reach, group_sync, named_barrier]
KERNELS += [mbarrier_ring, grid_sync, cluster_sync, neighbouring_bytes, early_return]


@pytest.mark.parametrize("function", KERNELS)
def test_it_understands(function):
    kernel = bw.kernel(function, cluster=2 if function is cluster_sync else None)
    kernel[2, 64](np.zeros(128, np.int32), np.zeros(1, np.int32), False)
    with pytest.raises(bw.KernelError, match="^data race"):
        kernel[2, 64](np.zeros(128, np.int32), np.zeros(1, np.int32), True)


def reverse(out):
    staged, t = bw.shared(2, np.int32), bw.thread_idx.x
    staged[t] = t
    out[t] = staged[1 - t]


def test_the_error_has_both_threads_and_both_lines():
    kernel, line = bw.kernel(reverse), reverse.__code__.co_firstlineno
    for _ in range(3):
        with pytest.raises(bw.KernelError, match="this thread writes") as caught:
            kernel[1, 2](np.zeros(2))
        ((label, other),) = caught.value.related
        assert (caught.value.thread, caught.value.location.line) == ((1, 0, 0), line + 2)
        assert (label, other.line) == ("thread (0, 0, 0) of block (0, 0, 0) reads here", line + 3)


def test_shared_memory_is_unwritten_again_in_each_block():
    @bw.kernel
    def stale(out):
        staged = bw.shared(1, np.int32)
        if bw.block_idx.x == 0:
            staged[0] = 1
        out[bw.block_idx.x] = staged[0]

    with pytest.raises(bw.KernelError, match="^unwritten shared memory") as caught:
        stale[3, 1](np.zeros(3))
    assert caught.value.block == (1, 0, 0)


def test_arguments_that_overlap_can_race():
    @bw.kernel
    def copy(x, out):
        out[bw.global_id()] = x[bw.global_id()]

    whole = np.zeros(9)
    copy[1, 8](whole[:8], whole[:8])
    with pytest.raises(bw.KernelError, match="^data race"):
        copy[1, 8](whole[1:], whole[:8])


def test_the_switch_selects_the_code_in_memory_and_on_the_disk(monkeypatch):
    kernel = bw.kernel(reverse)
    for candidate in (kernel, kernel, kernel, bw.kernel(reverse)):
        monkeypatch.setenv("BYTEWARP_SANITIZE", "0")
        for _ in range(3):
            candidate[1, 2](np.zeros(2))
        monkeypatch.setenv("BYTEWARP_SANITIZE", "1")
        with pytest.raises(bw.KernelError, match="^data race"):
            candidate[1, 2](np.zeros(2))
    assert candidate.cache_info().compiles == 0


def test_it_reports_nothing_on_the_examples():
    examples.test_reduction(5)
    examples.test_scan(256)
    examples.test_transpose((70, 131))
    examples.test_softmax(7)
    examples.test_stencil()
    examples.test_cluster_exchange()


def test_it_reports_nothing_on_tma_and_wgmma():
    hopper.check(hopper.Choice(hopper.SINGLE), (1, 8, 8, 8))


def test_it_reports_nothing_on_the_library():
    a, x = np.ones((20, 20), np.float32), np.ones((3, 256), np.complex64)
    assert (matmul(a, a) == 20).all()
    np.testing.assert_allclose(fft(x), np.fft.fft(x), atol=1e-4)
    np.testing.assert_allclose(fft_convolve(x, x[0]), x, atol=1e-4)
