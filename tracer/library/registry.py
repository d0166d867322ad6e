"""The tables that say what stands for a host function, method or property in a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Implementation = TypeVar("_Implementation")
_Decorator = Callable[[_Implementation], _Implementation]

FUNCTIONS: dict[int, Any] = {}
"""By the identity of the host callable, which need not be hashable."""
METHODS: dict[tuple[type, str], Any] = {}
PROPERTIES: dict[tuple[type, str], Any] = {}
COMPOSITES: set[Any] = set()
"""The implementations that reach elements only through other NumPy calls and `BlockArray`, and so take tiles too."""
_KEPT_ALIVE: list[Any] = []


def implements(*callables: Any) -> _Decorator[Any]:
    """Register a Primitive or device function. A None stands for a function that this Python or NumPy lacks."""

    def register(implementation: _Implementation) -> _Implementation:
        _KEPT_ALIVE.extend(callables)
        FUNCTIONS.update((id(host), implementation) for host in callables if host is not None)
        return implementation

    return register


def composite(*callables: Any) -> _Decorator[Any]:
    """As `implements`, for one of `COMPOSITES`."""

    def register(implementation: _Implementation) -> _Implementation:
        COMPOSITES.add(implementation)
        implements(*callables)(implementation)
        return implementation

    return register


def member(table: dict[tuple[type, str], Any], name: str, *classes: type) -> _Decorator[Any]:
    """Register a method or property of some classes. It takes the owner first."""

    def register(implementation: _Implementation) -> _Implementation:
        for cls in classes:
            table[cls, name] = implementation
            if table is METHODS:
                implements(vars(cls).get(name))(implementation)
        return implementation

    return register
