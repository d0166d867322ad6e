"""float32 and complex64 products on Hopper's tensor cores, with each number split into three bfloat16 parts.

The parts add up to the number exactly. A complex product is a real one of twice the depth and width, in which each
element of `b` is the block [[re, im], [-im, re]].

Splitting also finds the operands' range. If they hold an infinity or a NaN, or if a part or a product could overflow
or be subnormal, the Hopper kernel returns at once, and the register-tiled kernel that is queued behind it does the
work. So the host never waits to choose.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp.kernels.arrays import Array, Shape, ceil_divide
from bytewarp.kernels.gemm import hopper, simt, tiles
from bytewarp.kernels.gemm.hopper_plans import PARTS, SPLIT_PLAN, Choice
from bytewarp.kernels.gemm.tiles import WARP, Epilogue

DEPTH = SPLIT_PLAN.depth
RUN, LINES = 4, 8
"""A thread splits this many adjacent numbers in each of this many lines."""
WARPS = 8
MIN_DEPTH = 512
"""In a shallower product, ordinary multiply-adds round so seldom that they can be the more accurate."""
MAX_PANELS = 6

_BIAS, _FRACTION_BITS, _MIN_EXPONENT, _MAX_EXPONENT = 127, 23, -126, 127

# Microseconds on an H100.
_STEP = 2.0
_SPLIT_NUMBER = 4e-6
_PANEL = 15
_HOST_TIME_OF_PANEL = 370
_ORDINARY_MULTIPLY_ADD = 5.3e-6  # On one multiprocessor.


@dataclasses.dataclass
class RangeCheck:
    """A kernel's condition for running: that the operands' range does, or does not, allow the split."""

    extremes: Array
    """For each operand, the largest bits of a magnitude, and the negated smallest ones other than zero."""
    depth_bits: int
    wanted: bw.Const[bool]

    def exponents(self, operand: int) -> tuple[int, int]:
        largest, smallest = self.extremes[operand, 0], ~self.extremes[operand, 1] + np.uint32(1)
        return int(smallest >> _FRACTION_BITS) - _BIAS if largest else 0, int(largest >> _FRACTION_BITS) - _BIAS

    def holds(self) -> bool:
        (a_low, a_high), (b_low, b_high) = self.exponents(0), self.exponents(1)
        stays_normal = min(a_low, b_low, a_low + b_low) - _FRACTION_BITS >= _MIN_EXPONENT
        stays_finite = max(a_high, b_high, a_high + b_high + 2 + self.depth_bits) < _MAX_EXPONENT
        return (stays_normal and stays_finite) == self.wanted


@bw.kernel(boundscheck=False)
def clear(extremes: Array) -> None:
    extremes[divmod(bw.thread_idx.x, 2)] = 0


def real_element(matrix: Array, position: int, depth: int, is_b: bool) -> Any:
    """Return a number of the real product's operand, or zero beyond its edge. `matrix` is `a` or `b.T`."""
    is_complex = matrix.dtype == np.complex64
    row, column = position // 2 if is_complex and is_b else position, depth // 2 if is_complex else depth
    value = matrix[row, column] if row < matrix.shape[0] and column < matrix.shape[1] else matrix.dtype.type(0)
    if not is_complex:
        return value
    if not is_b:
        return value.imag if depth % 2 else value.real
    return value.real if depth % 2 == position % 2 else -value.imag if depth % 2 else value.imag


