"""Where numbers of different types meet in one variable, the value and type on the path taken are what count."""

import math
import operator
import re
from dataclasses import dataclass

import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import fails, launch, refused, same

IMAGE = np.array([250, 0, 7], np.uint8)
REALS = np.array([0.3, -1.5, 2.25], np.float32)


def on_both_paths(function, *arguments, dtype=float):
    """Check `function(flag, *arguments)`, which returns a tuple of numbers, with a run-time flag of each value."""
    with np.errstate(all="ignore"):
        count = len(function(True, *arguments))

    def collect(out, flags, *values):
        for row in range(2):
            for column, value in enumerate(function(bool(flags[row]), *values)):
                out[row, column] = value

    same(collect, np.zeros((2, count), dtype), np.array([True, False]), *arguments)


def test_a_python_int_is_not_narrowed():
    def function(c, image, n):
        v, w = image[1] if c else 0, image[0] if c else n
        clamped = max(min(image[0], 200 + 55 * c), 10)
        return v - 1, min(image[0], 200) * 2, w + w, clamped * 2, (image[1] or 200) * 2, (c and image[0]) + 10, -v, ~v

    on_both_paths(function, IMAGE, 1000)


def test_a_python_float_is_not_narrowed():
    def function(c, x, s):
        v, w = x[0] if c else 0.3, x[0] if c else s
        return x[0] if c else 1e300, v, w, v * 3, w / 7, v + w, v * x[2], float(v), np.float16(w), np.sqrt(v), v == 0.3

    on_both_paths(function, REALS, 0.1)


def test_bools_and_ints_keep_their_class():
    def function(c, x):
        a = b = True
        if c:
            a = x[0] > 0
        v, half = False if c else 3, 1 if c else 2.5
        return a + b, v is False, half // 2, type(half) is int, isinstance(half, float), type(half)(7.5), half**60 % 7

    on_both_paths(function, REALS)


def test_numpy_types_keep_their_own_arithmetic():
    def function(c, x, wide, signed, unsigned):
        v, n = x[0] if c else wide[0], signed[0] if c else unsigned[0]
        z = x[0] if c else 0.1j
        return v * 0.1, v.itemsize, v.dtype == np.float32, n // 2, n < 0, (z * 3).imag, z.real * 3, round(v, 1)

    on_both_paths(function, REALS, np.array([0.3]), np.array([-5]), np.array([2**63 + 1], np.uint64))


@dataclass(frozen=True)
class Holder:
    value: object

    def __add__(self, other):
        return self.value + other


@pytest.mark.filterwarnings("ignore::bytewarp.PrecisionWarning")
def test_every_kind_of_join():
    def either(c, value):
        if c:
            return value
        return 200

    def function(c, image):
        total, last, items = 200, None, [200, 200]
        for j in range(int(c)):
            total += image[j]
            last = image[j] if j else 200
        items[int(c)] = image[0]
        match total:
            case int():
                is_python = True
            case _:
                is_python = False
        values = total, last or image[0], items[0], (200, image[0])[int(c)], {0: 200, 1: image[0]}[int(c)]
        more = either(c, image[0]), Holder(total).value, Holder(200) + total, sum(image[: int(c)], 200)
        ordered = sorted([image[0], 200 + 55 * c])[0], max((image[0], 200 + 55 * c), key=abs)
        return is_python, *[value * 2 for value in (*values, *more, *ordered)]

    on_both_paths(function, IMAGE)


def test_the_library_keeps_the_types_of_items():
    def function(c, image, x):
        v, w = image[0] if c else 200, x[0] if c else 0.3
        return math.prod((v, 2)), sum([v, v]), math.fsum((w, 1)), (w, 1) == (0.3, 1), w in [x[1], 0.3], w.conjugate()

    on_both_paths(function, IMAGE, REALS)


def test_constants_that_grow_in_a_loop():
    def function(c, x):
        total = 0.0
        for j in range(20):
            total += x[0] if c and j == 15 else 0.1
        return (total,)

    on_both_paths(function, REALS)


def test_a_loop_of_known_length_may_leave_the_initial_value():
    def function(c, image):
        broken = skipped = zipped = 200
        for j in range(3):
            if c:
                break
            broken = image[j]
        for j in range(3):
            if not c:
                skipped = image[j]
        for item, _ in zip(image[: int(c)], range(3), strict=False):
            zipped = item
        return broken * 2, skipped * 2, zipped * 2

    on_both_paths(function, IMAGE)


