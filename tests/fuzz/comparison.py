"""Runs a random program under CPython and as a kernel, and compares the results bit for bit."""

import contextlib
import re
import warnings

import numpy as np

import bytewarp as bw
from bytewarp.lowering.passes import fuse_multiply_add
from tests.fuzz.generator import OUTPUTS
from tests.fuzz.operators import INTEGERS, MODULES, Guards, Undefined, render
from tests.fuzz.structures import CLASSES

THREADS = 48
SINGLE_LAUNCHES = 6
"""Of the threads that must raise, and of those that may, this many are launched, each alone."""
KERNEL = """

def kernel(active, *arguments):
    i = bw.global_id()
    if active[i]:
        row(i, *arguments)
"""


def source(program, checked=False):
    return render(program.text, checked) + KERNEL


def define(text, **names):
    namespace = MODULES | CLASSES | {"bw": bw} | names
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


class WrongValue(AssertionError):
    """The kernel wrote another number than Python did."""


def compare(program, seed, **options):
    """Fail unless the kernel does what the function does. Return how many threads had results to compare.

    The default passes fuse the step of a running sum, which only a loop has. Such a program may agree without that.
    """
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            return _compare(program, np.random.default_rng(seed), options)
        except WrongValue:
            if "passes" in options or not re.search(r"\b(for|while)\b", program.text):
                raise
        unfused = [each for each in bw.DEFAULT_PASSES if each is not fuse_multiply_add]
        return _compare(program, np.random.default_rng(seed), options | {"passes": unfused})


def _compare(program, random, options):
    n = int(random.choice([3, -5, 64, 2**31 - 1, -(2**33), 3037000500]))
    inputs = (n, float(random.choice([0.3, -1.75, 1e20])), *(values(dtype, random) for dtype in program.dtypes))
    expected, must_answer, may_raise, must_raise = _run_in_python(program, inputs)
    if not (must_answer or may_raise or must_raise):
        return 0
    kernel = bw.kernel(define(source(program), local=bw.local)["kernel"], **options)

    def check(threads):
        active, actual = np.isin(np.arange(THREADS), threads), blank_outputs(program)
        kernel[THREADS // 4, 4](active, *inputs, *actual)
        for name, ours, theirs in zip(OUTPUTS, actual, expected, strict=True):
            # Only a NaN's sign and payload are free.
            wrong = (ours.view(np.uint64) != theirs.view(np.uint64)) & ~(np.isnan(ours) & np.isnan(theirs))
            for i, column in np.argwhere(wrong & active[:, None])[:1]:
                found = f"{name}[{i}, {column}] is {ours[i, column]!r}, not {theirs[i, column]!r}"
                raise WrongValue(f"{found}, for {_read_by(i, inputs)}")

    try:
        check(must_answer)
    except bw.CompileError as error:
        # A constant that does not fit is refused even on a path that these inputs do not take.
        if re.search(r"does not fit|cannot convert float|too large for a float", error.cause):
            return 0
        raise
    for i in may_raise[:SINGLE_LAUNCHES]:
        with contextlib.suppress(bw.KernelError):
            check([i])
    for i in must_raise[:SINGLE_LAUNCHES]:
        try:
            kernel[THREADS // 4, 4](np.arange(THREADS) == i, *inputs, *blank_outputs(program))
        except bw.KernelError:
            continue
        raise AssertionError(f"thread {i} does not raise, for {_read_by(i, inputs)}")
    return len(must_answer) + len(may_raise[:SINGLE_LAUNCHES]) + len(must_raise[:SINGLE_LAUNCHES])


def _run_in_python(program, inputs):
    """Return the outputs, and the threads for which a kernel must answer, may raise instead, and must raise."""
    guards = Guards()
    row = define(source(program, checked=True), local=np.empty, **guards.namespace())["row"]
    expected, must_answer, may_raise, must_raise = blank_outputs(program), [], [], []
    for i in range(THREADS):
        guards.may_raise = False
        try:
            row(i, *inputs, *expected)
        except Undefined:
            continue
        except (OverflowError, ZeroDivisionError, ValueError):
            must_raise.append(i)
        else:
            (may_raise if guards.may_raise else must_answer).append(i)
    return expected, must_answer, may_raise, must_raise


def _read_by(i, inputs):
    return [*inputs[:2], *((array[i], array[-1 - i]) for array in inputs[2:])]
