"""Lets a library function skip its planning when it is called again on the same memory, as in a loop."""

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import bytewarp as bw
from bytewarp.core.launch.binder.rehearsal import Recording, in_stream_block, rehearse
from bytewarp.kernels.arrays import new_like

Function = TypeVar("Function", bound=Callable[..., Any])

MOST_CALLS = 2048
_REHEARSED_AT = (3, 12)
"""A rehearsal needs binders, which kernels have from their third launch, unless one was pushed out since."""


class _Unrepeatable(Exception):
    pass


# Each of these describes all that a call's launches depend on, about one argument.


def _setting(value: Hashable) -> Hashable:
    return value


def _own(array: bw.DeviceArray) -> Hashable:
    memory = array.memory
    stream = memory.settled
    if stream is None or (stream.handle and stream is not memory.producer):
        raise _Unrepeatable
    return array.pointer, array.shape, array.strides, array.dtype, array.readonly, stream, memory.producer


def _torch(tensor: Any) -> Hashable:
    where: Hashable
    if tensor.is_cuda:
        index = tensor.get_device()
        where = index, sys.modules["torch"]._C._cuda_getCurrentRawStream(index)
    elif tensor.is_cpu and bw.current_device().target == "cpu":
        where = None
    else:
        raise _Unrepeatable
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg(), tensor.is_conj(), where


def _cupy(array: Any) -> Hashable:
    data = array.data
    stream = sys.modules["cupy"].cuda.get_current_stream(data.device_id)
    return data.ptr, array.shape, array.strides, array.dtype, data.device_id, stream.ptr


_DESCRIBERS: dict[tuple[str, str], Callable[[Any], Hashable]] = {
    ("builtins", "NoneType"): _setting,
    ("builtins", "int"): _setting,
    ("builtins", "str"): _setting,
    ("bytewarp", "DeviceArray"): _own,
    ("torch", "Tensor"): _torch,
    ("torch", "Parameter"): _torch,
    ("cupy", "ndarray"): _cupy,
}


@functools.lru_cache(maxsize=64)
def _describer(kind: type) -> Callable[[Any], Hashable]:
    return _DESCRIBERS[kind.__module__.partition(".")[0], kind.__name__]


def _describe(value: Any) -> Hashable:
    kind: type = type(value)
    return _describer(kind)(value)


class _Calls:
    """What is known of one function's calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._sightings: dict[Hashable, int] = {}
        self._recordings: dict[Hashable, Recording] = {}
        self._results: dict[Hashable, tuple[Any, ...]] = {}
        """The shape and dtype of the result, for calls with no `out`."""

    def call(self, arguments: tuple[Any, ...], out: Any, keywords: dict[str, Any]) -> Any:
        try:
            if in_stream_block():
                raise _Unrepeatable
            key: Hashable = (len(arguments), *map(_describe, (*arguments, *keywords.values())), *keywords)
            result = self._results.get(key) if out is None else None
            if result is not None:
                out = new_like(arguments[0], *result)
            if out is not None:
                key = key, _describe(out)
        except Exception:  # The function itself says what is wrong, if anything.
            key = None
        if key is None:
            return self._function(*arguments, out=out, **keywords)
        recording = self._recordings.get(key)
        if recording is not None and recording.replay():
            return out
        return self._learn(key, arguments, out, keywords)

    def _learn(self, key: Hashable, arguments: tuple[Any, ...], out: Any, keywords: dict[str, Any]) -> Any:
        if len(self._sightings) >= MOST_CALLS:
            for known in (self._sightings, self._recordings, self._results):
                known.clear()
        count = self._sightings[key] = self._sightings.get(key, 0) + 1
        work = functools.partial(self._function, *arguments, out=out, **keywords)
        if out is not None and count in _REHEARSED_AT and (recording := rehearse(work)):
            self._recordings[key] = recording
            if recording.replay():
                return out
        result = work()
        if out is None and count > 1 and arguments and isinstance(arguments[0], type(result)):
            made = bw.asarray(result)
            self._results[key] = made.shape, made.dtype
        return result


def repeatable(function: Function) -> Function:
    """Wrap a function that makes one `Call`, queues all its work on that call's stream, and takes `out` by name."""
    call = _Calls(function).call

    @functools.wraps(function)
    def wrapper(*arguments: Any, out: Any = None, **keywords: Any) -> Any:
        return call(arguments, out, keywords)

    wrapper.__module__ = "bytewarp.kernels"  # Where pickle finds it.
    return cast(Function, wrapper)
