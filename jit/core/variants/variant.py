"""One compiled form of a kernel, and the two ways to get one: from the compiler, or from the disk cache."""

from __future__ import annotations

import builtins
import dataclasses
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bytewarp import errors
from bytewarp.core.arguments.facts import VECTOR_BYTES
from bytewarp.core.arguments.packing import written_arrays
from bytewarp.core.cache.store import Entry, Store
from bytewarp.core.cpython import run_compiler
from bytewarp.core.options import SANITIZE
from bytewarp.core.variants.request import Inputs, Overlaps, Request, load_entry, save_entry
from bytewarp.lowering.compiled import Compiled
from bytewarp.runtime import Device, borrow, is_array
from bytewarp.tracer.reads import MISSING, DeviceLayout, Guard, Reads, set_device_array_reader

if TYPE_CHECKING:
    from bytewarp.core.loading import Loaded
    from bytewarp.tracer.trace import Trace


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


def compile_variant(request: Request, observe: bool = False) -> tuple[Variant, Inputs]:
    """Run the whole compiler."""
    return run_compiler(_compile, request, observe)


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
    if (found := load_entry(request, store)) is None:
        return None
    inputs, (record, blobs) = found
    notices = [Notice(*notice) for notice in record["notices"]]
    return Variant(request, Compiled.from_json(record["compiled"], blobs[0]), inputs.reads, notices)


def save_variant(variant: Variant, inputs: Inputs, store: Store) -> None:
    record = {"compiled": variant.compiled.to_json(), "notices": variant.notices}
    save_entry(variant.request, inputs, Entry(record, [variant.compiled.code]), store)
