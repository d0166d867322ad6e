"""Lays the run-time parts of a call's arguments into a kernel's parameter buffer."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bytewarp.core import descriptors
from bytewarp.errors import LaunchError
from bytewarp.lowering.compiled import Compiled
from bytewarp.runtime import Device
from bytewarp.tracer.requests import ParameterValues
from bytewarp.tracer.signature import ArgumentType, ArrayType, BlobType, ColumnType, EnumType
from bytewarp.tracer.values.abstract import members

Value = int | bytes
"""What fills one slot. A float goes as its bytes, because a conversion would change the bits of a NaN."""


def written_arrays(kinds: Sequence[ArgumentType], slots: Sequence[int]) -> tuple[bool, ...]:
    """Return, for each array, column of arrays and blob in order, whether it starts at one of the written slots."""
    written, position = [], 0
    for kind in (leaf for argument in kinds for leaf in argument.leaves()):
        if isinstance(kind.leaf if isinstance(kind, ColumnType) else kind, (ArrayType, BlobType)):
            written.append(position in slots)
        position += len(kind.parameters(""))
    return tuple(written)


def scalar_values(kind: ArgumentType, value: Any) -> list[Value]:
    """Return what fills the slots of a number or of an enum's member."""
    if isinstance(kind, EnumType):
        return [members(kind.cls).index(value)]
    if isinstance(value, (int, np.integer)):
        return [int(value)]
    parts = (value.real, value.imag) if isinstance(value, (complex, np.complexfloating)) else (value,)
    return [part.tobytes() if isinstance(part, np.generic) else struct.pack("=d", part) for part in parts]


def integers(values: Sequence[Value | None]) -> ParameterValues:
    """Return the values about which the compiler may request facts."""
    return [value if isinstance(value, int) else None for value in values]


def pack(compiled: Compiled, values: Sequence[Value]) -> bytes:
    """Return the parameter buffer, up to the status block's address."""
    slots = compiled.slots[:-2] if compiled.has_status else compiled.slots
    buffer = bytearray(compiled.slots[-2].offset if compiled.has_status else compiled.parameter_bytes)
    for (_, _, offset, size), value in zip(slots, values, strict=True):
        content = value.to_bytes(size, "little", signed=value < 0) if isinstance(value, int) else value
        buffer[offset : offset + size] = content
    return bytes(buffer)


def encoder_of(blob: Any) -> Callable[..., bytes]:
    """Return a blob's bytes as a function of its array's address, shape, strides, dtype and device."""
    if type(blob) is descriptors.Descriptor:  # A recording keeps the function, and must not keep the array.
        return functools.partial(descriptors.encode, blob.tiling)
    return functools.partial(encode_blob, blob)


def encode_blob(blob: Any, pointer: int, shape: Any, strides: Any, dtype: Any, device: Device) -> bytes:
    content = bytes(blob.__kernel_blob__(pointer, shape, strides, dtype, device.target))
    if len(content) != blob.blob_size:
        raise LaunchError(f"{type(blob).__name__}.__kernel_blob__ gave {len(content)} bytes, not {blob.blob_size}")
    return content
