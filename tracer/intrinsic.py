"""The protocol that an intrinsic implements: a Python callable that the tracer hands abstract values."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bytewarp.errors import CompileError, Error
from bytewarp.tracer.values.abstract import Abstract, lift


class Primitive:
    """A function that runs at compile time, in place of a call to it.

    `rule(context, ...)` gets each argument that the caller gave, and each default, as an abstract value. It emits
    operations through the context and returns the call's value: abstract, or anything that `lift` takes. As a class
    attribute it binds `self`, as a function does.
    """

    def __init__(self, rule: Callable[..., Any]) -> None:
        self.rule = rule
        functools.update_wrapper(self, rule, updated=())

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self.rule)
        return signature.replace(parameters=list(signature.parameters.values())[1:])

    @functools.cached_property
    def _positional_count(self) -> int | None:
        """How many parameters it has, if all can be given by position. Then there is nothing to bind."""
        parameters = self.__signature__.parameters.values()
        return len(parameters) if all(it.kind <= it.POSITIONAL_OR_KEYWORD for it in parameters) else None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise Error(f"{self.rule.__name__}() can only be called inside a kernel")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def apply(self, context: object, arguments: Sequence[Abstract], keywords: Mapping[str, Abstract]) -> Abstract:
        if len(arguments) == self._positional_count and not keywords:
            return lift(self.rule(context, *map(lift, arguments)))
        try:
            bound = self.__signature__.bind(*arguments, **keywords)
        except TypeError as error:
            raise CompileError(f"{self.rule.__name__.strip('_')}(): {error}") from None
        bound.apply_defaults()
        return lift(self.rule(context, *map(lift, bound.args), **{name: lift(v) for name, v in bound.kwargs.items()}))


class WithOnly(Primitive):
    """An `__enter__` or `__exit__` that only a `with` statement may call, so that the two always pair up."""

    def __init__(self, rule: Callable[..., Any]) -> None:
        super().__init__(rule)
        self.in_with = Primitive(rule)

    def apply(self, context: object, arguments: Sequence[Abstract], keywords: Mapping[str, Abstract]) -> Abstract:
        raise CompileError(f"{self.rule.__qualname__} cannot be called by hand", "write a `with` statement")
