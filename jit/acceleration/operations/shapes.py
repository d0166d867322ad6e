"""Views, copies and joins."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import INDEX, Unsupported
from bytewarp.acceleration.arrays.orders import miniature, order_like, order_of
from bytewarp.acceleration.operations.registry import HOST, NUMBERS, array_operand, do, handles, on_host

_BORDERS = {
    "edge": lambda i, extent: min(max(i, 0), extent - 1),
    "wrap": lambda i, extent: np.where(i < 0, i + extent, np.where(i < extent, i, i - extent)),
    "reflect": lambda i, extent: np.where(i < 0, -i, np.where(i < extent, i, 2 * extent - 2 - i)),
    "symmetric": lambda i, extent: np.where(i < 0, -1 - i, np.where(i < extent, i, 2 * extent - 1 - i)),
}
"""The index that stands for one that may lie before the start of an axis, or past its end."""


@handles(
    *(np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.isscalar),
    *(np.transpose, np.swapaxes, np.moveaxis, np.squeeze, np.expand_dims, np.broadcast_to, np.flip, np.fliplr),
    *(np.flipud, np.rot90, np.real, np.imag, np.diagonal),
    *(np.lib.stride_tricks.sliding_window_view, np.lib.stride_tricks.as_strided),
    *("transpose", "swapaxes", "squeeze", "diagonal", "view"),
)
def _reads_no_element(engine: Engine, array: Any, *rest: Any, **keywords: Any) -> Any:
    if type(array) is not np.ndarray:
        raise Unsupported("an argument is a sequence of arrays")
    for value in (*rest, *keywords.values()):
        if type(value) is np.ndarray:  # It holds axes or extents.
            engine.expose(value)
    return HOST


@handles(np.atleast_1d, np.atleast_2d, np.atleast_3d, np.broadcast, np.broadcast_arrays, np.result_type)
@handles(np.may_share_memory, np.shares_memory)
def _reads_none_of_several(engine: Engine, *operands: Any, **keywords: Any) -> Any:
    if any(type(operand) in (list, tuple) for operand in operands):
        raise Unsupported("an argument is a sequence")
    return HOST


def copied(engine: Engine, array: Array, dtype: Any, order: Any) -> Any:
    if engine.leaves_to_numpy(array.size, [array]):
        return HOST
    node = nodes.cast(engine.node(array), array.dtype if dtype is None else np.dtype(dtype))
    return engine.result(node, order_like(array, order))


@handles("copy")
def _copy_method(engine: Engine, array: Array, order: str = "C") -> Any:
    return copied(engine, array, None, order)


@handles(np.copy)
def _copy(engine: Engine, a: Any, order: str = "K") -> Any:
    return copied(engine, array_operand(a), None, order)


@handles("astype", np.astype)
def _astype(engine: Engine, array: Array, dtype: Any, order: str = "K", *, copy: bool = True) -> Any:
    if not copy and order == "K" and array.dtype == dtype:
        return HOST
    return copied(engine, array, np.dtype(dtype), order)


@handles(np.array)
def _array(
    engine: Engine, object: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K", subok: bool = False,
    ndmin: int = 0,
) -> Any:  # fmt: skip
    if ndmin and (type(object) is not np.ndarray or object.ndim < ndmin):
        result = _array(engine, object, dtype, copy=copy, order=order)
        return result if result is HOST else np.array(result, copy=None, ndmin=ndmin)
    if type(object) in (list, tuple) and object and all(type(item) is np.ndarray for item in object) and order == "K":
        if len({item.shape for item in object}) == 1 and copy is not False:
            return _join(engine, [item[None] for item in object], 0, dtype, True)
    if type(object) is not np.ndarray:
        raise Unsupported("the elements come from Python objects")
    laid_out = {"K": True, "C": object.flags.c_contiguous, "F": object.flags.f_contiguous}[order or "K"]
    if not copy and laid_out and (dtype is None or object.dtype == dtype):
        return HOST
    if copy is False:
        raise Unsupported("a copy is needed")
    return copied(engine, object, dtype, order or "K")


@handles(np.asarray, np.asanyarray)
def _asarray(engine: Engine, a: Any, dtype: Any = None, order: str = "K", *, copy: bool | None = None) -> Any:
    return _array(engine, a, dtype, copy=copy, order=order)


@handles(np.ascontiguousarray)
def _contiguous(engine: Engine, a: Array, dtype: Any = None) -> Any:
    if not a.ndim:
        raise Unsupported("the array has no axes")
    return _array(engine, a, dtype, copy=None, order="C")


@handles(np.reshape, "reshape")
def _reshape(engine: Engine, array: Array, *shape: Any, **keywords: Any) -> Any:
    if keywords.keys() - {"shape"} or any(isinstance(item, str) for item in shape):
        raise Unsupported("only a reshape in C's order is supported")
    for extents in (*shape, *keywords.values()):
        if type(extents) is np.ndarray:
            engine.expose(extents)
    if array.flags.c_contiguous:
        return HOST
    shape = shape or (keywords["shape"],)
    try:
        return array.reshape(*shape, copy=False)
    except ValueError:
        return do(engine, np.copy, array, "C").reshape(*shape)


@handles(np.ravel, "ravel")
def _ravel(engine: Engine, array: Array) -> Any:
    return HOST if array.flags.c_contiguous else _flatten(engine, array)


@handles("flatten")
def _flatten(engine: Engine, array: Array) -> Any:
    if engine.leaves_to_numpy(array.size, [array]):
        return HOST
    value, flat = engine.node(array), engine.new((array.size,), array.dtype).root
    engine.assign(flat.reshape(array.shape), value)
    return flat


@handles(np.pad)
def _pad(engine: Engine, array: Array, pad_width: Any, mode: str = "constant", **options: Any) -> Any:
    constant_values = options.pop("constant_values", 0) if mode == "constant" else 0
    if options:
        raise Unsupported(f"kernels do not pad with `{min(options)}=`")
    if engine.leaves_to_numpy(array.size, [array, pad_width, constant_values]):
        return HOST
    if type(constant_values) not in NUMBERS or type(pad_width) is np.ndarray:
        raise Unsupported("kernels pad only with one constant, by widths that are numbers")
    widths = [[*map(operator.index, pair)] for pair in np.broadcast_to(pad_width, (array.ndim, 2))]
    if min(map(min, widths)) < 0:
        raise Unsupported("a width is negative")
    if mode != "constant":
        return _extended(engine, array, widths, mode) if engine.on_gpu else on_host(engine, array)
    sides = list(zip(array.shape, widths, strict=True))
    order, fill = "F" if array.flags.fnc else "C", np.array(constant_values, array.dtype)[()]
    padded = do(engine, np.full, [extent + sum(pair) for extent, pair in sides], fill, array.dtype, order)
    do(engine, operator.setitem, padded, tuple(slice(pair[0], pair[0] + extent) for extent, pair in sides), array)
    return padded


def _extended(engine: Engine, array: Array, widths: list[list[int]], mode: str) -> Array:
    """Return an array whose borders repeat its own elements."""
    if mode not in _BORDERS or (mode != "edge" and any(max(w) >= n for w, n in zip(widths, array.shape, strict=True))):
        raise Unsupported(f"kernels have no {mode} border of this width")
    shape, moves = tuple(extent + sum(pair) for extent, pair in zip(array.shape, widths, strict=True)), []
    for axis, (extent, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
        index = nodes.apply(np.subtract, INDEX, nodes.position(shape, axis), widths[axis][0])
        index = nodes.apply(_BORDERS[mode], INDEX, index, extent)
        moves.append(nodes.apply(np.multiply, INDEX, index, stride // array.itemsize))
    node = nodes.gathered(engine.load(array), nodes.joined(np.add, moves))
    return engine.result(node, tuple(range(array.ndim))[::-1] if array.flags.fnc else None)


@handles(np.repeat, "repeat")
def _repeat(engine: Engine, a: Array, repeats: int, axis: int | None = None) -> Any:
    if not isinstance(repeats, (int, np.integer)):
        raise Unsupported("kernels repeat every element equally often")
    repeats = int(repeats)
    if engine.leaves_to_numpy(a.size * repeats, [a]):
        return HOST
    source = do(engine, np.ravel, a) if axis is None else a
    along = range(source.ndim)[axis or 0]
    before, extent, after = source.shape[:along], source.shape[along], source.shape[along + 1 :]
    value = engine.load(np.expand_dims(source, along + 1))
    repeated = engine.new((*before, extent * repeats, *after), a.dtype).root
    engine.assign(repeated.reshape(*before, extent, repeats, *after), value)
    return repeated


@handles(np.tile)
def _tile(engine: Engine, A: Array, reps: Any) -> Any:
    counts = [reps] if type(reps) is int else list(reps)
    if not all(type(count) is int and count > 0 for count in counts) or max(counts) == 1 or not A.flags.c_contiguous:
        raise Unsupported("kernels tile an array in C's order, some positive number of times")
    if engine.leaves_to_numpy(A.size * math.prod(counts), [A]):
        return HOST
    pairs = list(itertools.zip_longest(counts[::-1], A.shape[::-1], fillvalue=1))[::-1]
    value = engine.load(A.reshape([n for _, extent in pairs for n in (1, extent)]))
    tiled = engine.new(tuple(map(math.prod, pairs)), A.dtype).root
    engine.assign(tiled.reshape([n for pair in pairs for n in pair]), value)
    return tiled


@handles(np.concatenate)
def _concatenate(
    engine: Engine, arrays: Any, /, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    if out is not None or dtype is not None or axis is None or casting != "same_kind" or type(arrays) is np.ndarray:
        raise Unsupported("only a plain join of a sequence along an axis is supported")
    return _join(engine, [array_operand(array) for array in arrays], axis, None, False)


@handles(np.stack)
def _stack(engine: Engine, arrays: Any, axis: int = 0) -> Any:
    if type(arrays) is np.ndarray or len({array_operand(array).shape for array in arrays}) != 1:
        raise Unsupported("only a sequence of arrays of one shape is stacked")
    return _join(engine, [np.expand_dims(array, operator.index(axis)) for array in arrays], axis, None, False)


def _join(engine: Engine, arrays: list[Array], axis: int, dtype: Any, in_c_order: bool) -> Any:
    if engine.leaves_to_numpy(sum(array.size for array in arrays), arrays):
        return HOST
    if len(arrays) > 64 and arrays[0].size < engine.smallest:
        raise Unsupported("the pieces are many and small")
    model = np.concatenate([miniature(array.shape, array.strides) for array in arrays], axis)
    axis = operator.index(axis) % model.ndim
    (rest,) = {array.shape[:axis] + array.shape[axis + 1 :] for array in arrays}
    shape = (*rest[:axis], sum(array.shape[axis] for array in arrays), *rest[axis:])
    dtype = np.result_type(*arrays) if dtype is None else np.dtype(dtype)
    joined, start = engine.new(shape, dtype, None if in_c_order else order_of(model)).root, 0
    for array in arrays:
        part = joined[(*[slice(None)] * axis, slice(start, start := start + array.shape[axis]))]
        if part.size:
            engine.assign(part, nodes.cast(engine.node(array), dtype))
    return joined
