"""What torch's names mean in a kernel: its dtypes, and the spellings to suggest for its functions."""

from __future__ import annotations

import contextlib
import operator
from typing import Any

import numpy as np

FLOAT4_PAIR = np.dtype([("float4_e2m1fn_x2", np.uint8)])
"""NumPy has no dtype for two numbers in a byte. As a record, the byte cannot be mistaken for a number."""

MODULE_REGISTRIES = "_parameters", "_buffers", "_modules"
"""The dicts in which a torch module keeps what looks like its attributes."""

_CASTS = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "long": "int64", "bool": "bool"}
_ON_THE_HOST = "a kernel's arrays are plain memory on its device, so leave it out, or do it before the launch"
_SPELLINGS = {
    **dict.fromkeys(("to", "type"), "convert a number with `x.astype(dtype)` or `np.float32(x)`"),
    **{name: f"write `np.{dtype}(x)`" for name, dtype in _CASTS.items()},
    "bfloat16": "write `x.astype(torch.bfloat16)`",
    "type_as": "write `x.astype(other.dtype)`",
    **{name: f"write `np.{name}(x)`" for name in "abs exp log sqrt sin cos tanh floor ceil square isnan".split()},
    "rsqrt": "write `1 / np.sqrt(x)`, or `bw.fast.rsqrt(x)`",
    "sigmoid": "write `1 / (1 + np.exp(-x))`",
    "relu": "write `max(x, 0)`",
    "pow": "write `x ** y`",
    "clamp": "write `min(max(x, low), high)`",
    "where": "write `a if condition else b`",
    "numel": "write `x.size`",
    "dim": "write `x.ndim`",
    "stride": "write `x.strides`, which counts bytes",
    "element_size": "write `x.itemsize`",
    "unsqueeze": "index with None, as in `x[:, None]`",
    "permute": "write `x.transpose(axes)`",
    **dict.fromkeys("contiguous cuda cpu detach device data_ptr requires_grad".split(), _ON_THE_HOST),
}


def spelling(name: str) -> str | None:
    """Return how a kernel writes torch's method or function of this name."""
    return _SPELLINGS.get(name)


def is_torch_module(cls: type) -> bool:
    return any((base.__module__, base.__name__) == ("torch.nn.modules.module", "Module") for base in cls.__mro__)


def is_torch_dtype(value: Any) -> bool:
    kind = type(value)
    return kind.__name__ == "dtype" and kind.__module__ == "torch"


def in_numpy_terms(value: Any) -> Any:
    """Return a constant with NumPy's dtypes in place of torch's. One that has none of those is returned itself."""
    if type(value) in (tuple, frozenset):
        return items_in_numpy_terms(value)
    if not is_torch_dtype(value):
        return value
    import ml_dtypes  # noqa: F401  It teaches NumPy the names of the small floats.

    name = str(value).removeprefix("torch.")
    with contextlib.suppress(TypeError):
        return FLOAT4_PAIR if (name,) == FLOAT4_PAIR.names else np.dtype(name)
    return value


def items_in_numpy_terms(items: Any) -> Any:
    converted = [in_numpy_terms(item) for item in items]
    return items if all(map(operator.is_, items, converted)) else type(items)(converted)
