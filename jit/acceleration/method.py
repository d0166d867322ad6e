"""An accelerated function in a class body. Python's own bound method would pass no instance to `explain`."""

from __future__ import annotations

import functools
from types import MethodType
from typing import Any


class AcceleratedMethod:
    """Binds as a function does, and gives each bound method an `explain` that knows its instance."""

    def __init__(self, function: Any) -> None:
        functools.update_wrapper(self, function)
        self.function = function

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self.function
        bound = object.__new__(AcceleratedMethod)
        bound.__dict__ = vars(self) | {"explain": functools.partial(self.function.explain, instance)}
        return MethodType(bound, instance)

    def __eq__(self, other: object) -> bool:
        return self.function is getattr(other, "function", other)

    def __hash__(self) -> int:
        return hash(self.function)
