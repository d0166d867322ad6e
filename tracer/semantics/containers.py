"""Tuples, lists and dicts. Their lengths and keys are known at compile time, and their items live in registers."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context, LimitExceeded, NeedsConstant
from bytewarp.tracer.interpret import limits
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Value
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import arrays, folding
from bytewarp.tracer.semantics.conversion import NEVER, choose, pick, to_integer
from bytewarp.tracer.semantics.identity import are_identical, same_item
from bytewarp.tracer.semantics.sequence_view import SequenceView
from bytewarp.tracer.values.abstract import (
    Abstract,
    Aggregate,
    Dict,
    List,
    Reference,
    Scalar,
    Slice,
    Static,
    Struct,
    Tuple,
)
from bytewarp.tracer.values.describe import class_of

_MAX_NESTING = 8
_KEY = "a dict's key"
_NO_HEAP = "kernels have no hash tables; index an array instead"


def replace(context: Context, owner: Abstract, content: Aggregate) -> None:
    """Give a list or dict new contents."""
    owner = context.plain(owner)
    if not isinstance(owner, Reference):
        raise CompileError(
            f"a kernel cannot change {context.describe(owner)} that belongs to the host",
            "copy it with list(...) or dict(...), or write to an array",
        )
    context.mutate(owner, content)


def like(context: Context, model: Aggregate, items: Sequence[Abstract]) -> Abstract:
    """Return a new tuple or list, whichever `model` is."""
    return context.allocate(List(items)) if isinstance(model, List) else Tuple(items)


def extend(context: Context, owner: Abstract, items: Sequence[Abstract]) -> None:
    if isinstance(owner, Static) and isinstance(owner.value, frozenset):
        raise CompileError("kernels cannot build this set", "use a tuple")
    replace(context, owner, List([*context.unpack(owner), *items]))


def new_set(context: Context, items: Sequence[Abstract]) -> Abstract:
    return folding.evaluate(context, set, [context.static(item, "a set's item", "use a tuple") for item in items])


def as_dict(entries: dict[Any, Abstract]) -> Dict:
    return Dict(entries.values(), tuple(entries))


def key_of(context: Context, key: Abstract, among: tuple[Any, ...] = ()) -> Any:
    """Return a key that the host is about to hash, and to compare with others."""
    value = context.static(key, _KEY, _NO_HEAP)
    folding.evaluate(context, hash, value)
    if folding.watch_keys(context, value):
        folding.watch_keys(context, among)
    return value


def new_dict(context: Context, pairs: Iterable[Sequence[Abstract]]) -> Abstract:
    return context.allocate(as_dict({key_of(context, key): value for key, value in pairs}))


def entries(context: Context, mapping: Abstract) -> dict[Any, Abstract]:
    content = context.content(mapping)
    if not isinstance(content, Dict):
        raise CompileError(f"expected a dict, but this is {context.describe(mapping)}")
    return dict(zip(content.tag, content.items, strict=True))


def update(context: Context, owner: Abstract, mapping: Abstract, refuse_duplicates: bool = False) -> None:
    old, new = entries(context, owner), entries(context, mapping)
    for key in new:
        if refuse_duplicates and key in old:
            raise CompileError(f"two values for the keyword argument '{key}'")
    replace(context, owner, as_dict(old | new))


def _position(context: Context, sequence: Aggregate, index: Abstract) -> Abstract:
    index, length = to_integer(context, index, "an index"), len(sequence.items)
    if not length or (isinstance(index, Static) and not -length <= index.value < length):
        shown = f" {index.value}" if isinstance(index, Static) else ""
        raise CompileError(f"index{shown} is out of range for {context.describe(sequence)}")
    if isinstance(index, Static):
        return index
    given, start, inside = arrays.position(context, index, Static(length))
    context.check(
        inside, IndexError, f"index {{}} is out of range for {context.describe(sequence)}", given, kind="index"
    )
    return Scalar(start, True)


def _bounds(context: Context, index: Slice) -> slice:
    bounds: slice = context.static(index, "a slice of a tuple or list")
    folding.evaluate(context, bounds.indices, 0)
    return bounds


def get(context: Context, container: Aggregate, index: Abstract) -> Abstract:
    if isinstance(container, Dict):
        return lookup(context, container, index, None)
    if isinstance(index, Slice):
        return like(context, container, container.items[_bounds(context, index)])
    return _item_at(context, container, container.items, _position(context, container, index))


def _item_at(context: Context, container: Abstract, items: Sequence[Abstract], position: Abstract) -> Abstract:
    """Return the item at a position that is in range. `container` is for messages."""
    if isinstance(position, Static):
        return context.adopt(items[position.value])
    classes = {class_of(item, context.heap) for item in items}
    try:
        if classes != {list} or not any(isinstance(item, Reference) for item in items):
            return pick(context, position, [_as_values(context, item) for item in items])
    except NeedsConstant:
        pass
    if classes in ({list}, {tuple}):
        return Struct.of(_ChosenList if list in classes else _ChosenTuple, {"_rows": Tuple(items), "_choice": position})
    reason = "they differ in type, or are mutable objects or functions"
    ints = [item.value for item in items if isinstance(item, Static) and type(item.value) is int]
    if not all(types.I64.minimum <= each <= types.I64.maximum for each in ints):
        reason = "one of them does not fit a 64-bit int"
    raise NeedsConstant(
        f"a run-time index cannot choose among the items of {context.describe(container)}: {reason}",
        "index it with a constant, or loop over it",
    )


def _as_values(context: Context, item: Abstract, depth: int = _MAX_NESTING) -> Abstract:
    """Replace the host's arrays and lists within an item by their contents, among which a run-time index can choose."""
    if isinstance(item, Static) and type(item.value) in (list, dict) and depth:
        item = context.content(item)
    if isinstance(item, (Tuple, List, Dict)):
        return item.with_items(_as_values(context, part, max(depth - 1, 0)) for part in item.items)
    return context.adopt(item)


