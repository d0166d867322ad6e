"""Records a call on device arrays, if its launches are all that a caller could tell of it.

They are if the call saw only immutable objects and those that it made, called only pure functions, and read no element
from the device. Anything else aborts the recording, and changes nothing about the run.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, cast

import numpy as np

from bytewarp import runtime
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.exchange import Exchange, export
from bytewarp.acceleration.host import reach
from bytewarp.acceleration.host.operands import reduced_whole
from bytewarp.acceleration.host.run import Function, Run
from bytewarp.acceleration.host.translate import translation_of
from bytewarp.acceleration.loops.nest import Nest
from bytewarp.acceleration.operations.registry import is_scipy
from bytewarp.acceleration.report import CallSite
from bytewarp.core.replay import Capture, abort_recording
from bytewarp.core.replay.cache import IMMUTABLE
from bytewarp.core.replay.recording import Builder, NotReplayable, Recording
from bytewarp.tracer.reads import MISSING, Reads

_MAX_TEMPORARY_BYTES = 2 << 30
_IMPURE_BUILTINS = frozenset(map(id, (id, getattr, hasattr, super, object.__setattr__))) | reach.OUTWARD


class Recorder(Run):
    """A run that reads its globals, closures and defaults through `Reads`, whose guards each replay checks."""

    def __init__(self, engine: Engine, package: str, strict: bool, function: FunctionType) -> None:
        super().__init__(engine, package, strict)
        # A replay allocates its temporaries in one block, which must not be what fills the device.
        self.capture = Capture(min(_MAX_TEMPORARY_BYTES, engine.device.memory_info().free // 4))
        self._function = function
        self._reads = Reads(())
        self._functions: set[FunctionType] = set()
        self._entries = 0
        """How often the function's own code has been entered, which is more than once if it recurses."""
        self._number: np.dtype[Any] | None = None
        """The dtype of a reduction that ends the call. It leaves as bytes, because JAX would narrow 64 bits."""

    def returned(self, result: Any) -> Any:
        """Return what the caller gets. A reduction that ends the call is read only here, after all the launches."""
        return result if self._number is None else _only_element(result, self._number)

    def recording(self, exchange: Exchange, arguments: Sequence[Any], result: Any) -> tuple[Recording, Builder]:
        """Return the recording of the call, once it has returned. Raises NotReplayable if there can be none."""
        ranges = sorted(view.byte_range for view in exchange.views.values())
        edges = [edge for pair in ranges for edge in pair]
        if len(ranges) < len(arguments) or edges != sorted(edges) or any(low == high for low, high in ranges):
            raise NotReplayable("its arrays overlap, or one is empty")
        # A result that fills its block is allocated as it is, which saves exporting a view of that block.
        direct = exchange.adapter is None or exchange.adapter.pooled
        dense = {view.byte_range: view for view in exchange.results.values() if direct and view.is_contiguous()}
        results = [[dense.get(first.byte_range, first), *others] for first, *others in exchange.result_storage.values()]
        recording = Recording(self.capture, arguments, results)
        guards = self._reads.guards()
        if not all(guard.holds() for guard in guards):
            raise NotReplayable("it changes a variable outside it, or calls a method of a class")
        recording.guards += guards
        builders: dict[int, Builder] = {id(given): operator.itemgetter(n) for n, given in enumerate(arguments)}
        whole = {id(copies[0]): operator.itemgetter(n) for n, copies in enumerate(results, len(arguments))}
        views = [
            whole.get(id(view)) or _view_builder(recording, exchange.adapter, view)
            for view in exchange.results.values()
        ]
        builders |= {key: operator.itemgetter(n) for n, key in enumerate(exchange.results, -len(views))}
        build = _result_builder(result, builders, set())
        if self._number is not None:
            build = functools.partial(_build_number, build, self._number)
        return recording, lambda blocks: build([*blocks, *[view(blocks) for view in views]])

    def follow(self, function: FunctionType, arguments: Sequence[Any], internal: bool = False) -> Function:
        followed = super().follow(function, arguments, internal)
        self._entries += function.__code__ is self._function.__code__
        if not internal and self.capture.abort_reason is None:
            self._read_function(self._function)
            for name in translation_of(function.__code__, self.checks_results).globals:
                if (value := self._reads.entry(function.__globals__, name)) is MISSING:
                    value = self._reads.entry(cast(Any, function).__builtins__, name)
                self._check_immutable(value, f"`{name}`")
        return followed

    def gives_up(self, site: CallSite | None) -> bool:
        """Launches that can still be recorded cost later calls next to nothing."""
        return (self.capture.abort_reason is not None or not self.report.launches) and super().gives_up(site)

    def _read_function(self, function: FunctionType) -> None:
        """Read a function's code, defaults and closure."""
        if function in self._functions:
            return
        self._functions.add(function)
        reads, label = self._reads, f"a default of {function.__name__}"
        reads.attribute(function, "__code__")
        self._check_immutable(reads.attribute(function, "__defaults__"), label)
        keywords = reads.attribute(function, "__kwdefaults__")
        for name in keywords or ():
            self._check_immutable(reads.entry(keywords, name), label)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._check_immutable(reads.attribute(cell, "cell_contents"), f"`{name}`")

    def _check_immutable(self, value: Any, label: str) -> None:
        """Abort unless a guard on this value's identity is enough. A library's function is judged at its call."""
        kind = type(value)
        if kind is tuple or kind is frozenset or kind is slice:
            for item in (value.start, value.stop, value.step) if kind is slice else value:
                self._check_immutable(item, label)
        elif kind is FunctionType:
            if reach.is_followed(function := reach.undecorated(value), self._package):
                self._read_function(function)
        elif kind is BuiltinFunctionType:
            if not isinstance(value.__self__, (ModuleType, type(None))):
                abort_recording(f"{label} is a method of an object that may change")
        elif not (
            kind in IMMUTABLE
            or kind in (ModuleType, reach.DISPATCHER, *reach.GRIDS)
            or value is MISSING
            or is_scipy(value)
        ):
            abort_recording(f"{label} holds a {kind.__name__}, which may change")

    def attribute(self, site: CallSite | None, function: Function, owner: Any, name: str) -> Function:
        kind, getter = type(owner), super().attribute(site, function, owner, name)
        if site is None or self.capture.abort_reason is not None:
            pass
        elif kind is ModuleType or (kind is type and reach.descriptor(owner, name) is None):
            self._check_immutable(self._reads.attribute(owner, name), f"`{name}`")
        elif kind is type or kind not in reach.TRANSPARENT:
            abort_recording(f"it reads `{name}` of a {kind.__name__}")
        return getter

    def set_attribute(self, site: CallSite | None, function: Function, owner: Any, name: str, value: Any) -> Function:
        if type(owner) is not np.ndarray:
            abort_recording(f"it assigns to `{name}`")
        return super().set_attribute(site, function, owner, name, value)

    def loop(
        self, site: CallSite, nest: Nest, namespace: dict[str, Any], values: tuple[Any, ...]
    ) -> Sequence[Any] | None:
        launches = self.report.launches
        left = super().loop(site, nest, namespace, values)
        if left is not None or self.report.launches != launches:
            abort_recording("it has a compiled loop")
        return left

    def step(self, site: CallSite | None, callee: Any, /, *arguments: Any, **keywords: Any) -> Function:
        if id(callee) in _IMPURE_BUILTINS or (type(callee) is type and type(callee.__init__) is FunctionType):  # type: ignore[misc]
            if callee is not np.errstate and (site is not None or callee not in (getattr, hasattr)):
                abort_recording(f"it calls {reach.name_of(callee)}")
        ends_call = site is not None and site.ends == id(self._function.__code__) and self._entries == 1
        if (
            ends_call
            and self.capture.abort_reason is None
            and not keywords
            and reduced_whole(callee, arguments) is not None
        ):
            return functools.partial(self._reduce_to_bytes, super().step(site, callee, *arguments, keepdims=True))
        return super().step(site, callee, *arguments, **keywords)

    def _reduce_to_bytes(self, reduce: Function, *arguments: Any) -> Any:
        result = reduce(*arguments, keepdims=True)
        self._number = result.dtype
        return result.view(np.uint8)


