"""What a kernel can ask of the compiler: unrolled loops, compile-time assertions and checks."""

from __future__ import annotations

import dataclasses
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context, NeedsConstant
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.iterables import new_range
from bytewarp.tracer.library.registry import implements
from bytewarp.tracer.mir.ir import Constant
from bytewarp.tracer.values.abstract import Abstract, Range


def unroll(*bounds: int) -> range:
    """Like `range`, but a loop over it is unrolled and its variable is a compile-time value."""
    return range(*bounds)


def static_assert(condition: Any, message: str = "") -> None:
    """Refuse to compile unless a compile-time condition holds."""
    if not condition:
        raise AssertionError(message)


def checked(function: Any, /, *arguments: Any) -> Any:
    """Call a function with bounds checks on, even in a kernel that has them off."""
    return function(*arguments)


@implements(checked)
@Primitive
def _checked(context: Context, function: Abstract, /, *arguments: Abstract) -> Abstract:
    options = context.options
    context.options = dataclasses.replace(options, boundscheck=True)
    try:
        return context.call(function, arguments)
    finally:
        context.options = options


@implements(unroll)
@Primitive
def _unroll(context: Context, *bounds: Abstract) -> Abstract:
    for bound in bounds:
        context.static(bound, "the bound of an unrolled loop", "annotate the parameter with `bw.Const`, or use `range`")
    return Range(new_range(context, bounds).items, True)


@implements(static_assert)
@Primitive
def _static_assert(context: Context, condition: Abstract, message: Any = "a static assertion fails") -> None:
    holds = context.truth(condition)
    if not isinstance(holds, Constant):
        raise NeedsConstant("the condition of static_assert is not known at compile time", "use a plain `assert`")
    if not holds.value:
        raise CompileError(context.static(message, "the message"))
