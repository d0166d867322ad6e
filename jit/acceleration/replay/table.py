"""Which of a function's calls are alike, and the scripts of those that recur."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp import runtime
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.exchange import Exchange
from bytewarp.acceleration.arrays.libraries import library_of
from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.replay.recorder import Recorder
from bytewarp.acceleration.replay.script import Script
from bytewarp.acceleration.replay.surroundings import IMMUTABLE
from bytewarp.errors import LaunchError
from bytewarp.runtime import DeviceArray

MISSED: Any = object()
_MAX_CALLS = 64


def _exactly(value: Any) -> object:
    """Describe an immutable value, telling apart what `==` does not: 1 and 1.0, or 0.0 and -0.0."""
    kind = type(value)
    if kind is tuple:
        return tuple(map(_exactly, value))
    if kind not in IMMUTABLE:
        raise Unsupported(f"an argument is a {kind.__name__}, not a device array or an immutable value")
    if isinstance(value, (float, complex, np.inexact)):
        return kind, np.asarray(value).tobytes()
    return kind, repr(value) if kind is range else value


class Call:
    """One call's device arrays, and in `key` all else that it was given. Raises Unsupported if that cannot be said."""

    def __init__(self, values: Sequence[Any], keywords: Sequence[str]) -> None:
        self.given: list[Any] = []
        self.views: list[DeviceArray] = []
        key: list[object] = [Engine.smallest, Engine.simulates_gpu, tuple(keywords)]
        for value in values:
            if type(value) in IMMUTABLE or not library_of(value):
                key.append(_exactly(value))
            elif getattr(value, "requires_grad", False):
                raise Unsupported("a tensor records gradients")
            else:
                view = runtime.asarray(value)
                self.given.append(value)
                self.views.append(view)
                key.append((type(value), view.device, view.shape, view.strides, view.dtype, view.readonly))
        end = 0
        for low, high in sorted([view.byte_range for view in self.views]):
            if not end <= low < high:
                raise Unsupported("its arrays overlap, or one is empty")
            end = high
        self.key = tuple(key)


class Scripts:
    """Those of one function."""

    def __init__(self) -> None:
        self._sightings: dict[object, int] = {}
        self._scripts: dict[object, Script] = {}

    def replay(self, call: Call) -> Any:
        """Return the call's result, or MISSED having done nothing."""
        script = self._scripts.get(call.key)
        if script is None:
            return MISSED
        if script.holds():
            try:
                blocks = script.allocate(call.given[0], call.views)
            except (MemoryError, RuntimeError, LaunchError):  # A run needs fewer temporaries at once.
                return MISSED
            return script.replay(call.given, blocks)
        self._scripts.pop(call.key, None)
        return MISSED

    def is_due(self, call: Call) -> bool:
        """Count a call that was not replayed, and say whether to record it. Those that keep missing try ever less."""
        if len(self._sightings) >= _MAX_CALLS and call.key not in self._sightings:
            self._sightings = {key: 1 for key in list(self._scripts)[-_MAX_CALLS // 2 :]}
            self._scripts = {key: script for key, script in list(self._scripts.items()) if key in self._sightings}
        count = self._sightings[call.key] = self._sightings.get(call.key, 0) + 1
        return count > 1 and count.bit_count() == 1

    def learn(self, call: Call, recorder: Recorder, exchange: Exchange, result: Any) -> str | None:
        """Keep the script of a call that has returned, or say why there is none."""
        holds = recorder.surroundings.guard()
        if recorder.report.fetched:
            recorder.abort_recording("the host reads elements from the device")
        elif not holds():
            recorder.abort_recording("it changes a variable outside it, or calls a method of a class")
        try:
            if recorder.abort_reason is None:
                self._scripts[call.key] = Script(recorder.launches, exchange, result, holds)
        except Unsupported as error:
            return str(error)
        return recorder.abort_reason
