"""Errors that are both bytewarp's and of the class that a program written for Numba catches."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from bytewarp.errors import CompileError, Error, LaunchError, PerformanceWarning

_Ours = TypeVar("_Ours", bound=Error)

NumbaError = Error
TypingError = NumbaTypeError = NumbaValueError = LoweringError = CompileError
NumbaPerformanceWarning = PerformanceWarning


@functools.cache
def both(ours: type[_Ours], expected: type[BaseException]) -> type[_Ours]:
    """Return a subclass of one of bytewarp's errors that `except expected` catches too."""
    if issubclass(ours, expected):
        return ours

    def reduce(error: Error) -> tuple[Any, ...]:
        return as_both, (_copy_as(ours, error), expected)

    return type(ours.__name__, (ours, expected), {"__module__": ours.__module__, "__reduce__": reduce})


def _copy_as(cls: type[_Ours], error: Error) -> _Ours:
    """Copy an error without calling `__init__`, whose parameters in a user's class could be any."""
    copy = cls.__new__(cls)
    copy.args = error.args
    vars(copy).update(vars(error))
    return copy


def as_both(error: _Ours, expected: type[BaseException]) -> _Ours:
    """Return an error as one that `except expected` catches too."""
    joint: type[_Ours] = both(type(error), expected)  # type: ignore[arg-type]
    return _copy_as(joint, error)


@contextlib.contextmanager
def refusals_as(expected: type[BaseException]) -> Iterator[None]:
    """Make the runtime's refusal of an argument an `expected` too. Faults of the driver have a class of their own."""
    try:
        yield
    except LaunchError as error:
        if type(error) is not LaunchError:
            raise
        raise as_both(error, expected) from None


def as_typing_error(error: CompileError) -> CompileError:
    """Return an error as one that is also Numba's own `TypingError`, if the program has imported Numba."""
    typing_error = as_both(error, getattr(sys.modules.get("numba.core.errors"), "TypingError", CompileError))
    vars(typing_error)["msg"] = error.cause
    return typing_error
