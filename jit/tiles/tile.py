"""The class of tiles, and what NumPy's operators, methods and functions do with one."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsics.position import thread_rank
from bytewarp.tiles import handles, indexing, library, operations, reductions, writes
from bytewarp.tiles.handles import Handle, Shape, as_tile, element_type, share_length
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.library.numeric import cast
from bytewarp.tracer.library.reductions import reduction_of
from bytewarp.tracer.library.registry import COMPOSITES, FUNCTIONS
from bytewarp.tracer.semantics.array_operators import UFUNCS
from bytewarp.tracer.semantics.broadcasting import map_elements, one_axis
from bytewarp.tracer.semantics.slicing import is_none, unravel
from bytewarp.tracer.types import BOOL, F32, I32, Type
from bytewarp.tracer.values.abstract import NONE, Abstract, Conflict, Dict, Reference, Scalar, Static, Struct, Tuple
from bytewarp.tracer.values.block_array import BlockArray
from bytewarp.tracer.values.describe import class_of, conflict_error


@functools.cache
@dataclasses.dataclass(frozen=True)
class _TileType:
    """There is one object for each shape and type, so that paths which disagree on either do not merge."""

    shape: Shape
    type: Type

    @property
    def __kernel_description__(self) -> str:
        return f"a tile of {self.type.dtype} with shape {self.shape}"


def unwrap(context: Context, value: Abstract) -> Any:
    """Return a tile's `Handle`, and any other value as it is."""
    if not isinstance(value, (Reference, Struct)) or class_of(value, context.heap) is not BlockTile:
        return value
    content = context.content(value)
    assert isinstance(content, Struct)
    token, described = content.items
    if isinstance(described, Conflict):
        raise conflict_error(described)
    kind = context.static(described, "the shape and dtype of a tile")
    return Handle(context.scalar(token), kind.shape, kind.type)


def _fields(tile: Handle) -> Struct:
    return Struct.of(BlockTile, {"_token": Scalar(tile.token), "_type": Static(_TileType(tile.shape, tile.type))})


def _wrap(context: Context, result: Any) -> Any:
    if isinstance(result, list):
        return _wrap(context, result[0]) if len(result) == 1 else tuple(_wrap(context, item) for item in result)
    if isinstance(result, Handle):
        result = handles.tile_or_number(context, result)
    return context.allocate(_fields(result)) if isinstance(result, Handle) else result


def on_tiles(rule: Callable[..., Any]) -> Primitive:
    """Make a primitive of a rule that takes and returns each tile as a `Handle`.

    A parameter annotated `Handle` must get a tile or an array, and one annotated `Handle | Abstract` may get a tile.
    Any other sees a tile as an abstract value, which the tracer's own errors can name.
    """
    signature = inspect.signature(rule)

    @functools.wraps(rule)
    def converted(context: Context, *arguments: Abstract, **keywords: Abstract) -> Any:
        def argument(value: Abstract, parameter: inspect.Parameter) -> Any:
            if "Handle" not in str(parameter.annotation):
                return value
            tile = unwrap(context, context.plain(value))
            if parameter.annotation == "Handle":
                return as_tile(context, tile, f"the argument '{parameter.name}'")
            return tile if isinstance(tile, Handle) else value

        positional = [it for it in signature.parameters.values() if it.kind <= it.VAR_POSITIONAL][1:]
        given = [argument(value, positional[min(place, len(positional) - 1)]) for place, value in enumerate(arguments)]
        named = {name: argument(value, signature.parameters[name]) for name, value in keywords.items()}
        return _wrap(context, rule(context, *given, **named))

    return Primitive(converted)


