"""What users have said that their own or a library's functions do in kernels."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from bytewarp.tracer import library
from bytewarp.tracer.reads import OVERLOADS, Reads

_Implementation = TypeVar("_Implementation")


def _name(function: Any) -> str:
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) else type(function).__name__


def teach(function: Callable[..., Any]) -> Callable[[_Implementation], _Implementation]:
    """Return a decorator for the device function or intrinsic that kernels are to call in place of `function`."""
    if not callable(function):
        raise TypeError(f"teach() takes the function that kernels are to call, not {function!r}")
    if library.implementation(function) is not None or _is_ours(function):
        raise ValueError(f"kernels can call {_name(function)}() already, and its meaning cannot be changed")

    def register(implementation: _Implementation) -> _Implementation:
        if not callable(implementation) or implementation is function:
            raise TypeError(f"{_name(function)}() must be taught as another function, not as {implementation!r}")
        others = [pair for pair in OVERLOADS.get(_name(function), ()) if pair[0] is not function]
        OVERLOADS[_name(function)] = (*others, (function, implementation))
        return implementation

    return register


def _is_ours(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("bytewarp.")


def lookup(reads: Reads, function: Any) -> Any:
    """Return what the user has taught for a function, or else what bytewarp has for one of SciPy's, or None."""
    pairs = None if _is_ours(function) else reads.entry(OVERLOADS, _name(function))
    taught = next((pair[1] for pair in pairs if pair[0] is function), None) if isinstance(pairs, tuple) else None
    return scipy_implementation(function) if taught is None else taught


def scipy_implementation(function: Any) -> Any:
    """Return what stands for a function of `scipy.special`, or None."""
    if "scipy.special" not in sys.modules:
        return None
    from bytewarp.tracer.library.special.lookup import implementation  # Most programs never need it.

    return implementation(function)
