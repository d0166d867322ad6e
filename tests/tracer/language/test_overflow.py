"""A Python int never wraps in silence, and a store fails where NumPy's does."""

import itertools
import math
import operator
import sys
import warnings

import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import agrees, fails, launch, same

LEAST, MOST = -(2**63), 2**63 - 1
EDGES = [0, 1, -1, 2, -2, 3, 62, 63, 64, 3_037_000_500, -(2**32), 2**62, MOST, LEAST]
PIPELINES = pytest.mark.parametrize("options", [{}, {"passes": []}], ids=["default", "bare"])


def outcome(kernel, *arguments):
    """Return what a kernel writes to its first argument, or None if a number does not fit."""
    try:
        kernel[1, 1](*arguments)
        bw.synchronize()
    except bw.KernelError as error:
        assert "does not fit" in error.cause
        return None
    return arguments[0].tolist()


def applying(function, **options):
    count = function.__code__.co_argcount

    @bw.kernel(**options)
    def apply(out, x):
        out[0] = function(*[int(x[place]) for place in range(count)])

    return lambda *numbers: (outcome(apply, np.zeros(1, np.int64), np.array(numbers)) or [None])[0]


OPERATIONS = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "negate": lambda a, b: -a,
    "abs": lambda a, b: abs(a),
    "floor divide": lambda a, b: a // (b or 1),
    "modulo": lambda a, b: a % (b or 1),
    "shift": lambda a, b: a << (b & 127),
    "shift by a constant": lambda a, b: a << 62,
    "power": lambda a, b: a ** (b & 127),
    "cube": lambda a, b: a**3,
    "bit length": lambda a, b: a.bit_length() + b.bit_count(),
    "sum": lambda a, b: sum((a, b)),
    "product": lambda a, b: math.prod((a, b)),
    "masked at run time": lambda a, b: (a * 5 + 1) & b,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_result_fails_only_if_it_does_not_fit(name):
    function = OPERATIONS[name]
    run = applying(function)
    for a, b in itertools.product(EDGES, EDGES):
        expected = function(a, b)
        assert run(a, b) == (expected if LEAST <= expected <= MOST else None), (a, b)


@PIPELINES
def test_the_error_names_the_line_and_the_way_out(options):
    def f(out, a, b, m):
        out[0] = a**b % m

    with pytest.raises(bw.KernelError, match=r"(?s)OverflowError.*np\.uint64, or mask") as caught:
        launch(f, np.zeros(1), 13, 21, 997, **options)
    assert "a**b % m" in str(caught.value)


def test_an_extent_can_overflow():
    def f(out, x):
        n = len(x)
        out[0] = 12 / (n**3 - n)

    same(f, np.zeros(1), np.zeros(200_000, np.int8))
    fails(f, np.zeros(1), np.zeros(3_000_000, np.int8), match="OverflowError")


@pytest.mark.parametrize(
    "function",
    [
        lambda n: math.factorial(n),
        lambda n: math.comb(3 * n, n + 14),
        lambda n: math.perm(n, 20),
        lambda n: math.lcm(2**40 + n, 2**40 + n + 1),
        lambda n: len(range(LEAST + n, MOST)),
        lambda n: divmod(LEAST + n - 25, 24 - n)[0],
        lambda n: next(itertools.islice(itertools.count(MOST - n, 20), 2, None)),
        lambda n: sum(k % 3 for k, _ in enumerate(range(n), MOST - 3)),
        lambda n: sum(1 for _ in range(n, 2**64, 2**62)),
        lambda n: int(n**15 < 2**64),
        lambda n: round(1e18 * n),
        lambda n: math.floor(-1e18 * n),
        lambda n: math.ceil(n * math.nan),
        lambda n: int(np.uint64(n) << 59),
    ],
)
def test_library_functions_do_not_wrap(function):
    assert applying(function)(25) is None


def mix(h, c):
    return (h << 5) + h * 0x100000001B3 ^ c