@on_tiles
def _matmul(context: Context, left: Handle, right: Handle) -> Handle:
    a, b = left, right
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise CompileError(
            f"cannot multiply tiles of shapes {a.shape} and {b.shape}", "the inner extents must be equal"
        )
    if max(a.ndim, b.ndim) > 2:
        return as_tile(context, unwrap(context, context.call(library.stacked_products, _wrap(context, [a, b]))), "this")
    if a.type is b.type is BOOL:
        raise CompileError("cannot multiply two tiles of bools", "convert one with astype(np.int8)")
    try:
        common = element_type(np.promote_types(a.type.dtype, b.type.dtype))
    except TypeError:
        common = F32
    sums = common if common.size >= 4 else F32 if common.is_float else I32
    a = handles.padded(context, handles.astype(context, a, common), 2 - a.ndim)
    b = handles.padded(context, handles.astype(context, b, common), 0, 2 - b.ndim)
    (result,) = handles.new_tiles(context, operations.PRODUCT, [a.token, b.token], (a.shape[0], b.shape[1]), [sums])
    return handles.transpose(context, result, [axis for axis, side in enumerate((left, right)) if side.ndim == 2])


@on_tiles
def _astype(context: Context, x: Handle, dtype: Abstract) -> Handle:
    return handles.map_one(context, element_type(context.dtype(dtype)).dtype.type, x)


@Primitive
def _as_type(context: Context, x: Abstract, dtype: Abstract, *, copy: Any = True) -> Abstract:
    is_same = context.dtype(context.attribute(x, "dtype")) == context.dtype(dtype)
    return x if is_same and not context.static(copy, "`copy`") else context.call(_astype, [x, dtype])


def _view(context: Context, tile: Handle, dtype: Abstract) -> Handle:
    if element_type(context.dtype(dtype)).size != tile.type.size:
        raise CompileError(f"cannot view a tile of {tile.type.dtype} as {context.dtype(dtype)}", "the sizes must match")
    return handles.map_one(context, _viewed_as, tile, dtype)


def _viewed_as(number: Any, dtype: Any) -> Any:
    return number.view(dtype)


def _copy(context: Context, a: Handle) -> Handle:
    return handles.map_one(context, a.type.dtype.type, a)


def _full_like(context: Context, a: Handle, fill_value: Handle | Abstract, dtype: Any = None) -> Handle:
    type = a.type if is_none(dtype) else element_type(context.dtype(dtype))
    return handles.filled(context, a.shape, fill_value, type)


def _constant_like(value: int) -> Callable[..., Handle]:
    def constant_like(context: Context, a: Handle, dtype: Any = None) -> Handle:
        return _full_like(context, a, Static(value), dtype)

    return constant_like


def _viewing(rule: Callable[..., Handle]) -> Callable[..., Handle]:
    @functools.wraps(rule)
    def view(context: Context, tile: Handle, *arguments: Any, **options: Any) -> Handle:
        return handles.as_view(context, rule(context, tile, *arguments, **options), tile)

    return view


def _parts(context: Context, arrays: Abstract) -> list[Handle]:
    return [as_tile(context, unwrap(context, context.plain(item)), "each part") for item in context.unpack(arrays)]


def _concatenate(context: Context, arrays: Abstract, axis: Any = 0) -> Handle:
    if is_none(axis):
        items = [context.call(np.ravel, [item]) for item in context.unpack(arrays)]
        return indexing.join(context, _parts(context, Tuple(items)), 0)
    parts = _parts(context, arrays)
    return indexing.join(context, parts, one_axis(context, axis, parts[0].ndim))


def _stack(context: Context, arrays: Abstract, axis: Any = 0) -> Handle:
    parts = [indexing.expand_dims(context, part, axis) for part in _parts(context, arrays)]
    return indexing.join(context, parts, one_axis(context, axis, parts[0].ndim))


def _where(context: Context, condition: Handle | Abstract, *choices: Handle | Abstract) -> Handle:
    if not choices:
        raise CompileError("the positions that a mask selects are no tile, whose shape is constant")
    return handles.map_one(context, np.where, condition, *choices)


_VIEWS = "reshape ravel transpose swapaxes squeeze expand_dims broadcast_to diagonal".split()
_RULES: dict[str, Callable[..., Any]] = {name: _viewing(getattr(indexing, name)) for name in _VIEWS}
_RULES |= {"full_like": _full_like, "ones_like": _constant_like(1), "zeros_like": _constant_like(0)}
_RULES |= {"empty_like": _constant_like(0), "copy": _copy, "concatenate": _concatenate, "stack": _stack}
_RULES |= {"where": _where, "take_along_axis": indexing.take_along_axis}
for _name, _rule in _RULES.items():
    _rule.__name__ = _name  # For messages about its arguments.
