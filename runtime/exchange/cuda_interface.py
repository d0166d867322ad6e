"""`__cuda_array_interface__`, in and out."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.runtime.devices.driver import DriverError, cuda
from bytewarp.runtime.devices.gpu import Gpu
from bytewarp.runtime.devices.selection import get_device, get_gpu
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.allocation import Borrowed
from bytewarp.runtime.memory.view import View
from bytewarp.runtime.streams.stream import LEGACY_HANDLE, default_stream, stream_from_handle


def read(source: Any, interface: dict[str, Any]) -> View:
    """View the memory that `interface` describes and `source` owns."""
    if interface.get("mask") is not None:
        raise BufferError("it has a mask, which kernels would ignore")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V" and any(field[0] for field in interface.get("descr", ())):
        dtype = np.lib.format.descr_to_dtype(interface["descr"])
    if not dtype.isnative:
        raise BufferError(f"its dtype, {dtype}, is not in the GPU's byte order")
    shape = tuple(map(int, interface["shape"]))
    strides = tuple(map(int, interface.get("strides") or layout.dense_strides(shape, dtype.itemsize)))
    pointer, readonly = interface["data"]
    device = get_device("cuda")
    if pointer and isinstance(device, Gpu):
        try:
            with device.activated():
                index = cuda.cuPointerGetAttribute(
                    cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer
                )
        except DriverError as error:
            raise BufferError(f"its address, {pointer:#x}, is not device memory ({error})") from None
        device = get_gpu(index)
    handle = interface.get("stream")
    producer = None if handle is None else stream_from_handle(device, int(handle), source_array=source)
    memory = Borrowed(source, producer or default_stream(device), producer)
    return View(memory, int(pointer or 0), shape, strides, dtype, bool(readonly))


def export(array: View) -> dict[str, Any]:
    """Implement `__cuda_array_interface__`, version 3."""
    if array.device.target != "cuda":
        raise AttributeError("an array on the CPU has no __cuda_array_interface__")
    if array.dtype.isbuiltin == 2:
        raise AttributeError(f"__cuda_array_interface__ cannot describe {array.dtype}; use DLPack")
    return {
        "version": 3,
        "shape": array.shape,
        "typestr": array.dtype.str,
        "descr": array.dtype.descr,
        "data": (array.pointer if array.size else 0, array.readonly),
        "strides": None if array.is_contiguous() else array.strides,
        "stream": array.memory.export_stream().handle or LEGACY_HANDLE,
    }
