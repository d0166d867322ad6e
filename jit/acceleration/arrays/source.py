"""Writes the kernel for some expressions as device Python, and plans its launch.

A kernel takes each buffer as one flat vector, and offsets, strides and extents as numbers. So its source depends only
on the expressions, on how many axes remain after merging, and on which strides are 0, 1 or equal.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp.acceleration.arrays.buffers import Shape
from bytewarp.acceleration.arrays.nodes import LOAD, POSITION, SCALAR
from bytewarp.kernels.algorithms import reduction
from bytewarp.kernels.algorithms.lines import BLOCK, Options, block_for
from bytewarp.kernels.arrays import ceil_divide, merge_axes
from bytewarp.lowering.passes import DEFAULT_PASSES, fuse_multiply_add

PLACE, STORE = "place", "store"
Step = tuple[Any, ...]
"""(PLACE, shape, strides, itemsize, shift), (LOAD, vector, place), (STORE, vector, place, value), (SCALAR,),
(POSITION, shape, strides) or (formula, function, *arguments). Steps refer to each other by number."""

PASSES = tuple(each for each in DEFAULT_PASSES if each is not fuse_multiply_add)
"""NumPy rounds each product, and an expression must give the same bits in every kernel that repeats it."""
_MIN_ROW_LENGTH = 48
_MAX_GRID_HEIGHT = 65535


class FusedLaunch(NamedTuple):
    kernel: bw.Kernel
    shape: tuple[Any, ...]
    numbers: tuple[int, ...]
    """The last arguments, after the vectors and each place's offset or scalar's value."""


class Fold(NamedTuple):
    """How a reduction is shared out. Its last step stores the total of each `piece` elements along a new first axis."""

    axes: Shape
    formula: str
    function: Callable[..., Any] | None
    team: reduction.Team
    piece: int


@functools.lru_cache(maxsize=1024)
def kernel_of(source: str, functions: tuple[Any, ...], options: Options = ()) -> bw.Kernel:
    namespace = {"__name__": __name__, "np": np, "bw": bw, "reduction": reduction}
    namespace |= {f"function{n}": each for n, each in enumerate(functions)}
    exec(compile(source, "<bytewarp.accelerate>", "exec"), namespace)
    settings: dict[str, Any] = {"passes": PASSES, **dict(options), "boundscheck": False}
    return bw.kernel(namespace["fused"], **settings)  # type: ignore[call-overload, no-any-return]


def _strides(shape: Shape, strides: Shape, itemsize: int, within: Shape) -> Shape:
    """Return strides in elements, broadcast."""
    own = (0 if extent == 1 else stride // itemsize for extent, stride in zip(shape, strides, strict=True))
    return (0,) * (len(within) - len(shape)) + tuple(own)


def _indent(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _KernelWriter:
    """Collects the index terms, numbers and device functions of one kernel's source."""

    def __init__(self, steps: Sequence[Step], shape: Shape) -> None:
        self.steps, self.shape = steps, shape
        self.numbers: dict[str, int] = {}
        self.functions: list[Any] = []
        self.strides = {
            number: _strides(step[1], step[2], step[3] if step[0] == PLACE else 1, shape)
            for number, step in enumerate(steps)
            if step[0] in (PLACE, POSITION)
        }
        self.terms: dict[int, list[str]] = {number: [] for number in self.strides}

    def number(self, value: int) -> str:
        name = f"n{len(self.numbers)}"
        self.numbers[name] = value
        return name

    def function(self, function: Any) -> str:
        if function is not None and function not in self.functions:
            self.functions.append(function)
        return "" if function is None else f"function{self.functions.index(function)}"

    def axes(self, name: str, axes: Sequence[int], leader: int) -> Shape:
        """Order some axes as the `leader` lies in memory, and merge them. Their indices are `name` and a number."""
        order = sorted(axes, key=lambda axis: -abs(self.strides[leader][axis]) or -math.inf)
        extents, *merged = merge_axes(
            tuple(self.shape[axis] for axis in order),
            *(tuple(strides[axis] for axis in order) for strides in self.strides.values()),
        )
        for axis in range(len(extents)):
            names = {1: ""}
            for number, strides in zip(self.strides, merged, strict=True):
                if stride := strides[axis]:
                    if stride not in names:
                        names[stride] = f" * {self.number(stride)}"
                    self.terms[number].append(f"{name}{axis}{names[stride]}")
        return extents

    def unravel(self, name: str, extents: Shape, flat: str) -> list[str]:
        lines = [f"{name}0 = {flat}"]
        for axis in range(len(extents) - 1, 0, -1):
            lines.append(f"{name}0, {name}{axis} = divmod({name}0, max({self.number(extents[axis])}, 1))")
        return lines

    def line(self, number: int) -> str:
        kind, *parts = self.steps[number]
        if kind == PLACE:
            shift = [] if parts[3] is None else [f"int(v{parts[3]})"]
            return f"v{number} = {' + '.join([f'p{number}', *self.terms[number], *shift])}"
        if kind == STORE:
            return f"a{parts[0]}[v{parts[1]}] = v{parts[2]}"
        if kind == LOAD:
            return f"v{number} = a{parts[0]}[v{parts[1]}]"
        if kind == POSITION:
            return f"v{number} = np.int64({' + '.join(self.terms[number]) or 0})"
        if kind == SCALAR:
            return f"v{number} = p{number}"
        return f"v{number} = " + str(kind).format(*(f"v{part}" for part in parts[1:]), function=self.function(parts[0]))

    def plan(self, body: list[str], launch: tuple[Any, ...], options: Options) -> FusedLaunch:
        vectors = sorted({step[1] for step in self.steps if step[0] in (LOAD, STORE)})
        passed = [f"p{number}" for number, step in enumerate(self.steps) if step[0] in (PLACE, SCALAR)]
        parameters = ", ".join([*(f"a{vector}" for vector in vectors), *passed, *self.numbers])
        source = "\n".join([f"def fused({parameters}):", *_indent(body)])
        return FusedLaunch(kernel_of(source, tuple(self.functions), options), launch, tuple(self.numbers.values()))


