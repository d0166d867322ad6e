"""`bytewarp.accelerate` against the same code on NumPy and on CuPy.

The times are the host's, from the call until the device is idle, after some calls that compile and fill memory pools.
NumPy takes about a second on each program, so it runs once. If BENCH_BASELINES names a folder, its time and results
are kept there, and a later run need not wait for it again.
"""

import copy
import functools
import os
import pickle
import time
from pathlib import Path
from types import FunctionType

import numpy as np
import pytest

import bytewarp as bw
from bench.harness import machine
from bench.harness.clocks import Timed
from bench.programs import arrays
from bench.programs.cases import CASES

WARMING_CALLS = 4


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


def on_cupy(function, cupy):
    """Return a program, and its helpers, with `cupy` for `np`."""
    namespace = {**vars(arrays), "np": cupy}
    for name, value in vars(arrays).items():
        if isinstance(value, FunctionType):
            namespace[name] = FunctionType(value.__code__, namespace, name, value.__defaults__)
    return namespace[function.__name__]


@pytest.mark.parametrize("peer", ["NumPy", pytest.param("CuPy", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def bench_program(compare, name, peer):
    case, cupy = CASES[name], machine.optional("cupy") if peer == "CuPy" else None
    if peer == "CuPy" and (cupy is None or case.function.__module__ != arrays.__name__):
        pytest.skip("CuPy is missing, or would launch a kernel for each element")
    original, numpy = baseline(name)
    given = []

    def reset():
        given[:] = [(cupy or np).array(a) if isinstance(a, np.ndarray) else a for a in original]

    ours = functools.partial(timed, bw.accelerate(case.function, strict=True), given)
    theirs = functools.partial(timed, on_cupy(case.function, cupy), given) if cupy else lambda: numpy
    compare(
        "accelerate, with data on the device" if cupy else "accelerate, from NumPy arrays",
        name.replace("_", " "),
        ours,
        {peer: theirs},
        reference=numpy.result,
        tolerance=case.tolerance,
        reset=reset,
        mean_target=2 if cupy else 20,
        clock="own",
        warm=WARMING_CALLS if cupy else 1,
        rounds=3 if cupy else 2,
    )