@bw.kernel(boundscheck=False, block=WARPS * WARP)
def split_numbers(
    source: Array, lines: Array, extremes: Array, along_depth: bw.Const[bool], is_b: bw.Const[bool]
) -> None:
    """Write the parts of `a` or `b.T` to `lines`. Along the depth, the parts take turns, a stage at a time."""
    height, width = lines.shape[1] // (1 if along_depth else PARTS), lines.shape[2] // (PARTS if along_depth else 1)
    rest, across = divmod(np.uint32(bw.block_idx.x), np.uint32(ceil_divide(width, WARP * RUN)))
    batch, down = divmod(rest, np.uint32(ceil_divide(height, WARPS * LINES)))
    warp, lane = divmod(bw.thread_idx.x, WARP)
    top, left = (int(down) * WARPS + warp) * LINES, (int(across) * WARP + lane) * RUN

    def read(line: int, offset: int) -> Any:
        position, depth = (line, offset) if along_depth else (offset, line)
        return real_element(source[batch], position, depth, is_b)

    runs = [[read(top + i, left + j) for j in bw.unroll(RUN)] for i in bw.unroll(LINES)]
    largest = negated_smallest = np.uint32(0)
    for i in bw.unroll(LINES):
        run, line = runs[i], top + i
        for j in bw.unroll(RUN):
            bits = run[j].view(np.uint32) & np.uint32(0x7FFFFFFF)
            largest, negated_smallest = max(largest, bits), max(negated_smallest, ~bits + np.uint32(1))
        for part in bw.unroll(PARTS):
            rounded = tuple([bw.bfloat16(value) for value in run])
            run = [run[j] - np.float32(rounded[j]) for j in bw.unroll(RUN)]
            shift = ((left if along_depth else top) // DEPTH * (PARTS - 1) + part) * DEPTH
            if line < height and left < width:
                bw.store(lines, (batch, line, left + shift) if along_depth else (batch, line + shift, left), rounded)
    for index, extreme in enumerate((bw.block.reduce(largest, max), bw.block.reduce(negated_smallest, max))):
        if bw.thread_idx.x == 0:
            bw.atomic.max(extremes, (int(is_b), index), extreme)


class Parts(NamedTuple):
    """The layout of the parts of `a` or `b.T`, which keeps the operand's order in memory."""

    batches: int
    positions: int
    depth: int
    along_depth: bool

    @classmethod
    def of(cls, operand: bw.DeviceArray, is_b: bool) -> Parts:
        batches, positions, depth = tiles.distinct(operand).shape
        reals = operand.itemsize // 4
        along_depth = abs(operand.strides[2]) <= abs(operand.strides[1])
        return cls(batches, positions * (reals if is_b else 1), ceil_divide(depth * reals, DEPTH) * DEPTH, along_depth)

    @property
    def plane(self) -> Shape:
        """The lines of one part and their length, which is padded so that they start on 128 bytes."""
        if self.along_depth:
            return self.positions, self.depth
        return self.depth, ceil_divide(self.positions, DEPTH) * DEPTH

    @property
    def nbytes(self) -> int:
        return self.batches * math.prod(self.plane) * PARTS * 2


def _split(operand: bw.DeviceArray, is_b: bool, extremes: bw.DeviceArray, stream: bw.Stream) -> bw.DeviceArray:
    """Return the parts of `a` or `b.T`, as an operand of three times the depth."""
    parts = Parts.of(operand, is_b)
    height, width = parts.plane
    shape = (height, PARTS * width) if parts.along_depth else (PARTS * height, width)
    lines = bw.empty((parts.batches, *shape), bw.bfloat16, stream=stream)
    blocks = parts.batches * ceil_divide(height, WARPS * LINES) * ceil_divide(width, WARP * RUN)
    split_numbers[blocks, WARPS * WARP, stream](operand, lines, extremes, parts.along_depth, is_b)
    return tiles.repeated(lines if parts.along_depth else tiles.transposed(lines)[:, : parts.positions], len(operand))


def _shifted(epilogue: Any, top: int, left: int) -> Epilogue:
    return None if epilogue is None else lambda total, row, column: epilogue(total, top + row, left + column)


@dataclasses.dataclass(frozen=True)
class Panels:
    """A `Multiply`. Parts take more memory than their numbers, so it splits only so many rows and columns at a time."""

    rows: int
    columns: int

    def __call__(
        self, a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, epilogue: Epilogue, stream: bw.Stream
    ) -> None:
        extremes = bw.empty((2, 2), np.uint32, stream=stream)
        clear[1, extremes.size, stream](extremes)
        depth_bits = (2 * a.shape[2]).bit_length()
        in_range, out_of_range = RangeCheck(extremes, depth_bits, True), RangeCheck(extremes, depth_bits, False)
        for left in range(0, out.shape[2], self.columns):
            b_panel = b[:, :, left : left + self.columns]
            b_parts = tiles.transposed(_split(tiles.transposed(b_panel), True, extremes, stream))
            for top in range(0, out.shape[1], self.rows):
                a_panel, target = a[:, top : top + self.rows], out[:, top : top + self.rows, left : left + self.columns]
                split = _split(a_panel, False, extremes, stream), b_parts, target
                whole, shifted = (a_panel, b_panel, target), _shifted(epilogue, top, left)
                hopper.Launch(*split, Choice(SPLIT_PLAN))(*split, shifted, stream, condition=in_range)
                simt.plan(*whole)(*whole, shifted, stream, condition=out_of_range)
                del split
            del b_parts

    def scratch_bytes(self, a: bw.DeviceArray, b: bw.DeviceArray) -> int:
        operands = Parts.of(a[:, : self.rows], False), Parts.of(tiles.transposed(b)[:, : self.columns], True)
        return sum(parts.nbytes for parts in operands) + 16

    def estimate(self, a: bw.DeviceArray, out: bw.DeviceArray) -> float:
        (batches, m, n), reals = out.shape, out.itemsize // 4
        down, across, depth = ceil_divide(m, self.rows), ceil_divide(n, self.columns), a.shape[2] * reals
        count = (
            batches * ceil_divide(self.rows, SPLIT_PLAN.rows) * ceil_divide(self.columns * reals, SPLIT_PLAN.columns)
        )
        panel = ceil_divide(count, out.device.multiprocessors) * (depth / DEPTH + 1) * _STEP + _PANEL
        splitting = batches * (m * across + n * reals) * depth * _SPLIT_NUMBER
        return max(down * across * panel + splitting, (down * across + 1) * _HOST_TIME_OF_PANEL)


def plan(a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, spare_bytes: int) -> Panels | None:
    """Return the fastest panels that fit the scratch memory, or None if ordinary multiply-adds would do as well."""
    (_, m, n), depth = out.shape, a.shape[2]
    ordinary = out.size * depth * (out.itemsize // 4) ** 2 * _ORDINARY_MULTIPLY_ADD / out.device.multiprocessors
    if re.search(r"\bH20\b", out.device.name):  # Its tensor cores are too slow to pay for six products.
        return None
    if depth < MIN_DEPTH or ordinary < _HOST_TIME_OF_PANEL or PARTS * 2 * max(m, n, depth) >= hopper.MAX_EXTENT:
        return None
    grain = SPLIT_PLAN.rows * SPLIT_PLAN.blocks
    sizes = ([ceil_divide(extent, count * grain) * grain for count in range(1, MAX_PANELS + 1)] for extent in (m, n))
    fitting = [
        panels
        for panels in itertools.starmap(Panels, itertools.product(*sizes))
        if panels.scratch_bytes(a, b) <= spare_bytes
    ]
    best = min(fitting, key=lambda panels: panels.estimate(a, out), default=None)
    return best if best is not None and best.estimate(a, out) < 0.9 * ordinary else None