_FUNCTIONS: dict[Any, Any] = {
    **{getattr(np, name): on_tiles(rule) for name, rule in _RULES.items()},
    **{getattr(np, name): getattr(library, name) for name in ("sort", "argsort", "median", "dot", "vecdot", "cross")},
    np.astype: _as_type,
}
"""The functions that tiles have of their own. They share the library's composites with other arrays."""


def _implementation(function: Any) -> Any:
    shared = FUNCTIONS.get(id(function))
    return _FUNCTIONS.get(function) or (shared if shared in COMPOSITES else None)


def _required(function: Any) -> Any:
    if (found := _implementation(function)) is None:
        name = f"{getattr(function, '__module__', 'numpy').replace('numpy', 'np')}.{function.__name__}"
        raise CompileError(f"{name}() does not take tiles", "for a function of numbers, use tiles.map")
    return found


@on_tiles
def _values(context: Context, tile: Handle) -> Any:
    return Tuple(writes.values_of(context, tile))


@on_tiles
def _share(context: Context, tile: Handle) -> tuple[int, int]:
    return share_length(context, tile.size), handles.tile_threads(context)


@on_tiles
def _describe(context: Context, tile: Handle) -> Any:
    return tile.shape, tile.type.dtype, tile.size


def _indices(context: Context, index: Handle | Abstract) -> list[Handle | Abstract]:
    return [unwrap(context, context.plain(item)) for item in index.items] if isinstance(index, Tuple) else [index]


def _replace(context: Context, tile: Reference, new: Handle) -> None:
    """Update a tile in place."""
    handles.emit(context, operations.UPDATE, [unwrap(context, tile).token], [])
    context.mutate(tile, _fields(new))


def _write_result(context: Context, out: Abstract, result: Abstract) -> Abstract:
    """Put a ufunc's result into a tile, as `out` and the in-place operators do."""
    old, new = unwrap(context, out := context.plain(out)), unwrap(context, result)
    if not isinstance(out, Reference) or not isinstance(old, Handle):
        cause = f"the result is a tile, and cannot update {context.describe(out)} in place"
        raise CompileError(cause, "write `x[...] = x[...] + tile`, or use tiles.add")
    if not isinstance(new, Handle):
        new = handles.filled(context, old.shape, new, None)
    fits = new.type.is_float == old.type.is_float is True or np.can_cast(new.type.dtype, old.type.dtype, "same_kind")
    if handles.broadcast_shape(context, [new.shape, old.shape]) != old.shape or not fits:
        found, target = (_TileType(it.shape, it.type).__kernel_description__ for it in (new, old))
        raise CompileError(f"the result is {found}, which does not fit {target}")
    if (new.shape, new.type) != (old.shape, old.type):
        new = handles.map_one(context, old.type.dtype.type, new, shape=old.shape)
    _replace(context, out, new)
    return out


_running = on_tiles(reductions.running)


