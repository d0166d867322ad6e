"""Typing rules that also change what operators, functions and attributes do, as Numba's must."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bytewarp.tracer import library
from bytewarp.tracer.context import Context
from bytewarp.tracer.decode.program import Instruction
from bytewarp.tracer.semantics.rules import Rules
from bytewarp.tracer.values.abstract import Abstract


class Dialect(Rules):
    """Each method here gives Python's meaning. A subclass overrides those that differ."""

    def execute(self, context: Context, step: Instruction, arguments: Sequence[Abstract]) -> Abstract | None:
        """Return the result of one of the user's own instructions, before any `Mixed` argument is split, or None."""
        return None

    def operate(self, context: Context, name: str, operands: Sequence[Abstract]) -> Abstract | None:
        """Return the result of an operator that does not mean what it does in Python, or None."""
        return None

    def implementation(self, callee: Any) -> Any:
        """Return the Primitive or device function that stands for a host callable in kernels, or None."""
        return library.implementation(callee)

    def attribute(self, context: Context, owner: Abstract, name: str) -> Abstract | None:
        """Return an attribute of a number, array or built-in container, or None."""
        return library.attribute(context, owner, name)
