"""The CPU worker pool, under compiled kernels."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.runtime import cpu_device, default_stream
from bytewarp.runtime.launch import pool
from tests.runtime.kernels import cpu_function

SIZE = 3_000_017


@bw.kernel(backend="cpu")
def count(x, limit):
    i = bw.global_id()
    if i < limit:
        x[i] += 1


@pytest.fixture(params=[1, 5])
def cores(request, monkeypatch):
    """Gives the test a pool of its own. With five cores, one is spared for a main thread that only watches."""
    monkeypatch.setattr(cpu_device, "multiprocessors", request.param)
    monkeypatch.setattr(pool, "_pool", pool.WorkerPool())


def launch_often(_=None):
    x = np.zeros(SIZE, np.int32)
    for _ in range(20):
        count.over(SIZE)(x, SIZE)
    return x


def test_each_block_runs_once_from_any_number_of_threads():
    with ThreadPoolExecutor(3) as threads:
        assert all((x == 20).all() for x in [launch_often(), *threads.map(launch_often, range(3))])


def test_a_failed_check_is_raised_and_the_next_launch_works():
    x = launch_often()
    with pytest.raises(bw.KernelError, match="out of bounds"):
        count.over(SIZE)(x[:-5], SIZE)
    assert (launch_often() == 20).all()


def test_each_unit_runs_once_however_the_shares_fall(cores):
    """Also with fewer units than cores, and with a last share that is short or empty."""
    ran = []
    function = cpu_function(lambda parameters, launch, first, last: ran.extend(range(first, last)))
    for units in (1, 2, 5, 6, 17, 1000):
        ran.clear()
        function.bind(units, 1, default_stream("cpu"))(b"")
        assert sorted(ran) == list(range(units))


def test_launches_of_several_threads_run_at_the_same_time(cores):
    barrier, met = threading.Barrier(3, timeout=20), []
    launch = cpu_function(lambda *_: met.append(barrier.wait())).bind(1, 1, default_stream("cpu"))
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(launch, [b""] * 3))
    assert sorted(met) == [0, 1, 2]


@bw.kernel(backend="cpu")
def collatz(x, end):
    i = bw.global_id()
    n, x[i] = i + 1, 0
    while n != end:
        n = 3 * n + 1 if n % 2 else n // 2
        x[i] += 1


def test_ctrl_c_stops_a_launch_that_was_brief_before(cores):
    x = np.zeros(8192, np.int64)
    for _ in range(20):
        collatz[512, 16](x, 1)
    assert x[26] == 111
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        collatz[512, 16](x, 0)
    expected = np.zeros_like(x)
    collatz[1, 1024](expected, 1)
    for _ in range(3):
        collatz[512, 16](x, 1)
        assert (x[:1024] == expected[:1024]).all() and x[1:].all()


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_a_block_may_wait_for_the_one_before_it(cores, on_main_thread):
    @bw.kernel(backend="cpu")
    def relay(x):
        i = bw.block_idx.x
        while bw.atomic.load(x, i) == 0:
            pass
        bw.atomic.store(x, i + 1, x[i] + 1)

    def launch():
        for _ in range(5):
            x = np.zeros(20_001, np.int32)
            x[0] = 1
            relay[len(x) - 1, 1](x)
            assert (x == np.arange(1, len(x) + 1)).all()

    with ThreadPoolExecutor(1) as thread:
        launch() if on_main_thread else thread.submit(launch).result()
