"""The arrays of one call to a library function: any library's kind goes in, and the same kind comes out."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from bytewarp import runtime
from bytewarp.core import replay
from bytewarp.core.arguments.facts import overlaps
from bytewarp.errors import LaunchError
from bytewarp.runtime import DeviceArray

Shape = tuple[int, ...]
Checked = TypeVar("Checked")


def _on_host(array: Any) -> bool:
    return isinstance(array, np.ndarray) or bool(getattr(array, "is_cpu", False))


class LibraryCall:
    """One library call, with its inputs on one device. Ask for each `output`, launch on `stream`, then `finish`."""

    def __init__(self, function: str, out: Any = None, **inputs: Any) -> None:
        self.function = function
        self._given = inputs
        self._results = [] if out is None else [out]
        try:
            self._call = runtime.Call(inputs if out is None else {**inputs, "out": out}, name=function)
        except LaunchError as error:
            raise self.error(str(error)) from None
        self.device, self.stream = self._call.device, self._call.stream
        self.inputs = dict(self._call.arrays)
        self.out = self.inputs.pop("out", None)
        """The array that the caller gave for the result, if any."""
        self.scratch_bytes = 0
        self._last_steps: list[Callable[[], object]] = []

    def error(self, cause: str) -> LaunchError:
        return LaunchError(f"{self.function}: {cause}")

    def check(self, rule: Callable[..., Checked], *arguments: Any) -> Checked:
        """Return what a rule about shapes or dtypes returns. Its ValueError becomes this call's error."""
        try:
            return rule(*arguments)
        except ValueError as error:
            raise self.error(str(error)) from None

    def scratch(self, shape: Sequence[int], dtype: Any) -> DeviceArray:
        """Return a temporary array, which may be dropped as soon as its last use is queued."""
        array = runtime.empty(shape, dtype, stream=self.stream)
        self.scratch_bytes += array.nbytes
        return array

    def begin(self) -> None:
        """Make the inputs ready for launches that come before `output`, such as those that find the result's shape."""
        self._call.begin(())

    def output(self, shape: Shape, dtype: Any, in_place: bool = False) -> DeviceArray:
        """Return the array to write the result to. It overlaps no input, but with `in_place` it may be one exactly."""
        array = self._output(shape, np.dtype(dtype), in_place)
        if array.memory.tensor is None:  # So that autograd hears of the tensors that an epilogue captures.
            array.memory.tensor = runtime.autograd.tensor_of(self._results[-1])
        return array

    def _output(self, shape: Shape, dtype: np.dtype[Any], in_place: bool) -> DeviceArray:
        out = self.out
        if out is None:
            self.begin()
            return self._new_output(shape, dtype)
        if out.shape != shape or out.dtype != dtype:
            raise self.error(f"`out` must be {dtype} of shape {shape}, not {out.dtype} of shape {out.shape}")
        if out.readonly:
            raise self.error("`out` is read-only")
        if 0 in out.strides and out.size > math.prod(n for n, step in zip(shape, out.strides, strict=True) if step):
            raise self.error("`out` is a broadcast view, in which several elements have one address")
        self._call.begin(("out",))
        for array in self.inputs.values():
            if overlaps(out.byte_range, array.byte_range) and not (in_place and _region(array) == _region(out)):
                return self._through_scratch(out)
        return out

    def _through_scratch(self, out: DeviceArray) -> DeviceArray:
        scratch = self.scratch(out.shape, out.dtype)
        self._last_steps.append(lambda: replay.copy(out, scratch, self.stream))
        return scratch

    def _new_output(self, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
        like = min(self._given.values(), key=_on_host)
        adapter = runtime.adapter_for(like.__class__)
        new = None if adapter is None else adapter.empty_like(like, shape, dtype)
        self._results.append(runtime.empty(shape, dtype, stream=self.stream) if new is None else new)
        result = runtime.borrow(self._results[-1])
        if (capture := replay.capturing.get()) is not None:
            capture.exclude([result])
        if result.device is self.device:
            return result
        array = runtime.empty(shape, dtype, stream=self.stream)
        if isinstance(new, np.ndarray):
            self._last_steps.append(lambda: array.to_host(new, stream=self.stream))
        else:
            self._last_steps.append(lambda: result.copy_from(array.to_host(stream=self.stream)))
        return array

    def finish(self) -> Any:
        """Return `out`, or else the result, or a tuple of several, as the kind of the first input on the device."""
        results = self._results
        while self._last_steps:  # They refer to this object, and the cycle would keep the scratch alive.
            self._last_steps.pop()()
        runtime.autograd.record(self.function, [*self._given.values(), *results], results, self.stream)
        self._call.finish()
        return results[0] if len(results) == 1 else tuple(results)


def _region(array: DeviceArray) -> tuple[Any, ...]:
    return array.pointer, array.shape, array.strides, array.dtype.itemsize
