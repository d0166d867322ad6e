"""One compiled form of a kernel, and the two ways to get one: from the compiler, or from the disk cache."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bytewarp import errors
from bytewarp.core.arguments.facts import VECTOR_BYTES
from bytewarp.core.arguments.packing import written_arrays
from bytewarp.core.cache import keys
from bytewarp.core.cache.store import Entry, Store
from bytewarp.core.collector import collector_paused
from bytewarp.core.options import SANITIZE
from bytewarp.lowering.compiled import Compiled
from bytewarp.lowering.options import CompileOptions
from bytewarp.runtime import Device, borrow, is_array
from bytewarp.tracer.reads import MISSING, DeviceLayout, Guard, Reads, roots, set_device_array_reader
from bytewarp.tracer.requests import ParameterValues, Question, Requests
from bytewarp.tracer.signature import ArgumentType

if TYPE_CHECKING:
    from bytewarp.core.loading import Loaded
    from bytewarp.tracer.trace import Trace

_MAX_RECIPES = 8
_OWN_BACKENDS = (None, "nvptx", "cpu")

Overlaps = Sequence[tuple[int, int]]
"""The pairs of a call's arrays, by position, that overlap."""


def is_hazard(written: Sequence[bool], overlaps: Overlaps) -> bool:
    return any(written[first] or written[second] for first, second in overlaps)


def _device_layout(value: Any) -> DeviceLayout | None:
    if isinstance(value, np.ndarray | np.generic) or not is_array(value):
        return None
    array = borrow(value)
    return DeviceLayout(array.dtype, array.shape, array.strides, math.gcd(array.pointer, VECTOR_BYTES))


set_device_array_reader(_device_layout)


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
    values: ParameterValues = ()
    """What answers the compiler's requests to the launcher. Only those answers reach the disk cache's key."""
    overlaps: Overlaps = ()
    """If the kernel turns out to write none of these, it is compiled as `exclusive` after all."""

    def settled(self, exclusive: bool) -> Request:
        return dataclasses.replace(self, exclusive=exclusive, overlaps=())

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
        plain = dataclasses.replace(options, passes=None, transforms=(), backend=None, observe=None)
        passes = [keys.describe_extension(items) if items else items for items in (options.passes, options.transforms)]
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
        self.captured = reads.captured
        """The device arrays that the kernel uses besides its arguments."""
        self.notices = notices
        self.written = written_arrays(request.types, compiled.written)
        """For each array and blob, in order, whether the kernel may write to it."""
        self.loaded: dict[Device, Loaded] = {}
        self.stages: dict[str, str] = {}
        """The text after each stage of the compiler, if that was asked for."""

    def suits(self, overlaps: Overlaps) -> bool:
        return self.request.exclusive != is_hazard(self.written, overlaps)

    def is_current(self) -> bool:
        return all(guard.holds() for guard in self.guards)


class Inputs(NamedTuple):
    """What a compilation read from the host, and what it asked of the launcher."""

    reads: Reads
    questions: list[Question]

    def key(self, request: Request) -> str:
        """Select the code on the disk, by what was read and by the answers that the request's launch gives."""
        return keys.digest(request.key, self.reads.digest(), Requests(request.values, self.questions).facts)


def compile_variant(request: Request, observe: bool = False) -> tuple[Variant, Inputs]:
    """Run the whole compiler."""
    with collector_paused():
        return _compile(request, observe)


# CPython keeps frames in small chunks, and maps and unmaps one whenever a call crosses the end of another. The tracer
# recurses deeply, and can do that thousands of times. A frame of this size gets a chunk with room for all of it.
compile_variant.__code__ = compile_variant.__code__.replace(co_stacksize=1 << 15)


def _compile(request: Request, observe: bool) -> tuple[Variant, Inputs]:
    from bytewarp.lowering.pipeline import compile_module

    request, trace = _trace(request)
    module = trace.module
    if trace.reads.captured and request.options.safe:
        raise errors.SafetyError("a safe kernel cannot use a global device array", "pass it as an argument")
    for position in _exclusive_pointers(request, trace):
        module.parameters[position] = dataclasses.replace(module.parameters[position], exclusive=True)
    stages: dict[str, str] = {}
    options = dataclasses.replace(request.options, observe=stages.__setitem__) if observe else request.options
    compiled = compile_module(module, options)
    code = request.function.__code__
    notices = []
    for category, message, location in trace.warnings:
        file, line = location.shown[:2] if location else (code.co_filename, code.co_firstlineno)
        notices.append(Notice(message, category.__name__, file, line))
    variant = Variant(request, compiled, trace.reads, notices)
    variant.stages = stages
    return variant, Inputs(trace.reads, module.requests.questions)


def _trace(request: Request) -> tuple[Request, Trace]:
    from bytewarp.lowering.analysis.written import written_parameters
    from bytewarp.tracer.trace import trace_kernel

    trace = trace_kernel(request.function, request.types, request.options.trace, request.values, request.exclusive)
    overlaps = request.overlaps
    if not overlaps or is_hazard(written_arrays(request.types, written_parameters(trace.module)), overlaps):
        return request, trace
    return _trace(request.settled(True)) if trace.demands else (request.settled(True), trace)


def _exclusive_pointers(request: Request, trace: Trace) -> list[int]:
    """Return the positions of the pointers that share no written memory. An argument may overlap a captured array."""
    from bytewarp.lowering.analysis.written import written_parameters

    module, options = trace.module, request.options
    pointers = [n for n, it in enumerate(module.parameters) if it.type.is_pointer and not it.blob_size]
    if not request.exclusive or not trace.reads.captured:
        return pointers if request.exclusive else []
    written, arguments = written_parameters(module), sum(len(kind.parameters("")) for kind in request.types)
    if options.transforms or options.passes or max(written, default=-1) >= arguments:  # The first two may add writes.
        return []
    return [position for position in pointers if position < arguments and position not in written]


def load_variant(request: Request, store: Store) -> Variant | None:
    """Return what `compile_variant` would, if it is on the disk."""
    variant = _load(request, store)
    if variant is None and request.overlaps:
        variant = _load(request.settled(True), store)
        return variant if variant is not None and variant.suits(request.overlaps) else None
    return variant


def _load(request: Request, store: Store) -> Variant | None:
    """Repeat the reads and questions of earlier compilations. The same values and answers mean the same code."""
    index = store.load(request.key)
    for recipe, asked in index.record if index else ():
        reads, questions = Reads.replay(request.roots, recipe), [Question(*question) for question in asked]
        entry = None if reads is None else store.load(Inputs(reads, questions).key(request))
        if reads is not None and entry is not None:
            compiled = Compiled.from_json(entry.record["compiled"], entry.blobs[0])
            return Variant(request, compiled, reads, [Notice(*notice) for notice in entry.record["notices"]])
    return None


def save_variant(variant: Variant, inputs: Inputs, store: Store) -> None:
    recipe, key = inputs.reads.recipe(), variant.request.key
    if recipe is None:
        raise keys.Uncacheable("it uses a primitive or an object that another process could not check")
    record = {"compiled": variant.compiled.to_json(), "notices": variant.notices}
    store.save(inputs.key(variant.request), Entry(record, [variant.compiled.code]))
    index = store.load(key)
    known, latest = index.record if index else [], [recipe, list(map(list, inputs.questions))]
    if latest not in known:
        store.save(key, Entry([latest, *known][:_MAX_RECIPES]))
