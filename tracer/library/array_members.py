"""The attributes and methods of arrays. Each gives a number or a view, unless NumPy's has to copy."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.registry import METHODS, PROPERTIES, composite, implements, member
from bytewarp.tracer.semantics import arrays, memory_order
from bytewarp.tracer.semantics.array_values import asarray, constant_shape, in_local_memory, keep, lazy, require
from bytewarp.tracer.semantics.broadcasting import broadcast_to, normalised_axes
from bytewarp.tracer.semantics.elements import element, set_element
from bytewarp.tracer.semantics.formulas import like
from bytewarp.tracer.semantics.slicing import address_of, is_countable, is_none, restrided, strides_of, unravel
from bytewarp.tracer.values.abstract import Abstract, Array, Proxy, Registers, Static, lift, natural_alignment

_MAKE_NATIVE = "convert the argument on the host, with `array.astype(array.dtype.newbyteorder('='))`"


def _size(context: Context, self: Array) -> Abstract:
    """Multiply the extents here, because a call that took the array would count as reading a global one."""
    return context.call(math.prod, [arrays.shape_of(self)])


def _strides(context: Context, self: Array) -> tuple[Abstract, ...]:
    if self.source and not isinstance(context.content(self.source), Registers):
        raise CompileError("a computed array has no strides")
    if self.layout.reordered and context.location and not context.location.internal:
        raise CompileError("NumPy may hold this array in another order than C, with other strides", memory_order.HINT)
    if self.layout.repacked:
        hint = "pass it as an argument, or apply np.ascontiguousarray on the host"
        raise CompileError("a kernel holds this global array as a C-ordered copy, without its own strides", hint)
    return tuple(context.operate("mul", stride, self.layout.unit) for stride in self.strides)


def _dtype(context: Context, self: Array) -> np.dtype[Any]:
    # The library's own code is about the elements as the kernel holds them.
    swapped = None if context.location and context.location.internal else self.layout.swapped
    if swapped is not None and swapped.newbyteorder("=") != self.dtype:
        raise CompileError("a kernel cannot tell the dtype of this array, which may be byte-swapped", _MAKE_NATIVE)
    return self.dtype if swapped is None else swapped


@Primitive
def _require_own_bytes(context: Context, self: Array) -> None:
    if self.layout.swapped is not None:
        raise CompileError("a kernel holds a byte-swapped array as a native copy, without its own bytes", _MAKE_NATIVE)


in_byte_order_of = Primitive(lambda context, copy, original: copy.in_byte_order_of(context.array(original, "this")))


@Primitive
def require_c_order(context: Context, order: Abstract) -> None:
    if context.static(order, "the order") not in ("C", None):
        raise CompileError("in a kernel, the order of an array's elements is always 'C'", "for 'F', work on its .T")


_PROPERTIES = {
    "shape": Primitive(lambda context, self: arrays.shape_of(self)),
    "ndim": Primitive(lambda context, self: self.ndim),
    "dtype": Primitive(_dtype),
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
composite(np.shape)(lambda a: asarray(a).shape)
composite(np.ndim)(lambda a: asarray(a).ndim)
composite(np.size)(lambda a, axis=None: asarray(a).size if axis is None else asarray(a).shape[axis])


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

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, (slice, list, np.ndarray)):
            return _flat_view(self.array)[position].copy()
        return self.array[self._index(position)]

    def __setitem__(self, position: Any, value: Any) -> None:
        if isinstance(position, (slice, list, np.ndarray)):
            _flat_view(self.array)[position] = value
        else:
            self.array[self._index(position)] = value

    def __iter__(self) -> Any:
        return self.items


def _elements(array: Any) -> Any:
    for position in range(array.size):
        yield element(array, unravel(position, array.shape))


@Primitive
def _proxy(context: Context, shape: Abstract, dtype: Abstract, getter: Abstract, setter: Abstract) -> Array:
    return Array.over(Proxy((getter, setter)), context.unpack(shape), context.dtype(dtype))


def _converted_view(array: Any, dtype: Any, convert: Any, restore: Any) -> Any:
    """View an array value's elements as `convert(old)`. Storing `new` through the view writes `restore(old, new)`."""

    def write(new: Any, *index: int) -> None:
        set_element(array, index, restore(element(array, index), new))

    return _proxy(array.shape, dtype, lambda *index: convert(element(array, index)), write)


