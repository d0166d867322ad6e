"""Stand-ins for the host's lists, strings, dicts and flat iterators. Device Python.

They can be subscripted, measured and iterated over. The dialect refuses any other use, such as a write to a list.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics.slicing import unravel


class StandIn:
    methods: tuple[str, ...] = ()
    """The only attributes that the dialect allows."""

    @Primitive
    def _refuse(context: Any, *_: Any) -> None:
        raise CompileError("it uses a list, a string or a dict other than to read its items")

    __eq__: Any = _refuse
    __ne__: Any = _refuse


class Items(StandIn):
    """A list or a string. `items` is a tuple, or else an array of whose elements `kind` makes the items."""

    def __init__(self, items: Any, kind: Any = None) -> None:
        self.items, self.kind = items, kind

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        assert not isinstance(index, np.bool_)
        item = self.items[operator.index(index)]
        return item if self.kind is None else self.kind(item)

    def __iter__(self) -> Any:
        return iter(self.items) if self.kind is None else map(self.kind, self.items)


class Entries(StandIn):
    """A dict. `kind` has the keys, which are strings, of those values that a kernel can take."""

    def __init__(self, items: Any, kind: tuple[str, ...]) -> None:
        self.items, self.kind = items, kind

    def __getitem__(self, key: str) -> Any:
        return self.items[self.kind.index(key)]

    __iter__ = StandIn._refuse


class Character(StandIn):
    """An item of a string, which can be compared with another or with a constant."""

    def __init__(self, code: Any) -> None:
        self.code = code

    def __eq__(self, other: Any) -> bool:
        return int(self.code) == (int(other.code) if isinstance(other, Character) else _code_of(other))

    def __ne__(self, other: Any) -> bool:
        return not self == other


@Primitive
def _code_of(context: Any, text: Any) -> int:
    value = context.static(text, "what a character is compared with")
    return ord(value) if type(value) is str and len(value) == 1 else -1


class Elements(StandIn):
    """An array's `flat`."""

    def __init__(self, array: Any) -> None:
        self.array, self.rest = array, array.flat

    def __len__(self) -> int:
        return len(self.rest)

    def __iter__(self) -> Any:
        return iter(self.rest)

    def locate(self, index: Any) -> tuple[Any, tuple[int, ...]]:
        position, size = operator.index(index), self.array.size
        assert -size <= position < size and not isinstance(index, (bool, np.bool_))
        return self.array, unravel(position + size if position < 0 else position, self.array.shape)
