"""The methods of lists, tuples and dicts."""

from __future__ import annotations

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
member(METHODS, "count", list, tuple)(lambda self, wanted: sum([int(item == wanted) for item in self]))
member(METHODS, "keys", dict)(lambda self: tuple(self))
member(METHODS, "values", dict)(Primitive(lambda context, self: tuple(containers.entries(context, self).values())))
member(METHODS, "items", dict)(Primitive(lambda context, self: tuple(containers.entries(context, self).items())))
member(METHODS, "copy", dict)(lambda self: {**self})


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


@member(METHODS, "index", list, tuple)
def _index(self: Any, wanted: Any) -> int:
    for position, item in enumerate(self):
        if item == wanted:
            return position
    raise ValueError("index(): no such item")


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
