"""What stands between the square brackets of a launch, or in `over`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from bytewarp.errors import LaunchError
from bytewarp.lowering.compiled import Compiled
from bytewarp.runtime import Function, as_triple
from bytewarp.tracer.requests import Coarsening

Triple = tuple[int, int, int]

_MAX_SMALL_AXIS = 2**31 - 1
_MAX_ROUNDING = 16 * 1024
"""The most threads that `over` adds to an axis: a cluster of the largest blocks."""
_MAX_THREADS = 1 << 62
"""`thread_index` numbers threads below this."""
_MAX_COARSENED_GRID = 2**30, 65535, 65535
_WARP = 32
_PREFERRED_BLOCK = 256

Index = Callable[[Any], Any]


class Configuration:
    """A launch's shape and stream. `threads` is set, and `grid` and `block` are not, when bytewarp is to choose.

    `index` makes an integer of each number. A plan passes its own, and traces this class on symbolic integers.
    """

    __slots__ = ("block", "grid", "shared_bytes", "small_grid", "stream", "threads")

    def __init__(
        self, grid: Any, block: Any, stream: Any, shared_bytes: Any, threads: Any = None, index: Index = operator.index
    ) -> None:
        self.stream = stream
        try:
            self.shared_bytes = index(shared_bytes)
        except TypeError:
            self.shared_bytes = -1
        if self.shared_bytes < 0:
            raise LaunchError(f"dynamic shared memory must be a number of bytes, not {shared_bytes!r}")
        self.threads: Triple | None = None
        if threads is None:
            self.grid, self.block = as_triple(grid, "grid", index), as_triple(block, "block", index)
            if any(extent < 1 for extent in (*self.grid, *self.block)):
                hint = "; kernel.over(0) is the way to launch nothing" if 0 in self.grid else ""
                raise LaunchError(f"every extent must be positive, but the grid is {grid} and the block {block}{hint}")
            spans = list(map(operator.mul, self.grid, self.block))
            self.small_grid = all(span <= _MAX_SMALL_AXIS for span in spans)
            if math.prod(spans) >= _MAX_THREADS:
                raise LaunchError(f"the grid {grid} of blocks {block} has 2^62 threads or more, which is too many")
        else:
            self.threads = as_triple(threads, "number of threads", index)
            if any(extent < 0 for extent in self.threads):
                raise LaunchError(f"the number of threads cannot be negative, but it is {threads}")
            self.small_grid = all(extent <= _MAX_SMALL_AXIS - _MAX_ROUNDING for extent in self.threads)
            if math.prod(self.threads) >= _MAX_THREADS // 2:
                raise LaunchError(f"{threads} threads are too many for one launch")

    @property
    def axes(self) -> tuple[int, int]:
        """How many axes of the grid, and of the block, are in use."""
        return _axes(self.threads or self.grid), _axes(self.threads or self.block)

    def shape_for(self, compiled: Compiled, function: Function) -> tuple[Triple, Triple]:
        """Return the grid and the block, checked against what the kernel was compiled for."""
        if self.threads is not None:
            block = compiled.block or _choose_block(self.threads, function.resources.max_threads)
            steps = zip(self.threads, block, compiled.cluster or (1, 1, 1), strict=True)
            x, y, z = (
                (threads + (extent * blocks - 1)) // (extent * blocks) * blocks for threads, extent, blocks in steps
            )
            return (x, y, z), block
        if compiled.block not in (None, self.block):
            raise LaunchError(f"the kernel is declared with block={compiled.block}, but is launched with {self.block}")
        if compiled.max_threads and math.prod(self.block) > compiled.max_threads:
            raise LaunchError(
                f"the kernel is declared with max_threads={compiled.max_threads}, but is launched with a block of "
                f"{math.prod(self.block)} threads"
            )
        return self.grid, self.block


def coarsened(grid: Triple, block: Triple, coarsening: Coarsening) -> Triple:
    """Return the grid in which a coarsened kernel runs the user's. It keeps the user's where that is the faster."""
    axis, factor = coarsening.axis, coarsening.factor
    # In a narrow grid, most threads of a block would have no lanes. One that is too long must still be refused.
    if not factor <= 2 * grid[axis] <= 2 * _MAX_COARSENED_GRID[axis]:
        return grid
    if math.prod(grid) * math.prod(block) < coarsening.min_threads:
        return grid
    x, y, z = ((blocks + (factor - 1)) // factor if each == axis else blocks for each, blocks in enumerate(grid))
    return x, y, z


Parser = Callable[[Any, Index], Configuration]


def parse_subscript(key: Any, index: Index) -> Configuration:
    """Read the `key` of `kernel[key]`."""
    if not isinstance(key, tuple) or not 2 <= len(key) <= 4:
        raise LaunchError(
            f"a launch is written kernel[grid, block](...), and not with [{key!r}]; "
            "a stream and the bytes of dynamic shared memory may follow the block"
        )
    grid, block, stream, shared_bytes = tuple(key) + (None, 0)[len(key) - 2 :]
    return Configuration(grid, block, stream, shared_bytes, None, index)


def parse_over(key: Any, index: Index) -> Configuration:
    """Read the arguments of `kernel.over`."""
    threads, stream, shared_bytes = key
    if threads is None:
        raise LaunchError("over() needs a number of threads, not None")
    return Configuration(None, None, stream, shared_bytes, threads, index)


def _axes(shape: Triple) -> int:
    return 3 if shape[2] > 1 else 2 if shape[1] > 1 else 1


def _choose_block(threads: Triple, limit: int) -> Triple:
    """Fill the first axis first, because neighbours there are neighbours in a warp. Blocks are of whole warps."""
    total = 1 << min(_PREFERRED_BLOCK, limit).bit_length() - 1
    x, y, z = (total if extent > total // 2 else 1 << (max(extent, 1) - 1).bit_length() for extent in threads)
    width = min(total, max(x, _WARP) if y * z == 1 else min(max(x, _WARP // (y * z)), max(_WARP, total // (y * z))))
    height = min(y, total // width)
    return width, height, min(z, total // (width * height), 64)