class BlockTile(BlockArray):
    """An array of constant shape that the threads of a block hold together. NumPy's operators and functions take it."""

    shape = property(lambda self: _describe(self)[0])
    dtype = property(lambda self: _describe(self)[1])
    size = property(lambda self: _describe(self)[2])
    ndim = property(lambda self: len(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    real = property(lambda self: self)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    flatten, view, sort = on_tiles(indexing.flatten), on_tiles(_viewing(_view)), library.sort_in_place
    __kernel_rearranged__, __kernel_reduce__ = on_tiles(indexing.rearranged), on_tiles(reductions.reduce)

    def fill(self, value: Any) -> None:
        self[...] = value

    def item(self) -> Any:
        return self.reshape(()).item()

    @property
    def values(self) -> Any:
        """This thread's share of the elements, as a tuple. Any whose position lies beyond the tile is 0."""
        return _values(self)

    def positions(self) -> tuple[tuple[int, ...], ...]:
        """Return the index of each of `values`. If the threads do not divide the size, some lie beyond axis 0."""
        count, threads = _share(self)
        return tuple([unravel(thread_rank() % threads + threads * place, self.shape) for place in unroll(count)])

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return iter([self[row] for row in unroll(len(self))])

    @on_tiles
    def __bool__(context: Any, self: Handle) -> bool:
        raise CompileError("the truth of a tile is ambiguous", "use .any(), .all() or np.where")

    @on_tiles
    def __getitem__(context: Any, self: Handle, index: Handle | Abstract) -> Handle:
        return indexing.subscript(context, self, _indices(context, index))

    @on_tiles
    def __kernel_gather__(context: Any, self: Handle, array: Any, index: Handle | Abstract) -> Handle:
        return indexing.gather_from_array(context, array, _indices(context, index))

    @on_tiles
    def __kernel_scatter__(
        context: Any, self: Handle, array: Any, index: Handle | Abstract, value: Handle | Abstract, put: Any = None
    ) -> None:
        writes.scatter(context, array, _indices(context, index), value, put)

    @on_tiles
    def __kernel_map__(context: Any, self: Handle, function: Any, *operands: Handle | Abstract) -> list[Handle]:
        return handles.map_all(context, function, operands)

    def __kernel_accumulate__(self, ufunc: Any, axis: int, dtype: Any) -> Any:
        if ufunc is np.add or ufunc is np.multiply:
            return _running(self, ufunc, axis, dtype)
        return library.scan(reduction_of(ufunc).combine, (self.astype(dtype),), axis)

    @Primitive
    def __setitem__(context: Any, self: Reference, index: Any, value: Any) -> None:
        tile, index, value = (unwrap(context, context.plain(it)) for it in (self, index, value))
        _replace(context, self, writes.assigned(context, tile, _indices(context, index), value))

    @Primitive
    def __array_ufunc__(context: Any, self: Any, ufunc: Static, method: Abstract, *inputs: Any, **options: Any) -> Any:
        outputs, where = context.unpack(options.pop("out", Tuple(()))), options.pop("where", None)
        if ufunc.value is np.matmul:
            result = context.call(_matmul, inputs, options)
        elif ufunc.value.signature:
            result = context.call(_required(ufunc.value), inputs, options)
        else:
            result = map_elements(context, handles.partial(ufunc, **options), inputs)
        if all(map(is_none, outputs)):
            return result
        results = context.unpack(result) if len(outputs) > 1 else [result]
        if context.static(options.get("casting", NONE), "`casting`") == "unsafe":
            results = [
                context.call(cast, [context.attribute(out, "dtype"), new])
                for out, new in zip(outputs, results, strict=True)
            ]
        if where is not None:
            results = [context.call(np.where, [where, new, old]) for new, old in zip(results, outputs, strict=True)]
        pairs = zip(outputs, results, strict=True)
        written = tuple(new if is_none(out) else _write_result(context, out, new) for out, new in pairs)
        return written if len(written) > 1 else written[0]

    @Primitive
    def __array_function__(context: Any, self: Any, function: Static, classes: Any, inputs: Tuple, options: Any) -> Any:
        named = context.content(options)
        assert isinstance(named, Dict)
        return context.call(_required(function.value), inputs.items, dict(zip(named.tag, named.items, strict=True)))


def _operator(ufunc: np.ufunc, order: int) -> Primitive:
    def operate(context: Context, *operands: Abstract) -> Abstract:
        return context.call(ufunc, operands[::order])

    return Primitive(operate)


def _in_place(ufunc: np.ufunc) -> Primitive:
    def update(context: Context, self: Reference, other: Abstract) -> Abstract:
        return _write_result(context, self, context.call(ufunc, [self, other]))

    return Primitive(update)


for _name in vars(np.ndarray).keys() - vars(BlockTile).keys():
    if (_found := _implementation(getattr(np, _name, None))) is not None and _name not in ("imag", "partition"):
        setattr(BlockTile, _name, _found)
for _name, _ufunc in UFUNCS.items():
    for _prefix, _method in (("", _operator(_ufunc, 1)), ("r", _operator(_ufunc, -1)), ("i", _in_place(_ufunc))):
        if hasattr(np.ndarray, _special := f"__{_prefix}{_name.rstrip('_')}__"):
            setattr(BlockTile, _special, _method)
