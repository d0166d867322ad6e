"""Run-time `datetime64` and `timedelta64` values, in device Python. NumPy itself chooses the units of each result."""

from __future__ import annotations

import operator
from fractions import Fraction
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.values.abstract import Abstract, Static, Struct, number_type
from bytewarp.tracer.values.describe import StandIn

NAT = np.iinfo(np.int64).min
_DAYS, _MONTHS = np.dtype("M8[D]"), np.dtype("M8[M]")
_SECONDS = {"W": 604800, "D": 86400, "h": 3600, "m": 60, "s": 1}
_LENGTHS = {unit: Fraction(seconds) for unit, seconds in _SECONDS.items()}
_LENGTHS |= {unit: Fraction(1, 1000**power) for power, unit in enumerate("ms us ns ps fs as".split(), 1)}
_LENGTHS |= {"Y": Fraction(146097 * 86400, 400), "M": Fraction(146097 * 86400, 4800)}  # Averages, as in NumPy.


def class_for(dtype: np.dtype[Any]) -> type:
    return Datetime if dtype.kind == "M" else Timedelta


@Primitive
def of_ticks(context: Context, ticks: Abstract, dtype: Static) -> Abstract:
    """Return the time that is this many of the dtype's units."""
    return Struct.of(class_for(dtype.value), {"_ticks": context.call(np.int64, [ticks]), "dtype": dtype})


@Primitive
def _dtype_of(context: Context, value: Abstract) -> Any:
    if (number := number_type(value := context.number(value))) is not None:
        return number.dtype
    if isinstance(value, Struct) and issubclass(value.cls, _Time):
        return value.fields["dtype"]
    if isinstance(value, Static) and isinstance(value.value, (np.datetime64, np.timedelta64)):
        return value.value.dtype
    raise CompileError(f"expected a time or a number, but this is {context.describe(value)}")


@Primitive
def _loop(context: Context, ufunc: Static, left: Static, right: Static) -> Any:
    """Return the dtypes of the operands and of the result."""
    try:
        return ufunc.value.resolve_dtypes((left.value, right.value, None))
    except TypeError:
        raise CompileError(f"np.{ufunc.value.__name__}() does not take {left.value} and {right.value}") from None


@Primitive
def _constant_ticks(context: Context, value: Static, dtype: Static) -> Any:
    try:
        return np.array(value.value, dtype.value).view(np.int64)[()]
    except (TypeError, ValueError) as error:
        raise CompileError(f"{context.describe(value)} cannot become a {dtype.value}: {error}") from None


@Primitive
def _units(context: Context, source: Static, target: Static) -> Any:
    """Return the ratio of two units, and for each whether it counts a calendar's months while the other does not."""
    units = [np.datetime_data(dtype.value) for dtype in (source, target)]
    if source.value.kind != target.value.kind or "generic" in (units[0][0], units[1][0]):
        return 1, 1, False, False
    ratio = _LENGTHS[units[0][0]] * units[0][1] / (_LENGTHS[units[1][0]] * units[1][1])
    old, new = (source.value.kind == "M" and unit in "YM" for unit, _ in units)
    return ratio.numerator, ratio.denominator, old > new, new > old


_is_constant = Primitive(lambda context, value: isinstance(value, Static))


def _days_of(months: Any) -> Any:
    """Count from March of the year 0, so that a leap day ends its year."""
    year, month = divmod(months + 1970 * 12 - 2, 12)
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 - 719468


def _months_of(days: Any) -> Any:
    estimate = days * 4800 // 146097
    return estimate + int(_days_of(estimate + 1) <= days) - int(_days_of(estimate) > days)


def _rescaled(ticks: Any, source: Any, target: Any) -> Any:
    numerator, denominator, from_months, to_months = _units(source, target)
    if from_months:
        return _rescaled(_days_of(_rescaled(ticks, source, _MONTHS)), _DAYS, target)
    if to_months:
        return _rescaled(_months_of(_rescaled(ticks, source, _DAYS)), _MONTHS, target)
    return ticks * numerator // denominator


def ticks_of(value: Any, dtype: Any) -> Any:
    """Return a time, or an integer, as a count of the dtype's units."""
    if isinstance(value, _Time):
        return NAT if value._ticks == NAT else _rescaled(value._ticks, value.dtype, dtype)
    return _constant_ticks(value, dtype) if _is_constant(value) else np.int64(operator.index(value))


