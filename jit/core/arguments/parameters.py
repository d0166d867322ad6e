"""Binds a call's positional, keyword and default arguments to the parameters of a kernel's function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from bytewarp.core.arguments.annotations import constant_parameters, disjoint_parameters
from bytewarp.errors import LaunchError


class Parameters:
    """A function's parameters in the order of `co_varnames`: positional, keyword-only, `*args`, then `**kwargs`."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.code = code = function.__code__
        named = code.co_argcount + code.co_kwonlyargcount
        rest = iter(code.co_varnames[named:])
        self.variadic = next(rest) if code.co_flags & inspect.CO_VARARGS else None
        self.keywords = next(rest) if code.co_flags & inspect.CO_VARKEYWORDS else None
        self.names = (*code.co_varnames[:named], *filter(None, (self.variadic, self.keywords)))
        self.all_positional = len(self.names) == code.co_argcount

        # A decorator's `*args` and `**kwargs` stand for the parameters of the function that it wraps.
        inner = inspect.unwrap(function)
        inner = inner if isinstance(inner, FunctionType) else function
        self.constants = constant_parameters(function) | constant_parameters(inner)
        self.disjoint = disjoint_parameters(function) | disjoint_parameters(inner)
        self.forwarded = inner.__code__.co_varnames[code.co_argcount : inner.__code__.co_argcount]
        """The names by which a wrapped function knows the items of `*args`."""
        self.unrolls_lists = False
        """Whether lists are passed item by item, because the kernel needs their lengths at compile time."""

    def bind(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        """Return one value for each of `names`."""
        if self.all_positional and not keywords and len(arguments) == len(self.names):
            return arguments
        twin, function = self._twin, self.function
        if twin.__defaults__ is not function.__defaults__ or twin.__kwdefaults__ is not function.__kwdefaults__:
            twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        try:
            return twin(*arguments, **keywords)
        except TypeError as error:
            raise LaunchError(str(error)) from None

    @functools.cached_property
    def _twin(self) -> Callable[..., tuple[Any, ...]]:
        """A function with the same parameters that returns them, so that CPython does the binding and the wording."""
        code = self.code
        named = code.co_argcount + code.co_kwonlyargcount
        words = list(code.co_varnames[:named])
        if self.variadic or code.co_kwonlyargcount:
            words.insert(code.co_argcount, f"*{self.variadic or ''}")
        if code.co_posonlyargcount:
            words.insert(code.co_posonlyargcount, "/")
        if self.keywords:
            words.append(f"**{self.keywords}")
        source = f"lambda {', '.join(words)}: ({''.join(f'{name}, ' for name in self.names)})"
        (body,) = (item for item in compile(source, "<parameters>", "eval").co_consts if isinstance(item, CodeType))
        twin = FunctionType(body, {})
        twin.__qualname__ = self.function.__name__
        return twin
