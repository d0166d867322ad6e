"""How a binder reads each kind of array that it knows. Other kinds take the general path."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bytewarp.core.arguments.facts import VECTOR_BYTES, facts_of
from bytewarp.core.launch.binder.source import Source
from bytewarp.runtime import Device, DeviceArray, torch_dtype, torch_stream
from bytewarp.runtime.streams.stream import stream_from_handle
from bytewarp.tracer.signature import ArrayType


class Reading(NamedTuple):
    """Expressions for what a launch needs of one array."""

    type: str
    pointer: str
    dimensions: str
    low: str
    high: str
    layout: str
    """Its shape, strides in bytes and dtype, separated by commas."""
    readonly: str = ""
    memory: str = ""
    """The record of the streams that use one of our own arrays."""
    library: str = ""
    """The key in `CURRENT_STREAMS` of another library's array."""
    on_host: bool = False


def _bind_own(array: DeviceArray) -> tuple[Any, ...]:
    pointer = array.pointer
    kind, dimensions, low, high = facts_of(array.dtype, pointer % VECTOR_BYTES, array.shape, array.strides)
    binding = array.binding = kind, pointer, dimensions, pointer + low, pointer + high, array.memory
    return binding


def _own(source: Source, array: str, kind: ArrayType, device: Device) -> Reading:
    found, pointer, dimensions, low, high, memory = source.unpack(
        f"{array}.binding or {source.name(_bind_own)}({array})", 6
    )
    layout = f"{array}.shape, {array}.strides, {array}.dtype"
    return Reading(found, pointer, dimensions, low, high, layout, f"{array}.readonly", memory)


def _strided(source: Source, array: str, address: str) -> Reading:
    pointer = source.let(address)
    found, dimensions, low, high = source.unpack(
        f"{source.name(facts_of)}({array}.dtype, {pointer} & {VECTOR_BYTES - 1}, {array}.shape, {array}.strides)", 4
    )
    layout = f"{array}.shape, {array}.strides, {array}.dtype"
    return Reading(found, pointer, dimensions, f"{pointer} + {low}", f"{pointer} + {high}", layout)


def _numpy(source: Source, array: str, kind: ArrayType, device: Device) -> Reading:
    reading = _strided(source, array, f"{array}.ctypes.data")
    return reading._replace(readonly=f"not {array}.flags.writeable", on_host=True)


def _cupy(source: Source, array: str, kind: ArrayType, device: Device) -> Reading:
    data = source.let(f"{array}.data")
    source.give_up_if(f"{data}.device_id != {device.index}")
    return _strided(source, array, f"{data}.ptr")._replace(library="cupy")


@functools.lru_cache(maxsize=4096)
def _torch_facts(element: Any, misalignment: int, size: Any, steps: tuple[int, ...]) -> tuple[Any, ...]:
    dtype = torch_dtype(element)
    shape, strides = tuple(size), tuple(step * dtype.itemsize for step in steps)
    return *facts_of(dtype, misalignment, shape, strides), (shape, strides, dtype)


def _torch(source: Source, array: str, kind: ArrayType, device: Device) -> Reading:
    on_host = device.target == "cpu"
    pointer = source.let(f"{array}.data_ptr()")
    found, dimensions, low, high, layout = source.unpack(
        f"{source.name(_torch_facts)}({array}.dtype, {pointer} & {VECTOR_BYTES - 1}, {array}.shape, {array}.stride())",
        5,
    )
    elsewhere = f"not {array}.is_cpu" if on_host else f"{array}.get_device() != {device.index}"
    pending = f"{array}.is_neg()" + f" or {array}.is_conj()" * (kind.dtype.kind == "c")
    source.give_up_if(f"not {pointer} or {elsewhere} or {pending}")
    extent = f"{pointer} + {low}", f"{pointer} + {high}"
    library = "" if on_host else "torch"
    return Reading(found, pointer, dimensions, *extent, f"*{layout}", library=library, on_host=on_host)


Reader = Callable[[Source, str, ArrayType, Device], Reading]


def reader_for(array: Any, device: Device) -> Reader | None:
    """Return the reader for an array that a launch on `device` uses where it is, if there is one."""
    kind, on_cpu = type(array), device.target == "cpu"
    if issubclass(kind, DeviceArray):
        return _own
    if kind is np.ndarray:
        return _numpy if on_cpu else None
    if kind is getattr(sys.modules.get("cupy"), "ndarray", None):
        return _cupy
    torch = sys.modules.get("torch")
    if torch is not None and kind in (torch.Tensor, torch.nn.Parameter) and array.is_cpu == on_cpu:
        return _torch
    return None


def _torch_stream(source: Source, device: Device) -> str:
    handle = source.let(f"{source.name(sys.modules['torch']._C._cuda_getCurrentRawStream)}({device.index})")
    find = functools.partial(torch_stream, device)
    return f"{source.name(find)}({handle}) if {handle} else {source.name(find(0))}"


def _cupy_stream(source: Source, device: Device) -> str:
    stream = source.let(f"{source.name(sys.modules['cupy'].cuda.get_current_stream)}({device.index})")
    find = functools.partial(stream_from_handle, device)
    return f"{source.name(find)}({stream}.ptr, {stream}) if {stream}.ptr else {source.name(find(0))}"


CURRENT_STREAMS: dict[str, Callable[[Source, Device], str]] = {"torch": _torch_stream, "cupy": _cupy_stream}
"""For each library, what writes the expression for its current stream."""