def _half_of_value(array: Any, dtype: Any, index: int) -> Any:
    if index:
        return _converted_view(array, dtype, lambda z: z.imag, lambda z, part: like(z, z.real, part))
    return _converted_view(array, dtype, lambda z: z.real, lambda z, part: like(z, part, z.imag))


def _half(index: int) -> Primitive:
    def half(context: Context, self: Array) -> Abstract:
        part = types.complex_part(self.dtype)
        if part is None and index:
            raise CompileError(f"{context.describe(self)} has no imaginary part to view")
        if part is not None and self.source:
            return context.call(_half_of_value, [self, part.dtype, index])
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
    return self.permuted(order)


@member(METHODS, "transpose", np.ndarray)
def _transpose(self: Any, *axes: Any) -> Any:
    order = () if len(axes) == 1 and axes[0] is None else _sequence(axes)
    return _permuted(self, order or tuple(range(self.ndim))[::-1])


implements(getattr(np, "transpose", None))(lambda a, axes=None: _transpose(asarray(a), axes))


@implements(getattr(np, "swapaxes", None))
@member(METHODS, "swapaxes", np.ndarray)
def _swap_axes(self: Any, axis1: int, axis2: int) -> Any:
    order = list(range(self.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return _permuted(self, order)


@member(METHODS, "reshape", np.ndarray)
def _reshape(self: Any, *shape: Any, order: str = "C") -> Any:
    require_c_order(order)
    wanted = tuple([operator.index(extent) for extent in _sequence(shape)])
    known = math.prod([1 if extent == -1 else extent for extent in wanted])
    extents = tuple([self.size // max(known, 1) if extent == -1 else extent for extent in wanted])
    fits = (
        (math.prod(extents) == self.size) & (min((*extents, 0)) >= 0) & (wanted.count(-1) < 2) & is_countable(extents)
    )
    require(fits, f"cannot reshape an array of shape {self.shape} to {wanted}")
    view = _flat_view(self) if _has_several_axes_at_source(self) else self
    strides, even = _strides_for(view, extents)
    if _is_false(even):
        return _flatten(self).reshape(extents)
    if _merges_cut_axes(view, len(extents)) and not even:
        view = _flat_copy_in_memory(view)
        return restrided(view, extents, _strides_for(view, extents)[0])
    require(even, f"cannot reshape a view of shape {self.shape}: its rows are not evenly spaced, so .copy() it first")
    return restrided(view, extents, strides)


implements(np.reshape)(lambda a, shape, order="C": _reshape(asarray(a), shape, order=order))
_has_several_axes_at_source = Primitive(lambda context, self: len(self.starts) > 1)
_is_false = Primitive(lambda context, value: isinstance(value, Static) and not value.value)
_is_value = Primitive(lambda context, self: self.source is not None)


@Primitive
def _merges_cut_axes(context: Context, self: Array, ndim: Static) -> bool:
    """Say whether a reshape probably needs a copy. For any other, a pointer that might be a copy's would be a loss."""
    inner_cuts = self.layout.cut & (1 << max(self.ndim - 1, 0)) - 1
    return self.source is None and 0 < ndim.value < self.ndim and bool(inner_cuts >> ndim.value - 1)


def _flat_view(array: Any) -> Any:
    def write(value: Any, position: int) -> None:
        set_element(array, unravel(position, array.shape), value)

    return _proxy((array.size,), array.dtype, lambda position: element(array, unravel(position, array.shape)), write)


@member(METHODS, "flatten", np.ndarray)
def _flatten(self: Any, order: str = "C") -> Any:
    require_c_order(order)
    if self.dtype.names is not None:
        return restrided(keep(self), (self.size,), (1,))
    return in_byte_order_of(lazy((self.size,), lambda position: element(self, unravel(position, self.shape))), self)


def _strides_for(view: Any, extents: tuple[int, ...]) -> tuple[list[int], bool]:
    """Lay new axes over a view, and say whether they fit. Most are evenly spaced, which takes no division."""
    step, covered, even = 1, 1, True
    for extent, stride in zip(view.shape[::-1], strides_of(view)[::-1]):  # noqa: B905
        step = stride if covered == 1 else step
        even &= (extent == 1) | (stride == step * covered)
        covered *= extent
    weights = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    even |= covered == 0
    if len(extents) > 1 and not even:
        return _uneven_strides(view, weights)
    return [step * weight for weight in weights], even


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


@member(METHODS, "ravel", np.ndarray)
def _ravel(self: Any, order: str = "C") -> Any:
    """NumPy gives a view only of a contiguous array, and otherwise a copy."""
    require_c_order(order)
    if _has_several_axes_at_source(self):
        return _flat_view(self)
    covered, contiguous = 1, True
    for extent, stride in zip(self.shape[::-1], strides_of(self)[::-1]):  # noqa: B905
        contiguous &= (extent == 1) | (stride == covered * _unit_stride(self))
        covered *= extent
    contiguous |= covered == 0
    if _is_false(contiguous):
        return _flatten(self)
    if _is_likely_contiguous(self, contiguous):
        require(contiguous, f"ravel() would copy this view of shape {self.shape}; use its .flatten() or .flat instead")
    elif not contiguous:
        return _flatten(self) if _is_value(self) else _flat_copy_in_memory(self)
    return restrided(self, (covered,), (_unit_stride(self),))


implements(np.ravel)(lambda a, order="C": _ravel(asarray(a), order))
memory_order.REGROUPING += [_reshape, _ravel]
_unit_stride = Primitive(lambda context, self: self.dtype.itemsize // self.layout.unit)


@Primitive
def _is_likely_contiguous(context: Context, self: Array, contiguous: Abstract) -> bool:
    """Say whether the last axis is dense and the rest unknown. A pointer that might be a copy's would slow those."""
    is_dense = bool(self.ndim) and isinstance(self.strides[-1], Static) and self.strides[-1].value == 1
    return is_dense and not (isinstance(contiguous, Static) or self.layout.cut or self.source)


@Primitive
def _flat_copy_in_memory(context: Context, self: Array) -> Array:
    """Return a copy with the same unit, so that it merges with a view of the original into one pointer."""
    copy = in_local_memory(context, self).restrided([_size(context, self)], [Static(1)])
    return arrays.with_unit(context, copy, math.gcd(self.layout.unit, self.dtype.itemsize))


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
    _require_own_bytes(self)
    if _is_value(self):
        return _converted_view(self, dtype, lambda old: old.view(dtype), lambda old, new: new.view(old.dtype))
    view = _retyped(self, dtype)
    if view.itemsize != self.itemsize:
        length = self.shape[-1]
        require((self.strides[-1] == self.itemsize) | (length <= 1), "to change its dtype, the last axis must be dense")
        require(length * self.itemsize % view.itemsize == 0, f"{length} elements do not make whole {view.dtype} items")
    steps = [stride * (extent > 1) for extent, stride in zip(view.shape, view.strides)]  # noqa: B905
    return _realigned(view, (address_of(view), *steps))


@implements(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Any:
    extents = _sequence((shape,))
    require(np.ndim(array) <= len(extents), f"cannot broadcast shape {np.shape(array)} to {extents}")
    return broadcast_to(array, extents)


@implements(np.expand_dims)
@Primitive
def _expand_dims(context: Context, a: Abstract, axis: Abstract) -> Abstract:
    ndim = context.array(a, "what np.expand_dims takes").ndim + np.size(context.static(axis, "the axis"))
    added = normalised_axes(context, axis, ndim)
    return context.operate("getitem", a, tuple(None if each in added else slice(None) for each in range(ndim)))


@implements(np.squeeze)
@member(METHODS, "squeeze", np.ndarray)
@Primitive
def _squeeze(context: Context, a: Abstract, axis: Any = None) -> Abstract:
    array = context.array(a, "what np.squeeze takes")
    axes = normalised_axes(context, axis, array.ndim)
    if is_none(axis):
        axes = [
            each
            for each, extent in enumerate(context.static(context.call(constant_shape, [a]), "a shape"))
            if extent == 1
        ]
    for each in axes:
        context.call(
            require, [context.operate("eq", array.shape[each], 1), f"cannot squeeze axis {each}: it is not 1 long"]
        )
    left = [each for each in range(array.ndim) if each not in axes]
    return array.restrided([array.shape[each] for each in left], [array.strides[each] for each in left])


@member(METHODS, "tolist", np.ndarray)
def _to_list(self: Any) -> Any:
    return [self[place, ...].tolist() for place in range(constant_shape(self)[0])] if self.ndim else self[()].item()


@member(METHODS, "fill", np.ndarray)
def _fill(self: Any, value: Any) -> None:
    self[...] = value


@member(METHODS, "item", np.ndarray)
def _item(self: Any, *index: int) -> Any:
    require(bool(index) or self.size == 1, "only an array of one element has an item()")
    return (self[index] if len(index) > 1 else self.flat[index[0] if index else 0]).item()
