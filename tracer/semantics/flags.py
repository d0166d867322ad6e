"""The operators of `enum.Flag`.

An `IntFlag` that is combined at run time becomes a plain int of the same value. The few operations that could tell
the two apart are refused, so no kernel sees the difference.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Sequence

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import folding
from bytewarp.tracer.values.abstract import WEAK_INT, Abstract, Member, Scalar, Static, number_type
from bytewarp.tracer.values.describe import class_of

OPERATORS = frozenset({"invert", "and_", "or_", "xor", "iand", "ior", "ixor", "is_", "is_not"})


def operate(context: Context, name: str, operands: Sequence[Abstract]) -> Abstract | None:
    """Apply one of `OPERATORS` to constant flags. Return None if the usual rules apply."""
    flags = [
        it for it in operands if isinstance(it, (Static, Member)) and issubclass(class_of(it, context.heap), enum.Flag)
    ]
    if name in ("is_", "is_not"):
        for flag in flags:
            for other in operands:
                refuse_if_erased(context, other, class_of(flag, context.heap))
        return None
    if name == "invert" and not flags and not (context.location and context.location.internal):
        for cls in context.reads.classes():
            refuse_if_erased(context, operands[0], cls)
    if not flags or any(context.special(it, f"__{name.rstrip('_')}__") for it in flags):
        return None
    values = folding.constants(context, operands)
    if values is not MISSING:
        return folding.evaluate(context, getattr(operator, name), *values)
    if name == "invert":  # A flag's `~` keeps to the flag's own bits, unlike an int's.
        raise CompileError("`~` needs a flag that is known at compile time", "compute with its .value")
    return None


def refuse_if_erased(context: Context, value: Abstract, cls: type) -> None:
    """Refuse a run-time int that in Python might be a flag of this class."""
    is_flag = issubclass(cls, enum.Flag) and issubclass(cls, int) and cls is not enum.IntFlag
    if is_flag and isinstance(value, Scalar) and number_type(value) == WEAK_INT:
        raise CompileError(
            f"a kernel cannot tell this int from a {cls.__name__} that was combined at run time",
            "compare with `==`; invert with `x ^ mask`, or for a plain int with `-1 - x`",
        )
