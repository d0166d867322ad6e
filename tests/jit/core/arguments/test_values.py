"""Every kind of argument reaches the kernel with its value, and only a new type or constant compiles again."""

import dataclasses
import enum
import functools
import struct
import types
import typing

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw
from bytewarp import Const as Fixed
from tests.jit.support import builds, evaluate


@bw.kernel
def store(out, value):
    out[0] = value


def call_with_three(out, function):
    out[0] = function(3)


@pytest.mark.parametrize(
    "value",
    [
        True,
        -(2**63),
        0.1,
        1.5 - 2j,
        np.True_,
        np.int8(-128),
        np.uint16(65535),
        np.uint64(2**64 - 1),
        np.float16(0.333),
        np.float32(0.1),
        np.float64(-0.0),
        np.complex64(0.1 + 3j),
        np.complex128(0.1 + 3j),
        ml_dtypes.bfloat16(1.75),
    ],
    ids=repr,
)
def test_a_number_keeps_its_bits(value):
    expected = np.asarray(value)
    assert evaluate(store, value, dtype=expected.dtype).tobytes() == expected.tobytes()


def test_parameters_of_mixed_sizes_are_laid_out_alike_on_both_sides():
    @bw.kernel
    def mixed(out, a, b, c, d, e, f):
        out[0] = float(a) + float(b) * 10 + c * 100 + float(d) * 1000 + e.imag * 10000 + float(f) * 100000

    assert evaluate(mixed, np.int8(1), np.float16(2), 3.0, True, np.complex64(5j), np.uint16(6)) == 651321


def test_new_numbers_do_not_compile_but_new_types_do():
    kernel = bw.kernel(store.function)
    assert [evaluate(kernel, value) for value in (0.0, 1.0, -16.0)] == [0, 1, -16]
    assert builds(kernel) == 1
    assert [evaluate(kernel, value) for value in (1, True, np.float32(1), 2.0)] == [1, 1, 1, 2]
    assert builds(kernel) == 4


def test_an_int_may_grow_past_32_bits_between_launches():
    values = [5, -5, 2**31 - 1, 2**31, -(2**31) - 1, 2**63 - 1, 0]
    kernel = bw.kernel(store.function)
    assert [evaluate(kernel, value, dtype=np.int64) for value in values] == values
    assert builds(kernel) == 2


def bare(out, n: bw.Const): ...
def typed(out, n: bw.Const[int]): ...
def quoted(out: "Undefined", n: "bw.Const"): ...  # noqa: F821
def quoted_and_typed(out, n: "bw.Const[tuple[int, ...]] | None"): ...
def renamed(out, n: "Fixed[int]"): ...
def annotated(out, n: typing.Annotated[int, bw.Const]): ...
def unimported(out, n: "bytewarp.Const"): ...  # noqa: F821


@pytest.mark.parametrize("function", [bare, typed, quoted, quoted_and_typed, renamed, annotated, unimported])
def test_const_is_recognised_however_it_is_written(function):
    assert bw.kernel(function)._parameters.constants == {"n"}


def test_constants_differ_by_type_and_bits():
    @bw.kernel
    def kind(out, c: bw.Const):
        out[0] = np.copysign(isinstance(c, bool) + 2 * isinstance(c, float) + 4, c)

    assert [evaluate(kind, c) for c in (1, True, 1.0, 0.0, -0.0, 1, 0.0)] == [4, 5, 6, 6, -6, 4, 6]
    assert builds(kind) == 5


def test_fresh_constants_of_equal_content_share_a_variant():
    @dataclasses.dataclass(frozen=True)
    class Plan:
        size: float
        function: object

    @bw.kernel
    def use(out, plan: bw.Const):
        out[0] = plan.function(plan.size)

    def make(size, k):
        return Plan(size, lambda v: v * k)

    first, twin = make(2.0, 3), make(2.0, 3)
    assert [evaluate(use, plan) for plan in (first, twin, make(2.0, 4), make(2.0, 3))] == [6, 6, 8, 6]
    assert builds(use) == 2
    twin.function.__closure__[0].cell_contents = 5
    first.function.__closure__[0].cell_contents = 7
    assert [evaluate(use, plan) for plan in (twin, make(2.0, 3), first)] == [10, 6, 14]


def test_none_strings_and_dtypes_are_constants():
    @bw.kernel
    def choose(out, mode, dtype, extra):
        value = dtype(2.75) if mode == "cast" else 9
        out[0] = value if extra is None else value + extra

    assert evaluate(choose, "cast", np.int32, None) == 2
    assert evaluate(choose, "cast", np.float32, 1.0) == 3.75
    assert evaluate(choose, "other", np.float32, None) == 9


def test_keywords_and_defaults():
    @bw.kernel
    def combine(out, a, /, b=20, *rest, c=300, **more):
        out[0] = a + b + c + sum(rest) + more.get("d", 0)

    assert evaluate(combine, 1) == 321
    assert evaluate(combine, 1, c=500, b=40) == 541
    assert evaluate(combine, 1, 2, 3, 4, d=1000) == 1310
    combine.function.__defaults__ = (70,)
    assert evaluate(combine, 1) == 371


def test_a_decorator_forwards_const():
    def passing(function):
        @functools.wraps(function)
        def wrapper(*arguments, **keywords):
            function(*arguments, **keywords)

        return wrapper

    @bw.kernel
    @passing
    def count(out, n: bw.Const):
        for _ in bw.unroll(n):
            out[0] += 1

    assert (evaluate(count, 3), evaluate(count, n=4)) == (3, 4)


