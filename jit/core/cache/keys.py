"""Cache keys: descriptions that are the same in every process exactly when the compiled code would be."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

import bytewarp
from bytewarp.tracer.fingerprints import fingerprint
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics.rules import Rules
from bytewarp.tracer.types import Type
from bytewarp.tracer.values.abstract import Body

_DEPENDENCIES = ("bytecode", "llvmlite", "ml_dtypes")
_LAYERS = ("tracer", "lowering", "runtime")
_MOST_OBJECTS_IN_AN_EXTENSION = 2000


class Uncacheable(Exception):
    """Something that decides the compiled code cannot be described for another process."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def describe(value: Any) -> str:
    """Describe argument types and options. The host objects within them are left to the reads that reach them."""
    if isinstance(value, (Type, Rules)):
        return repr(value)
    if isinstance(value, Body):
        return fingerprint(value.code)
    if isinstance(value, tuple):
        return f"({','.join(map(describe, value))})"
    if dataclasses.is_dataclass(value) and _is_ours(type(value)):
        names = [field.name for field in dataclasses.fields(value) if field.repr]
        return type(value).__name__ + describe(tuple(getattr(value, name) for name in names))
    return fingerprint(value)


def describe_extension(extension: Any) -> str:
    """Describe a user's pass or back end by the code and data that it can reach.

    It runs as ordinary Python, so nothing records what it reads. Raises `Uncacheable` if there is no telling.
    """
    parts: list[str] = []
    numbers: dict[int, int] = {}
    reached = [extension]
    for value in reached:
        if len(reached) > _MOST_OBJECTS_IN_AN_EXTENSION:
            raise Uncacheable(f"{extension!r} reaches too many objects")
        if id(value) in numbers:
            parts.append(f"#{numbers[id(value)]}")
            continue
        description = fingerprint(value)
        within = list(_within(value, description))
        if within:
            numbers[id(value)] = len(parts)
        parts.append(f"{description}/{len(within)}")
        reached += within
    return digest(parts)


def _within(value: Any, description: str) -> Iterator[Any]:
    if isinstance(value, ModuleType) or (isinstance(value, (type, FunctionType)) and _is_ours(value)):
        if isinstance(value, FunctionType):
            yield from (cell.cell_contents for cell in value.__closure__ or ())
        elif isinstance(value, ModuleType) and not value.__name__.startswith("bytewarp"):
            yield _stamp(getattr(value, "__file__", None))
    elif isinstance(value, FunctionType):
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
        yield from _named_by(value)
    elif isinstance(value, Primitive) and not _is_ours(value.rule):
        raise Uncacheable(f"it reaches the custom intrinsic {value.rule.__name__}")
    elif isinstance(value, type):
        yield from (item for base in value.__mro__[1:-1] for item in _within(base, ""))
        members = vars(value).items()
        yield from (item for name, item in members if isinstance(item, FunctionType) or not name.startswith("__"))
    elif isinstance(value, (tuple, list)):
        yield from value
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, set):
        yield frozenset(value)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, np.ndarray):
        yield from (value.dtype, value.shape, value.tobytes())
    elif isinstance(value, property):
        yield value.fget
    elif hasattr(value, "__func__"):
        yield from (value.__func__, getattr(value, "__self__", None))
    elif description.startswith("instance of"):
        if dataclasses.is_dataclass(value):
            yield from (type(value), *(getattr(value, field.name) for field in dataclasses.fields(value)))
        elif hasattr(value, "__dict__"):
            yield from (type(value), vars(value))
        else:
            raise Uncacheable(f"the state of a {type(value).__name__} cannot be read")


def _named_by(function: FunctionType) -> list[Any]:
    """Return a function's cells and globals, and the attributes that it may read from the user's own modules."""
    names = dict.fromkeys(_names(function.__code__))
    found = [cell.cell_contents for cell in function.__closure__ or ()]
    found += [function.__globals__[name] for name in names if name in function.__globals__]
    followed = set()
    for value in found:
        if isinstance(value, ModuleType) and value not in followed and not _is_installed(value):
            followed.add(value)
            found += [vars(value)[name] for name in names if name in vars(value)]
    return found


def _is_installed(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    return package == "bytewarp" or package in sys.stdlib_module_names or "-packages" in repr(module)


def _names(code: Any) -> Iterator[str]:
    from bytewarp.tracer.decode import Op, decode

    if any(step.op is Op.IMPORT for block in decode(code).blocks for step in block.instructions):
        raise Uncacheable(f"{code.co_name} imports a module when it runs")
    yield from code.co_names
    for constant in code.co_consts:
        if hasattr(constant, "co_names"):
            yield from _names(constant)


def _is_ours(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] == "bytewarp"


def _stamp(path: str | None) -> tuple[int, int] | None:
    try:
        status = os.stat(path or "")
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _source_stamps(folder: str, skipped: tuple[str, ...] = ()) -> Iterator[tuple[str, int, int]]:
    with os.scandir(folder) as listing:
        files = sorted(listing, key=lambda file: file.name)
    for file in files:
        if file.name.endswith((".py", ".pyc")):
            status = file.stat()
            yield file.name, status.st_size, status.st_mtime_ns
        elif file.name != "__pycache__" and file.name not in skipped and file.is_dir():
            yield from _source_stamps(file.path)


@functools.cache
def toolchain() -> str:
    """Identify this Python, the libraries that compile, and every source file of bytewarp, without importing them.

    Files count by size and modification time, as they do for CPython's own bytecode cache.
    """
    specs = [importlib.util.find_spec(f"bytewarp.{layer}") for layer in _LAYERS]
    layers = [folder for spec in specs if spec for folder in spec.submodule_search_locations or ()]
    try:
        sources = [list(_source_stamps(folder, _LAYERS)) for folder in (*bytewarp.__path__, *layers)]
    except OSError as error:
        raise Uncacheable(f"bytewarp's own files cannot be listed: {error}") from None
    libraries = [_stamp(spec.origin) if spec else None for spec in map(importlib.util.find_spec, _DEPENDENCIES)]
    return digest(sys.version, sys.platform, np.__version__, libraries, sources)