def _rows_of(context: Context, chosen: Struct) -> list[tuple[Abstract, ...]]:
    return [tuple(context.unpack(row)) for row in context.unpack(chosen.fields["_rows"])]


@Primitive
def _chosen_length(context: Context, chosen: Struct) -> Abstract:
    return pick(context, chosen.fields["_choice"], [Static(len(row)) for row in _rows_of(context, chosen)])


def _chosen_position(context: Context, chosen: Struct, index: Abstract) -> Abstract:
    """Return where an item of the chosen row is among the items of all rows."""
    length = context.call(_chosen_length, [chosen])
    given, start, inside = arrays.position(context, to_integer(context, index, "an index"), length)
    message = "index {} is out of range for a sequence of {}"
    context.check(inside, IndexError, message, given, context.scalar(length), kind="index")
    starts = [0, *itertools.accumulate(map(len, _rows_of(context, chosen)))][:-1]
    return context.operate("add", pick(context, chosen.fields["_choice"], [*map(Static, starts)]), Scalar(start, True))


@Primitive
def _chosen_get(context: Context, chosen: Struct, index: Abstract) -> Abstract:
    rows = _rows_of(context, chosen)
    if isinstance(index, Slice):
        model = List(()) if issubclass(chosen.cls, list) else Tuple(())
        parts = [like(context, model, row[_bounds(context, index)]) for row in rows]
        return _item_at(context, chosen, parts, chosen.fields["_choice"])
    items = [item for row in rows for item in row] or [Static(0)]  # With no items, the check always fails.
    return _item_at(context, chosen, items, _chosen_position(context, chosen, index))


@Primitive
def _chosen_assign(context: Context, chosen: Struct, index: Abstract, value: Abstract) -> None:
    position, places = _chosen_position(context, chosen, index), itertools.count()
    for row in context.unpack(chosen.fields["_rows"]):
        items = context.unpack(row)
        tests = [context.truth(context.operate("eq", position, next(places))) for _ in items]
        replace(context, row, List(choose(context, here, value, item) for here, item in zip(tests, items, strict=True)))


class _ChosenTuple(SequenceView, tuple[Any, ...]):
    """Device Python: the one at the run-time position `_choice` among `_rows`, which may differ in length."""

    __len__: Any = _chosen_length
    __getitem__: Any = _chosen_get


class _ChosenList(SequenceView, list[Any]):
    """Device Python: as `_ChosenTuple`, for lists. It sees and makes changes to the row itself."""

    __len__: Any = _chosen_length
    __getitem__: Any = _chosen_get
    __setitem__: Any = _chosen_assign


def lookup(context: Context, mapping: Dict, key: Abstract, default: Abstract | None) -> Abstract:
    """Return `mapping[key]`, or with a default `mapping.get(key, default)`. The key may be a run-time value."""
    if isinstance(key, Static) or folding.constants(context, [key]) is not MISSING or not mapping.items:
        name = key_of(context, key, mapping.tag)
        found = dict(zip(mapping.tag, mapping.items, strict=True)).get(name, default)
        if found is None:
            raise CompileError(f"KeyError: {name!r}", f"the keys are {list(mapping.tag)}")
        return context.adopt(found)
    result = default or mapping.items[-1]
    any_match: Value = NEVER
    for name, item in zip(mapping.tag, mapping.items, strict=True):
        match = context.truth(context.operate("eq", key, name))
        result, any_match = choose(context, match, item, result), context.compute(ops.OR, any_match, match)
    if default is None:
        context.check(any_match, KeyError, "the dict has no such key")
    return result


