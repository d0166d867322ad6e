"""One adapter for each library whose arrays are read directly: the only code that knows that library's interface."""

from __future__ import annotations

import functools

from bytewarp.runtime.exchange.adapters.base import Adapter, ArrayLayout
from bytewarp.runtime.exchange.adapters.cupy import CupyAdapter
from bytewarp.runtime.exchange.adapters.jax import JaxAdapter
from bytewarp.runtime.exchange.adapters.numpy import NumpyAdapter
from bytewarp.runtime.exchange.adapters.torch import TorchAdapter

__all__ = ["Adapter", "ArrayLayout", "TorchAdapter", "adapter_for"]

# By package and class name, so that no library is imported to recognise its arrays.
_ADAPTERS: dict[tuple[str, str], type[Adapter]] = {
    ("numpy", "ndarray"): NumpyAdapter,
    ("torch", "Tensor"): TorchAdapter,
    ("cupy", "ndarray"): CupyAdapter,
    ("jaxlib", "ArrayImpl"): JaxAdapter,
    ("jax", "Array"): JaxAdapter,
}


@functools.lru_cache(maxsize=1024)
def adapter_for(cls: type) -> Adapter | None:
    """Return the adapter for a class of arrays, or None if no adapter knows it."""
    for base in cls.__mro__:
        if adapter := _ADAPTERS.get((str(base.__module__).partition(".")[0], base.__name__)):
            return _instance(adapter)
    return None


@functools.cache
def _instance(adapter: type[Adapter]) -> Adapter:
    return adapter()
