"""Numba's high-level extension API, in which kernels learn new functions, methods and attributes.

If the program has imported Numba, an `overload` that is not only for the GPU is registered there too, for `njit`.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from bytewarp.cuda.semantics import intrinsics, overloading

Decorator = Callable[[Any], Any]


def _host_api(options: dict[str, Any]) -> Any:
    """Return Numba's own `extending` if it is to be told too, and else None."""
    is_wanted = "numba.core" in sys.modules and options.get("target") not in ("cuda", "gpu")
    return importlib.import_module("numba.core.extending") if is_wanted else None


def _template(typer: Any, options: dict[str, Any]) -> overloading.Template:
    return overloading.Template(typer, options.get("target", "generic"), options.get("prefer_literal", False))


def overload(func: Any, **options: Any) -> Decorator:
    """Register a function that is given the types of a call of `func`, and returns its implementation or None."""

    def register(typer: Any) -> Any:
        overloading.add_function(func, _template(typer, options))
        if host := _host_api(options):
            host.overload(func, **options)(typer)
        return typer

    return register


def _member(typ: type, attr: str, is_method: bool, options: dict[str, Any]) -> Decorator:
    def register(typer: Any) -> Any:
        overloading.add_member(typ, attr, is_method, _template(typer, options))
        return typer

    return register


def overload_method(typ: type, attr: str, **options: Any) -> Decorator:
    """Do as `overload` does, for a method of a class of types such as `types.Array`."""
    return _member(typ, attr, True, options)


def overload_attribute(typ: type, attr: str, **options: Any) -> Decorator:
    """Do as `overload` does, for an attribute of a class of types such as `types.Array`."""
    return _member(typ, attr, False, options)


def register_jitable(*functions: Any, **options: Any) -> Any:
    """Return the function: kernels can call any."""
    if not functions:
        return lambda function: register_jitable(function, **options)
    if host := _host_api(options):
        (host.register_jitable(**options) if options else host.register_jitable)(*functions)
    return functions[0]


def intrinsic(*functions: Any, **options: Any) -> Any:
    """Declare a function of `(typingctx, *types)` that returns a signature, and a builder of LLVM IR for it."""
    return intrinsics.UserIntrinsic(*functions) if functions else intrinsics.UserIntrinsic