def test_an_operation_that_one_type_lacks_fails_only_on_its_path():
    def kernel(out, c, x):
        v = 1 if c else x[0]
        out[v] = v & 3

    same(kernel, np.zeros(2), True, REALS)
    fails(kernel, np.zeros(2), False, REALS, match="`&` cannot be applied to float32 and int")

    def never(out, c, x):
        out[0] = (1.0 if c else x[0]) & 3

    refused(never, np.zeros(2), True, REALS, match="`&` cannot be applied")


def test_printing(capsys):
    def kernel(c, x):
        v = 1 if c else x[2]
        print(v, f"{v:5}", [False if c else 3])

    for c in (True, False):
        launch(kernel, c, REALS)
    assert capsys.readouterr().out == "1     1 [False]\n2.25  2.25 [3]\n"


def test_a_function_chosen_at_run_time():
    def push(items, value):
        items[0] += value

    def pull(items, value):
        items[1] -= value

    def function(c, x):
        f, items = min if c else max, [1, 2]
        (push if c else pull)(items, 5)
        return f(x[0], x[1]), f is min, (operator.add, operator.mul)[int(c)](x[1], 2), *items

    on_both_paths(function, REALS)


def test_a_chosen_function_cannot_hide_a_barrier():
    def kernel(x):
        f = bw.block.sum if x[0] > 0 else abs
        x[1] = f(x[0])

    refused(kernel, REALS.copy(), match="cannot hold a barrier")


@pytest.mark.parametrize("padding", [0.0, 0.1, 1e300])
def test_collectives_keep_the_value_of_each_thread(padding):
    @bw.kernel
    def kernel(x, out):
        t = bw.thread_idx.x
        v = x[t] if t % 3 else padding
        out[0, t] = bw.warp.shuffle_xor(v, 1)
        out[1, t] = bw.warp.shuffle_xor((t, v), 1)[1]
        out[2, t] = bw.block.reduce(v, lambda a, b: max(a, b, 0.25))
        out[3, t] = bw.block.sum(v)

    x, out = np.arange(64, dtype=np.float32), np.zeros((4, 64))
    kernel[1, 64](x, out)
    values = np.where(np.arange(64) % 3, np.arange(64.0), padding)
    np.testing.assert_array_equal(out[:2], [values[np.arange(64) ^ 1]] * 2)
    np.testing.assert_array_equal(out[2], values.max())
    np.testing.assert_allclose(out[3], values.sum(), rtol=1e-14)


def rectified_sum(x, out, zero, least):
    total = zero
    for j in range(len(x)):
        total += max(x[j], zero)
    out[0] = bw.block.sum(total)


def online_softmax(x, out, zero, least):
    best, total = least, zero
    for j in range(len(x)):
        peak = max(best, x[j])
        total = total * math.exp(best - peak) + math.exp(x[j] - peak)
        best = peak
    out[0], out[1] = best, total


def padded(x, out, zero, least):
    i = bw.global_id()
    v = x[i] if i < len(x) else zero
    out[i] = math.sqrt(2 * v * v + 1) if v < 5 else math.tanh(v)


def scaled_rows(x, out, zero, least):
    for i in range(len(out)):
        dot = zero
        for j in range(40):
            dot += x[i + j] * x[j]
        out[i] = math.exp(dot / len(x))


def many_accumulators(x, out, zero, least):
    totals = [zero] * 64
    for j in range(len(x)):
        for k in bw.unroll(64):
            totals[k] += x[j] * k
    for k in bw.unroll(64):
        out[k] = totals[k]


@pytest.mark.parametrize("function", [rectified_sum, online_softmax, padded, scaled_rows, many_accumulators])
def test_python_constants_cost_nothing_where_no_use_can_tell(function):
    def instructions(cls):
        zero, least = cls(0), cls(-math.inf)
        ptx = bw.kernel(lambda x, out: function(x, out, zero, least)).compile(REALS, REALS.copy(), arch="sm_90").ptx
        return sorted(re.findall(r"^\s+(?:@\S+\s+)?([a-z][\w.]*)", ptx, re.MULTILINE))

    assert instructions(float) == instructions(np.float32)


def test_a_vectorized_function_returns_the_common_type():
    for function in (lambda x: x if x > 0 else 0, lambda x: 0 if x <= 0 else x, lambda x: max(x, 0.0)):
        np.testing.assert_array_equal(np.asarray(bw.vectorize(function)(REALS)), np.maximum(REALS, 0), strict=True)
