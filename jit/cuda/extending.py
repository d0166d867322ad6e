"""Numba's high-level extension API, in which kernels learn new functions, methods and attributes written in Python.

If the program has imported Numba, whatever is not only for the GPU is registered there too, for `njit` functions.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from bytewarp.cuda.semantics import overloading

Decorator = Callable[[Any], Any]


def _for_the_host(name: str, *arguments: Any, **options: Any) -> Decorator:
    """Return Numba's own decorator of this name, or one that does nothing."""
    if "numba.core" not in sys.modules or options.get("target") in ("cuda", "gpu"):
        return lambda function: function
    decorator: Decorator = getattr(importlib.import_module("numba.core.extending"), name)(*arguments, **options)
    return decorator


def _template(typer: Any, options: dict[str, Any]) -> overloading.Template:
    return overloading.Template(typer, options.get("target", "generic"), options.get("prefer_literal", False))


def overload(func: Any, **options: Any) -> Decorator:
    """Register a function that is given the types of a call of `func`, and returns its implementation or None."""

    def register(typer: Any) -> Any:
        overloading.add_function(func, _template(typer, options))
        _for_the_host("overload", func, **options)(typer)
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
    decorator = _for_the_host("register_jitable", **options)
    return decorator(functions[0]) if functions else decorator
