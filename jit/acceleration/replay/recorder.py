"""A run that also notes its launches, and whether they are all that a caller could tell of it.

They are if the call saw only immutable objects and those that it made, called only pure functions, and read no element
from the device. Anything else spoils the recording, and changes nothing about the run.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.host import reach
from bytewarp.acceleration.host.run import Function, Run, name_of
from bytewarp.acceleration.loops.nest import Nest
from bytewarp.acceleration.operations.registry import FUNCTIONS
from bytewarp.acceleration.replay.surroundings import DISPATCHER, Surroundings
from bytewarp.acceleration.report import CallSite, Launch
from bytewarp.runtime import DeviceArray
from bytewarp.runtime.memory.allocation import Allocation

_MAX_LAUNCHES = 1 << 14
_MAX_CONSTANT_BYTES = 1 << 20
_MAX_BYTES = 2 << 30
_PRYING = frozenset(map(id, (id, getattr, hasattr, super, object.__setattr__))) | reach.OUTWARD
_PURE_NAMES = "dtype finfo iinfo errstate indices hanning hamming blackman fft.fftfreq fft.rfftfreq"
_PURE = frozenset(id(operator.attrgetter(name)(np)) for name in _PURE_NAMES.split()) | reach.READING


def _is_pure(callee: Any) -> bool:
    """Say whether something that NumPy does on the host depends on its arguments alone, and changes only those."""
    if id(callee) in _PURE or id(callee) in FUNCTIONS or type(callee) is np.ufunc:
        return True
    if isinstance(callee, type):
        return callee in reach.ATOMS
    name, owner = name_of(callee), getattr(callee, "__self__", None)
    if type(callee) is DISPATCHER or type(owner) is np.ndarray or type(owner) in reach.ATOMS:
        return not name.startswith(("save", "dump", "tofile"))
    return owner is operator.add.__self__ or name.startswith("normalize_axis")  # type: ignore[attr-defined]


class Recorder(Run):
    def __init__(self, engine: Engine, package: str, strict: bool, function: FunctionType) -> None:
        super().__init__(engine, package, strict)
        self.abort_reason: str | None = None
        """Why the call cannot be replayed."""
        self.launches: list[Launch] = []
        self.surroundings = Surroundings(package, self.abort_recording)
        self._held: set[Allocation] = set()
        # The launches keep their temporaries alive, which must not be what fills the device.
        self._spare_bytes = min(_MAX_BYTES, engine.device.memory_info().free // 4)
        self._spare_constant_bytes = _MAX_CONSTANT_BYTES
        self.report.listener = self._note
        self.surroundings.add_function(function)

    def abort_recording(self, reason: str) -> None:
        self.abort_reason = self.abort_reason or reason
        self.release()

    def release(self) -> None:
        self.report.listener = None
        self.launches.clear()
        self._held.clear()

    def _note(self, launch: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        for value in arguments:
            if type(value) is np.ndarray:
                self._spare_constant_bytes -= value.nbytes
            elif type(value) is DeviceArray and type(memory := value.memory) is Allocation and memory not in self._held:
                self._held.add(memory)
                self._spare_bytes -= memory.nbytes
        if self.report.fetched:
            self.abort_recording("the host reads elements from the device")
        elif self._spare_constant_bytes < 0:
            self.abort_recording("the host makes large arrays")
        elif self._spare_bytes < 0 or len(self.launches) >= _MAX_LAUNCHES:
            self.abort_recording("the call is too large to record")
        else:
            self.launches.append((launch, tuple(a.copy() if type(a) is np.ndarray else a for a in arguments)))

    def follow(self, function: FunctionType, arguments: Sequence[Any], internal: bool = False) -> Function:
        followed = super().follow(function, arguments, internal)
        if not internal and self.abort_reason is None:
            self.surroundings.add_globals(function)
        return followed

    def attribute(self, site: CallSite | None, function: Function, owner: Any, name: str) -> Function:
        kind = type(owner)
        if site is None or self.abort_reason is not None:
            pass
        elif kind is ModuleType or (kind is type and reach.descriptor(owner, name) is None):
            self.surroundings.add_attribute(owner, name, f"`{name}`")
        elif kind is type or kind not in reach.TRANSPARENT:
            self.abort_recording(f"it reads `{name}` of a {kind.__name__}")
        return super().attribute(site, function, owner, name)

    def set_attribute(self, site: CallSite | None, function: Function, owner: Any, name: str, value: Any) -> Function:
        if type(owner) is not np.ndarray:
            self.abort_recording(f"it assigns to `{name}`")
        return super().set_attribute(site, function, owner, name, value)

    def loop(
        self, site: CallSite, nest: Nest, namespace: dict[str, Any], values: tuple[Any, ...]
    ) -> Sequence[Any] | None:
        launches = self.report.launches
        left = super().loop(site, nest, namespace, values)
        if left is not None or self.report.launches != launches:
            self.abort_recording("it has a loop over elements")
        return left

    def step(self, site: CallSite | None, callee: Any, /, *arguments: Any, **keywords: Any) -> Function:
        if id(callee) in _PRYING or (type(callee) is type and type(callee.__init__) is FunctionType):  # type: ignore[misc]
            if callee is not np.errstate and (site is not None or callee not in (getattr, hasattr)):
                self.abort_recording(f"it calls {name_of(callee)}")
        return super().step(site, callee, *arguments, **keywords)

    def _fall_back(self, callee: Function, arrays: Sequence[Any], reason: str, written: bool) -> Function:
        if not _is_pure(callee):
            self.abort_recording(f"it calls {name_of(callee)}")
        return super()._fall_back(callee, arrays, reason, written)

    def _foreign(self, callee: Function, values: Sequence[Any], reason: str, site: CallSite | None = None) -> Function:
        self.abort_recording(reason)
        return super()._foreign(callee, values, reason, site)
