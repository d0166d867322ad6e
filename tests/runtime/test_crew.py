import ctypes
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.runtime.launch import crew

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the crew needs Linux")
SIZE = 3_000_017
ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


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
        entry = ENTRY(lambda parameters, launch, first, last, ran=ran: ran.extend(range(first, last)))
        crew.run(None, ctypes.cast(entry, ctypes.c_void_p).value, b"", b"", units, shares - 1)
        assert sorted(ran) == list(range(units))


@bw.kernel(backend="cpu")
def collatz(x, end):
    i = bw.global_id()
    n, x[i] = i + 1, 0
    while n != end:
        n = 3 * n + 1 if n % 2 else n // 2
        x[i] += 1


def test_ctrl_c_stops_a_launch_that_was_brief_before(shared_out):
    x = np.zeros(4096, np.int64)
    for _ in range(100):
        collatz[64, 64](x, 1)
    assert x[26] == 111 and shared_out
    shared_out.clear()
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        collatz[64, 64](x, 0)
    assert len(shared_out) == 1
    collatz[64, 64](x, 1)
    assert x[26] == 111


def test_a_crew_that_cannot_start_is_reported(monkeypatch):
    def refuse(*arguments):
        raise OSError("no more threads")

    monkeypatch.setattr(crew, "run", refuse)
    with pytest.raises(OSError, match="no more threads"):
        for _ in range(100):
            collatz[64, 64](np.zeros(4096, np.int64), 1)
