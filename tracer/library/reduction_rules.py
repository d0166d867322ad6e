"""The one description of each of NumPy's reductions, apart from any order of visiting the elements.

`reductions.py` runs them in one thread. Because `combine` is associative and commutative, a block or a grid can run
the same descriptions in any order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bytewarp.tracer import types

DType = np.dtype[Any]


class Reduction(NamedTuple):
    """`dtypes` and `identity` run on the host. The other functions are device Python."""

    name: str
    dtypes: Callable[[DType, DType | None], tuple[DType, DType]]
    """From the array's dtype and the `dtype=` argument: the dtype that elements are cast to, and that of the result."""
    identity: Callable[[DType], Any]
    """From the dtype that elements are cast to: the state of no elements."""
    combine: Callable[[Any, Any], Any]
    """Merges two states. A float state that is merged by `np.add` needs an order that keeps it accurate."""
    element: Callable[[Any, int], Any] = lambda value, position: value
    """The state of one element, given its position in C order among those that are reduced."""
    finish: Callable[[Any, Any], Any] = lambda state, count: state
    """The result, before its cast, from the last state and the number of elements less `ddof`."""
    needs_elements: bool = False
    """Reducing no elements is an error."""
    is_centered: bool = False
    """The mean of the elements, from an earlier pass, is subtracted from each."""
    skips_nan: bool = False
    """A nan has the state `identity`, and is not counted."""
    absorbing: bool | None = None
    """A state that no further element changes."""


def is_inexact(dtype: DType) -> bool:
    """Say whether a number's dtype is a float or complex one. The floats of ml_dtypes have no kind of their own."""
    return dtype.kind not in "biu"


def widened(dtype: DType) -> DType:
    """Return the dtype in which to accumulate, which for a float is at least float32."""
    return np.dtype(np.float32) if is_inexact(dtype) and dtype.itemsize < 4 else dtype


def inexact(dtype: DType) -> DType:
    """Return float64 for an integer or bool, and any other dtype as it is."""
    return dtype if is_inexact(dtype) else np.dtype(np.float64)


def real_dtype(dtype: DType) -> DType:
    part = types.complex_part(dtype)
    return dtype if part is None else part.dtype


def _total_dtypes(source: DType, wanted: DType | None) -> tuple[DType, DType]:
    result = np.add.reduce(np.zeros(1, source), dtype=wanted).dtype
    return widened(result), result


def _mean_dtypes(source: DType, wanted: DType | None) -> tuple[DType, DType]:
    return _total_dtypes(source, inexact(source) if wanted is None else wanted)


def _spread_dtypes(source: DType, wanted: DType | None) -> tuple[DType, DType]:
    working, result = _mean_dtypes(source, wanted)
    return np.promote_types(working, widened(inexact(source))), real_dtype(result)


def _own_dtypes(source: DType, wanted: DType | None) -> tuple[DType, DType]:
    return (source, source) if wanted is None else (wanted, wanted)


def _bool_dtypes(source: DType, wanted: DType | None) -> tuple[DType, DType]:
    return np.dtype(bool), np.dtype(bool)


def _position_dtypes(source: DType, wanted: DType | None) -> tuple[DType, DType]:
    return source, np.dtype(np.int64)


def _loop_dtypes(ufunc: np.ufunc) -> Callable[[DType, DType | None], tuple[DType, DType]]:
    def dtypes(source: DType, wanted: DType | None) -> tuple[DType, DType]:
        result = ufunc.reduce(np.zeros(1, source), dtype=wanted).dtype
        return widened(result), result

    return dtypes


def _zero(dtype: DType) -> Any:
    return dtype.type(0)


def _one(dtype: DType) -> Any:
    return dtype.type(1)


def _greatest(dtype: DType) -> Any:
    if not is_inexact(dtype):
        return np.True_ if dtype.kind == "b" else dtype.type(np.iinfo(dtype).max)
    if types.from_dtype(dtype) is types.E4M3:  # It has no infinity.
        return dtype.type(448)
    return dtype.type(complex(np.inf, np.inf) if dtype.kind == "c" else np.inf)


def _least(dtype: DType) -> Any:
    return -_greatest(dtype) if is_inexact(dtype) else ~_greatest(dtype)


