"""Launches of the user's own kernels within an accelerated call, on the arrays where they are."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.host import reach
from bytewarp.core.kernel import Kernel
from bytewarp.core.replay import abort_recording

Function = Callable[..., Any]
_WITHOUT_ARRAYS = frozenset({"bytewarp", "numpy", "math", "cmath", "builtins"})
_WEIGHT = 10
"""The least that an element is worth which would otherwise come back, and be sent again for the launch."""


class KernelLaunches:
    """Remembers the latest `kernel[grid, block]` or `kernel.over(threads)` of one call."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._latest: tuple[Kernel, Function] | None = None

    def maker(self, callee: Any, values: Sequence[Any]) -> Function | None:
        """Return a stand-in for a call, if it gives a kernel a shape, and no stream."""
        if callee is operator.getitem:
            kernel, shape = values[0], values[1:]
        elif type(callee) is MethodType and callee.__func__ is Kernel.over:
            kernel, shape = callee.__self__, values
        else:
            return None
        if type(kernel) is not Kernel or len(shape) != 1 or reach.arrays_in(shape) != []:
            return None
        if callee is operator.getitem and (type(shape[0]) is not tuple or len(shape[0]) != 2):
            return None

        def make(*arguments: Any, **keywords: Any) -> Function:
            self._latest = kernel, callee(*arguments, **keywords)
            return self._latest[1]

        return make

    def launcher(self, callee: Any, values: Sequence[Any]) -> Function | None:
        """Return a stand-in for a call, if it is the latest launch and takes only arrays and numbers."""
        if self._latest is None or callee is not self._latest[1]:
            return None
        engine, kernel = self._engine, self._latest[0]
        arrays = [value for value in values if type(value) not in reach.ATOMS]
        if not arrays or any(type(array) is not np.ndarray or not array.size for array in arrays):
            return None
        if kernel._options.backend is not None or not _captures_no_array(kernel.function):
            return None
        try:
            # Which arrays the kernel writes is known only once it is compiled.
            loads = {id(array): engine.target(array) for array in arrays}
        except Unsupported:
            return None

        def launch(*arguments: Any, **keywords: Any) -> None:
            abort_recording(f"it launches {kernel.function.__name__}")
            for load in loads.values():
                assert load.buffer is not None
                engine.protect(load.buffer)
            views = {key: engine.view(load) for key, load in loads.items()}
            engine.report.note(f"{engine.report.place}: the kernel {kernel.function.__name__}")
            engine.report.launches += 1
            engine.report.effect()
            try:
                callee(
                    *[views.get(id(v), v) for v in arguments], **{k: views.get(id(v), v) for k, v in keywords.items()}
                )
                engine.device.synchronize()  # A launch on NumPy arrays raises its errors at once.
            finally:
                for load in loads.values():
                    engine.wrote(load)
                    engine.report.weigh(load.size, load.dtype.itemsize, _WEIGHT)

        return launch


def _captures_no_array(function: FunctionType) -> bool:
    reached: list[Any] = [function]
    for value in reached:
        if type(value) is tuple:
            inside = list(value)
        elif type(value) is FunctionType and reach.package_of(value) not in _WITHOUT_ARRAYS:
            inside = [*reach.captured_by(value), value.__defaults__, *(value.__kwdefaults__ or {}).values()]
        elif type(value) in reach.ATOMS and type(value) is not type:
            continue
        elif (callable(value) or type(value) is ModuleType) and reach.package_of(value) in _WITHOUT_ARRAYS:
            continue
        else:
            return False
        reached += [item for item in inside if not any(item is other for other in reached)]
    return True
