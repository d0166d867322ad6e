"""The methods of lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import ItemsView, KeysView, ValuesView
from typing import Any

from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.iterables import sorted_list
from bytewarp.tracer.library.registry import METHODS, implements, member
from bytewarp.tracer.semantics import containers
from bytewarp.tracer.values.abstract import Abstract, Dict

member(METHODS, "append", list)(Primitive(lambda context, self, item: containers.extend(context, self, [item])))
member(METHODS, "extend", list)(
    Primitive(lambda context, self, new: containers.extend(context, self, context.unpack(new)))
)
member(METHODS, "copy", list)(lambda self: list(self))
member(METHODS, "keys", dict)(lambda self: _Keys(self))
member(METHODS, "values", dict)(lambda self: _Values(self))
member(METHODS, "items", dict)(lambda self: _Items(self))
member(METHODS, "copy", dict)(lambda self: {**self})


class _View:
    """What a dict's `keys`, `values` and `items` return. It shows later changes to the dict."""

    title = ""

    def __init__(self, mapping: dict[Any, Any]) -> None:
        self.mapping = mapping

    def entry(self, key: Any) -> Any:
        return key

    def __len__(self) -> int:
        return len(self.mapping)

    def __iter__(self) -> Any:
        return (self.entry(key) for key in self.mapping)

    def __reversed__(self) -> Any:
        return (self.entry(key) for key in reversed(self.mapping))

    def __repr__(self) -> str:
        return f"dict_{self.title}({list(self)})"


@ValuesView.register
class _Values(_View):
    title = "values"

    def entry(self, key: Any) -> Any:
        return self.mapping[key]


class _SetView(_View):
    """A view that compares as a set does."""

    def __le__(self, other: Any) -> Any:
        return all([entry in other for entry in self]) if isinstance(other, _SETS) else NotImplemented

    def __eq__(self, other: Any) -> Any:
        return isinstance(other, _SETS) and len(self) == len(other) and self <= other


_SETS = (_SetView, set, frozenset)


@KeysView.register
class _Keys(_SetView):
    title = "keys"


@ItemsView.register
class _Items(_SetView):
    title = "items"

    def entry(self, key: Any) -> Any:
        return key, self.mapping[key]


@member(METHODS, "insert", list)
def _insert(self: list[Any], index: int, item: Any) -> None:
    self[index:index] = (item,)


@member(METHODS, "pop", list)
def _pop_item(self: list[Any], index: int = -1) -> Any:
    item = self[index]
    del self[index]
    return item


@member(METHODS, "clear", list)
def _clear(self: list[Any]) -> None:
    del self[:]


@member(METHODS, "reverse", list)
def _reverse(self: list[Any]) -> None:
    self[:] = self[::-1]


@member(METHODS, "sort", list)
def _sort(self: list[Any], *, key: Any = None, reverse: bool = False) -> None:
    self[:] = sorted_list(self, key=key, reverse=reverse)


@member(METHODS, "count", list, tuple)
@Primitive
def _count(context: Context, self: Abstract, wanted: Abstract) -> Abstract:
    found = [context.operate("contains", (item,), wanted) for item in context.unpack(self)]
    return context.call(sum, [tuple(found)])


@member(METHODS, "index", list, tuple)
@Primitive
def _index(context: Context, self: Abstract, wanted: Abstract) -> Abstract:
    position = context.call(containers.find, [self, wanted])
    context.check(context.truth(context.operate("ge", position, 0)), ValueError, "index(): no such item")
    return position


@implements(dict)
def _dict(source: Any = (), /, **entries: Any) -> dict[Any, Any]:
    return {**(source if isinstance(source, dict) else {key: value for key, value in source}), **entries}


@member(METHODS, "get", dict)
@Primitive
def _get(context: Context, self: Abstract, key: Abstract, default: Any = None) -> Abstract:
    mapping = context.content(self)
    assert isinstance(mapping, Dict)
    return containers.lookup(context, mapping, key, default)


@member(METHODS, "pop", dict)
def _pop_entry(self: dict[Any, Any], key: Any, *default: Any) -> Any:
    if default and key not in self:
        return default[0]
    value = self[key]
    del self[key]
    return value


@member(METHODS, "setdefault", dict)
def _set_default(self: dict[Any, Any], key: Any, default: Any = None) -> Any:
    if key not in self:
        self[key] = default
    return self[key]


@member(METHODS, "update", dict)
def _update(self: dict[Any, Any], source: Any = (), /, **entries: Any) -> None:
    self |= _dict(source, **entries)
