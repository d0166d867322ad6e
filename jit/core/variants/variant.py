"""One compiled form of a kernel, and the two ways to get one: from the compiler, or from the disk cache."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import os
from collections.abc import Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from bytewarp import errors
from bytewarp.core.arguments.packing import Packing
from bytewarp.core.cache import keys
from bytewarp.core.cache.store import Entry, Store
from bytewarp.core.options import SANITIZE
from bytewarp.lowering.compiled import Compiled
from bytewarp.lowering.options import CompileOptions
from bytewarp.tracer.reads import MISSING, Guard, Reads, roots
from bytewarp.tracer.signature import ArgumentType

if TYPE_CHECKING:
    from bytewarp.core.loading import Loaded
    from bytewarp.runtime import Device

_MOST_RECIPES = 8
_OWN_BACKENDS = (None, "nvptx", "cpu")


class Notice(NamedTuple):
    """A warning of the compiler, which is given again when the kernel comes from the disk."""

    message: str
    category: str
    file: str
    line: int

    @property
    def cls(self) -> type[Warning]:
        found: type[Warning] = getattr(errors, self.category, None) or getattr(builtins, self.category, UserWarning)
        return found


@dataclasses.dataclass(frozen=True)
class Request:
    """All that decides a variant's code, apart from what tracing reads."""

    function: FunctionType
    types: tuple[ArgumentType, ...]
    options: CompileOptions
    exclusive: bool
    """No array that the kernel writes overlaps another."""

    @functools.cached_property
    def roots(self) -> list[Any]:
        return roots(self.function, self.types)

    @functools.cached_property
    def key(self) -> str:
        """Selects the lists of reads on the disk. Raises `Uncacheable` if there can be none."""
        options = self.options
        backend: Any = options.backend
        if backend not in _OWN_BACKENDS:
            from bytewarp.lowering.backends.protocol import find_backend

            backend = keys.describe_extension(find_backend(backend, options.trace.target))
        machine = ""
        if options.trace.target == "cpu":
            from bytewarp.lowering.backends.cpu.machine import host

            machine = repr(host())
        plain = dataclasses.replace(options, passes=None, backend=None, observe=None)
        passes = None if options.passes is None else keys.describe_extension(options.passes)
        described = keys.describe((self.function.__code__, self.types, plain, self.exclusive))
        return keys.digest(keys.toolchain(), machine, backend, passes, described, Reads(self.roots).digest())


class Variant:
    """Compiled code, which is valid while its guards hold."""

    def __init__(self, request: Request, compiled: Compiled, reads: Reads, notices: Sequence[Notice]) -> None:
        self.request = request
        self.compiled = compiled
        self.guards = reads.guards()
        if compiled.target == "cpu":
            self.guards.append(Guard("entry", os.environ, SANITIZE, os.environ.get(SANITIZE, MISSING)))
        self.admitted: set[tuple[bytes, ...]] = set()
        """If its launches must meet conditions: the arrays' dimensions in some that have."""
        self.notices = notices
        self.packing = Packing(request.types, compiled)
        self.loaded: dict[Device, Loaded] = {}
        self.binders: dict[Any, Any] = {}
        self.stages: dict[str, str] = {}
        """The text after each stage of the compiler, if that was asked for."""

    def is_current(self) -> bool:
        return all(guard.holds() for guard in self.guards)


def compile_variant(request: Request, observe: bool = False) -> tuple[Variant, Reads]:
    """Run the whole compiler."""
    from bytewarp.lowering.pipeline import compile_module
    from bytewarp.tracer.trace import trace_kernel

    trace = trace_kernel(request.function, request.types, request.options.trace)
    module = trace.module
    if request.exclusive:
        module.parameters = [
            dataclasses.replace(parameter, exclusive=parameter.type.is_pointer and not parameter.blob_size)
            for parameter in module.parameters
        ]
    stages: dict[str, str] = {}
    options = dataclasses.replace(request.options, observe=stages.__setitem__) if observe else request.options
    compiled = compile_module(module, options)
    code = request.function.__code__
    notices = []
    for category, message, location in trace.warnings:
        file, line = location.visible()[0][:2] if location else (code.co_filename, code.co_firstlineno)
        notices.append(Notice(message, category.__name__, file, line))
    variant = Variant(request, compiled, trace.reads, notices)
    variant.stages = stages
    return variant, trace.reads


def load_variant(request: Request, store: Store) -> Variant | None:
    """Repeat the reads of earlier traces. If one gives the same values as then, its code is the right code."""
    index = store.load(request.key)
    for recipe in index.record if index else ():
        reads = Reads.replay(request.roots, recipe)
        entry = None if reads is None else store.load(keys.digest(request.key, reads.digest()))
        if reads is not None and entry is not None:
            compiled = Compiled.from_json(entry.record["compiled"], entry.blobs[0])
            return Variant(request, compiled, reads, [Notice(*notice) for notice in entry.record["notices"]])
    return None


def save_variant(variant: Variant, reads: Reads, store: Store) -> None:
    recipe, key = reads.recipe(), variant.request.key
    if recipe is None:
        raise keys.Uncacheable("it uses a primitive or an object that another process could not check")
    record = {"compiled": variant.compiled.to_json(), "notices": variant.notices}
    store.save(keys.digest(key, reads.digest()), Entry(record, [variant.compiled.code]))
    index = store.load(key)
    recipes = index.record if index else []
    if recipe not in recipes:
        store.save(key, Entry([recipe, *recipes][:_MOST_RECIPES]))
