"""The class of tiles, and what NumPy's operators, methods and functions do with one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsics.position import thread_rank
from bytewarp.tiles import handles, indexing, operations, reductions
from bytewarp.tiles.handles import Handle, Shape, element_type, require_tile
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.semantics.array_operators import UFUNCS
from bytewarp.tracer.semantics.slicing import is_none, unravel
from bytewarp.tracer.types import BOOL, F32, I32, Type
from bytewarp.tracer.values.abstract import Abstract, Conflict, Dict, Reference, Scalar, Static, Struct, Tuple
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
    if not isinstance(value, Reference) or class_of(value, context.heap) is not BlockTile:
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
    """Make a primitive of a rule that takes and returns each tile as a `Handle`."""

    @functools.wraps(rule)
    def converted(context: Context, *arguments: Abstract, **keywords: Abstract) -> Any:
        def argument(value: Abstract) -> Any:
            tile = unwrap(context, context.plain(value))
            return tile if isinstance(tile, Handle) else value

        named = {name: argument(value) for name, value in keywords.items()}
        return _wrap(context, rule(context, *map(argument, arguments), **named))

    return Primitive(converted)


def _matmul(context: Context, left: Handle, right: Handle) -> Handle:
    a, b = (require_tile(context, side, "each side of `@`") for side in (left, right))
    if max(a.ndim, b.ndim) > 2 or a.shape[-1] != b.shape[0]:
        hint = "each has one or two axes, and the inner extents are equal"
        raise CompileError(f"cannot multiply tiles of shapes {a.shape} and {b.shape}", hint)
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


def _astype(context: Context, x: Handle, dtype: Abstract) -> Handle:
    return handles.map_one(context, element_type(context.dtype(dtype)).dtype.type, x)


def _copy(context: Context, a: Handle) -> Handle:
    return handles.map_one(context, a.type.dtype.type, a)


def _full_like(context: Context, a: Handle, fill_value: Any, dtype: Any = None) -> Handle:
    type = a.type if is_none(dtype) else element_type(context.dtype(dtype))
    return handles.filled(context, a.shape, fill_value, type)


def _constant_like(value: int) -> Callable[..., Handle]:
    return lambda context, a, dtype=None: _full_like(context, a, Static(value), dtype)


def _viewing(rule: Callable[..., Handle]) -> Callable[..., Handle]:
    @functools.wraps(rule)
    def view(context: Context, tile: Handle, *arguments: Any, **options: Any) -> Handle:
        return handles.as_view(context, rule(context, tile, *arguments, **options), tile)

    return view


def _parts(context: Context, arrays: Abstract) -> list[Handle]:
    return [require_tile(context, unwrap(context, item), "each part") for item in context.unpack(arrays)]


def _concatenate(context: Context, arrays: Abstract, axis: Any = 0) -> Handle:
    parts = _parts(context, arrays)
    return indexing.join(context, parts, indexing.one_axis(context, axis, parts[0].ndim))


def _stack(context: Context, arrays: Abstract, axis: Any = 0) -> Handle:
    parts = [indexing.expand_dims(context, part, axis) for part in _parts(context, arrays)]
    return indexing.join(context, parts, indexing.one_axis(context, axis, parts[0].ndim))


def _by_element(function: Any) -> Callable[..., list[Handle]]:
    def by_element(context: Context, *operands: Any, **options: Any) -> list[Handle]:
        if {"out", "where"} & options.keys() or any(isinstance(option, Handle) for option in options.values()):
            cause = f"with tiles, np.{function.__name__} takes no `out` or `where`, and no tile as a keyword"
            raise CompileError(cause, "pass tiles by position, and assign the result")
        if function is np.where and len(operands) == 1:
            raise CompileError("the positions that a mask selects are no tile, whose shape is constant")
        return handles.map_all(context, handles.partial(function, **options), operands)

    return by_element


_RULES: dict[str, Callable[..., Any]] = {
    **reductions.BY_NAME,
    **{
        name: _viewing(getattr(indexing, name))
        for name in "reshape ravel transpose swapaxes squeeze expand_dims".split()
    },
    **{"broadcast_to": _viewing(indexing.broadcast_to), "take_along_axis": indexing.take_along_axis},
    **{"full_like": _full_like, "zeros_like": _constant_like(0), "ones_like": _constant_like(1)},
    **{"astype": _astype, "copy": _copy, "concatenate": _concatenate, "stack": _stack, "dot": _matmul},
    **{name: _by_element(getattr(np, name)) for name in "where clip round isclose nan_to_num".split()},
}
for _name, _rule in _RULES.items():
    _rule.__name__ = _name  # For messages about its arguments.
_FUNCTIONS = {name: on_tiles(rule) for name, rule in _RULES.items()}
_FUNCTIONS |= {"amin": _FUNCTIONS["min"], "amax": _FUNCTIONS["max"]}


def share_length(context: Context, size: int) -> int:
    """Return how many of a tile's elements each thread has in `values`."""
    return -(-size // handles.tile_threads(context))


@on_tiles
def _values(context: Context, tile: Handle) -> Any:
    kinds = [tile.type] * share_length(context, tile.size)
    return Tuple(map(Scalar, handles.emit(context, operations.VALUES, [indexing.ravel(context, tile).token], kinds)))


@on_tiles
def _share(context: Context, tile: Handle) -> tuple[int, int]:
    return share_length(context, tile.size), handles.tile_threads(context)


@on_tiles
def _describe(context: Context, tile: Handle) -> Any:
    return tile.shape, tile.type.dtype, tile.size


def _indices(context: Context, index: Handle | Abstract) -> list[Handle | Abstract]:
    return [unwrap(context, item) for item in index.items] if isinstance(index, Tuple) else [index]


class BlockTile:
    """An array of constant shape that the threads of a block hold together. NumPy's operators and functions take it."""

    shape = property(lambda self: _describe(self)[0])
    dtype = property(lambda self: _describe(self)[1])
    size = property(lambda self: _describe(self)[2])
    ndim = property(lambda self: len(self.shape))
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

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
    def __getitem__(context: Any, self: Handle, index: Any) -> Handle:
        return indexing.subscript(context, self, _indices(context, index))

    @on_tiles
    def __kernel_gather__(context: Any, self: Handle, array: Any, index: Any) -> Handle:
        return indexing.gather_from_array(context, array, _indices(context, index))

    @on_tiles
    def __setitem__(context: Any, self: Handle, index: Any, value: Any) -> None:
        raise CompileError("the elements of a tile cannot be assigned", "build a new tile with np.where")

    @Primitive
    def __array_ufunc__(context: Any, self: Any, ufunc: Static, method: Abstract, *inputs: Any, **options: Any) -> Any:
        rule = _matmul if ufunc.value is np.matmul else _by_element(ufunc.value)
        return context.call(on_tiles(rule), inputs, options)

    @Primitive
    def __array_function__(context: Any, self: Any, function: Static, classes: Any, inputs: Tuple, options: Any) -> Any:
        if (name := function.value.__name__) not in _FUNCTIONS:
            raise CompileError(f"np.{name}() does not take tiles", "for a function of numbers, use tiles.map")
        named = context.content(options)
        assert isinstance(named, Dict)
        return context.call(_FUNCTIONS[name], inputs.items, dict(zip(named.tag, named.items, strict=True)))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _operator(ufunc: np.ufunc, order: int) -> Primitive:
    def operate(context: Context, *operands: Abstract) -> Abstract:
        return context.call(ufunc, operands[::order])

    return Primitive(operate)


def _in_place(ufunc: np.ufunc) -> Primitive:
    def update(context: Context, self: Reference, other: Abstract) -> Abstract:
        old, new = unwrap(context, self), unwrap(context, context.call(ufunc, [self, other]))
        fits = new.type.is_float == old.type.is_float is True or np.can_cast(
            new.type.dtype, old.type.dtype, "same_kind"
        )
        if new.shape != old.shape or not fits:
            result, target = (_TileType(it.shape, it.type).__kernel_description__ for it in (new, old))
            raise CompileError(f"the result is {result}, which does not fit {target}")
        handles.emit(context, operations.UPDATE, [old.token], [])
        context.mutate(self, _fields(handles.astype(context, new, old.type)))
        return self

    return Primitive(update)


for _name in _FUNCTIONS.keys() & vars(np.ndarray).keys():
    setattr(BlockTile, _name, _FUNCTIONS[_name])
for _name, _ufunc in UFUNCS.items():
    for _prefix, _method in (("", _operator(_ufunc, 1)), ("r", _operator(_ufunc, -1)), ("i", _in_place(_ufunc))):
        if hasattr(np.ndarray, _special := f"__{_prefix}{_name.rstrip('_')}__"):
            setattr(BlockTile, _special, _method)