def hashes(x, seed, mask):
    masked = late = modular = by_argument = seed
    for byte in x:
        masked = mix(masked, int(byte)) & 0x7FFF_FFFF_FFFF_FFFF
        late = mix(late, int(byte)) if byte & 1 else -late * 31
        modular = (modular * 6364136223846793005 + 1442695040888963407) % 2**32
        by_argument = by_argument * 1_000_003 + 1 if byte & 2 else by_argument
    middle = (seed * 0x5851F42D4C957F2D >> 20) & 0xFFFF
    return masked, late & 0xFFFFFFFF, modular, by_argument & mask, middle, seed**77 % 1024, (seed << mask % 99) & 0xFF


@PIPELINES
def test_low_bits_need_no_check(options):
    def f(out, *arguments):
        out[:] = hashes(*arguments)

    arguments, out = (np.arange(40, dtype=np.uint8), 2**61 + 12345, 2**40 - 1), np.zeros(7, np.int64)
    launch(f, out, *arguments, **options)
    assert tuple(out) == hashes(*arguments)


WORD = 2**64 - 1


def splitmix(z):
    z = (z + 0x9E3779B97F4A7C15) & WORD
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & WORD
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) % 2**64
    return z ^ (z >> 31)


def wide_hashes(x, seed):
    fnv, state = 0xCBF29CE484222325, seed & WORD
    for byte in x:
        fnv = (fnv * 0x100000001B3 & WORD) ^ int(byte)
        state = (state ^ state << 13) & WORD
        state ^= state >> 7
    z = splitmix(seed)
    parts = z >> 1, z % 1000, z % len(x), z // 3, z & ~7, z >> len(x), z.bit_length(), int(z), -z & WORD
    others = z > 2**63, z < seed, z > 1e19, int((z >> 11) * 2.0**-53 * 1e6), int(float(z) / 4), max(z, 5)
    return fnv, state, z, *parts, *others, (seed * 0x9E3779B97F4A7C15 >> 8) & 0xFFFF, int(np.uint64(z)) & 0xFF


@pytest.mark.parametrize("options", [{}, {"passes": []}, {"boundscheck": False}])
def test_a_mask_may_have_64_bits(options):
    @bw.kernel(**options)
    def f(out, *arguments):
        out[:] = wide_hashes(*arguments)

    for seed, length in [(-1, 1), (-2, 9), (-(2**62), 70), (-77, 3)]:
        arguments = np.arange(length, dtype=np.uint8), seed
        expected = list(wide_hashes(*arguments))
        assert outcome(f, np.zeros(len(expected), np.uint64), *arguments) == expected


def test_what_a_64_bit_mask_leaves_is_checked():
    for function in (lambda a: a & WORD, lambda a: (a & WORD) + 1 > 0, lambda a: (a & WORD) ^ a < 0):
        assert applying(function)(-5) is None
    assert applying(lambda a: (a & WORD) - 9)(5) == -4


def test_high_bits_are_checked_although_masked():
    assert applying(lambda a: (a * a >> 40) & 0xFFFFFFFF)(2**40) is None
    assert applying(lambda a: (a * a) & -8)(2**40) is None
    assert applying(lambda a: np.int64(a * a) & 0xFF)(2**40) is None
    assert applying(lambda a: min(a * a, 9) & 0xFF)(2**40) is None


def test_numpy_integers_wrap_and_checks_can_be_removed():
    agrees(lambda a: (np.int64(a) * a, np.uint64(a) ** 3, -np.int64(LEAST) + a), 2**40 + 1)
    assert applying(lambda a: a * a, boundscheck=False)(2**40 + 1) == 2**41 + 1


