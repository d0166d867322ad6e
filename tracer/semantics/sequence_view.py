"""The base of the device classes that stand for a list or tuple whose items are not at hand one by one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from bytewarp.tracer.values.describe import StandIn


class SequenceView(StandIn):
    """Device Python. A subclass defines `__len__` and `__getitem__`, and also inherits from `list` or `tuple`."""

    __slots__ = ()
    __len__: Any
    __getitem__: Any

    def __iter__(self) -> Iterator[Any]:
        for position in range(len(self)):
            yield self[position]

    def _copy(self) -> Any:
        """Return a real list or tuple, which needs a length that is known at compile time."""
        items = [self[position] for position in range(len(self))]
        return items if isinstance(self, list) else tuple(items)

    def __eq__(self, other: object) -> Any:
        return self._copy() == other

    def __add__(self, other: Any) -> Any:
        return self._copy() + other

    def __radd__(self, other: Any) -> Any:
        return other + self._copy()
