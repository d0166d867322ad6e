"""Lays the run-time parts of a call's arguments into a kernel's parameter buffer."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from bytewarp.core.arguments.facts import Facts
from bytewarp.core.arguments.reader import Leaf, SomeArray
from bytewarp.errors import LaunchError
from bytewarp.lowering.compiled import Compiled
from bytewarp.runtime import DeviceArray
from bytewarp.tracer import types
from bytewarp.tracer.signature import ArgumentType, ArrayType, BlobType, ConstantType, EnumType, ScalarType
from bytewarp.tracer.values.abstract import members

_FORMATS = dict(zip(types.NUMBERS[:9], "?bhiqBHIQ", strict=True)) | {types.F64: "d"}
"""Narrower floats go as their bytes, because a conversion would change the bits of a NaN."""


def leaves_of(kinds: Sequence[ArgumentType]) -> Iterator[ArgumentType]:
    for kind in kinds:
        if isinstance(kind, (ScalarType, EnumType, ArrayType, BlobType)):
            yield kind
        elif not isinstance(kind, ConstantType):
            yield from leaves_of([child for _, child in kind.children()])


def goes_as_bytes(kind: ScalarType) -> bool:
    return kind.number.type not in _FORMATS


class Packing:
    """The layout of one compiled variant's parameters, up to the status block's.

    `pack` takes a number or its bytes for a scalar (a real and an imaginary part for complex128), an index for an
    enum's member, bytes for a blob, and for an array its address and then its packed dimensions.
    """

    def __init__(self, kinds: Sequence[ArgumentType], compiled: Compiled) -> None:
        layout, end, position = "=", 0, 0
        written = []
        for kind in leaves_of(kinds):
            slots = compiled.slots[position : position + len(kind.parameters(""))]
            size = slots[-1].offset + slots[-1].size - slots[0].offset
            if isinstance(kind, (ArrayType, BlobType)):
                written.append(position in compiled.written)
            layout += f"{slots[0].offset - end}x{_format(kind, size)}"
            end, position = slots[0].offset + size, position + len(slots)
        if compiled.has_status:
            layout += f"{compiled.slots[-2].offset - end}x"
        self._layout = layout
        self.pack = struct.Struct(layout).pack
        self.written = tuple(written)
        """For each array and blob, in order, whether the kernel may write to it."""

    def with_tail(self, size: int) -> Callable[..., bytes]:
        """Return a `pack` that takes this many more bytes at the end."""
        return struct.Struct(f"{self._layout}{size}s").pack if size else self.pack


def _format(kind: ArgumentType, size: int) -> str:
    if isinstance(kind, ArrayType):
        return f"Q{size - 8}s"
    if isinstance(kind, EnumType) or (isinstance(kind, ScalarType) and kind.small):
        return "i"
    if isinstance(kind, ScalarType) and not goes_as_bytes(kind):
        return _FORMATS[kind.number.type] * (1 + kind.number.complex)
    return f"{size}s"


def encode_blob(blob: Any, pointer: int, shape: Any, strides: Any, dtype: Any, target: str) -> bytes:
    content = bytes(blob.__kernel_blob__(pointer, shape, strides, dtype, target))
    if len(content) != blob.blob_size:
        raise LaunchError(f"{type(blob).__name__}.__kernel_blob__ gave {len(content)} bytes, not {blob.blob_size}")
    return content


def flatten(leaves: Sequence[Leaf], arrays: Mapping[str, DeviceArray], facts: Mapping[str, Facts]) -> Iterator[Any]:
    """Yield the arguments of `Packing.pack`."""
    for kind, name, value in leaves:
        if isinstance(kind, SomeArray):
            yield arrays[name].pointer
            yield facts[name].dimensions
        elif isinstance(kind, ScalarType):
            if goes_as_bytes(kind):
                yield value.tobytes()
            else:
                yield from (value.real, value.imag) if kind.number.complex else (value,)
        elif isinstance(kind, EnumType):
            yield members(kind.cls).index(value)
        else:
            array = arrays[name]
            yield encode_blob(value, array.pointer, array.shape, array.strides, array.dtype, array.device.target)
