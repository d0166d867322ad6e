"""Writes `__init__.pyi`, which gives editors and type checkers each intrinsic's signature: `make generate`."""

from __future__ import annotations

import inspect
import sys
import textwrap
import typing
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import bytewarp
from bytewarp.lowering import intrinsics
from bytewarp.lowering.intrinsics import reference
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.values import abstract

_HEADING = """# `make generate` writes this file from the export table and the declarations of the intrinsics.
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray
"""
_SUBPACKAGES = ("cpp", "cuda", "errors", "extend", "kernels", "tiles", "torch")
_PARAMETER_TYPES = {"dtype": "DTypeLike", "axis": "int", "order": "str", "scope": "str", "cache": "str | None"}
_PARAMETER_TYPES |= dict.fromkeys(("mask", "width", "lane", "rank", "count", "alignment", "pending"), "SupportsIndex")
"""A rule's parameters are all abstract values, so their types in a kernel go by their names."""
_RESULT_TYPES = {type(None): "None", abstract.Array: "NDArray[Any]", abstract.Tuple: "tuple[Any, ...]"}


def _result_type(function: Any) -> str:
    if not isinstance(function, Primitive):
        return str(function.__annotations__.get("return", "Any"))
    hint: Any = typing.get_type_hints(function.rule, include_extras=True).get("return")
    return str(hint.__metadata__[0]) if hasattr(hint, "__metadata__") else _RESULT_TYPES.get(hint, "Any")


def _function(name: str, function: Any, is_method: bool) -> Iterator[str]:
    parameters = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if is_method and not place:
            parameters.append(inspect.Parameter("self", parameter.kind))
            continue
        default = parameter.default
        if default is not parameter.empty:
            default = _Source("..." if callable(default) else reference.default_text(default))
        kind = _PARAMETER_TYPES.get(parameter.name, "Any")
        kind += " | None" * (parameter.default is None and kind not in ("Any", "str | None"))
        parameters.append(parameter.replace(annotation=_Source(kind), default=default))
    header = f"def {name}{inspect.Signature(parameters)} -> {_result_type(function)}:"
    yield from _suite(header, function.__doc__, [])


class _Source(str):
    """Text that `inspect.Signature` prints as it is."""

    __repr__ = str.__str__


def _suite(header: str, doc: str | None, body: list[str]) -> Iterator[str]:
    lines = [f'"""{inspect.cleandoc(doc)}"""'] if doc else []
    yield header
    yield textwrap.indent("\n".join([*lines, *body] or ["..."]), "    ")


def _members(cls: type) -> Iterator[str]:
    yield from (f"{name}: {kind}" for name, kind in vars(cls).get("__annotations__", {}).items() if name[0] != "_")
    for name, member in vars(cls).items():
        if name.startswith("_") and not name.endswith("__") or name == "__repr__":
            continue
        if isinstance(member, property):
            yield "@property"
            yield from _function(name, member.fget, True)
            if member.fset:
                yield f"@{name}.setter"
                yield from _function(name, member.fset, True)
        elif isinstance(member, staticmethod) or name in reference.CONSTRUCTORS:
            yield "@staticmethod"
            yield from _function(name, getattr(cls, name), False)
        elif isinstance(member, FunctionType | Primitive):
            yield from _function(name, member, True)


def _declaration(name: str, value: Any, in_namespace: bool = False) -> Iterator[str]:
    """Yield the lines that declare a name. A module, such as `warp`, becomes a class of static methods."""
    if isinstance(value, ModuleType):
        members = [line for member in value.__all__ for line in _declaration(member, getattr(value, member), True)]
        yield from _suite(f"class {name}:", value.__doc__, members)
    elif isinstance(value, type):
        yield from _suite(f"class {name}:", value.__doc__, list(_members(value)))
    elif callable(value):
        yield from ["@staticmethod"] * in_namespace
        yield from _function(name, value, False)
    else:  # Coordinates, such as `thread_idx`.
        yield from _suite(f"class {name}:", value.__doc__, [f"{axis}: int" for axis in "xyz"])


def stub() -> str:
    """Return the text of `__init__.pyi`, before it is formatted."""
    imports = [f"from bytewarp import {name} as {name}" for name in _SUBPACKAGES]
    declarations = ["__version__: str"]
    for name, home in vars(bytewarp)["_HOMES"].items():
        if home.startswith(intrinsics.__name__):
            declarations += _declaration(name, getattr(bytewarp, name))
        else:
            imports.append(f"from {home} import {name} as {name}")
    return "\n".join((_HEADING, *sorted(imports), "", *declarations, ""))


if __name__ == "__main__":
    sys.stdout.buffer.write(stub().encode())
