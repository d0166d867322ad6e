"""`In`, `Out` and `InOut`, which say in which directions a launch copies a host array."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.cuda.cudadrv.devicearray import auto_device, is_cuda_ndarray

Retriever = Callable[[], Any]


class InOut:
    """Copy to the device before the launch, and back after it if the kernel writes. That is the default."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def to_device(self, retr: list[Retriever], stream: Any = 0) -> Any:
        """Return what the kernel is to be given, and append to `retr` whatever must be called after the launch."""
        return self.value


class In(InOut):
    """Copy to the device, and never back."""

    def to_device(self, retr: list[Retriever], stream: Any = 0) -> Any:
        return auto_device(self.value, stream)[0] if isinstance(self.value, np.ndarray | np.void) else self.value


class Out(InOut):
    """Copy back from the device, where the array starts with arbitrary contents."""

    def to_device(self, retr: list[Retriever], stream: Any = 0) -> Any:
        if is_cuda_ndarray(self.value):
            return self.value
        array = auto_device(self.value, stream, copy=False)[0]
        retr.append(functools.partial(array.copy_to_host, self.value, stream))
        return array


def wrap_arg(value: Any, default: type[InOut] = InOut) -> InOut:
    return value if isinstance(value, InOut) else default(value)
