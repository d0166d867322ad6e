"""`bytewarp.accelerate` on the unmodified NumPy programs of NPBench, from the user's own checkout of spcl/npbench.

BENCH_NPBENCH names the checkout, and BENCH_NPBENCH_PRESET the sizes, which are "M" by default. The peers are the same
programs on NumPy, and NPBench's CuPy versions. The times are the host's, from the call until the device is idle. On a
GPU, a peer is first run at the smallest sizes. If a call then takes over a second, or a later one over 0.1 s, the peer
is timed by that call alone: some CuPy versions take many seconds.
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
SLOW_SECONDS = 1, 0.1
SHARED_BYTES = 1 << 26
BOUND_FACTOR, BOUND_SECONDS = 1.2, 0.02
"""No call should take longer than this multiple of the plain one's time, and these seconds, apart from compiling."""
NAMES = sorted(path.stem for path in Path(CHECKOUT, "bench_info").glob("*.json")) if CHECKOUT else []
if CHECKOUT and not NAMES:
    raise pytest.UsageError(f"{CHECKOUT} is not a checkout of NPBench: it has no bench_info/*.json")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def wait_for_other_threads():
    """BLAS's threads spin for about 0.1 s after a product, on the cores that the next side needs."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.005:
            break


class Program:
    """One program, with its inputs and NumPy's results."""

    def __init__(self, name, preset):
        self.name, self._shared, self._latest = name, {}, None
        self.info = info = json.loads(Path(CHECKOUT, "bench_info", f"{name}.json").read_text())["benchmark"]
        self.inputs = dict(info["parameters"][preset])
        if init := info.get("init"):
            np.random.seed(0)
            made = self.function("", init["func_name"])(*[self.inputs[key] for key in init["input_args"]])
            self.inputs.update(zip(init["output_args"], made if len(init["output_args"]) > 1 else [made], strict=True))

    @functools.cached_property
    def numpy(self):
        return self.timed(self.function("_numpy"))

    def path(self, suffix):
        return Path(
            CHECKOUT, "npbench/benchmarks", self.info["relative_path"], f"{self.info['module_name']}{suffix}.py"
        )

    def function(self, suffix, name=None):
        path, namespace = self.path(suffix), {"__name__": f"npbench{suffix}"}
        exec(compile(path.read_text(), path, "exec"), namespace)
        return namespace[name or self.info["func_name"]]

    @functools.cached_property
    def constants(self):
        """The large arrays that NumPy's run leaves as they are. Fresh copies would only add noise, and take long."""
        arrays = [key for key in self.info["input_args"] if key in self.info["array_args"]]
        after = dict(zip(arrays[::-1], self.numpy.result[::-1], strict=False))
        large = [key for key in arrays if self.inputs[key].nbytes >= SHARED_BYTES]
        return {key for key in large if np.array_equal(self.inputs[key], after[key])}

    def timed(self, function, array=copy.copy, shared=()):
        """Call a function on new copies of the inputs. Its result is all that it returns, and its array arguments."""
        names, arrays = self.info["input_args"], self.info["array_args"]
        copies = {key: array if key in arrays else copy.copy for key in names}
        given = {key: shared[key] if key in shared else copies[key](self.inputs[key]) for key in names}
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
            if np.array_equal(expected, found):
                continue
            if not np.allclose(expected, found, self.info.get("rtol", 1e-5), self.info.get("atol", 1e-8), True):
                assert np.linalg.norm(expected - found) < self.info.get("norm_error", 1e-5) * np.linalg.norm(expected)

    def side(self, function, array=copy.copy):
        """Return a side. As in NPBench's own harness, each call that it times follows one of the same function."""
        if array not in self._shared:
            self._shared[array] = {key: array(self.inputs[key]) for key in self.constants}
        call = functools.partial(self.timed, function, array, self._shared[array])

        def side():
            if self._latest is not side:
                self._latest = side
                wait_for_other_threads()
                call()
            return call()

        return side


@pytest.fixture(scope="module", params=NAMES)
def programs(request):
    """One program at the smallest sizes, and at those that are timed."""
    return Program(request.param, "S"), Program(request.param, PRESET)


def once_if_slow(side, first):
    """Return a side whose first call gave `first`, or else one that repeats a slow outcome."""
    outcome = first if first.seconds > SLOW_SECONDS[0] else side()
    return side if outcome.seconds < SLOW_SECONDS[1] else lambda: outcome


def row(compare, section, program, peers, *array, **options):
    ours = program.side(bw.accelerate(program.function("_numpy")), *array)
    compare(
        f"NPBench, {section}",
        program.name,
        ours,
        peers,
        check=program.check,
        clock="own",
        warm=4,
        rounds=3,
        **options,
    )


@pytest.mark.gpu
def bench_from_host(compare, programs):
    small, program = programs
    small.timed(small.function("_numpy"))
    peers = (
        {} if compare.check_only else {"NumPy": once_if_slow(program.side(program.function("_numpy")), program.numpy)}
    )
    row(compare, "from NumPy arrays", program, peers, target=0.9, mean_target=8)


def bench_first_call(compare, programs):
    """Each timed call is the first of a new copy of the function, whose kernels an earlier copy has compiled."""
    _, program = programs
    plain = once_if_slow(program.side(program.function("_numpy")), program.numpy)

    def bound():
        seconds, result = plain()
        return Timed(BOUND_FACTOR * seconds + BOUND_SECONDS, result)

    def first_call():
        wait_for_other_threads()
        return program.timed(bw.accelerate(program.function("_numpy")))

    options = {"check": program.check, "clock": "own", "warm": 1, "rounds": 2, "target": 1, "on_cpu": True}
    compare("NPBench, first calls", program.name, first_call, {"the bound": bound}, **options)


@pytest.mark.gpu
def bench_on_device(compare, programs):
    cupy, (small, program) = pytest.importorskip("cupy"), programs
    if not program.path("_cupy").exists():
        pytest.skip("NPBench has no CuPy version")
    function = program.function("_cupy")
    try:
        small.timed(function, cupy.array)  # CuPy compiles its kernels.
        first = program.numpy if compare.check_only else program.timed(function, cupy.array)
        program.check(first.result)
    except Exception as error:
        pytest.skip(f"NPBench's CuPy version does not give NumPy's results: {error!r}")
    peers = {} if compare.check_only else {"CuPy": once_if_slow(program.side(function, cupy.array), first)}
    row(compare, "with data on the device", program, peers, cupy.array, target=0.8, mean_target=4)


def bench_on_cpu(compare, programs):
    _, program = programs
    peers = {"NumPy": program.side(program.function("_numpy"))}
    with bw.get_device("cpu"):
        row(compare, "on the CPU target", program, peers, target=0.9, mean_target=2.5, on_cpu=True)
