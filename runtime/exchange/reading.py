"""Viewing any library's array without a copy: through its adapter, or else through one of the two protocols."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.errors import LaunchError
from bytewarp.runtime.exchange import cuda_interface, dlpack
from bytewarp.runtime.exchange.adapters import adapter_for
from bytewarp.runtime.memory.layout import HostArray
from bytewarp.runtime.memory.view import View
from bytewarp.runtime.streams.stream import Stream

Reader = Callable[[Any, Stream | None], View | HostArray]


def is_array(value: object) -> bool:
    """Return whether a value is an array of any library."""
    kind: type = type(value)
    if _reader_for(kind) is not None:
        return True
    try:  # The instance alone may have the interface. Asking for its `__dict__` would slow all its attributes.
        object.__getattribute__(value, "__cuda_array_interface__")
    except AttributeError:
        return False
    return not isinstance(value, type)


def read_view(value: Any, name: str, stream: Stream | None = None) -> View | HostArray:
    """View an array of any library: as a NumPy array if it is in host memory. Errors call it `name`."""
    kind: type = type(value)
    reader = _reader_for(kind)
    if reader is None and not is_array(value):
        raise LaunchError(f"{name} must be an array, not {kind.__name__}")
    try:
        return (reader or _read_interface)(value, stream)
    except (BufferError, LaunchError, RuntimeError, TypeError, ValueError, KeyError, AttributeError) as error:
        raise LaunchError(f"{name} ({kind.__name__}) cannot be used: {error}") from None


@functools.lru_cache(maxsize=1024)
def _reader_for(kind: type) -> Reader | None:
    if issubclass(kind, View):
        return _read_own
    if issubclass(kind, np.generic):  # From NumPy 2.6, its scalars speak DLPack.
        return None
    if (adapter := adapter_for(kind)) is not None:
        return adapter.read
    if hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__"):
        return _read_either
    return _read_interface if hasattr(kind, "__cuda_array_interface__") else None


def _read_own(array: View, stream: Stream | None) -> View:
    return array


def _read_interface(array: Any, stream: Stream | None) -> View:
    return cuda_interface.read(array, array.__cuda_array_interface__)


def _read_either(array: Any, stream: Stream | None) -> View | HostArray:
    # Only the CUDA interface tells us the producer's stream, but only DLPack can name bfloat16.
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface and interface.get("stream") is not None and "V" not in interface["typestr"]:
        return cuda_interface.read(array, interface)
    return dlpack.read(array, stream)
