"""Runs a random program under CPython and as a kernel, and compares the results bit for bit."""

import re
import warnings

import numpy as np
import pytest

import bytewarp as bw
from tests.fuzz.generator import OUTPUTS
from tests.fuzz.operators import GUARDS, INTEGERS, MODULES, Undefined, render
from tests.fuzz.structures import CLASSES

THREADS = 48
KERNEL = """

def kernel(active, *arguments):
    i = bw.global_id()
    if active[i]:
        row(i, *arguments)
"""


def source(program, checked=False):
    return render(program.text, checked) + KERNEL


def define(text, local):
    namespace = MODULES | GUARDS | CLASSES | {"bw": bw, "local": local}
    exec(compile(text, "<random program>", "exec"), namespace)
    return namespace


def values(dtype, random):
    """Mix small numbers, the edges of the type and arbitrary bits."""
    size = np.dtype(dtype).itemsize
    if dtype is np.bool_:
        return random.integers(0, 2, THREADS).astype(dtype)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        small = random.integers(-9 if limits.min else 0, 10, THREADS).astype(dtype)
        edges = np.array([0, 1, limits.min, limits.min + 1, limits.max, limits.max - 1, limits.max // 2 + 1], dtype)
    else:
        small = (random.normal(size=THREADS) * 10.0 ** random.integers(0, 3, THREADS)).astype(dtype)
        edges = np.array([0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.0, np.inf, -np.inf, np.nan]).astype(dtype)
    bits = np.frombuffer(random.bytes(THREADS * size), dtype)
    return np.stack([small, small, random.choice(edges, THREADS), bits])[random.integers(0, 4, THREADS), range(THREADS)]


def blank_outputs(program):
    return [np.full((THREADS, program.columns), 77, dtype) for dtype in OUTPUTS.values()]


def compare(program, seed, compile_kernel):
    """Fail unless the kernel does what the function does. Return how many threads had results to compare."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return _compare(program, np.random.default_rng(seed), compile_kernel)


def _compare(program, random, compile_kernel):
    scalars = int(random.choice([3, -5, 64, 2**31 - 1, -(2**33)])), float(random.choice([0.3, -1.75, 1e20]))
    inputs = (*scalars, *(values(dtype, random) for dtype in program.dtypes))
    plain, checked = define(source(program), np.empty), define(source(program, checked=True), np.empty)
    expected, scratch, actual = (blank_outputs(program) for _ in range(3))
    active, failing = np.zeros(THREADS, np.bool_), []
    for i in range(THREADS):
        try:
            checked["row"](i, *inputs, *scratch)
        except Undefined:
            continue
        except (OverflowError, ZeroDivisionError, ValueError):
            failing.append(i)
        else:
            plain["row"](i, *inputs, *expected)
            active[i] = True

    if not active.any():
        return 0
    launch = compile_kernel(define(source(program), bw.local)["kernel"])[1, THREADS]
    try:
        launch(active, *inputs, *actual)
    except bw.CompileError as error:
        # A constant that does not fit is refused even on a path that these inputs do not take.
        if re.search(r"\S+ does not fit u?int\d+|cannot convert float", error.cause):
            return 0
        raise
    for name, ours, theirs in zip(OUTPUTS, actual, expected, strict=True):
        # Only a NaN's sign and payload are free.
        wrong = (ours.view(np.uint64) != theirs.view(np.uint64)) & ~(np.isnan(ours) & np.isnan(theirs))
        for i, column in np.argwhere(wrong)[:1]:
            read = [*scalars, *((array[i], array[-1 - i]) for array in inputs[2:])]
            raise AssertionError(f"{name}[{i}, {column}] is {ours[i, column]!r}, not {theirs[i, column]!r}, for {read}")
    if failing:
        with pytest.raises(bw.KernelError):
            launch(np.arange(THREADS) == failing[0], *inputs, *scratch)
    return int(active.sum())
