"""What device code tells differentiation: where a gradient stops, and a function's own derivative."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Declaration, Expansion, Intrinsic
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.values import flatten
from bytewarp.tracer.values.abstract import Abstract, Array, Scalar, Struct, number_type


def _stop_gradient(context: Context, value: Abstract) -> Abstract:
    """Return a number, or a tuple or struct of numbers, as a constant of [differentiation](gradients.md)."""

    def stop(leaf: Value) -> Value:
        if leaf.type.is_pointer:
            raise CompileError("stop_gradient takes numbers, not an array in memory", "apply it to each element")
        return context.emit(stop_gradient, [leaf], [leaf.type])[0] if leaf.type.is_float else leaf

    if isinstance(context.content(value), Array):
        raise CompileError("stop_gradient takes numbers, not an array", "apply it to each element")
    flatten.copy([value], context.heap, lambda leaf: leaf, resolve=_refuse_tile)
    return context.map_scalars(value, stop)


def _refuse_tile(value: Abstract) -> Abstract:
    """A tile's elements are not among its leaves."""
    if isinstance(value, Struct) and value.cls.__module__.startswith("bytewarp.tiles"):
        raise CompileError("stop_gradient takes numbers, not a tile", "write tiles.map(bw.stop_gradient, tile)")
    return value


def _depending_on(context: Context, result: Abstract, argument: Abstract, partial: Abstract) -> Scalar:
    """Return `result`, whose derivative with respect to `argument` is `partial`."""
    result, argument = context.number(result), context.plain(argument)
    kinds = number_type(result), number_type(argument)
    if not isinstance(result, Scalar) or not result.type.is_float or kinds[1] is None or kinds[1].complex:
        hint = "give None as the derivative for any other argument"
        raise CompileError("a derivative of your own is that of a real float with respect to a real number", hint)
    operands = [result.ssa, context.scalar(argument, result.type), context.scalar(partial, result.type)]
    return Scalar(context.emit(depending_on, operands, [result.type])[0], result.weak)


_FIRST_OPERAND = Expansion(lambda first, *others: first)
_MARKER: Declaration = {"nvptx": _FIRST_OPERAND, "cpu": _FIRST_OPERAND, "traits": {"arithmetic"}}
stop_gradient: Intrinsic = Intrinsic(_stop_gradient, **_MARKER | {"partials": [None]})
depending_on: Intrinsic = Intrinsic(_depending_on, **_MARKER | {"partials": [lambda: np.float32(1), lambda z: z, None]})


def derivative(partials: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that gives a device function or an intrinsic [a derivative of your own](gradients.md).

    The function returns one real float. `partials` takes the same positional arguments, and returns the derivative
    with respect to each: a tuple, or one number for one argument. For an argument whose entry is None, the function's
    body is differentiated as usual.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def differentiable(*arguments: Any) -> Any:
            given = partials(*arguments)
            pairs = tuple(zip(arguments, given if isinstance(given, tuple) else (given,), strict=True))
            result = function(*[value if partial is None else stop_gradient(value) for value, partial in pairs])
            for value, partial in pairs:
                if partial is not None:
                    result = depending_on(result, value, partial)
            return result

        return functools.update_wrapper(differentiable, function, ("__name__", "__doc__"), ())

    return decorate