def _only_element(array: Any, dtype: np.dtype[Any]) -> Any:
    return runtime.borrow(array).to_host().view(dtype).flat[0]


def _build_number(build: Builder, dtype: np.dtype[Any], blocks: Sequence[Any]) -> Any:
    return _only_element(build(blocks), dtype)


def _view_builder(recording: Recording, adapter: runtime.Adapter | None, view: runtime.DeviceArray) -> Builder:
    """Return what makes one new array of the result, as a view of a block."""
    place, layout = recording.locate(view), (view.shape, view.strides, view.dtype, view.readonly)
    assert place is not None
    block, offset = place

    def build(blocks: Sequence[Any]) -> Any:
        whole = runtime.borrow(blocks[block])
        return export(adapter, runtime.DeviceArray(whole.memory, whole.pointer + offset, *layout))

    return build


def _result_builder(value: Any, arrays: dict[int, Builder], seen: set[int]) -> Builder:
    """Return what rebuilds a result of arrays and immutable values in plain containers. `arrays` is by identity."""
    kind = type(value)
    if id(value) in arrays:
        return arrays[id(value)]
    if kind in IMMUTABLE:
        return lambda _: value
    if kind not in (tuple, list, dict) or (kind is not tuple and id(value) in seen):
        raise NotReplayable(f"the result holds a {kind.__name__}")
    seen.add(id(value))
    parts = [_result_builder(item, arrays, seen) for item in (value.items() if kind is dict else value)]
    return lambda blocks: kind([part(blocks) for part in parts])
