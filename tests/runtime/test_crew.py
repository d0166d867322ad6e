import ctypes
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.runtime.launch import crew, pool
from tests.runtime.kernels import Entry

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the crew needs Linux")
SIZE = 3_000_017


@bw.kernel(backend="cpu")
def count(x, limit):
    i = bw.global_id()
    if i < limit:
        x[i] += 1


@pytest.fixture
def shared_out(monkeypatch):
    results, run = [], crew.run

    def recording(*arguments):
        results.append(run(*arguments))
        return results[-1]

    monkeypatch.setattr(crew, "run", recording)
    return results


def launch_often(_=None):
    x = np.zeros(SIZE, np.int32)
    for _ in range(20):
        count.over(SIZE)(x, SIZE)
    return x


def test_each_block_runs_once_from_any_number_of_threads(shared_out):
    with ThreadPoolExecutor(3) as threads:
        assert all((x == 20).all() for x in [launch_often(), *threads.map(launch_often, range(3))])
    assert any(seconds is not None for seconds in shared_out)


def test_a_failed_check_is_raised_and_the_next_launch_works():
    x = launch_often()
    with pytest.raises(bw.KernelError, match="out of bounds"):
        count.over(SIZE)(x[:-5], SIZE)
    assert (launch_often() == 20).all()


@pytest.mark.parametrize("shares", [1, 2, 3, 16])
def test_shares_that_no_thread_begins_with_are_run(shares, monkeypatch):
    """Also with fewer units than shares, and with a last share that is short or empty."""
    launch_often()
    monkeypatch.setattr(crew._crew, "counters", counters := (crew._Counter * 16)())
    monkeypatch.setattr(crew._crew.job, "counters", ctypes.addressof(counters))
    for units in (1, 2, 5, 17, 1000):
        ran = []
        entry = Entry(lambda parameters, launch, first, last, ran=ran: ran.extend(range(first, last)))
        crew.run(None, ctypes.cast(entry, ctypes.c_void_p).value, b"", b"", units, shares - 1)
        assert sorted(ran) == list(range(units))


@bw.kernel(backend="cpu")
def collatz(x, end):
    i = bw.global_id()
    n, x[i] = i + 1, 0
    while n != end:
        n = 3 * n + 1 if n % 2 else n // 2
        x[i] += 1


@pytest.fixture
def watched(monkeypatch, shared_out):
    """Has the main thread leave a kernel with loops to the crew, even on two busy cores."""
    if bw.get_device("cpu").multiprocessors < 2:
        pytest.skip("needs two cores")
    monkeypatch.setattr(pool, "_CORES_TO_SPARE_ONE", 2)
    monkeypatch.setattr(pool, "_WORKER_SECONDS", 1e3)
    monkeypatch.setattr(pool, "_BRIEF_SECONDS", 1e3)
    return shared_out


def test_ctrl_c_stops_a_launch_that_was_brief_before(watched):
    x = np.zeros(8192, np.int64)
    for _ in range(20):
        collatz[512, 16](x, 1)
    assert x[26] == 111 and watched[-1]
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        collatz[512, 16](x, 0)
    assert "watch" in [entry.name for entry in caught.traceback]
    expected = np.zeros_like(x)
    collatz[1, 1024](expected, 1)
    for _ in range(3):
        collatz[512, 16](x, 1)
        assert (x[:1024] == expected[:1024]).all() and x[1:].all()


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_a_block_may_wait_for_the_one_before_it(watched, on_main_thread):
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
    assert watched
