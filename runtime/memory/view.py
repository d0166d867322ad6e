"""Where an array's elements are. Copies and exchange work on this, and `DeviceArray` builds on those."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np

from bytewarp.runtime.devices.device import Device
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.allocation import Allocation, Memory
from bytewarp.runtime.memory.layout import Shape
from bytewarp.runtime.streams.stream import Stream, choose_stream


class View:
    """An address, a shape, strides and a dtype within a device's memory."""

    __slots__ = ("__weakref__", "device", "dtype", "memory", "pointer", "readonly", "shape", "strides")

    def __init__(
        self, memory: Memory, pointer: int, shape: Shape, strides: Shape, dtype: np.dtype[Any], readonly: bool = False
    ) -> None:
        self.memory = memory
        self.device: Device = memory.device
        self.pointer = pointer
        """The address of the element whose indices are all zero."""
        self.shape = shape
        self.strides = strides
        """In bytes."""
        self.dtype = dtype
        self.readonly = readonly

    @classmethod
    def of(cls, view: View) -> Self:
        """Return the same elements as an array of this class."""
        array = cls.__new__(cls)
        View.__init__(array, view.memory, view.pointer, view.shape, view.strides, view.dtype, view.readonly)
        return array

    @classmethod
    def allocate(cls, shape: Shape, dtype: np.dtype[Any], stream: Stream, order: str = "C") -> Self:
        strides = layout.dense_strides(shape, dtype.itemsize, order)
        memory = Allocation(math.prod(shape) * dtype.itemsize, stream)
        return cls(memory, memory.pointer, shape, strides, dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def byte_range(self) -> tuple[int, int]:
        """The address of the lowest byte, and that just past the highest."""
        return layout.byte_range(self.pointer, self.shape, self.strides, self.dtype.itemsize)

    @property
    def stream(self) -> Stream:
        """The stream that a launch on this array takes if it is given none."""
        return choose_stream(None, self.device, self.memory.producer)[0]

    def is_contiguous(self, order: str = "C") -> bool:
        dense = layout.dense_strides(self.shape, self.dtype.itemsize, order)
        return 0 in self.shape or layout.same_strides(self.shape, self.strides, dense)
