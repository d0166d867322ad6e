"""Conversions between number types, and from abstract values to SSA values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context, NeedsConstant
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Value, zero
from bytewarp.tracer.types import Type
from bytewarp.tracer.values import abstract, merge
from bytewarp.tracer.values.abstract import Abstract, Complex, NumberType, Scalar, Static, from_ssa, number_type
from bytewarp.tracer.values.describe import conflict_error

NEVER, ALWAYS = Constant(types.BOOL, False), Constant(types.BOOL, True)


def working_type(type: Type) -> Type:
    """Return the type in which arithmetic on `type` is done: floats below 32 bits use float32, as in NumPy."""
    return types.F32 if type.is_float and type.bits < 32 else type


def constant(value: Any, type: Type) -> Constant:
    """Convert a Python or NumPy real number as `cast` converts at run time."""
    if type is types.BOOL:
        return Constant(type, bool(value))
    exact = isinstance(value, (int, np.integer, np.bool_))
    if type.is_float:
        with np.errstate(all="ignore"):
            rounded = type.dtype.type(value if exact and isinstance(value, np.generic) else float(value))
            return Constant(type, float(rounded))
    if exact:
        return Constant(type, (int(value) - type.minimum) % (1 << type.bits) + type.minimum)
    return Constant(type, 0 if math.isnan(value) else int(max(min(float(value), type.maximum), type.minimum)))


def cast(context: Context, value: Value, type: Type) -> Value:
    source = value.type
    if source is type:
        return value
    if isinstance(value, Constant) and not (source.is_pointer or type.is_pointer):
        return constant(np.int64(value.value) if source.kind == "signed" else value.value, type)
    narrow = working_type(source) is not source or working_type(type) is not type
    if narrow and types.F32 not in (source, type) and (source, type) != (types.F64, types.F16):
        return cast(context, cast(context, value, types.F32), type)
    if type is types.BOOL:
        return context.compute(ops.NOT_EQUAL, value, zero(source))
    return context.emit(ops.CONVERT, [value], [type])[0]


def negation(context: Context, condition: Value) -> Value:
    if isinstance(condition, Constant):
        return NEVER if condition.value else ALWAYS
    return context.compute(ops.XOR, condition, ALWAYS)


def conjunction(context: Context, left: Value, right: Value) -> Value:
    if isinstance(left, Constant):
        return right if left.value else left
    if isinstance(right, Constant):
        return left if right.value else right
    return context.compute(ops.AND, left, right)


def checks_integers(context: Context) -> bool:
    """Say whether an int that overflows fails. A dialect decides this also for bytewarp's own code that it calls."""
    return context.options.boundscheck and context.options.rules.checks_integers


def require_whole(context: Context, value: Abstract) -> None:
    """Count this as a use of all of a Python int, so that it is checked for overflow even if no operation reads it."""
    if isinstance(value, Scalar) and value.weak and value.type.is_integer and checks_integers(context):
        context.emit(ops.ASSUME, [context.compute(ops.LESS_EQUAL, value.ssa, Constant(value.type, value.type.maximum))])


def with_signedness(context: Context, value: Value, type: Type) -> Value:
    """Convert a Python bool or int to i64 or u64. One that does not fit fails, unless only its low bits are used."""
    fits = value.type in (type, types.BOOL) or (isinstance(value, Constant) and 0 <= value.value <= types.I64.maximum)
    if fits or not checks_integers(context):
        return cast(context, value, type)
    return context.emit(ops.CONVERT, [value], [type], overflow="fail")[0]


def check_fit(context: Context, value: Value, type: Type, name: str = "") -> None:
    """Fail at run time unless an integer, or the whole part of a float, is in the range of `type`."""
    if isinstance(value, Constant) and type.minimum - 1 < value.value < type.maximum + 1:
        return
    fits: Value = ALWAYS
    if value.type.is_float:
        value = cast(context, value, working_type(value.type))
        below = constant(type.minimum - 1, value.type)
        # Where rounding has moved that bound up to the minimum, no float lies between the two.
        fits = context.compute(ops.LESS if below.value < type.minimum else ops.LESS_EQUAL, below, value)
        fits = conjunction(context, fits, context.compute(ops.LESS, value, constant(type.maximum + 1, value.type)))
    else:
        if type.minimum > value.type.minimum:
            fits = context.compute(ops.LESS_EQUAL, Constant(value.type, type.minimum), value)
        if type.maximum < value.type.maximum:
            most = Constant(value.type, type.maximum)
            fits = conjunction(context, fits, context.compute(ops.LESS_EQUAL, value, most))
    what, way_out = ("float", "clamp it first") if value.type.is_float else ("integer", "mask it, or use a wider type")
    message = f"the {what} {{}} does not fit {name or type.dtype_name}: {way_out}"
    context.check(fits, OverflowError, message, value, kind="fit")


