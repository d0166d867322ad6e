"""DLPack, in and out: versioned capsules and the older kind."""

from __future__ import annotations

import ctypes
import traceback
from typing import Any

import numpy as np

from bytewarp.runtime.devices.selection import current_device, get_gpu
from bytewarp.runtime.exchange.dtypes import DLPACK_CODES, DLPACK_NAMES, dtype_named
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.allocation import Borrowed
from bytewarp.runtime.memory.layout import HostArray
from bytewarp.runtime.memory.view import View
from bytewarp.runtime.streams.stream import LEGACY_HANDLE, Stream, current_stream, stream_from_handle

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
_VERSION = (1, 1)
_READ_ONLY, _IS_COPIED = 1, 2
_NO_SYNCHRONIZATION = -1


class Tensor(ctypes.Structure):
    """DLTensor, with its nested structures written out."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def open_capsule(capsule: object) -> tuple[Tensor, _Versioned | None]:
    """Return the structures inside a capsule, which are valid while it lives."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_capsule_pointer(capsule, name)), None
    if name != b"dltensor_versioned":
        raise BufferError(f"its __dlpack__ returned a capsule named {name!r}")
    header = _Versioned.from_address(_capsule_pointer(capsule, name))
    if header.major != _VERSION[0]:
        raise BufferError(f"it uses DLPack {header.major}.{header.minor}, and bytewarp reads version {_VERSION[0]}")
    return header.tensor, header


def read(source: Any, stream: Stream | None, readonly: bool = False) -> View | HostArray:
    """View a DLPack producer's memory, which it makes ready on `stream` if that is on the right device."""
    kind, index = source.__dlpack_device__()
    if kind not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise BufferError(f"it is on a device of DLPack type {int(kind)}, which is neither the CPU nor a CUDA GPU")
    if kind in (CPU, CUDA_HOST):
        stream = None
    else:
        device = current_device() if kind == CUDA_MANAGED and current_device().target == "cuda" else get_gpu(index)
        if stream is None or stream.device is not device:
            stream = current_stream(device)
    keywords = {} if stream is None else {"stream": stream.handle or LEGACY_HANDLE}
    try:
        capsule = source.__dlpack__(max_version=_VERSION, **keywords)
    except TypeError:
        capsule = source.__dlpack__(**keywords)
    # The capsule stays unconsumed, as the memory's owner: its own destructor then calls the producer's deleter.
    tensor, header = open_capsule(capsule)
    if tensor.lanes != 1 or (tensor.code, tensor.bits) not in DLPACK_NAMES:
        raise BufferError(f"its DLPack element type {(tensor.code, tensor.bits, tensor.lanes)} is not supported")
    dtype = dtype_named(DLPACK_NAMES[tensor.code, tensor.bits])
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = layout.dense_strides(shape, dtype.itemsize)
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    pointer = (tensor.data or 0) + tensor.byte_offset
    # Writes to a copy would be lost.
    readonly = readonly or (header is not None and bool(header.flags & (_READ_ONLY | _IS_COPIED)))
    if stream is None:
        return layout.host_view(pointer, shape, strides, dtype, (capsule, source), readonly)
    return View(Borrowed((capsule, source), stream), pointer, shape, strides, dtype, readonly)


def device_of(array: View) -> tuple[int, int]:
    return (CUDA if array.device.target == "cuda" else CPU), array.device.index


def export(array: View, stream: Any, max_version: tuple[int, int] | None, copied: bool) -> Any:
    """Return the capsule for an array, ready on the consumer's `stream`. `copied` says that the array is a copy."""
    if array.dtype.name not in DLPACK_CODES:
        raise BufferError(f"DLPack has no element type for {array.dtype}")
    if min(array.strides, default=0) < 0 and _consumer_is_torch():
        raise BufferError("torch cannot take an array with a negative stride; export its copy()")
    device = device_of(array)
    ordered = device[0] == CUDA and stream != _NO_SYNCHRONIZATION
    array.memory.export(stream_from_handle(array.device, stream or 0) if ordered else None)
    # NumPy builds the capsule, because its deleter is native code that any thread may call, even at exit. It only
    # describes the memory, and never reads it.
    stand_in = np.dtype("complex128" if array.itemsize == 16 else f"u{array.itemsize}")
    described = layout.host_view(array.pointer, array.shape, array.strides, stand_in, array, array.readonly)
    capsule = described.__dlpack__(max_version=max_version)
    tensor, header = open_capsule(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code, tensor.bits = DLPACK_CODES[array.dtype.name]
    if not array.size and device[0] == CUDA:
        tensor.data = None
    if copied and header is not None:
        header.flags |= _IS_COPIED
    return capsule


def _consumer_is_torch() -> bool:
    """Return whether torch is asking for the capsule. It aborts on negative strides, which NumPy and CuPy accept."""
    return any(frame.f_globals.get("__name__") == "torch.utils.dlpack" for frame, _ in traceback.walk_stack(None))
