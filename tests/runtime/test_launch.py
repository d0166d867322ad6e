"""Launch shapes, threads, and several devices."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bytewarp import runtime
from bytewarp.errors import LaunchError
from bytewarp.runtime.devices.driver import cuda
from tests.runtime.kernels import SLOW, axpy, axpy_function, need_gpus, pack_axpy, ramp


@pytest.fixture
def function():
    return axpy_function(runtime.current_device())


@pytest.mark.parametrize(
    ("grid", "block", "options", "message"),
    [
        (-1, 32, {}, "grid's x extent is -1"),
        (2**31, 32, {}, "grid's x extent"),
        ((1, 65536), 32, {}, "grid's y extent"),
        (1, 0, {}, "block's x extent is 0"),
        (1, (1, 1, 65), {}, "block's z extent"),
        (1, (64, 32), {}, "2048 threads"),
        (2.0, 32, {}, "grid must be an integer"),
        (1, (1, 1, 1, 1), {}, "up to three"),
        ((), 32, {}, "up to three"),
        (1, 32, {"shared_bytes": 1 << 20}, "shared memory"),
        (1, 32, {"shared_bytes": -4}, "number of bytes"),
        (3, 32, {"cluster": 2}, "clusters"),
        (32, 32, {"cluster": 32}, "cluster"),
    ],
)
def test_impossible_shapes(function, grid, block, options, message):
    with pytest.raises(LaunchError, match=message):
        function.bind(grid, block, runtime.default_stream(), **options)


def test_occupancy(function):
    threads = function.best_block_size()
    assert threads % 32 == 0 and function.occupancy(threads) >= 1
    assert function.occupancy(threads, 1 << 20) == 0


def test_threads_share_a_launcher(function):
    x = runtime.to_device(ramp(4))
    rows = runtime.zeros((8, 4), np.float32)
    launch = function.bind(1, 4, runtime.default_stream())
    barrier = threading.Barrier(8)

    def work(row):
        parameters = pack_axpy(row, x, rows[row])
        barrier.wait()
        for _ in range(200):
            launch(parameters)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert_array_equal(rows.to_host(), 200 * np.outer(range(8), ramp(4)))


def test_a_launch_runs_where_its_arrays_are():
    first, second = need_gpus(2)
    x, y = runtime.to_device(ramp(), device=1), runtime.zeros(64, np.float32, device="cuda:1")
    runtime.zeros(1, device=0)
    assert axpy(2, x, y).device is second
    assert_array_equal(y.to_host(), 2 * ramp())
    assert int(cuda.cuCtxGetCurrent()) == int(first.context) and runtime.current_device() is first
    with pytest.raises(LaunchError, match="'x' is on cuda:0, but argument 'y' is on cuda:1"):
        axpy(2, runtime.to_device(ramp()), y)
    with pytest.raises(LaunchError, match="stream is on cuda:0, but the arrays are on cuda:1"):
        axpy(2, x, y, runtime.Stream())


def test_numpy_arrays_follow_the_current_device():
    _, second = need_gpus(2)
    with second:
        assert axpy(1, ramp(), ramp()).device is second
    assert axpy(1, ramp(), ramp(), runtime.Stream(second)).device is second
    with ThreadPoolExecutor(1) as pool:
        pool.submit(runtime.set_device, 1)
        assert pool.submit(runtime.current_device).result() is second


def test_peer_copies():
    _, second = need_gpus(2)
    source = runtime.zeros(64, np.float32)
    axpy(1, runtime.to_device(ramp()), source, runtime.Stream(), delay=SLOW)
    whole, part = runtime.to_device(source, device=1), runtime.zeros(64, np.float32, device=1)
    part[::2] = source[:32][::-1]
    del source
    assert whole.device is second
    assert_array_equal(whole.to_host(), ramp())
    assert_array_equal(part.to_host()[::2], ramp(32)[::-1])


def test_the_cpu_device_works_beside_a_gpu():
    with runtime.get_device("cpu"):
        y = runtime.zeros(64, np.float32)
    assert axpy(2, ramp(), y).device.target == "cpu"
    moved = runtime.to_device(y)
    assert moved.device is runtime.current_device()
    assert_array_equal(runtime.to_device(moved, device="cpu").to_host(), 2 * ramp())


@pytest.mark.parametrize("which", [99, -1, "gpu", "cuda:x", 1.0])
def test_unknown_devices(which):
    with pytest.raises(LaunchError, match="GPU"):
        runtime.get_device(which)
