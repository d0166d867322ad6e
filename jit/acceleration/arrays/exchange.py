"""Device arrays as arguments and results. A NumPy array whose elements are all on the device stands in for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp import runtime
from bytewarp.acceleration.arrays import libraries
from bytewarp.acceleration.arrays.buffers import BYTE, Array, root_of
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.libraries import library_of
from bytewarp.acceleration.arrays.nodes import DTYPES
from bytewarp.acceleration.report import CallReport
from bytewarp.errors import LaunchError
from bytewarp.runtime import DeviceArray
from bytewarp.runtime.memory.allocation import Allocation, Memory


class Exchange:
    """One call's engine, on the device where its arrays are. `arrays` has the stand-ins, by their sources' identity."""

    def __init__(self, given: Sequence[Any], lines: bool = False, options: tuple[tuple[str, Any], ...] = ()) -> None:
        self._given = {id(value): value for value in given if library_of(value)}
        self._hosts = [root_of(value) for value in given if type(value) is np.ndarray] if self._given else []
        self._like = next(iter(self._given.values()), None)
        self.library = library_of(self._like)
        self.views = views = {key: runtime.asarray(value) for key, value in self._given.items()}
        devices = {view.device for view in views.values()}
        if len(devices) > 1:
            raise LaunchError(f"the arrays are on several devices: {', '.join(sorted(map(str, devices)))}")
        device = devices.pop() if devices else runtime.current_device()
        self.engine = Engine(
            device, CallReport("CPU" if device.target == "cpu" else "GPU", lines), bool(views), options
        )
        self.arrays: dict[int, Array] = {}
        self.results: dict[int, tuple[DeviceArray, DeviceArray]] = {}
        """The new arrays of the result, by identity, each as a view and all the bytes that it is a part of."""
        self.moved: dict[Memory, DeviceArray] = {}
        """Where a result was before it was copied to its library's memory."""
        group: dict[int, DeviceArray] = {}
        end = 0
        for key, view in sorted(views.items(), key=lambda item: item[1].byte_range):
            low, high = view.byte_range
            if group and low >= end:
                self._adopt(group)
                group = {}
            group[key], end = view, max(end, high)
        if group:
            self._adopt(group)

    def _adopt(self, group: dict[int, DeviceArray]) -> None:
        """Give arrays that overlap one buffer."""
        low, high = min(view.byte_range[0] for view in group.values()), max(v.byte_range[1] for v in group.values())
        root = np.empty(high - low, BYTE)
        buffer = self.engine.register(root, private=True)
        memory, readonly = next(iter(group.values())).memory, all(view.readonly for view in group.values())
        buffer.storage, buffer.external = DeviceArray(memory, low, root.shape, (1,), BYTE, readonly), True
        buffer.written.add(buffer.whole)
        for key, view in group.items():
            array = self.arrays[key] = np.ndarray(view.shape, view.dtype, root, view.pointer - low, view.strides)
            array.flags.writeable = not view.readonly

    def inward(self, value: Any) -> Any:
        return self.arrays.get(id(value), value)

    def finish(self, result: Any = None) -> Any:
        """Leave every array where its owner expects it, and return the result with the caller's kind of array."""
        engine = self.engine
        engine.facts.clear()
        engine.commit()
        if self._given:
            exported: dict[int, Any] = {id(array): self._given[key] for key, array in self.arrays.items()}
            result = self._outward(result, exported)
        engine.flush()
        if self._given:
            for buffer in engine.buffers.values():
                if buffer.external and buffer.storage is not None and not buffer.storage.readonly:
                    buffer.send(buffer.low, buffer.high, engine.report)
        return result

    def close(self) -> None:
        """Bring back the arrays that the host can still reach."""
        self.arrays.clear()
        for buffer in self.engine.buffers.values():
            buffer.external = False
        self.engine.settle()

    def _outward(self, value: Any, exported: dict[int, Any]) -> Any:
        kind = type(value)
        if id(value) in exported:
            return exported[id(value)]
        if kind is np.ndarray and value.dtype in DTYPES and not any(root_of(value) is root for root in self._hosts):
            exported[id(value)] = self._export(value)
            exported[-id(value)] = value  # No other array may take its identity.
            return exported[id(value)]
        if kind is list or kind is dict:
            exported[id(value)] = value
            for key in list(value) if kind is dict else range(len(value)):
                value[key] = self._outward(value[key], exported)
        elif kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
            items = [self._outward(item, exported) for item in value]
            return tuple(items) if kind is tuple else kind._make(items)
        elif hasattr(kind, "__dataclass_fields__") and hasattr(value, "__dict__"):
            self._outward(vars(value), exported)
        return value

    def _export(self, result: Array) -> Any:
        engine = self.engine
        if not result.size:
            return libraries.export(self.library, runtime.empty(result.shape, result.dtype, device=engine.device))
        if self.library in libraries.POOLED:
            self._move(result)
        node = engine.load(result)
        array = engine.view(node)
        exported = libraries.export(self.library, array)
        assert node.buffer is not None and node.buffer.storage is not None
        self.results[id(exported)] = array, node.buffer.storage
        return exported

    def _move(self, result: Array) -> None:
        """Put a result in its library's own memory."""
        buffer = self.engine.find(result)
        if buffer is None or buffer.external:
            return
        if buffer.storage is None or isinstance(buffer.storage.memory, Allocation):
            storage = libraries.allocate(self.library, self._like, self.engine.device, buffer.high - buffer.low)
            if buffer.storage is not None and buffer.pending is None:
                storage.copy_from(buffer.storage)
                self.moved[storage.memory] = buffer.storage
            buffer.storage, buffer.flats = storage, {}
