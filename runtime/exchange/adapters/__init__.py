"""One adapter for each library whose arrays are read directly: the only code that knows that library's interface."""

from __future__ import annotations

import functools
from collections.abc import Callable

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


def _find(cls: type) -> Adapter | None:
    for base in cls.__mro__:
        key = str(base.__module__).partition(".")[0], base.__name__
        if key in _ADAPTERS:
            return _instance(key)
    return None


@functools.cache
def _instance(key: tuple[str, str]) -> Adapter:
    return _ADAPTERS[key]()


adapter_for: Callable[[type], Adapter | None] = functools.lru_cache(maxsize=1024)(_find)
"""Returns the adapter for a class of arrays, or None if no adapter knows it."""
