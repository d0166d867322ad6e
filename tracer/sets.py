"""Sets at compile time. A kernel cannot change one, and visits its items in the order that Python does."""

from __future__ import annotations

from collections.abc import Set
from typing import Any, Self

from bytewarp.errors import CompileError
from bytewarp.tracer.intrinsic import Primitive


def _refuse_change(context: Any, *operands: Any) -> None:
    raise CompileError("a kernel cannot change a set", "build a new one, as in `s = s | other`")


class SetSnapshot(frozenset[Any]):
    """Stands for a `set`. The host computes with `original`, because a copy may hold its items in another order."""

    original: set[Any]
    __ior__ = __iand__ = __isub__ = __ixor__ = Primitive(_refuse_change)

    def __new__(cls, original: set[Any]) -> Self:
        snapshot = super().__new__(cls, original)
        snapshot.original = original
        return snapshot


def original(value: Any) -> Any:
    """Return the set that a snapshot stands for, and any other value as it is."""
    return value.original if isinstance(value, SetSnapshot) else value


def has_stable_order(items: Set[Any] | tuple[Any, ...]) -> bool:
    """Say whether these items hash alike in every process, as numbers do and strings do not."""
    return all(
        has_stable_order(item) if type(item) is tuple else type(item) in (bool, int, float) and item == item
        for item in items
    )
