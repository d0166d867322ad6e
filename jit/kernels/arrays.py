"""The arrays of one call to a library function: any library's kind goes in, and the same kind comes out."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import bytewarp as bw

Array = Any
"""An array as a kernel sees it."""
Shape = tuple[int, ...]


def ceil_divide(count: int, size: int) -> int:
    return (count + size - 1) // size


def view(array: bw.DeviceArray, shape: Shape, strides: Shape, offset: int = 0) -> bw.DeviceArray:
    """Do as `as_strided` does, in a tenth of the time, for a layout that is known to lie inside the array."""
    return bw.DeviceArray(array.memory, array.pointer + offset, shape, strides, array.dtype, array.readonly)


def overlaps(first: bw.DeviceArray, second: bw.DeviceArray) -> bool:
    """Return whether two arrays may share a byte."""
    (low, high), (other_low, other_high) = first.byte_range, second.byte_range
    return max(low, other_low) < min(high, other_high)


def merge_axes(shape: Shape, *strides: Shape) -> list[Shape]:
    """Return a shape and each array's strides with the fewest axes, at least one, that visit the same elements."""
    axes: list[Shape] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if extent == 1:
            continue
        if axes and axes[-1][1:] == tuple(step * extent for step in steps):
            extent *= axes.pop()[0]
        axes.append((extent, *steps))
    return list(zip(*(axes or [(1,) + (0,) * len(strides)]), strict=True))


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def _new_torch(like: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    return like.new_empty(shape, dtype=_torch_dtype(dtype))


def _new_cupy(like: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    with like.device:
        return sys.modules["cupy"].empty(shape, dtype)


def _new_numpy(like: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    return np.empty(shape, dtype)


_MAKERS = {"torch": _new_torch, "cupy": _new_cupy, "numpy": _new_numpy}


@functools.lru_cache(maxsize=64)
def _maker(cls: type) -> Callable[[Any, Shape, np.dtype[Any]], Any] | None:
    """Return what makes a new array of the same library, or None for a library whose arrays cannot be written."""
    packages = (kind.__module__.partition(".")[0] for kind in cls.__mro__)
    return next((_MAKERS[package] for package in packages if package in _MAKERS), None)


def new_like(like: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    """Return a new array of the same library as `like`, and where that is."""
    make = _maker(like.__class__)
    return bw.empty(shape, dtype, stream=like.stream) if make is None else make(like, shape, dtype)


def _on_host(array: Any) -> bool:
    return isinstance(array, np.ndarray) or bool(getattr(array, "is_cpu", False))


class Call:
    """Views the named inputs as DeviceArrays on one device. Ask for `output`, launch on `stream`, then `finish`."""

    def __init__(self, function: str, out: Any = None, **inputs: Any) -> None:
        self.function = function
        self._given = inputs
        self._result = out
        try:
            self._call = bw.Call(inputs if out is None else {**inputs, "out": out})
        except bw.LaunchError as error:
            raise self.error(str(error)) from None
        self.device, self.stream = self._call.device, self._call.stream
        self.inputs = dict(self._call.arrays)
        self.out = self.inputs.pop("out", None)
        """The array that the caller gave for the result, if any."""
        self.scratch_bytes = 0
        self._last_step: Callable[[], object] | None = None

    def error(self, cause: str) -> bw.LaunchError:
        return bw.LaunchError(f"{self.function}: {cause}")

    def scratch(self, shape: Sequence[int], dtype: Any) -> bw.DeviceArray:
        """Return a temporary array, which may be dropped as soon as its last use is queued."""
        array = bw.empty(shape, dtype, stream=self.stream)
        self.scratch_bytes += array.nbytes
        return array

    def output(self, shape: Shape, dtype: Any, in_place: bool = False) -> bw.DeviceArray:
        """Return the array to write the result to. It overlaps no input, but with `in_place` it may be one exactly."""
        dtype = np.dtype(dtype)
        out = self.out
        if out is None:
            self._call.begin(())
            return self._new_output(shape, dtype)
        if out.shape != shape or out.dtype != dtype:
            raise self.error(f"`out` must be {dtype} of shape {shape}, not {out.dtype} of shape {out.shape}")
        if out.readonly:
            raise self.error("`out` is read-only")
        if 0 in out.strides and out.size > math.prod(n for n, step in zip(shape, out.strides, strict=True) if step):
            raise self.error("`out` is a broadcast view, in which several elements have one address")
        self._call.begin(("out",))
        for array in self.inputs.values():
            if overlaps(out, array) and not (in_place and _place(array) == _place(out)):
                return self._stand_in(out)
        return out

    def _stand_in(self, out: bw.DeviceArray) -> bw.DeviceArray:
        scratch = self.scratch(out.shape, out.dtype)
        self._last_step = lambda: out.copy_from(scratch, stream=self.stream)
        return scratch

    def _new_output(self, shape: Shape, dtype: np.dtype[Any]) -> bw.DeviceArray:
        like = min(self._given.values(), key=_on_host)
        make = _maker(like.__class__)
        if make is None:
            self._result = array = bw.empty(shape, dtype, stream=self.stream)
            return array
        self._result = make(like, shape, dtype)
        result = bw.asarray(self._result)
        if result.device is self.device:
            return result
        array = bw.empty(shape, dtype, stream=self.stream)
        self._last_step = lambda: result.copy_from(array.to_host(stream=self.stream))
        if isinstance(host := self._result, np.ndarray):
            self._last_step = lambda: array.to_host(host, stream=self.stream)
        return array

    def finish(self) -> Any:
        """Return `out`, or else the result as the kind of array that the first input on the device is."""
        if self._last_step is not None:
            self._last_step()
            self._last_step = None  # It refers to this object, and the cycle would keep the scratch alive.
        self._call.finish()
        return self._result


def _place(array: bw.DeviceArray) -> tuple[Any, ...]:
    return array.pointer, array.shape, array.strides, array.dtype.itemsize