def _nan_or(bound: Callable[[DType], Any]) -> Callable[[DType], Any]:
    return lambda dtype: dtype.type(np.nan) if is_inexact(dtype) else bound(dtype)


def squared_magnitude(value: Any) -> Any:
    if isinstance(value, np.complexfloating):
        return value.real * value.real + value.imag * value.imag
    return value * value


def _position_of(name: str, beats: np.ufunc, bound: Callable[[DType], Any]) -> Reduction:
    """The state is a value and its position. A nan beats any number, and the earlier position wins a tie."""

    def combine(left: Any, right: Any) -> Any:
        (x, first), (y, second) = left, right
        is_better = beats(y, x) | ((y != y) & (x == x))
        is_tied = (x == y) | ((x != x) & (y != y))
        return right if is_better | (is_tied & (second < first)) else left

    return Reduction(
        name,
        _position_dtypes,
        lambda dtype: (bound(dtype), 0),  # It ties only if every element is the bound, and 0 is then the answer.
        combine,
        element=lambda value, position: (value, position),
        finish=lambda state, count: state[1],
        needs_elements=True,
    )


SUM = Reduction("sum", _total_dtypes, _zero, np.add)
PROD = Reduction("prod", _total_dtypes, _one, np.multiply)
MIN = Reduction("min", _own_dtypes, _greatest, np.minimum, needs_elements=True)
MAX = Reduction("max", _own_dtypes, _least, np.maximum, needs_elements=True)
ANY = Reduction("any", _bool_dtypes, _zero, np.logical_or, absorbing=True)
ALL = Reduction("all", _bool_dtypes, _one, np.logical_and, absorbing=False)
ARGMIN = _position_of("argmin", np.less, _greatest)
ARGMAX = _position_of("argmax", np.greater, _least)
COUNT_NONZERO = Reduction(
    "count_nonzero", _position_dtypes, lambda dtype: np.int64(0), np.add, lambda value, position: np.int64(value != 0)
)
MEAN = Reduction("mean", _mean_dtypes, _zero, np.add, finish=lambda total, count: total / count)
VAR = MEAN._replace(
    name="var",
    dtypes=_spread_dtypes,
    identity=lambda dtype: _zero(real_dtype(dtype)),
    element=lambda value, position: squared_magnitude(value),
    is_centered=True,
)
STD = VAR._replace(name="std", finish=lambda total, count: np.sqrt(total / count))

NANSUM, NANPROD, NANMEAN = (it._replace(name=f"nan{it.name}", skips_nan=True) for it in (SUM, PROD, MEAN))
NANVAR = VAR._replace(name="nanvar", skips_nan=True, finish=lambda total, count: total / count if count else np.nan)
NANSTD = NANVAR._replace(name="nanstd", finish=lambda total, count: np.sqrt(total / count) if count else np.nan)
NANMIN = MIN._replace(name="nanmin", identity=_nan_or(_greatest), combine=np.fmin)
NANMAX = MAX._replace(name="nanmax", identity=_nan_or(_least), combine=np.fmax)

OF_UFUNCS: dict[Any, Reduction] = {
    **{it.combine: it for it in (SUM, PROD, MIN, MAX, ANY, ALL, NANMIN, NANMAX)},
    np.logical_xor: Reduction("logical_xor", _bool_dtypes, _zero, np.logical_xor),
    np.bitwise_and: Reduction("bitwise_and", _own_dtypes, lambda dtype: ~_zero(dtype), np.bitwise_and),
    np.bitwise_or: Reduction("bitwise_or", _own_dtypes, _zero, np.bitwise_or),
    np.bitwise_xor: Reduction("bitwise_xor", _own_dtypes, _zero, np.bitwise_xor),
}
"""What `ufunc.reduce` stands for."""
OF_FLOAT_UFUNCS: dict[Any, Reduction] = {
    ufunc: Reduction(ufunc.__name__, _loop_dtypes(ufunc), identity, ufunc)
    for ufunc, identity in ((np.hypot, _zero), (np.logaddexp, _least), (np.logaddexp2, _least))
}
"""The same for ufuncs that round at every step, so that another order changes the last bits of any result."""