def _apply(ufunc: Any, left: Any, right: Any) -> Any:
    first, second, result = _loop(ufunc, _dtype_of(left), _dtype_of(right))
    a = ticks_of(left, first) if first.kind in "mM" else first.type(left)
    b = ticks_of(right, second) if second.kind in "mM" else second.type(right)
    missing = (first.kind in "mM" and a == NAT) or (second.kind in "mM" and b == NAT)
    if result.kind == "b":
        return np.bool_(ufunc is np.not_equal) if missing else ufunc(a, b)
    if result.kind not in "mM":
        return result.type(np.nan if result.kind == "f" else 0) if missing else ufunc(a, b)
    if ufunc is np.fmax or ufunc is np.fmin:
        return of_ticks(b if a == NAT else a if b == NAT else ufunc(a, b), result)
    if first.kind == "f" or second.kind == "f":
        real = a * b if ufunc is np.multiply else a / b
        return of_ticks(NAT if missing or not abs(real) < 2.0**63 else np.int64(real), result)
    if ufunc is np.divide or ufunc is np.floor_divide:  # By an integer, NumPy truncates in both.
        return of_ticks(NAT if missing or b == 0 else (a - np.fmod(a, b)) // b, result)
    return of_ticks(NAT if missing or (ufunc is np.remainder and b == 0) else ufunc(a, b), result)


class _Time(StandIn):
    __slots__ = ()
    _ticks: Any
    dtype: Any

    def astype(self, dtype: Any) -> Any:
        dtype = np.dtype(dtype)
        return of_ticks(ticks_of(self, dtype), dtype) if dtype.kind in "mM" else self._ticks.astype(dtype)

    def view(self, dtype: Any) -> Any:
        return of_ticks(self._ticks, np.dtype(dtype)) if np.dtype(dtype).kind in "mM" else self._ticks.view(dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any) -> Any:
        if method != "__call__":
            return NotImplemented
        if len(operands) == 2:
            return _apply(ufunc, *operands)
        if ufunc is np.isnat or ufunc is np.isnan or ufunc is np.isfinite:
            return (self._ticks == NAT) ^ (ufunc is np.isfinite)
        if self.dtype.kind == "m" and (ufunc is np.negative or ufunc is np.positive or ufunc is np.absolute):
            return of_ticks(ufunc(self._ticks), self.dtype)  # NaT wraps to itself.
        return NotImplemented

    def __bool__(self) -> bool:
        return bool(self._ticks)


def _define_operators() -> None:
    arithmetic = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide}
    arithmetic |= {"floordiv": np.floor_divide, "mod": np.remainder}
    comparisons = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
    comparisons |= {"gt": np.greater, "ge": np.greater_equal}
    for name, ufunc in (arithmetic | comparisons).items():
        setattr(_Time, f"__{name}__", lambda self, other, ufunc=ufunc: _apply(ufunc, self, other))
        if name in arithmetic:
            setattr(_Time, f"__r{name}__", lambda self, other, ufunc=ufunc: _apply(ufunc, other, self))
    for name, unary in {"neg": np.negative, "pos": np.positive, "abs": np.absolute}.items():
        setattr(_Time, f"__{name}__", lambda self, ufunc=unary: self.__array_ufunc__(ufunc, "__call__", self))


_define_operators()


class Datetime(_Time, np.datetime64):  # type: ignore[misc]
    pass


class Timedelta(_Time, np.timedelta64):  # type: ignore[misc]
    pass


def construct(kind: str, value: Any, unit: str | None = None) -> Any:
    """Call `np.datetime64`, for the kind "M", or `np.timedelta64`."""
    dtype = _constructed_dtype(kind, value, unit)
    return of_ticks(ticks_of(value, dtype), dtype)


@Primitive
def _constructed_dtype(context: Context, kind: Static, value: Abstract, unit: Abstract) -> Any:
    name = context.static(unit, "the unit")
    try:
        if name is None and isinstance(value, Static):
            return np.array(value.value, f"{kind.value}8").dtype
        if name is None and isinstance(value, Struct):
            return value.fields["dtype"]
        return np.dtype(f"{kind.value}8" if name is None else f"{kind.value}8[{name}]")
    except (TypeError, ValueError, KeyError) as error:
        raise CompileError(f"this is no time: {error}") from None
