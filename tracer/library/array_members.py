"""The attributes and methods of arrays. Each gives a number or a view; only `ravel` may copy."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library import local_copies
from bytewarp.tracer.library.registry import METHODS, PROPERTIES, implements, member
from bytewarp.tracer.library.summation import array_sum
from bytewarp.tracer.mir.ir import Constant
from bytewarp.tracer.semantics import arrays
from bytewarp.tracer.semantics.slicing import address_of, is_countable, restrided, strides_of, unravel
from bytewarp.tracer.values.abstract import Abstract, Array, Static, lift, natural_alignment


def _size(context: Context, self: Array) -> Abstract:
    """Multiply the extents here, because a call that took the array would count as reading a global one."""
    return context.call(math.prod, [arrays.shape_of(self)])


def _strides(context: Context, self: Array) -> tuple[Abstract, ...]:
    if self.layout.repacked:
        hint = "pass it as an argument, or apply np.ascontiguousarray on the host"
        raise CompileError("a kernel holds this global array as a C-ordered copy, without its own strides", hint)
    return tuple(context.operate("mul", stride, self.layout.unit) for stride in self.strides)


_PROPERTIES = {
    "shape": Primitive(lambda context, self: arrays.shape_of(self)),
    "ndim": Primitive(lambda context, self: self.ndim),
    "dtype": Primitive(lambda context, self: self.dtype),
    "itemsize": Primitive(lambda context, self: self.dtype.itemsize),
    "strides": Primitive(_strides),
    "size": Primitive(_size),
    "nbytes": Primitive(lambda context, self: context.operate("mul", _size(context, self), self.dtype.itemsize)),
    "T": lambda self: self.transpose(),
    "mT": lambda self: self.swapaxes(-1, -2),
    "flat": lambda self: Flat(self),
}
for _name, _property in _PROPERTIES.items():
    member(PROPERTIES, _name, np.ndarray)(_property)
member(PROPERTIES, "dtype", np.void)(_PROPERTIES["dtype"])
implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: 0 if isinstance(a, (int, float, complex)) else a.ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])


class Flat:
    """`array.flat`. It is an iterator, so a second loop goes on where the first one stopped."""

    def __init__(self, array: Any) -> None:
        self.array, self.items = array, _elements(array)

    def __len__(self) -> int:
        size: int = self.array.size
        return size

    def _index(self, position: int) -> tuple[int, ...]:
        if not -len(self) <= position < len(self):
            raise IndexError(f"index {position} is out of bounds for size {len(self)}")
        return unravel(int(position + len(self) if position < 0 else position), self.array.shape)

    def __getitem__(self, position: int) -> Any:
        return self.array[self._index(position)]

    def __setitem__(self, position: int, value: Any) -> None:
        self.array[self._index(position)] = value

    def __iter__(self) -> Any:
        return self.items


def _elements(array: Any) -> Any:
    for position in range(array.size):
        yield array[unravel(position, array.shape)]


def _half(index: int) -> Primitive:
    def half(context: Context, self: Array) -> Abstract:
        part = types.complex_part(self.dtype)
        if part is None and index:
            raise CompileError(f"{context.describe(self)} has no imaginary part to view")
        return self if part is None else arrays.field(context, self, part.dtype, index * part.size)

    return Primitive(half)


member(PROPERTIES, "real", np.ndarray)(_half(0))
member(PROPERTIES, "imag", np.ndarray)(_half(1))


def _sequence(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Accept `f(2, 3)` and `f((2, 3))`."""
    return tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], (tuple, list)) else arguments


@Primitive
def _permuted(context: Context, self: Array, axes: Abstract) -> Abstract:
    order = context.static(axes, "the order of the axes")
    if sorted(axis + self.ndim * (axis < 0) for axis in order) != list(range(self.ndim)):
        raise CompileError(f"{order} is not an order of the axes of {context.describe(self)}")
    return Array.of(self.pointer, [self.shape[n] for n in order], [self.strides[n] for n in order], self.layout)


