"""The text of a generated function, and the objects that it names."""

from __future__ import annotations

import itertools
from typing import Any


class Source:
    """Statements for the body of a loop that runs once, so that `break` gives up."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self._numbers = itertools.count()

    def name(self, value: Any) -> str:
        """Return the global name of an object."""
        name = f"known_{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def variables(self, count: int) -> list[str]:
        return [f"local_{next(self._numbers)}" for _ in range(count)]

    def let(self, expression: str) -> str:
        (variable,) = self.variables(1)
        self.lines.append(f"{variable} = {expression}")
        return variable

    def unpack(self, expression: str, count: int) -> list[str]:
        """Take a sequence apart. One of another length raises, which also gives up."""
        variables = self.variables(count)
        self.lines.append(f"[{', '.join(variables)}] = {expression}")
        return variables

    def give_up_if(self, condition: str, depth: int = 0) -> None:
        self.lines.append(f"{'    ' * depth}if {condition}: break")
