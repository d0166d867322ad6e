import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.runtime.launch import crew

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
