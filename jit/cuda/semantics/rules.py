"""Numba's typing, as a table for the tracer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from bytewarp.cuda.semantics import foreign, functions, operators, overloading
from bytewarp.cuda.semantics.numbers import dtype_of, primitive, promote, type_of, typed
from bytewarp.tracer import library
from bytewarp.tracer.context import Context
from bytewarp.tracer.dialect import Dialect
from bytewarp.tracer.types import GENERIC, U64
from bytewarp.tracer.values.abstract import Abstract, Array, Method, NumberType, Scalar, Static, Tuple, number_type


class _Ctypes(NamedTuple):
    data: int


@dataclasses.dataclass(frozen=True, repr=False)
class NumbaRules(Dialect):
    """The rules of one `cuda.jit` function."""

    fastmath: bool = False
    debug: bool = False
    inline: bool = False
    """Numba would inline the function, so each call has shared arrays of its own."""
    link: tuple[Any, ...] = ()
    """The libraries that define declared functions. Their digests reach the disk cache through the trace's reads."""
    instance: str = dataclasses.field(default="", compare=False)
    """Names the function and its argument types. Numba compiles each such instance once, with its own shared arrays."""

    checks_unassigned = False
    contracts = True
    checks_integers = False
    unifies = True

    def __repr__(self) -> str:
        return f"Rules(numba, fastmath={self.fastmath}, debug={self.debug})"

    def operand_type(self, operator: str, left: NumberType, right: NumberType) -> NumberType:
        return operators.operand_type(operator, left, right)

    def operate(self, context: Context, name: str, operands: Sequence[Abstract]) -> Abstract | None:
        return operators.operate(context, name, operands, self.fastmath, self.debug)

    def join(self, values: Sequence[Abstract]) -> NumberType | None:
        numbers = [number for number in map(type_of, values) if number is not None]
        if len(numbers) < len(values):
            return None
        result = functools.reduce(promote, numbers)
        # A loop counter or an extent stays a Python int, as the tracer expects.
        return result._replace(weak=all(number_type(value) == result._replace(weak=True) for value in values))

    def implementation(self, callee: Any) -> Any:
        found = functions.implementation(callee, self.fastmath) or super().implementation(callee)
        return found or foreign.implementation(callee)

    def attribute(self, context: Context, owner: Abstract, name: str) -> Abstract | None:
        if isinstance(owner, Array) and name in (owner.dtype.names or ()):
            return context.operate("getitem", owner, name)
        if isinstance(owner, Array) and name == "ctypes":
            return Tuple([Scalar(context.cast(context.cast(owner.pointer, GENERIC), U64))], _Ctypes)
        found = super().attribute(context, typed(owner), name) or overloading.attribute(context, owner, name)
        return Method((Static(_view), typed(owner))) if found and name == "view" else found


@primitive("view")
def _view(context: Context, owner: Abstract, dtype: Abstract) -> Abstract:
    return context.call(library.attribute(context, owner, "view"), [dtype_of(context, dtype)])
