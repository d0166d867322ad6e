"""`bytewarp.accelerate` against the same code on NumPy and on CuPy, and against `jax.jit`.

The times are the host's, from the call until the device is idle, after some calls that compile and fill memory pools.
NumPy takes about a second on each program, so beside the GPU it runs once. If BENCH_BASELINES names a folder, its time
and results are kept there, and a later run need not wait for it again.
"""

import copy
import functools
import os
import pickle
import time
from pathlib import Path

import numpy as np
import pytest

import bytewarp as bw
from bench.harness import machine
from bench.harness.clocks import Timed
from bench.programs import arrays
from bench.programs.cases import CASES, with_library


def timed(function, arguments):
    """A program that returns nothing leaves its result in its first argument."""
    machine.synchronize()
    start = time.perf_counter()
    result = function(*arguments)
    machine.synchronize()
    return Timed(time.perf_counter() - start, arguments[0] if result is None else result)


@functools.lru_cache(maxsize=1)
def baseline(name):
    folder = os.environ.get("BENCH_BASELINES")
    if folder and (path := Path(folder, f"{name}.pickle")).exists():
        return pickle.loads(path.read_bytes())
    arguments = CASES[name].arguments(CASES[name].large)
    found = arguments, timed(CASES[name].function, copy.deepcopy(arguments))
    if folder:
        path.parent.mkdir(exist_ok=True)
        path.with_suffix(f".{os.getpid()}").write_bytes(pickle.dumps(found, 5))
        path.with_suffix(f".{os.getpid()}").replace(path)
    return found


def program(compare, section, name, peer, array=np.array, **options):
    """`peer` gives its name and its side, from the list that holds the arguments."""
    case, (original, numpy), given = CASES[name], baseline(name), []

    def reset():
        given[:] = [array(a) if isinstance(a, np.ndarray) else a for a in original]

    ours = functools.partial(timed, bw.accelerate(case.function, strict=True), given)
    peers = peer(given) if peer else {"NumPy": lambda: numpy}
    options.update(reference=numpy.result, tolerance=case.tolerance, reset=reset, clock="own")
    compare(f"accelerate, {section}", name.replace("_", " "), ours, peers, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].function.__module__ == arrays.__name__])
def bench_on_device(compare, name):
    """The loops over elements are left out: CuPy would launch a kernel for each element."""
    cupy = pytest.importorskip("cupy")

    def peer(given):
        peers = {"CuPy": functools.partial(timed, with_library(cupy)[name], given)}
        if machine.optional("jax"):
            from bench.peers import jax_programs

            peers["jax.jit"] = functools.partial(timed, jax_programs.compiled(name, baseline(name)[0]), ())
        return peers

    program(compare, "with data on the device", name, peer, cupy.array, mean_target=2, warm=4, rounds=3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def bench_from_host(compare, name):
    program(compare, "from NumPy arrays", name, None, mean_target=20, warm=1, rounds=2)


@pytest.mark.parametrize("name", CASES)
def bench_on_cpu(compare, name):
    def peer(given):
        return {"NumPy": functools.partial(timed, CASES[name].function, given)}

    with bw.get_device("cpu"):
        program(compare, "on the CPU target", name, peer, target=0.8, mean_target=1.5, on_cpu=True, rounds=1)
