"""What stands between the square brackets of a launch, or in `over`."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from bytewarp.errors import LaunchError
from bytewarp.lowering.compiled import Compiled
from bytewarp.runtime import Function, Launcher, Stream, as_triple

Triple = tuple[int, int, int]

_LARGEST_SMALL_AXIS = 2**31 - 1
_LARGEST_ROUNDING = 16 * 1024
"""The most threads that `over` adds to an axis: a cluster of the largest blocks."""
_MOST_THREADS = 1 << 62
"""`thread_index` numbers threads below this."""
_WARP = 32
_PREFERRED_BLOCK = 256


class Configuration:
    """A launch's shape and stream. `threads` is set, and `grid` and `block` are not, when bytewarp is to choose."""

    __slots__ = (
        "axes",
        "block",
        "grid",
        "is_fixed",
        "launchers",
        "patience",
        "place",
        "plans",
        "shared_bytes",
        "small_grid",
        "stream",
        "threads",
    )

    def __init__(self, grid: Any, block: Any, stream: Any, shared_bytes: Any, threads: Any = None) -> None:
        self.stream = stream
        self.is_fixed = _is_fixed((grid, block, shared_bytes, threads))
        """The same objects always mean this launch, as is not so of a list or a tensor."""
        try:
            self.shared_bytes = operator.index(shared_bytes)
        except TypeError:
            self.shared_bytes = -1
        if self.shared_bytes < 0:
            raise LaunchError(f"dynamic shared memory must be a number of bytes, not {shared_bytes!r}")
        self.threads: Triple | None = None
        if threads is None:
            self.grid, self.block = as_triple(grid, "grid"), as_triple(block, "block")
            if min(self.grid) < 1 or min(self.block) < 1:
                hint = "; kernel.over(0) is the way to launch nothing" if 0 in self.grid else ""
                raise LaunchError(f"every extent must be positive, but the grid is {grid} and the block {block}{hint}")
            if math.prod(self.grid) * math.prod(self.block) >= _MOST_THREADS:
                raise LaunchError(f"the grid {grid} of blocks {block} has 2^62 threads or more, which is too many")
            self.axes = _axes(self.grid), _axes(self.block)
            self.small_grid = max(map(operator.mul, self.grid, self.block)) <= _LARGEST_SMALL_AXIS
        else:
            self.threads = as_triple(threads, "number of threads")
            if min(self.threads) < 0:
                raise LaunchError(f"the number of threads cannot be negative, but it is {threads}")
            if math.prod(self.threads) >= _MOST_THREADS // 2:
                raise LaunchError(f"{threads} threads are too many for one launch")
            self.axes = _axes(self.threads), _axes(self.threads)
            self.small_grid = max(self.threads) + _LARGEST_ROUNDING <= _LARGEST_SMALL_AXIS
        self.launchers: dict[object, dict[Stream, Launcher]] = {}
        """What generated binders have prepared, by loaded kernel and stream."""
        self.place: tuple[dict[Any, Any], Any] | None = None
        """Where its kernel keeps the function that launches it."""
        self.patience = 0
        """How many more times a binder launches it before the native launcher gets a plan for the call."""
        self.plans = 0

    @classmethod
    def of_subscript(cls, key: Any) -> Configuration:
        if not isinstance(key, tuple) or not 2 <= len(key) <= 4:
            raise LaunchError(
                f"a launch is written kernel[grid, block](...), and not with [{key!r}]; "
                "a stream and the bytes of dynamic shared memory may follow the block"
            )
        return cls(*key, *(None, 0)[len(key) - 2 :])

    def shape_for(self, compiled: Compiled, function: Function) -> tuple[Triple, Triple]:
        """Return the grid and the block, checked against what the kernel was compiled for."""
        if self.threads is not None:
            block = compiled.block or _choose_block(self.threads, function.resources.max_threads)
            steps = zip(self.threads, block, compiled.cluster or (1, 1, 1), strict=True)
            x, y, z = (-(-threads // (extent * blocks)) * blocks for threads, extent, blocks in steps)
            return (x, y, z), block
        if compiled.block not in (None, self.block):
            raise LaunchError(f"the kernel is declared with block={compiled.block}, but is launched with {self.block}")
        if compiled.max_threads and math.prod(self.block) > compiled.max_threads:
            raise LaunchError(
                f"the kernel is declared with max_threads={compiled.max_threads}, but is launched with a block of "
                f"{math.prod(self.block)} threads"
            )
        return self.grid, self.block


def _axes(shape: Triple) -> int:
    return 3 if shape[2] > 1 else 2 if shape[1] > 1 else 1


def _is_fixed(items: tuple[Any, ...]) -> bool:
    for item in items:
        if not (item is None or isinstance(item, (int, np.integer)) or (type(item) is tuple and _is_fixed(item))):
            return False
    return True


def _choose_block(threads: Triple, limit: int) -> Triple:
    """Fill the first axis first, because neighbours there are neighbours in a warp. Blocks are of whole warps."""
    total = 1 << min(_PREFERRED_BLOCK, limit).bit_length() - 1
    x, y, z = (1 << (max(extent, 1) - 1).bit_length() for extent in threads)
    width = min(total, max(x, _WARP) if y * z == 1 else min(max(x, _WARP // (y * z)), max(_WARP, total // (y * z))))
    height = min(y, total // width)
    return width, height, min(z, total // (width * height), 64)
