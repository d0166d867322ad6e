"""Copies and compares the arrays that a framework hands over."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp import runtime
from bytewarp.core import replay
from bytewarp.core.arguments.facts import overlaps
from bytewarp.core.decorator import kernel
from bytewarp.lowering.intrinsics.position import global_id
from bytewarp.runtime import DeviceArray
from bytewarp.runtime.memory import layout


@kernel
def _convert(source: Any, target: Any) -> None:
    if (index := global_id()) < len(source):
        target[index] = source[index]


def convert(target: DeviceArray, source: DeviceArray) -> None:
    """Store the elements of `source` in `target`, which has its shape and is in C order."""
    if source.dtype == target.dtype:
        replay.copy(target, source)
    else:
        _convert.over(source.size)((source if source.is_contiguous() else dense_copy(source)).ravel(), target.ravel())


def dense_copy(array: Any) -> DeviceArray:
    """Return a copy in C order, on the current stream."""
    copy = runtime.empty(array.shape, array.dtype)
    replay.copy(copy, array)
    return copy


def share_memory(one: DeviceArray, other: DeviceArray) -> bool:
    return overlaps(one.byte_range, other.byte_range) and np.shares_memory(_outline(one), _outline(other))


def _outline(array: DeviceArray) -> Any:
    """Return a NumPy array at the same addresses, whose elements must never be read."""
    return layout.host_view(array.pointer, array.shape, array.strides, np.dtype(f"V{array.itemsize}"), None)
