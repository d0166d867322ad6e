"""What a kernel can ask of the compiler: unrolled loops, compile-time assertions, checks and fast math."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context, NeedsConstant
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.iterables import new_range
from bytewarp.tracer.library.registry import implements
from bytewarp.tracer.mir.ir import Constant
from bytewarp.tracer.values.abstract import Abstract, Range

_P = ParamSpec("_P")
_R = TypeVar("_R")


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


def fastmath(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Return a device function that is compiled as under `kernel(fastmath=True)`, with all that it calls.

    The caller's own arithmetic still rounds as written. It serves as a decorator, and changes nothing on the host.
    """
    return functools.wraps(function)(_with_fastmath(function))


@implements(fastmath)
def _with_fastmath(function: Any) -> Any:
    return lambda *arguments, **keywords: _call_fast(function, *arguments, **keywords)


def _call_fast(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)


@contextlib.contextmanager
def changed_options(context: Context, **changes: Any) -> Iterator[None]:
    options = context.options
    context.options = dataclasses.replace(options, **changes)
    try:
        yield
    finally:
        context.options = options


@implements(checked)
@Primitive
def _checked(context: Context, function: Abstract, /, *arguments: Abstract) -> Abstract:
    with changed_options(context, boundscheck=True):
        return context.call(function, arguments)


@implements(_call_fast)
@Primitive
def _fast(context: Context, function: Abstract, /, *arguments: Abstract, **keywords: Abstract) -> Abstract:
    with changed_options(context, fastmath=True):
        return context.call(function, arguments, keywords)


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
