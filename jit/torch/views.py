"""Says which views of tensors a gradient can pass through."""

from __future__ import annotations

from typing import Any

import torch

from bytewarp.deferred.arrays import share_memory
from bytewarp.deferred.launches import example_array
from bytewarp.runtime import cpu_device
from bytewarp.runtime.exchange.adapters.torch import numpy_dtype, root_of

_Made = torch._C._autograd.CreationMeta


def _how_made(tensor: Any) -> Any:
    return _Made.DEFAULT if tensor._base is None else torch._C._autograd._get_creation_meta(tensor)


def obstacle_to_writing(name: str, tensor: Any) -> str | None:
    """Return why a written tensor's gradient is not just a part of its root's, if it is not."""
    root = root_of(tensor)
    if tensor.dtype != root.dtype:
        return f"it writes {name!r}, which views a tensor of another dtype"
    if root.requires_grad and _how_made(tensor) not in (_Made.DEFAULT, _Made.MULTI_OUTPUT_NODE):
        return f"it writes {name!r}, a view that was made without gradients or by a custom function; clone it"
    if any(not stride and extent > 1 for extent, stride in zip(root.shape, root.stride(), strict=True)):
        return f"it writes {name!r}, which is part of a broadcast tensor"
    return None


def writable(tensor: Any) -> Any:
    """Return a view of the same elements that torch can update in place, as it cannot one from `chunk` or `unbind`."""
    if _how_made(tensor) != _Made.MULTI_OUTPUT_NODE or tensor.dtype != tensor._base.dtype:
        return tensor
    return tensor._base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def current(tensor: Any) -> Any:
    """Return a view of the same elements that has a history. Those from `chunk` lose theirs at a write."""
    try:
        _ = tensor.grad_fn
    except RuntimeError:
        return writable(tensor)
    return tensor


def are_apart(one: Any, other: Any) -> bool:
    """Say whether two traced views of one storage are sure to share no element."""
    layouts = [(it.shape, it.stride(), it.storage_offset()) for it in (one, other)]
    if all(type(it) is int for shape, strides, offset in layouts for it in (*shape, *strides, offset)):
        arrays = [
            example_array(0, cpu_device, shape, strides, numpy_dtype(it.dtype), offset)
            for it, (shape, strides, offset) in zip((one, other), layouts, strict=True)
        ]
        return not share_memory(*arrays)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

    (start, last), (other_start, other_last) = (
        (offset, offset + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)))
        for shape, strides, offset in layouts
    )
    return one.dtype is other.dtype and any(map(guard_or_false, (last < other_start, other_last < start)))
