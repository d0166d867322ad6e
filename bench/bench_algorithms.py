"""Reductions, scans and sorts against CuPy, which calls CUB, or against NumPy without a GPU."""

import functools

import numpy as np
import pytest

from bench.harness import machine
from bytewarp import kernels

POWER = machine.choose(26, 16)
PEER = machine.choose("CuPy", "NumPy")
WORK = {
    "sum": (functools.partial(kernels.reduce, np.add), lambda xp, x: x.sum(), 1.0),
    "running sum": (functools.partial(kernels.scan, np.add), lambda xp, x: x.cumsum(), 1.0),
    "sort": (kernels.sort, lambda xp, x: xp.sort(x), 0.9),
    "argsort": (kernels.argsort, lambda xp, x: xp.argsort(x, kind="stable"), 0.9),
    "unique": (kernels.unique, lambda xp, x: xp.unique(x), 0.9),
}


@pytest.mark.parametrize("name", WORK)
def bench_algorithm(compare, name):
    ours, theirs, target = WORK[name]
    xp, rounds = pytest.importorskip(PEER.lower()), name.endswith("sum")
    x = xp.asarray(machine.random(1 << POWER))
    x, waits = abs(x) if rounds else x, name == "unique"  # It needs the length of its result on the host.

    def side(function):
        def run():
            result = function(x)
            if waits:
                machine.synchronize()
            return result

        return run

    compare(
        "Device-wide algorithms",
        f"{name} of 2^{POWER} float32",
        side(ours),
        {PEER: side(functools.partial(theirs, xp))},
        reference=theirs(xp, x.astype(np.float64)),
        tolerance=1e-5 if rounds else 0,
        target=target,
        warm=4,
        clock="host" if waits else "device",
    )
