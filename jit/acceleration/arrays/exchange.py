"""Device arrays as arguments and results. A NumPy array whose elements are all on the device stands in for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp import runtime
from bytewarp.acceleration.arrays.buffers import BYTE, Array, root_of
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import DTYPES, Buffer
from bytewarp.acceleration.report import CallReport
from bytewarp.core.replay.cache import new_like
from bytewarp.errors import LaunchError
from bytewarp.kernels.algorithms.lines import Options
from bytewarp.runtime import DeviceArray


def is_device_array(value: Any) -> bool:
    """Return whether a value is one of our arrays, or another library's on a GPU."""
    if isinstance(value, (DeviceArray, np.ndarray)) or not runtime.is_array(value):
        return isinstance(value, DeviceArray)
    if (adapter := runtime.adapter_for(type(value))) is not None and adapter.key:
        return not getattr(value, "is_cpu", False)
    try:
        return hasattr(value, "__cuda_array_interface__")
    except Exception:  # Reading the array will say what is wrong with it.
        return True


def export(adapter: runtime.Adapter | None, array: DeviceArray) -> Any:
    """Return an array as one of the adapter's library, or as it is if there is no adapter."""
    return array if adapter is None else adapter.export(array)


class Exchange:
    """One call's engine, on the device where its arrays are. `arrays` has the stand-ins, by their sources' identity."""

    def __init__(self, name: str, given: Sequence[Any], lines: bool = False, options: Options = ()) -> None:
        self._name = name
        self._given = {id(value): value for value in given if is_device_array(value)}
        self._hosts = [root_of(value) for value in given if type(value) is np.ndarray] if self._given else []
        self._like = next(iter(self._given.values()), None)
        self.adapter = runtime.adapter_for(type(self._like))
        self.views = views = {key: runtime.borrow(value) for key, value in self._given.items()}
        devices = {view.device for view in views.values()}
        if len(devices) > 1:
            raise LaunchError(f"the arrays are on several devices: {', '.join(sorted(map(str, devices)))}")
        device = devices.pop() if devices else runtime.current_device()
        self.engine = Engine(
            device, CallReport("CPU" if device.target == "cpu" else "GPU", lines), bool(views), options
        )
        self.arrays: dict[int, Array] = {}
        self._buffers: dict[int, Buffer] = {}
        self.results: dict[int, DeviceArray] = {}
        """The views behind the new arrays of the result, by those arrays' identity."""
        self.result_storage: dict[Buffer, list[DeviceArray]] = {}
        """The memory of each new buffer in the result: where it was computed, and where it was then copied to."""
        self._new: list[Any] = []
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
            self._buffers[key] = buffer

    def inward(self, value: Any) -> Any:
        return self.arrays.get(id(value), value)

    def finish(self, result: Any = None) -> Any:
        """Leave every array where its owner expects it, and return the result with the caller's kind of array."""
        engine = self.engine
        engine.array_facts.clear()
        engine.commit()
        if not self._given:
            engine.flush()
            return result
        exported: dict[int, Any] = {id(array): self._given[key] for key, array in self.arrays.items()}
        result = self._outward(result, exported)
        engine.flush()
        # What the host may have changed goes back to the device, and so counts as written.
        written = [
            self._given[key]
            for key, buffer in self._buffers.items()
            if not self.views[key].readonly and (buffer.version or buffer.sent != (buffer.low, buffer.high))
        ]
        for buffer in self._buffers.values():
            if buffer.storage is not None and not buffer.storage.readonly:
                buffer.send(buffer.low, buffer.high, engine.report)
        runtime.autograd.record(self._name, self._given.values(), written + self._new)
        return result

    def close(self) -> None:
        """Bring back the arrays that the host can still reach."""
        self.arrays.clear()
        self._buffers.clear()
        for buffer in self.engine.buffers.values():
            buffer.external = False
        self.engine.sync_to_host()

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
            return export(self.adapter, runtime.empty(result.shape, result.dtype, device=engine.device))
        earlier = self._move(result) if self.adapter is not None and self.adapter.pooled else []
        node = engine.load(result)
        array, buffer = engine.view(node), node.buffer
        assert buffer is not None and buffer.storage is not None
        exported = export(self.adapter, array)
        self.results[id(exported)] = array
        if not buffer.external:
            self.result_storage.setdefault(buffer, [buffer.storage, *earlier])
            self._new.append(exported)
        return exported

    def _move(self, result: Array) -> list[DeviceArray]:
        """Put a result in its library's own memory, and return the storage, if any, that it leaves."""
        buffer = self.engine.find(result)
        if buffer is None or buffer.external or buffer in self.result_storage:
            return []
        earlier = [] if buffer.storage is None or buffer.pending is not None else [buffer.storage]
        buffer.storage, buffer.flats = runtime.borrow(new_like(self._like, (buffer.high - buffer.low,), BYTE)), {}
        for storage in earlier:
            buffer.storage.copy_from(storage)
        return earlier