def assign(context: Context, owner: Abstract, container: Aggregate, index: Abstract, value: Abstract) -> None:
    if isinstance(container, Dict):
        return replace(
            context, owner, as_dict(entries(context, owner) | {key_of(context, index, container.tag): value})
        )
    items = list(container.items)
    if isinstance(index, Slice):
        folding.evaluate(context, operator.setitem, items, _bounds(context, index), context.unpack(value))
    elif isinstance(position := _position(context, container, index), Static):
        if items[position.value] is value:  # As after `arrays[0] += 1`, which even a list of the host allows.
            return
        items[position.value] = value
    else:
        for place, item in enumerate(items):
            here = context.compute(ops.EQUAL, context.scalar(position), Constant(types.I64, place))
            items[place] = choose(context, here, value, item)
    replace(context, owner, List(items))


def delete(context: Context, owner: Abstract, container: Aggregate, index: Abstract) -> None:
    if isinstance(container, Dict):
        kept, key = entries(context, owner), key_of(context, index, container.tag)
        if kept.pop(key, None) is None:
            raise CompileError(f"KeyError: {key!r}", f"the keys are {list(container.tag)}")
        return replace(context, owner, as_dict(kept))
    items = list(container.items)
    folding.evaluate(context, operator.delitem, items, context.static(index, "the index of a deleted item"))
    replace(context, owner, List(items))


def combine(context: Context, name: str, left: Abstract, right: Abstract) -> Abstract | None:
    """Apply `+`, `*` or `|` to containers. Return None if it does not take them."""
    first, second = context.content(left), context.content(right)
    if name == "or_" and isinstance(first, Dict) and isinstance(second, Dict):
        return context.allocate(as_dict(entries(context, first) | entries(context, second)))
    if name == "mul" and isinstance(second, (Tuple, List)):
        first, second = second, first
    if not isinstance(first, (Tuple, List)):
        return None
    if name == "add" and isinstance(second, type(first)):
        return like(context, first, first.items + second.items)
    if name != "mul":
        return None
    hint = "a container's length is fixed at compile time; use a bw.Const, or a `bw.local` array"
    count = context.static(to_integer(context, second, "the count"), "the count", hint)
    if count * len(first.items) > limits.UNROLL:
        raise LimitExceeded(f"a tuple or list may have at most {limits.UNROLL} items", "use a `bw.local` array")
    return like(context, first, first.items * count)


@Primitive
def compare_sequences(context: Context, name: Abstract, compare: Abstract, left: Abstract, right: Abstract) -> Abstract:
    pairs = zip(context.unpack(left), context.unpack(right), strict=False)
    identical = tuple(are_identical(context, *pair) for pair in pairs)
    return context.call(_compare_sequences, [name, compare, left, right, identical])


def _compare_sequences(name: str, compare: Any, left: Any, right: Any, identical: Any) -> Any:
    """Device Python: the first items that differ decide, or else the lengths."""
    if name in ("eq", "ne") and len(left) != len(right):
        return name == "ne"
    for first, second, known in zip(left, right, identical):  # noqa: B905
        if not same_item(first, second, known):
            return name == "ne" if name in ("eq", "ne") else compare(first, second)
    return compare(len(left), len(right))


@Primitive
def compare_dicts(context: Context, name: Abstract, left: Abstract, right: Abstract) -> Abstract:
    """Apply `==` or `!=`."""
    first, second = entries(context, left), entries(context, right)
    folding.watch_keys(context, [*first, *second])
    if first.keys() != second.keys():
        return Static(context.static(name, "the operator") == "ne")
    values = Tuple(first.values()), Tuple(second[key] for key in first)
    return context.operate(context.static(name, "the operator"), *values)


@Primitive
def find(context: Context, sequence: Abstract, wanted: Abstract) -> Abstract:
    """Return the position of the first item of a tuple or list that is `wanted`, or -1."""
    identical = tuple(are_identical(context, item, wanted) for item in context.unpack(sequence))
    return context.call(_find, [sequence, wanted, identical])


def _find(sequence: Any, wanted: Any, identical: Any) -> int:
    for position, item in enumerate(sequence):
        if same_item(item, wanted, identical[position]):
            return position
    return -1


@Primitive
def contains(context: Context, container: Abstract, wanted: Abstract) -> Abstract:
    if isinstance(context.content(container), (Tuple, List)):
        return context.operate("ge", context.call(find, [container, wanted]), 0)
    return context.call(_search, [container, wanted])


def _search(container: Any, wanted: Any) -> bool:
    """Device Python."""
    if isinstance(container, range):
        steps, rest = divmod(wanted - container.start, container.step)
        return bool(rest == 0 and 0 <= steps < len(container))
    is_array = isinstance(container, np.ndarray)
    for item in container.flat if is_array else container:
        if same_item(item, wanted, False if is_array else None):
            return True
    return False


def range_item(steps: range, index: int) -> int:
    """Device Python."""
    if not -len(steps) <= index < len(steps):
        raise IndexError(f"index {index} is out of range for a range of {len(steps)}")
    return steps.start + steps.step * int(index + len(steps) if index < 0 else index)
