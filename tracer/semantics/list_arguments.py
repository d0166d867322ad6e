"""A list argument as a kernel sees it: its length, and tables in global memory with a row for each item."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context, NeedsConstant
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Parameter, Value, zero
from bytewarp.tracer.semantics import arrays
from bytewarp.tracer.semantics.conversion import to_integer
from bytewarp.tracer.semantics.elements import displaced
from bytewarp.tracer.semantics.sequence_view import SequenceView
from bytewarp.tracer.values.abstract import Abstract, Aggregate, Array, Scalar, Struct
from bytewarp.tracer.values.describe import StandIn
from bytewarp.tracer.values.flatten import flatten

_READ_ONLY = "a kernel cannot change a list that belongs to the host"
CELL_BYTES = 8
"""Each parameter of an item takes this much of its row, whatever its type."""


class Tables(Aggregate):
    """A pointer to the table of each run-time part of a list's items. The tag is the items' `ArgumentType`."""

    __slots__ = ()


def _load_row(context: Context, table: Abstract, row: Value, cells: Sequence[Parameter]) -> list[Value]:
    assert isinstance(table, Scalar)
    start = displaced(context, table.ssa, row, CELL_BYTES * len(cells))
    values = []
    for place, cell in enumerate(cells):
        pointer = displaced(context, start, Constant(types.I64, place), CELL_BYTES)
        values += context.emit(ops.LOAD, [pointer], [cell.type], alignment=CELL_BYTES)
        if cell.nonnegative:
            context.emit(ops.ASSUME, [context.compute(ops.LESS_EQUAL, zero(cell.type), values[-1])])
    return values


@Primitive
def _item(context: Context, owner: Struct, index: Abstract) -> Abstract:
    length, tables = owner.items
    assert isinstance(tables, Tables)
    given, row, inside = arrays.position(context, to_integer(context, index, "a list's index"), length)
    message = "index {} is out of range for a list of {}"
    context.check(inside, IndexError, message, given, context.scalar(length), kind="index")
    pairs = zip(tables.items, tables.tag.leaves(), strict=True)
    values = [value for table, leaf in pairs for value in _load_row(context, table, row, leaf.parameters(""))]
    item: Abstract = tables.tag.build(context, iter(values))
    return item


@Primitive
def _store_back(context: Context, owner: Struct, index: Abstract, value: Abstract) -> None:
    """Allow the store with which `arrays[i] += 1` ends, as it changes nothing."""
    old, new = (flatten([side], context.heap) for side in (context.call(_item, [owner, index]), value))
    if not isinstance(value, Array) or old.shape != new.shape:
        raise CompileError(_READ_ONLY, "to fill one of its arrays, write `arrays[i][:] = ...`")
    for pair in zip(old.leaves, new.leaves, strict=True):
        words = [context.cast(word, types.U64) for word in pair]
        context.check(context.compute(ops.EQUAL, *words), TypeError, _READ_ONLY)


@Primitive
def _refuse_change(context: Context, *arguments: Abstract) -> None:
    raise CompileError(_READ_ONLY, "write to one of its arrays")


class ListArgument(SequenceView, list[Any]):
    """Device Python. Its fields are `_length` and `_tables`."""

    _length: int
    __getitem__: Any = _item
    __setitem__: Any = _store_back
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __len__(self) -> int:
        return self._length


@Primitive
def _needs_rank(context: Context, *arguments: Abstract) -> None:
    raise NeedsConstant(
        "the arrays of this list differ in their number of axes, so the shape of one is unknown at compile time",
        "work on its `ravel()`, or give the arrays one number of axes",
    )


class AnyRankArray(StandIn, np.ndarray):
    """Device Python: a C-contiguous array from a list whose arrays differ in their number of axes."""

    _elements: Any
    __getitem__ = __setitem__ = __len__ = __iter__ = __getattr__ = _needs_rank

    @property
    def size(self) -> Any:
        return self._elements.size

    @property
    def dtype(self) -> Any:
        return self._elements.dtype

    @property
    def flat(self) -> Any:
        return self._elements.flat

    def ravel(self) -> Any:  # type: ignore[override]
        return self._elements

    def reshape(self, *shape: Any) -> Any:  # type: ignore[override]
        return self._elements.reshape(*shape)
