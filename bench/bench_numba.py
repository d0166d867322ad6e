"""Code written for numba.cuda, on `bytewarp.cuda` and on numba-cuda: twenty kernels, and STUMPY end to end."""

import functools
import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest

from bench.harness import machine
from bench.harness.clocks import Timed
from bench.numba_style import stumpy_worker
from bench.numba_style.kernels import build
from bench.numba_style.problems import PROBLEMS, error, problem

HAS_PEER = machine.gpu and importlib.util.find_spec("numba_cuda") is not None
LENGTH = machine.choose(2000, 300)


@functools.cache
def kernels(package):
    cuda = machine.optional(f"{package}.cuda")
    types = cuda.types if package == "bytewarp" else importlib.import_module(package)
    return cuda, build(cuda, importlib.import_module(f"{package}.cuda.random"), types)


def side(package, name, case):
    """Each side has arrays of its own, so the check sees the first launch of each."""
    cuda, built = kernels(package)
    arguments = [cuda.to_device(item) if isinstance(item, np.ndarray) else item for item in case.arguments]
    launch = built[name][case.launch]

    def run():
        launch(*arguments)
        return arguments[-1]

    return run


@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize("name", PROBLEMS)
def bench_kernel(compare, name):
    case = problem(name, machine.choose(2048, 64))
    peer = side("numba", name, case) if HAS_PEER else None
    expected = side("numba", name, case)().copy_to_host() if HAS_PEER else case.answer()

    def check(result):
        assert error(result.copy_to_host(), expected) <= case.tolerance

    ours, title = side("bytewarp", name, case), name.replace("_", " ")
    compare("Kernels written for Numba", title, ours, {"numba-cuda": peer}, check=check, mean_target=1.0)


@pytest.fixture(scope="module")
def workers():
    """One process for each side, because only one package can be `numba.cuda` in a process."""
    if importlib.util.find_spec("stumpy") is None:
        pytest.skip("needs STUMPY")
    started = {
        name: subprocess.Popen(
            [sys.executable, stumpy_worker.__file__, name, str(LENGTH)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for name in ("bytewarp", *["numba-cuda"] * HAS_PEER)
    }
    yield started
    for worker in started.values():
        worker.communicate()


def ask(workers, function):
    """Have some workers run a function at the same time, and return their answers."""
    for worker in workers:
        print(function, file=worker.stdin, flush=True)
    answers = [json.loads(worker.stdout.readline()) for worker in workers]
    return [Timed(seconds, result) for seconds, *result in answers]


def matrix_profile(normalise):
    """Return each window's distance to its nearest neighbour, and that neighbour, by brute force."""
    windows = np.lib.stride_tricks.sliding_window_view(stumpy_worker.series(LENGTH), stumpy_worker.WINDOW)
    if normalise:
        windows = (windows - windows.mean(1, keepdims=True)) / windows.std(1, keepdims=True)
    norms, places = (windows**2).sum(1), np.arange(len(windows))
    squares = norms[:, None] + norms - 2 * windows @ windows.T
    squares[abs(places[:, None] - places) <= np.ceil(stumpy_worker.WINDOW / 4)] = np.inf
    return np.sqrt(squares.min(1)), squares.argmin(1)


@pytest.mark.parametrize("function", ["gpu_stump", "gpu_aamp"])
def bench_stumpy(compare, workers, function):
    distances, neighbours = matrix_profile(normalise=function == "gpu_stump")
    ask(workers.values(), function)  # Numba compiles STUMPY's host code, which takes seconds on both sides.

    def check(result):
        np.testing.assert_allclose(result[0], distances, rtol=1e-6)
        np.testing.assert_array_equal(result[1], neighbours)

    sides = {name: lambda worker=worker: ask([worker], function)[0] for name, worker in workers.items()}
    name, peers = f"{function}, {LENGTH} points", {"numba-cuda": sides.get("numba-cuda")}
    compare("STUMPY, end to end", name, sides["bytewarp"], peers, check=check, clock="own", rounds=1, target=1.0)