class Pair(typing.NamedTuple):
    scale: float
    values: np.ndarray


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float
    values: np.ndarray


class Plain:
    def __init__(self, scale, values):
        self.scale, self.values = scale, values
        self.owner, self.notes = self, ["the kernel uses neither"]

    def last(self, factor):
        return self.scale * self.values[-1] * factor


@pytest.mark.parametrize("make", [Pair, Slotted, lambda s, v: types.SimpleNamespace(scale=s, values=v)])
def test_fields_are_parameters(make):
    @bw.kernel
    def last(out, item, nested):
        out[0] = item.scale * item.values[-1] + nested[1][0]

    for scale in (2.0, 3.0):
        assert evaluate(last, make(scale, bw.to_device(np.arange(5.0))), (1, (scale, 0))) == 5 * scale
    assert builds(last) == 1


def test_a_bound_method_sees_its_instance_change():
    kernel, item = bw.kernel(call_with_three), Plain(2.0, np.arange(5.0))
    assert evaluate(kernel, item.last) == 24
    item.scale = 0.5
    assert evaluate(kernel, item.last) == 6
    assert builds(kernel) == 1


def test_a_const_field():
    @dataclasses.dataclass
    class Plan:
        steps: bw.Const[int]
        size: float

    @bw.kernel
    def walk(out, plan):
        for _ in bw.unroll(plan.steps):
            out[0] += plan.size

    assert [evaluate(walk, Plan(*fields)) for fields in ((2, 1.0), (2, 4.0), (3, 4.0))] == [2, 8, 12]
    assert builds(walk) == 2


def test_enum_members_are_parameters():
    class Level(enum.IntEnum):
        LOW = 5
        HIGH = 50

    @bw.kernel
    def level(out, which):
        out[0] = which.value + (which is Level.HIGH)

    assert [evaluate(level, which) for which in Level] == [5, 51]
    assert builds(level) == 1


def test_captured_numbers_and_arrays_are_parameters():
    def make(k, table):
        return lambda v, offset=k: v * k + table[v] + offset

    kernel = bw.kernel(call_with_three)
    for k in (2, -7, 2**40):
        assert evaluate(kernel, make(k, np.arange(4) * k)) == 7 * k
        assert evaluate(kernel, make(k, bw.to_device(np.arange(4) * -k))) == k
    assert builds(kernel) == 1


def test_a_fresh_lambda_is_known_by_its_code():
    kernel = bw.kernel(call_with_three)
    assert [evaluate(kernel, lambda v: v + 1) for _ in range(3)] == [4] * 3
    assert builds(kernel) == 1
    assert evaluate(kernel, lambda v: v + 2) == 5


def test_what_a_closure_cannot_pass_is_a_guarded_constant():
    weights, mask = [1, 2], 2**64 - 1

    def weigh(v):
        return sum(weights) * v + mask % 10

    kernel = bw.kernel(call_with_three)
    assert evaluate(kernel, weigh) == 14
    weights.append(4)
    assert evaluate(kernel, weigh) == 26


def test_partial():
    def affine(a, v, *, b):
        return a * v + b

    kernel = bw.kernel(call_with_three)
    assert [evaluate(kernel, functools.partial(affine, a, b=a / 2)) for a in (2.0, 4.0)] == [7, 14]
    assert builds(kernel) == 1


def test_a_record_is_a_view_as_in_numpy():
    @bw.kernel
    def bump(record):
        record["mass"] += record["id"]

    table = np.array([(1, 0.5), (2, 0.25)], [("id", np.int8), ("mass", np.float64)])
    bump[1, 1](table[1])
    assert table["mass"].tolist() == [0.5, 2.25]


class Descriptor:
    blob_size, blob_alignment = 64, 64

    def __init__(self, array):
        self.array, self.seen = array, []

    def __kernel_blob__(self, address, shape, strides, dtype, target):
        self.seen.append((address, shape, strides, dtype, target))
        return struct.pack("Q56x", address)


def test_a_blob_is_made_from_its_array_on_the_device(target):
    @bw.kernel
    def after_blob(out, flag, blob, value):
        out[0] = value + flag

    array = bw.zeros((2, 3), np.float32)
    blob = Descriptor(array)
    assert evaluate(after_blob, True, blob, 2.5) == 3.5
    assert blob.seen == [(array.pointer, (2, 3), (12, 4), np.float32, target)] * 3


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, 2.0] * 200, "'value' is a list of 400 items"),
        ((1, {}), r"'value\[1\]' is a dict"),
        (2**63, "'value' is 9223372036854775808.*64-bit"),
        (10**5000, "'value' is an int of 16610 bits"),
        (np.zeros(1, "V3"), "'value' has dtype .V3"),
        (np.array([None]), "'value' has dtype object"),
        (np.ma.zeros(3), "'value'.*mask"),
        (object(), "'value' is a.* object"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_wrong_argument_is_refused_by_name(value, message):
    evaluate(store, 1)
    with pytest.raises(bw.LaunchError, match=message):
        store[1, 1](bw.zeros(1, np.float64), value)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((), {}, r"store\(\) missing 1 required positional argument: 'value'"),
        ((1, 2), {}, "takes 2 positional arguments but 3 were given"),
        ((1,), {"value": 2}, "multiple values for argument 'value'"),
        ((1,), {"other": 2}, "unexpected keyword argument 'other'"),
    ],
)
def test_a_wrong_call_is_refused(arguments, keywords, message):
    evaluate(store, 1)
    with pytest.raises(bw.LaunchError, match=message):
        store[1, 1](bw.zeros(1, np.float64), *arguments, **keywords)