def to_real(context: Context, value: Abstract, type: Type | None = None) -> Value:
    """Convert as calling NumPy's `type` does: a Python number must fit an integer type, and a NumPy integer wraps."""
    if isinstance(value, Scalar) and (value.ssa.type is type or type is None):
        return value.ssa
    value = context.number(value)
    number = number_type(value)
    if isinstance(value, Scalar) and number is None and type is not None and (type.is_pointer or type is types.U64):
        return cast(context, value.ssa, type)
    if number is None or number.complex:
        hint = "take its .real or abs()" if number else ""
        raise CompileError(f"expected a real number, but this is {context.describe(value)}", hint)
    type = type or number.type
    if type.is_integer and number.type.is_float and checks_integers(context):
        if not number.weak:
            return _truncated(context, to_real(context, value), type)
        if isinstance(value, Scalar):
            check_fit(context, value.ssa, type)
    if isinstance(value, Static):
        if number.weak and type.is_integer and not type.minimum - 1 < value.value < type.maximum + 1:
            hint = "use a wider type, or mask the value"
            if type is types.I64:
                hint = "a Python int has 64 bits at run time; for unsigned arithmetic, write np.uint64(...)"
            raise CompileError(f"{_shown(value.value)} does not fit {type.dtype_name}", hint)
        try:
            return constant(value.value, type)
        except OverflowError:
            raise CompileError(f"{_shown(value.value)} is too large for a float") from None
    assert isinstance(value, Scalar)
    if number.weak and number.type.is_integer and type.is_integer:
        check_fit(context, value.ssa, type)
    return cast(context, value.ssa, type)


def _truncated(context: Context, value: Value, type: Type) -> Value:
    """NumPy takes its own float to a short integer by way of int32. Beyond that its result depends on the processor."""
    is_numpys = value.type in (types.F16, types.F32, types.F64)  # ml_dtypes' floats convert directly.
    middle = types.I32 if type.bits < 32 and is_numpys else type
    check_fit(context, value, middle, type.dtype_name)
    return cast(context, cast(context, value, middle), type)


def _shown(number: Any) -> str:
    huge = isinstance(number, int) and number.bit_length() > 256
    return f"an integer of {number.bit_length()} bits" if huge else repr(number)


def to_parts(context: Context, value: Abstract, number: NumberType) -> list[Value]:
    """Convert to the one or two SSA values that make up a `number`."""
    if not number.complex:
        return [to_real(context, value, number.type)]
    return [to_real(context, part, number.type) for part in abstract.parts(context.number(value))]


def to_element(context: Context, value: Abstract, number: NumberType) -> list[Value]:
    """Convert as assignment to an array does. It differs from a cast in that a NumPy scalar must fit a signed type."""
    if isinstance(value, abstract.Mixed):  # A call converts each case on its own.
        value = context.call(Primitive(lambda context, case: from_parts(to_element(context, case, number))), [value])
    if number.type.kind == "signed" and isinstance(given := context.plain(value), (Scalar, Static)):
        source = number_type(given)
        if source and not (source.weak or source.complex or source.type is types.BOOL) and checks_integers(context):
            real = to_real(context, given)
            check_fit(context, real, number.type)
            return [cast(context, real, number.type)]
    return to_parts(context, value, number)


def from_parts(parts: Sequence[Value], weak: bool = False) -> Abstract:
    """Return the real or complex number that one or two SSA values make up."""
    if len(parts) == 1:
        return from_ssa(parts[0], weak)
    real, imaginary = parts
    if isinstance(real, Constant) and isinstance(imaginary, Constant):
        value = complex(real.value, imaginary.value)
        return Static(value if weak else NumberType(real.type, False, True).dtype.type(value))
    return Complex(Scalar(part, weak) for part in parts)


def convert(context: Context, value: Abstract, number: NumberType) -> Abstract:
    if number.type.is_integer and not number.weak:
        require_whole(context, value)
    return value if number_type(value) == number else from_parts(to_parts(context, value, number), number.weak)


def to_integer(context: Context, value: Abstract, what: str) -> Abstract:
    """Return `operator.index(value)`: a weak int."""
    value = context.number(value)
    number = number_type(value)
    if number is None and (method := context.special(value, "__index__")) is not None:
        return to_integer(context, context.call(method), what)
    if number is None or not (number.type.is_integer or number.type is types.BOOL):
        hint = "use // or int(...)" if number and number.type.is_float else ""
        raise CompileError(f"{what} must be an integer, but this is {context.describe(value)}", hint)
    if isinstance(value, Static):
        return Static(int(value.value))
    assert isinstance(value, Scalar)
    if number.type is types.U64:
        return Scalar(with_signedness(context, value.ssa, types.I64), True)
    return value if number == abstract.WEAK_INT else Scalar(cast(context, value.ssa, types.I64), True)


def choose(context: Context, condition: Value, if_true: Abstract, if_false: Abstract) -> Abstract:
    """Return one of two values, without a branch."""
    if isinstance(condition, Constant):
        return if_true if condition.value else if_false
    return _select(context, [condition], [if_true, if_false])


def pick(context: Context, index: Abstract, items: Sequence[Abstract]) -> Abstract:
    """Return `items[index]`, for a weak int that is known to be in range."""
    if isinstance(index, Static):
        return items[int(index.value)]
    position = to_real(context, index)
    places = [context.compute(ops.EQUAL, position, Constant(types.I64, place)) for place in range(len(items) - 1)]
    return _select(context, places, items)


def _select(context: Context, conditions: Sequence[Value], values: Sequence[Abstract]) -> Abstract:
    if all(value is values[0] for value in values):
        return values[0]
    if any(value.holds_references for value in values):
        arrays = [value for value in values if isinstance(value, abstract.Array)]
        if len(arrays) == len(values) and len({(array.dtype, array.ndim) for array in arrays}) == 1:
            return merge.select_array(context, conditions, arrays)
        raise NeedsConstant(
            "cannot pick among mutable objects with a run-time value",
            "loop over them, or make them tuples or frozen dataclasses",
        )
    selected = merge.select(context, conditions, values)
    if isinstance(selected, abstract.Conflict):
        raise conflict_error(selected)
    return selected
