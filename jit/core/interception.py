"""Hands a launch to the framework that is tracing the program, such as `torch.compile`, in place of running it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from types import ModuleType
from typing import Any, Protocol, TypeVar, cast

from bytewarp.runtime.scope import Scope

Function = TypeVar("Function", bound=Callable[..., Any])
Interceptor = Callable[..., None]
"""Takes an `Interceptable`, a launch shape in that kernel's own form, and then the launch's arguments."""

_interceptor: Scope[Interceptor] = Scope("interceptor")
_torch_modules = ModuleType("torch_modules")
"""Dynamo copies `sys.modules` when it first looks, and would miss a later import. It reads a module afresh."""


class Interceptable(Hashable, Protocol):
    """What an interceptor needs of a kernel, plain or autotuned."""

    __name__: str

    @property
    def _signature(self) -> inspect.Signature:
        """The parameters for which a launch gives arguments."""

    def _candidates(self, shape: Any, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Return each `Prepared` launch that `_run` might make."""

    def _run(self, shape: Any, /, *arguments: Any, **keywords: Any) -> None:
        """Make the launch."""

    def _restricted(self, writable: frozenset[str]) -> Interceptable:
        """Return the same kernel, but one that refuses to write any array that is not named here."""


def under_dynamo(substitute: Callable[..., Any]) -> Callable[[Function], Function]:
    """Decorate a function so that Dynamo traces `substitute` in its place. Ordinary calls pay nothing for this."""

    def mark(function: Function) -> Function:
        vars(function)["_torchdynamo_inline"] = substitute
        return function

    return mark


def constant_under_dynamo(function: Function) -> Function:
    """Do as `torch.compiler.assume_constant_result` does, without importing torch."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_under_dynamo
def _import(part: str) -> None:
    if not hasattr(_torch_modules, part):
        setattr(_torch_modules, part, importlib.import_module(f"bytewarp.torch.{part}"))


def torch_support(part: str) -> Any:
    """Return a module of `bytewarp.torch`. Call this only once the program is known to use torch."""
    _import(part)
    return getattr(_torch_modules, part)


@under_dynamo(lambda: torch_support("dynamo").launch)
def interceptor() -> Interceptor | None:
    """Return what takes the launches that are made here, or None if they are to run."""
    return _interceptor.get()


@under_dynamo(lambda: True)
def _is_dynamo_tracing() -> bool:
    return False


def breaks_graph(function: Function) -> Function:
    """Decorate a function that Dynamo cannot trace, so that it runs eagerly between two graphs."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if _is_dynamo_tracing():
            return torch_support("dynamo").call_outside_graph(function, arguments, keywords)
        return function(*arguments, **keywords)

    return cast(Function, wrapper)


@contextlib.contextmanager
def intercepting(function: Interceptor | None) -> Iterator[None]:
    """Give `function` the block's launches. Those that a plan accepts have only real arrays, and still run."""
    outer = _interceptor.get()
    _interceptor.set(function)
    try:
        yield
    finally:
        _interceptor.set(outer)
