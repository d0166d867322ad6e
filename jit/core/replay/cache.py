"""Finds the recording for a call and replays it: in Python, and then by a plan traced from that, as a launch does."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from bytewarp import runtime
from bytewarp.core import reports
from bytewarp.core.launch import program
from bytewarp.core.launch.arrays import read_array
from bytewarp.core.launch.symbolic import Ref, invoke, require
from bytewarp.core.launch.tracer import CallTracer
from bytewarp.core.replay.recording import Builder, NotReplayable, Recording
from bytewarp.errors import LaunchError
from bytewarp.runtime import DeviceArray, adapter_for
from bytewarp.tracer.values.abstract import constant_key

IMMUTABLE = frozenset(
    {bool, int, float, complex, str, bytes, range, type, type(None), type(...), CodeType}
    | {np.ufunc, np.finfo, np.iinfo}
    | {np.dtype(code).type for code in "?bBhHiIlLqQefdFD"}
    | {type(np.dtype(code)) for code in np.typecodes["All"]}
)
"""The types of the values, other than arrays and tuples, on which a recording may depend."""

_MAX_KEYS = 256
_MAX_RECORDINGS_PER_KEY = 8


class Miss(NamedTuple):
    """A call that was not replayed. Calls with one `key` differ only in the addresses of their `arrays`."""

    key: Hashable = None
    arrays: Sequence[Any] = ()
    addresses: Sequence[int] = ()
    reason: str | None = None
    """Why the call has no key."""

    @classmethod
    def of(cls, values: Sequence[Any]) -> Miss:
        try:
            return cls(*_identify(values))
        except Exception as error:  # The function itself says what is wrong with an array, if anything.
            return cls(reason=str(error))


class ReplayCache:
    """One function's recordings. `replay(*values)` returns the call's result, or a `Miss` having done nothing.

    It raises Diverged if a check fails.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.replay: Callable[..., Any] = self._replay
        self._plans = program.Plans(self._replay)
        self._recordings: dict[Hashable, list[tuple[Recording, Builder, int]]] = {}
        self._call_counts: dict[Hashable, int] = {}

    def is_due(self, event: Hashable) -> bool:
        """Count an event, and say whether to spend time on it: the second time, and then ever more rarely."""
        if len(self._call_counts) >= _MAX_KEYS:
            self._call_counts.clear()
        count = self._call_counts[event] = self._call_counts.get(event, 0) + 1
        return count > 1 and count.bit_count() == 1

    def add(self, key: Hashable, recording: Recording, build: Builder, like: int = 0) -> None:
        """Keep a recording. Its new arrays will be of the library of the argument with the number `like`."""
        kept = dict(list(self._recordings.items())[-_MAX_KEYS:])
        kept[key] = [(recording, build, like), *kept.pop(key, ())][:_MAX_RECORDINGS_PER_KEY]
        self._recordings = kept

    def _replay(self, *values: Any) -> Any:
        key, arguments, addresses, _ = miss = Miss.of(values)
        for recording, build, like in self._recordings.get(key, ()):
            if not (recording.accepts(addresses) and all(guard.holds() for guard in recording.guards)):
                continue
            try:
                arrays = [*arguments, *(new_like(arguments[like], *layout) for layout in recording.new_arrays)]
                call = runtime.Call({str(n): array for n, array in enumerate(arrays)}, name=self.name)
            except (MemoryError, RuntimeError, LaunchError):  # The function itself needs fewer temporaries at once.
                break
            if call.device is not recording.device or call.stream.recorded is not None:
                break
            new = [array.pointer for array in call.arrays.values()][len(arguments) :]
            reports.raise_pending(call.stream)
            call.begin([*map(str, recording.written)])
            try:
                result = recording.run(call.stream, (*addresses, *new), build, arrays)
            finally:
                call.finish()
            if self.is_due(recording) and program.is_available():
                try:
                    self._plans.add(_ReplayTracer(self.name, call, recording).trace(values, arrays, build, like))
                    self.replay = self._plans.launch
                except Exception:  # The replay has been made.
                    logging.getLogger("bytewarp").debug("%s is replayed in Python", self.name, exc_info=True)
            return result
        return miss


class _ReplayTracer(CallTracer):
    """Writes the plan for one replay that has been made."""

    def __init__(self, name: str, call: runtime.Call, recording: Recording) -> None:
        super().__init__(name, call, [*map(str, recording.written)])
        self._recording = recording

    def trace(self, values: tuple[Any, ...], arrays: list[Any], build: Builder, like: int) -> program.Plan:
        plan, recording, blocks, addresses = self._program, self._recording, [], []
        for value in self._read_call(values, {})[0]:
            if _is_immutable(value.value):
                with plan.unless_equal(value.register, plan.known(value.value)):
                    value.apply(constant_key).expect_equal(constant_key(value.value))
            else:
                addresses.append(self._read_block(value))
                blocks.append(value)
        require(recording.accepts(addresses))
        for guard in recording.guards:
            self._guard(guard)
        for layout, example in zip(recording.new_arrays, arrays[len(blocks) :], strict=True):
            blocks.append(Ref(plan, invoke(plan, new_like, blocks[like], *layout), example))
            addresses.append(self._read_block(blocks[-1]))
        self._check_not_traced()
        self._check_stream(None)
        self._order_stream()
        self._tell_autograd()
        return plan.finish(invoke(plan, recording.run, self._stream, tuple(addresses), build, tuple(blocks), last=True))

    def _read_block(self, value: Ref) -> Any:
        """Pin an array's layout, and return its address."""
        name, example = str(len(self._arrays)), runtime.borrow(value.value)
        array = self._arrays[name] = read_array(value, self._stream.device, name in self._written)
        require((array.layout.shape, array.layout.strides) == (example.shape, example.strides))
        if array.adapter is None:
            value.slot("readonly").expect_is(example.readonly)
        return array.layout.pointer


def new_like(like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Return a new array of the same library as `like` and on its device, or ours if that library's are immutable."""
    if isinstance(like, DeviceArray):
        return DeviceArray.allocate(shape, dtype, like.stream)
    adapter = adapter_for(like.__class__)
    array = None if adapter is None else adapter.empty_like(like, shape, dtype)
    return new_like(runtime.borrow(like), shape, dtype) if array is None else array


def _identify(values: Sequence[Any]) -> tuple[Hashable, list[Any], list[int]]:
    """Return a call's key, its arrays and their addresses."""
    key: list[Hashable] = []
    arrays, addresses = [], []
    for value in values:
        kind: type = type(value)
        if _is_immutable(value):
            key.append(constant_key(value))
            continue
        if (adapter := adapter_for(kind)) is not None and adapter.is_plain(kind):
            address, layout = adapter.identify(value)
        elif runtime.is_array(value) and not (adapter and adapter.key):  # A subclass may mean anything.
            view = runtime.borrow(value)
            address, layout = view.pointer, (view.shape, view.strides, view.dtype, view.readonly, view.device)
        else:
            raise NotReplayable(f"an argument is a {kind.__name__}, not a device array or an immutable value")
        key.append((kind, layout))
        arrays.append(value)
        addresses.append(address)
    return tuple(key), arrays, addresses


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else type(value) in IMMUTABLE
