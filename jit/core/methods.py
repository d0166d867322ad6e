"""Kernels that are methods, which get their instance as their first argument."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Unpack

from bytewarp.core.kernel import Kernel, Launch
from bytewarp.core.options import OptionValues, Shape
from bytewarp.core.variants.listing import CompiledKernel
from bytewarp.core.variants.table import CacheInfo


def is_method(function: object) -> bool:
    """Return whether a function is defined in a class or takes `self`. One that a class merely holds is no method."""
    if not isinstance(function, FunctionType):
        return False
    scope, code = function.__qualname__.rpartition(".")[0], function.__code__
    return bool(scope and not scope.endswith(">")) or code.co_varnames[: code.co_argcount][:1] == ("self",)


class MethodKernel(Kernel):
    """A kernel that binds to an instance, as a function does."""

    def __get__(self, instance: object, owner: type | None = None) -> MethodKernel | BoundKernel:
        return self if instance is None else BoundKernel(self, instance)


class BoundKernel:
    """A kernel that is a method, with the instance that each launch gets as its first argument."""

    def __init__(self, kernel: Kernel, instance: object) -> None:
        self.__func__, self.__self__ = kernel, instance

    def __repr__(self) -> str:
        return f"<kernel {self.__func__.function.__qualname__} of {self.__self__!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundKernel, (self.__func__, self.__self__)

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        self.__func__()

    def __getitem__(self, configuration: tuple[Any, ...]) -> Launch:
        return functools.partial(self.__func__[configuration], self.__self__)

    def over(self, threads: Shape, *, stream: object = None, shared_bytes: int = 0) -> Launch:
        return functools.partial(self.__func__.over(threads, stream=stream, shared_bytes=shared_bytes), self.__self__)

    @property
    def function(self) -> Callable[..., Any]:
        return MethodType(self.__func__.function, self.__self__)

    def with_options(self, **options: Unpack[OptionValues]) -> BoundKernel:
        return BoundKernel(self.__func__.with_options(**options), self.__self__)

    def cache_info(self) -> CacheInfo:
        return self.__func__.cache_info()

    def compile(self, /, *arguments: Any, arch: str | None = None, **keywords: Any) -> CompiledKernel:
        return self.__func__.compile(self.__self__, *arguments, arch=arch, **keywords)