def test_index_arithmetic_has_no_overflow_checks():
    @bw.kernel
    def f(x, m, n):
        count = 0
        for i in range(bw.block_idx.x * bw.block_dim.x + bw.thread_idx.x, m, bw.global_size()):
            for j in range(n - 1, -1, -2):
                x[i * n + j] += 1
                count += 1
        k = bw.global_id()
        while k < len(x):
            x[k] = count
            k += bw.grid_dim.x * bw.block_dim.x

    mir = f.compile(np.zeros(9), 3, 3, arch="sm_90").mir
    assert "= fits " not in mir and "saturates=" not in mir


@pytest.mark.parametrize("options", [{}, {"passes": []}, {"boundscheck": False}])
def test_a_range_may_step_past_64_bits(options):
    def walk(out, bounds):
        for item in range(bounds[0], bounds[1], bounds[2]):
            out[0], out[1] = out[0] + 1, item
        for item in range(1, len(out), sys.maxsize):
            out[item] += 1
        for item in range(-2, LEAST, -(2**62)):
            out[2] = item

    kernel = bw.kernel(**options)(walk)
    for bounds in [(1, 5, MOST), (MOST - 5, MOST, 2), (LEAST + 5, LEAST, -3), (-1, -9, LEAST), (LEAST, MOST, 2**62)]:
        expected = np.zeros(3, np.int64)
        walk(expected, np.array(bounds))
        assert outcome(kernel, np.zeros(3, np.int64), np.array(bounds)) == expected.tolist()


def test_a_slice_may_have_a_huge_step():
    def f(out, x, step):
        out[:1] = x[1::step, 0]
        out[1:2] = x[:: -sys.maxsize, 1]
        out[2] = len(x[sys.maxsize : LEAST : -step]) + bw.local((3, 4), np.int8)[::MOST].size

    out = np.zeros(3)
    launch(f, out, np.arange(12.0).reshape(3, 4), MOST)
    assert out.tolist() == [4, 9, 5]


def numpys(function, out, *arguments):
    try:
        with warnings.catch_warnings(action="error"):
            function(out, *arguments)
    except (OverflowError, ValueError, RuntimeWarning):
        return None
    return out.tolist()


@pytest.mark.parametrize("target", [np.int8, np.uint8, np.int32, np.int64])
@pytest.mark.parametrize("source", [np.int64, np.uint64, np.float32, np.float64, float])
def test_a_store_fails_where_numpys_does(source, target):
    def store(out, x):
        out[0] = source(x[0])

    if source in (np.int64, np.uint64):
        values = np.array([0, 127, 128, 256, -1, -128, -129, 2**31, 2**40, MOST, LEAST]).astype(source)
    else:
        values = [-0.9, -1, 127.9, 128, 255.5, 300.5, -128.9, -129, 2**31 - 0.5, -(2**31) - 0.5, 2.0**63, -(2.0**63)]
        values = np.array([*values, math.inf, math.nan], source)
    kernel = bw.kernel(store)
    for x in values[:, None]:
        assert outcome(kernel, np.zeros(1, target), x) == numpys(store, np.zeros(1, target), x), x


@pytest.mark.parametrize(
    "write",
    [
        lambda out, x: out["a"].fill(x[0]),
        lambda out, x: operator.setitem(out["a"], slice(None), x[0]),
        lambda out, x: operator.setitem(out["a"], slice(None), (x[0], 1)),
        lambda out, x: operator.setitem(out["a"], slice(None), x),
        lambda out, x: operator.setitem(out["a"], 0, x[0, ...]),
        lambda out, x: operator.setitem(out["a"], 0, np.int32(x[0])),
        lambda out, x: operator.setitem(out[0], "a", x[0]),
        lambda out, x: operator.setitem(out, 0, (x[0], 1)),
        lambda out, x: operator.iadd(out["a"], x[0]),
    ],
)
def test_each_way_to_write_follows_numpy(write):
    def f(out, x):
        write(out, x)

    dtype, x = np.dtype([("a", np.int32), ("b", np.int32)]), np.full(2, 2**40 + 5)
    assert outcome(bw.kernel(f), np.zeros(2, dtype), x) == numpys(f, np.zeros(2, dtype), x)
