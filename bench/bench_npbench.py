"""`bytewarp.accelerate` on the unmodified NumPy programs of NPBench, from the user's own checkout of spcl/npbench.

BENCH_NPBENCH names the checkout, and BENCH_NPBENCH_PRESET the sizes, which are "M" by default. The peers are the same
programs on NumPy, and NPBench's CuPy versions. The times are the host's, from the call until the device is idle. On a
GPU, a peer whose second call takes over 50 ms is timed by that call alone: some CuPy versions take seconds.
"""

import copy
import functools
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest

import bytewarp as bw
from bench.harness import machine
from bench.harness.clocks import Timed

CHECKOUT = os.environ.get("BENCH_NPBENCH")
PRESET = os.environ.get("BENCH_NPBENCH_PRESET", "M")
SLOW_SECONDS = 0.05
NAMES = sorted(path.stem for path in Path(CHECKOUT, "bench_info").glob("*.json")) if CHECKOUT else []
if CHECKOUT and not NAMES:
    raise pytest.UsageError(f"{CHECKOUT} is not a checkout of NPBench: it has no bench_info/*.json")

pytestmark = [pytest.mark.parametrize("name", NAMES), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


class Program:
    """One program, with its inputs and NumPy's results."""

    def __init__(self, name):
        self.info = info = json.loads(Path(CHECKOUT, "bench_info", f"{name}.json").read_text())["benchmark"]
        self.inputs = dict(info["parameters"][PRESET])
        if init := info.get("init"):
            np.random.seed(0)
            made = self.function("", init["func_name"])(*[self.inputs[key] for key in init["input_args"]])
            self.inputs.update(zip(init["output_args"], made if len(init["output_args"]) > 1 else [made], strict=True))
        self.numpy = self.timed(self.function("_numpy"))

    def path(self, suffix):
        return Path(
            CHECKOUT, "npbench/benchmarks", self.info["relative_path"], f"{self.info['module_name']}{suffix}.py"
        )

    def function(self, suffix, name=None):
        path, namespace = self.path(suffix), {"__name__": f"npbench{suffix}"}
        exec(compile(path.read_text(), path, "exec"), namespace)
        return namespace[name or self.info["func_name"]]

    def timed(self, function, array=copy.copy):
        """Call a function on new copies of the inputs. Its result is all that it returns, and its array arguments."""
        names, arrays = self.info["input_args"], self.info["array_args"]
        given = {key: (array if key in arrays else copy.copy)(self.inputs[key]) for key in names}
        machine.synchronize()
        start = time.perf_counter()
        result = function(*given.values())
        machine.synchronize()
        seconds = time.perf_counter() - start
        returned = list(result) if isinstance(result, (tuple, list)) else [] if result is None else [result]
        return Timed(seconds, returned + [given[key] for key in names if key in arrays])

    def check(self, results):
        """NPBench accepts elements that are close, or else a small error in the norm."""
        for result, expected in zip(results, self.numpy.result, strict=True):
            found = result.get() if hasattr(result, "get") else result
            if not np.allclose(expected, found, self.info.get("rtol", 1e-5), self.info.get("atol", 1e-8), True):
                assert np.linalg.norm(expected - found) < self.info.get("norm_error", 1e-5) * np.linalg.norm(expected)

    def side(self, function, *array):
        return functools.partial(self.timed, function, *array)


def once_if_slow(side):
    """Call a side, and return it, or a side that repeats this outcome if it was slow."""
    outcome = side()
    return side if outcome.seconds < SLOW_SECONDS else lambda: outcome


def row(compare, section, name, program, peers, *array, **options):
    ours = program.side(bw.accelerate(program.function("_numpy")), *array)
    rounds = machine.choose(1, 3)  # Near a ratio of 1, one round on a small machine is mostly noise.
    compare(
        f"NPBench, {section}", name, ours, peers, check=program.check, clock="own", warm=4, rounds=rounds, **options
    )


@pytest.mark.gpu
def bench_from_host(compare, name):
    program = Program(name)
    peers = {"NumPy": once_if_slow(program.side(program.function("_numpy")))}
    row(compare, "from NumPy arrays", name, program, peers, target=0.9, mean_target=8)


@pytest.mark.gpu
def bench_on_device(compare, name):
    cupy, program = pytest.importorskip("cupy"), Program(name)
    if not program.path("_cupy").exists():
        pytest.skip("NPBench has no CuPy version")
    side = program.side(program.function("_cupy"), cupy.array)
    try:
        program.check(side().result)  # CuPy also compiles its kernels.
    except Exception as error:
        pytest.skip(f"NPBench's CuPy version does not give NumPy's results: {error!r}")
    peers = {"CuPy": once_if_slow(side)}
    row(compare, "with data on the device", name, program, peers, cupy.array, target=0.8, mean_target=4)


def bench_on_cpu(compare, name):
    program = Program(name)
    peers = {"NumPy": program.side(program.function("_numpy"))}
    with bw.get_device("cpu"):
        row(compare, "on the CPU target", name, program, peers, target=0.9, mean_target=2.5, on_cpu=True)
