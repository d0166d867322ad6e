"""A setting that `with` blocks nest, private to each thread and asyncio task."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")


class Scope(Generic[T]):
    """The value of the innermost open `with` block, or None."""

    def __init__(self, name: str) -> None:
        self._value: ContextVar[T | None] = ContextVar(name, default=None)
        self._outer: ContextVar[tuple[T | None, ...]] = ContextVar(f"outer {name}", default=())
        # The variable's own method, because every launch calls it.
        self.get = self._value.get
        self.set = self._value.set

    def enter(self, value: T) -> None:
        self._outer.set((*self._outer.get(), self.get()))
        self.set(value)

    def exit(self) -> None:
        *outer, value = self._outer.get()
        self._outer.set(tuple(outer))
        self.set(value)
