"""Large copies between a GPU and ordinary NumPy memory, which threads stage through pinned buffers."""

import threading
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bytewarp import runtime
from bytewarp.runtime.devices.driver import OUT_OF_MEMORY, DriverError, cuda
from bytewarp.runtime.devices.gpu import Gpu
from bytewarp.runtime.memory import pageable
from tests.runtime.kernels import SLOW, axpy, need_gpus, ramp

PIECE = 256


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Stage copies of a few kilobytes, on threads and buffers that no other test has."""
    need_gpus(1)
    with ThreadPoolExecutor(3) as executor:
        for name, value in {"_PIECE_BYTES": PIECE, "_MIN_STAGED_BYTES": 2 * PIECE, "_THREADS": 3}.items():
            monkeypatch.setattr(pageable, name, value)
        monkeypatch.setattr(pageable, "_executor", lambda: executor)
        monkeypatch.setattr(pageable, "_idle_buffers", defaultdict(deque))
        yield executor


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


@pytest.mark.parametrize("size", [2 * PIECE - 1, 2 * PIECE, 7 * PIECE + 1, 40 * PIECE - 3])
def test_a_round_trip_keeps_every_byte_and_touches_no_other(size):
    values = noise(size + 1)[1:]
    source = values.copy()
    array = runtime.to_device(source)
    source[:] = 0
    assert_array_equal(array.to_host(), values)
    out = np.zeros(size + 2, np.uint8)
    array[::-1].to_host(out[1:-1][::-1])
    assert_array_equal(out, [0, *values, 0])


def test_copies_follow_the_work_on_their_stream():
    with runtime.Stream():
        x, y = runtime.to_device(ramp(1024)), runtime.zeros(1024, np.float32)
        axpy(1, x, y, delay=SLOW)
        x[...] = -2 * ramp(1024)
        axpy(1, x, y, delay=SLOW)
        assert_array_equal(y.to_host(), -ramp(1024))


def test_threads_copy_at_once_through_a_bounded_number_of_buffers(monkeypatch):
    allocate, sizes = Gpu.allocate_pinned, []
    monkeypatch.setattr(Gpu, "allocate_pinned", lambda device, size: sizes.append(size) or allocate(device, size))

    def round_trip(seed):
        with runtime.Stream():
            return runtime.to_device(noise(20 * PIECE, seed)).to_host()

    with ThreadPoolExecutor(5) as users:
        for seed, result in enumerate(users.map(round_trip, range(10))):
            assert_array_equal(result, noise(20 * PIECE, seed))
    assert 0 < sum(sizes) <= 3 * 2 * PIECE


@pytest.mark.parametrize("lacking", ["threads", "pinned memory"])
def test_the_driver_copies_when_threads_cannot(lacking, small_pieces, monkeypatch):
    def refuse(device, nbytes):
        raise DriverError("no pinned memory is left", OUT_OF_MEMORY)

    if lacking == "threads":
        small_pieces.shutdown()
    else:
        monkeypatch.setattr(Gpu, "allocate_pinned", refuse)
    assert_array_equal(runtime.to_device(noise(9 * PIECE)).to_host(), noise(9 * PIECE))


@pytest.mark.parametrize("error", [DriverError, KeyboardInterrupt])
def test_a_copy_that_fails_has_stopped_when_it_raises(error, monkeypatch):
    array, out = runtime.to_device(noise(200 * PIECE)), np.zeros(200 * PIECE, np.uint8)
    copy, first = cuda.cuMemcpyAsync, threading.Lock()

    def fail_once(*arguments):
        if first.acquire(blocking=False):
            raise error("cut short")
        copy(*arguments)

    monkeypatch.setattr(cuda, "cuMemcpyAsync", fail_once)
    with pytest.raises(error, match="cut short"):
        array.to_host(out)
    out[:] = 0
    assert_array_equal(array.to_host(), noise(200 * PIECE))
    assert not out.any()