def _row_block(width: int, on_gpu: bool) -> int:
    if on_gpu:
        return BLOCK if width > 3 * BLOCK else BLOCK // 2
    # The CPU vectorises only whole blocks. Starting one costs about as much as ten threads of a part block.
    blocks = {width // count for count in range(ceil_divide(width, 1024), ceil_divide(width, 1024) + 16)}
    return min(blocks, key=lambda block: block * bool(width % block) + 10 * (width // block))


@functools.lru_cache(maxsize=4096)
def plan_map(steps: tuple[Step, ...], shape: Shape, on_gpu: bool, options: Options) -> FusedLaunch:
    """Plan a thread for each element."""
    writer = _KernelWriter(steps, shape)
    extents = writer.axes("i", range(len(shape)), leader=steps[-1][2])
    *outer, width = extents
    rows = math.prod(outer)
    if outer and width >= _MIN_ROW_LENGTH:
        block, fewest = _row_block(width, on_gpu), ceil_divide(rows, _MAX_GRID_HEIGHT)
        layers = next((count for count in range(fewest, _MAX_GRID_HEIGHT) if not rows % count), fewest)
        launch = (ceil_divide(width, block), ceil_divide(rows, layers), layers), block
        row, guard = "bw.block_idx.y", f"i{len(outer)} < {writer.number(width)}"
        if layers > 1:
            row = f"bw.block_idx.z * bw.grid_dim.y + {row}"
        if rows % layers:  # Only then, because LLVM does not vectorise past a second test.
            guard = f"{guard} and row < {writer.number(rows)}"
        head = [f"i{len(outer)} = bw.global_id()", f"row = {row}", f"if {guard}:"]
        body = writer.unravel("i", tuple(outer), "row")
    else:
        block = BLOCK if on_gpu else 1024
        launch = ceil_divide(rows * width, block), block  # type: ignore[assignment]
        head = [f"if bw.global_id() < {writer.number(rows * width)}:"]
        body = writer.unravel("i", extents, "bw.global_id()")
    return writer.plan(head + _indent(body + [writer.line(number) for number in range(len(steps))]), launch, options)


@functools.lru_cache(maxsize=4096)
def plan_fold(steps: tuple[Step, ...], shape: Shape, fold: Fold, on_gpu: bool, options: Options) -> FusedLaunch:
    """Plan a kernel in which the library's reduction reads its elements from an expression."""
    *_, (_, _, strides, itemsize, _), (_, vector, place, value) = steps
    writer = _KernelWriter((*steps[:-2], (PLACE, steps[-2][1][1:], strides[1:], itemsize, None), steps[-1]), shape)
    leader = max(writer.strides, key=lambda number: (number != place, np.count_nonzero(writer.strides[number])))
    kept = writer.axes("k", [axis for axis in range(len(shape)) if axis not in fold.axes], leader)
    reduced = writer.axes("r", fold.axes, leader)
    results, length, team = math.prod(kept), math.prod(reduced), fold.team
    piece, workers = writer.number(fold.piece), results * ceil_divide(length, fold.piece)
    element = [*writer.unravel("r", reduced, "r"), *map(writer.line, range(len(steps) - 2)), f"return v{value}"]
    body = [
        f"part, result = divmod(worker, max({writer.number(results)}, 1))",
        *writer.unravel("k", kept, "result"),
        "def element(r):",
        *_indent(element),
        "def read(first, count):",
        "    return tuple([element(first + n) for n in range(count)])",
        "def combine(a, b):",
        "    return " + fold.formula.format("a", "b", function=writer.function(fold.function)),
        f"start, stop = part * {piece}, min((part + 1) * {piece}, {writer.number(length)})",
        f"total = reduction.fold(read, combine, start, stop, reduction.{team!r})",
        writer.line(place),
        "if lane == 0:",
        f"    a{vector}[v{place} + part * {writer.number(strides[0] // itemsize)}] = total",
    ]
    head = [f"worker, lane = divmod(bw.global_id(), {team.lanes})", f"if worker < {writer.number(workers)}:"]
    block = block_for(workers, on_gpu)
    return writer.plan(head + _indent(body), (ceil_divide(workers * team.lanes, block), block), options)