@member(METHODS, "transpose", np.ndarray)
def _transpose(self: Any, *axes: Any) -> Any:
    order = () if len(axes) == 1 and axes[0] is None else _sequence(axes)
    return _permuted(self, order or tuple(range(self.ndim))[::-1])


implements(getattr(np, "transpose", None))(lambda a, axes=None: _transpose(a, axes))


@implements(getattr(np, "swapaxes", None))
@member(METHODS, "swapaxes", np.ndarray)
def _swap_axes(self: Any, axis1: int, axis2: int) -> Any:
    order = list(range(self.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return _permuted(self, order)


@Primitive
def _require(context: Context, condition: Abstract, message: Any) -> None:
    """Refuse at compile time if that is possible, and else at run time."""
    holds, text = context.truth(condition), context.call(str, [message])
    if isinstance(holds, Constant) and not holds.value and isinstance(text, Static):
        raise CompileError(text.value)
    template = getattr(text, "tag", None) or getattr(text, "value", "")
    context.check(holds, ValueError, template, *map(context.scalar, getattr(text, "items", ())))


@implements(getattr(np, "reshape", None))
@member(METHODS, "reshape", np.ndarray)
def _reshape(self: Any, *shape: Any) -> Any:
    wanted = tuple([operator.index(extent) for extent in _sequence(shape)])
    known = math.prod([1 if extent == -1 else extent for extent in wanted])
    extents = tuple([self.size // max(known, 1) if extent == -1 else extent for extent in wanted])
    fits = (
        (math.prod(extents) == self.size) & (min((*extents, 0)) >= 0) & (wanted.count(-1) < 2) & is_countable(extents)
    )
    _require(fits, f"cannot reshape an array of shape {self.shape} to {wanted}")
    return restrided(self, extents, _strides_for(self, extents))


def _strides_for(view: Any, extents: tuple[int, ...]) -> list[int]:
    """Lay new axes over a view. Most are evenly spaced, which takes no division."""
    step, covered, even = 1, 1, True
    for extent, stride in zip(view.shape[::-1], strides_of(view)[::-1]):  # noqa: B905
        step = stride if covered == 1 else step
        even &= (extent == 1) | (stride == step * covered)
        covered *= extent
    weights = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    even |= covered == 0
    if len(extents) > 1 and not even:
        strides, even = _uneven_strides(view, weights)
    else:
        strides = [step * weight for weight in weights]
    _require(even, f"cannot reshape a view of shape {view.shape} without a copy: its rows are not evenly spaced")
    return strides


def _uneven_strides(view: Any, weights: list[int]) -> tuple[list[int], bool]:
    """Return the stride of each new axis, given the elements that its step passes, and whether none spans a gap."""
    strides, covered, expected, fits = [0] * len(weights), 1, 0, True
    for extent, stride in zip(view.shape[::-1], strides_of(view)[::-1]):  # noqa: B905
        if extent > 1 and (covered == 1 or stride != expected):  # An evenly spaced run of axes starts here.
            fits &= covered in weights
            for axis, weight in enumerate(weights):
                strides[axis] = stride * (weight // covered) if weight >= covered else strides[axis]
        expected = stride * extent if extent > 1 else expected
        covered *= extent
    return strides, fits


@implements(getattr(np, "ravel", None))
@member(METHODS, "ravel", np.ndarray)
def _ravel(self: Any) -> Any:
    """NumPy gives a view only of a contiguous array, and otherwise a copy."""
    covered, contiguous = 1, True
    for extent, stride in zip(self.shape[::-1], strides_of(self)[::-1]):  # noqa: B905
        contiguous &= (extent == 1) | (stride == covered * _unit_stride(self))
        covered *= extent
    contiguous |= covered == 0
    problem = f"ravel() would copy this view of shape {self.shape}; index its .flat instead"
    if _is_likely_contiguous(self, contiguous):
        _require(contiguous, problem)
    elif not contiguous:
        _require(covered <= local_copies.MAX_ELEMENTS, problem)
        return local_copies.flat_copy(self)
    return restrided(self, (covered,), (_unit_stride(self),))


_unit_stride = Primitive(lambda context, self: self.dtype.itemsize // self.layout.unit)


@Primitive
def _is_likely_contiguous(context: Context, self: Array, contiguous: Abstract) -> bool:
    """Say whether the last axis is dense and the rest unknown. A pointer that might be a copy's would slow those."""
    return not isinstance(contiguous, Static) and isinstance(self.strides[-1], Static) and self.strides[-1].value == 1


@Primitive
def _retyped(context: Context, self: Array, dtype: Abstract) -> Abstract:
    new, old = context.dtype(dtype), self.dtype
    layout = self.layout._replace(dtype=new, alignment=math.gcd(self.layout.alignment, natural_alignment(new)))
    if new.itemsize == old.itemsize:
        return Array(self.items, layout)
    if not self.ndim:
        raise CompileError(f"cannot view {context.describe(self)} as {new}", "the sizes must match")
    view = arrays.with_unit(context, Array(self.items, layout), math.gcd(layout.unit, new.itemsize))
    length = context.operate("floordiv", context.operate("mul", self.shape[-1], old.itemsize), new.itemsize)
    step = lift(new.itemsize // view.layout.unit)
    return Array.of(self.pointer, (*view.shape[:-1], length), (*view.strides[:-1], step), view.layout)


@Primitive
def _realigned(context: Context, self: Array, offsets: Abstract) -> Abstract:
    """Give a view its dtype's full alignment, checking that each of `offsets` is a multiple of it."""
    alignment = natural_alignment(self.dtype)
    if self.layout.alignment < alignment and self.layout.unit > 1:
        for offset in context.unpack(offsets):
            aligned = context.truth(context.operate("eq", context.operate("mod", offset, alignment), 0))
            context.check(aligned, ValueError, f"this view is not aligned for {self.dtype}", kind="alignment")
        return Array(self.items, self.layout._replace(alignment=alignment))
    return self


@member(METHODS, "view", np.ndarray)
def _view(self: Any, dtype: Any = None) -> Any:
    if dtype is None:
        return self
    view = _retyped(self, dtype)
    if view.itemsize != self.itemsize:
        length = self.shape[-1]
        _require(
            (self.strides[-1] == self.itemsize) | (length <= 1), "to change its dtype, the last axis must be dense"
        )
        _require(length * self.itemsize % view.itemsize == 0, f"{length} elements do not make whole {view.dtype} items")
    steps = [stride * (extent > 1) for extent, stride in zip(view.shape, view.strides)]  # noqa: B905
    return _realigned(view, (address_of(view), *steps))


@member(METHODS, "fill", np.ndarray)
def _fill(self: Any, value: Any) -> None:
    self[...] = value


@member(METHODS, "item", np.ndarray)
def _item(self: Any, *index: int) -> Any:
    _require(bool(index) or self.size == 1, "only an array of one element has an item()")
    return (self[index] if len(index) > 1 else self.flat[index[0] if index else 0]).item()


def _fold(function: Any, array: Any) -> Any:
    result = array.flat[0]
    for item in array.flat:
        result = function(result, item)
    return result


@Primitive
def _whole(context: Context, array: Abstract, axis: Abstract) -> Abstract:
    """Return the array, if a reduction along `axis` takes in all of it."""
    view, along = context.array(array, "what NumPy reduces"), context.static(axis, "the axis")
    if along is not None and (view.ndim != 1 or along not in (0, -1)):
        raise CompileError(
            f"reducing {context.describe(view)} along axis {along} does not give one number",
            "reduce one row or column at a time, as in a[i].sum() or a[:, j].sum()",
        )
    return view


def _reduction(name: str, reduce: Any) -> None:
    def reduction(self: Any, axis: Any = None) -> Any:
        return reduce(_whole(self, axis))

    member(METHODS, name, np.ndarray)(implements(getattr(np, name, None))(reduction))


_reduction("sum", array_sum)
_reduction("min", lambda array: _fold(np.minimum, array))
_reduction("max", lambda array: _fold(np.maximum, array))
_reduction("any", lambda array: np.bool_(any(array.flat)))
_reduction("all", lambda array: np.bool_(all(array.flat)))
