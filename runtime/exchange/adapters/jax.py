"""JAX's arrays, which are read through DLPack because only that makes them ready on a stream."""

from __future__ import annotations

from typing import Any

from bytewarp.runtime.exchange import dlpack
from bytewarp.runtime.exchange.adapters.base import Adapter
from bytewarp.runtime.memory.layout import HostArray
from bytewarp.runtime.memory.view import View
from bytewarp.runtime.streams.stream import Stream


class JaxAdapter(Adapter):
    """JAX's arrays are immutable, though their capsules do not say so."""

    name = "jax"

    def export(self, array: Any) -> Any:
        return self.library.numpy.from_dlpack(array.copy())

    def read(self, array: Any, stream: Stream | None) -> View | HostArray:
        return dlpack.read(array, stream, readonly=True)
