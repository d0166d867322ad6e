"""Streams that are fetched ahead into a ring of buffers in shared memory, and those that do so by `cp.async`."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from bytewarp.lowering.intrinsics.tensor import async_copy, tma
from bytewarp.lowering.requests import VECTOR_BYTES
from bytewarp.tiles.lower import memory
from bytewarp.tiles.lower.builder import Builder, Condition, Int
from bytewarp.tiles.lower.layouts import Shape, coalesced
from bytewarp.tiles.lower.memory import View
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.types import I32, I64, U32, U64, Type

FIRST_SM = 80
_MAX_PENDING = 63


class Order(NamedTuple):
    """The numbers of a stream's tiles, step by step: a range, or the elements of an array."""

    steps: Int
    first: Value
    """A number, or the array's pointer."""
    stride: Value
    element: Type | None = None

    def number(self, builder: Builder, step: Int) -> Value:
        distance = builder.compute(ops.MULTIPLY, builder.integer(step, I64), self.stride)
        if self.element is None:
            return builder.compute(ops.ADD, self.first, distance)
        pointer = builder.advanced(self.first, distance, 1)
        return builder.cast(builder.emit(ops.LOAD, [pointer], [self.element], alignment=self.element.size)[0], I64)


def order_operands(opening: Operation) -> list[Value]:
    """Return those after the view and the fill."""
    return opening.operands[2 + 2 * len(opening.attributes["shape"]) :]


class Stream(abc.ABC):
    """Emits one stream's operations. Its opening dominates the others, so they use the values that it computes."""

    def __init__(self, builder: Builder, opening: Operation, source: View, buffer: View, stages: int) -> None:
        self._builder, self._opening, self._source, self.stages = builder, opening, source, stages
        self._axis: int = opening.attributes["axis"]
        self._pitch = pitch(buffer)
        what = f"{stages} stages of {buffer.type.dtype} {buffer.shape}"
        self.buffer = buffer._replace(pointer=builder.shared(stages * self._pitch, what, buffer.base_alignment))

    def open(self) -> None:
        builder, size = self._builder, self._source.shape[self._axis]
        extent = builder.calculate(ops.ADD, self._source.extents[self._axis], size - 1)
        self._tiles: Int = builder.calculate(ops.DIVIDE, extent, size)
        steps, first, stride = order_operands(self._opening) or (self._tiles, Constant(I64, 0), Constant(I64, 1))
        steps = builder.calculate(ops.MINIMUM, steps.value if isinstance(steps, Constant) else steps, I32.maximum)
        element = self._opening.attributes.get("order")
        self._order = Order(
            builder.cast(steps, U32) if isinstance(steps, Value) else steps,
            first,
            stride,
            element and types.named(element),
        )

    @abc.abstractmethod
    def fetch(self, operation: Operation) -> View:
        """Wait for the next tile, and return its buffer."""

    def _stage(self, slot: Value) -> View:
        builder = self._builder
        stage = builder.integer(builder.calculate(ops.REMAINDER, slot, self.stages))
        return self.buffer._replace(pointer=builder.advanced(self.buffer.pointer, stage, self._pitch))

    def _tile(self, number: Value) -> View:
        distance = self._builder.calculate(ops.MULTIPLY, number, self._source.shape[self._axis])
        return self._source.moved(self._builder, self._axis, distance)


def pitch(buffer: View) -> int:
    """Return the bytes from one stage to the next."""
    return buffer.size + -buffer.size % buffer.base_alignment


class CopiedStream(Stream):
    """All threads copy each tile, and a barrier at each fetch frees the buffer of the last."""

    def __init__(self, builder: Builder, opening: Operation, source: View, buffer: View, stages: int) -> None:
        super().__init__(builder, opening, source, buffer, stages)
        self._step = builder.new_variable(Constant(U32, 0))
        self.commits = 1
        """How many groups of copies a thread is sure to commit from one fetch to the next."""

    def open(self) -> None:
        super().open()
        builder = self._builder
        if builder.repeats:  # The last use of the ring may have left copies in flight.
            builder.emit(async_copy.wait, pending=0)
            builder.barrier()
            self._step.set(Constant(U32, 0))
        for step in range(self.stages - 1):
            self._start(Constant(U32, step))

    def fetch(self, operation: Operation) -> View:
        builder, step = self._builder, self._step.increment()
        pending = min((self.stages - 1) * self.commits - 1, _MAX_PENDING)
        waits = (functools.partial(builder.emit, async_copy.wait, pending=count) for count in (0, pending))
        builder.branch(builder.calculate(ops.EQUAL, step, 0), *waits)
        if self.buffer.geometry:
            builder.emit(tma.fence)
        builder.barrier()
        self._start(builder.calculate(ops.ADD, step, self.stages - 1))
        return self._stage(step)

    def _start(self, step: Value) -> None:
        builder = self._builder

        def copy() -> None:
            number = self._order.number(builder, step)
            # A number that is out of bounds fails its check only when its turn comes.
            exists = not order_operands(self._opening) or builder.calculate(
                ops.LESS, builder.cast(number, U64), self._tiles
            )
            builder.branch(exists, lambda: _copy(builder, self._tile(number), self._stage(step)))

        builder.branch(builder.calculate(ops.LESS, step, self._order.steps), copy)
        builder.emit(async_copy.commit)


def _copy_part(builder: Builder, source: View, into: Value, out_of: Value, left: Int, is_inside: Condition) -> None:
    """Start to copy 16 bytes, with zeros after the elements that are `left` in the line, or throughout."""
    count = builder.calculate(ops.MINIMUM, left, source.vector)
    size = builder.integer(builder.calculate(ops.MULTIPLY, count, source.type.size), U32)
    operands = [builder.select(is_inside, out_of, source.pointer), builder.select(is_inside, size, Constant(U32, 0))]
    builder.emit(async_copy.start, [into, *operands], size=VECTOR_BYTES)


def _copy(builder: Builder, source: View, target: View) -> None:
    """Start to copy a tile, with zeros for what lies beyond the source."""
    axis, width, calculate = source.axis, source.vector, builder.calculate
    assert axis is not None
    layout = coalesced(source.shape, builder.threads, axis, width)
    extents, is_whole = source.clipped(builder)

    def copy_all(bounds: Sequence[Int] | None) -> None:
        is_held, corner = builder.bounds_test(layout, source.shape), builder.corner(layout)
        is_inside = builder.bounds_test(layout, bounds or source.shape)

        def copy(into: Value, out_of: Value, offset: Shape) -> None:
            if bounds:
                left = calculate(ops.SUBTRACT, bounds[axis], calculate(ops.ADD, corner[axis], offset[axis]))
                _copy_part(builder, source, into, out_of, left, is_inside(offset))
            else:
                _copy_part(builder, source, into, out_of, width, True)

        pairs = zip(*(memory.runs(builder, view, layout, width) for view in (target, source)), strict=True)
        for (into, offsets), (out_of, _) in pairs:
            builder.branch(is_held(offsets[0]), functools.partial(copy, into, out_of, offsets[0]))

    whole, cut = functools.partial(copy_all, None), functools.partial(copy_all, extents)
    builder.branch(builder.is_owner(layout), lambda: builder.branch(is_whole, whole, cut))


def copy_in_a_loop(builder: Builder, source: View, target: View) -> None:
    """Do as `_copy` does, in little code and few registers, for a tile that has at most two long axes."""
    axis, width, calculate = source.axis, source.vector, builder.calculate
    assert axis is not None
    extents, runs = source.clipped(builder)[0], source.shape[axis] // width

    def copy(run: Value) -> None:
        line, start = (
            calculate(ops.DIVIDE, run, runs),
            calculate(ops.MULTIPLY, calculate(ops.REMAINDER, run, runs), width),
        )
        position = [start if each == axis else line if size > 1 else 0 for each, size in enumerate(source.shape)]
        is_inside = builder.all_of(map(functools.partial(calculate, ops.LESS), position, extents))
        into, out_of = (view.address(builder, position) for view in (target, source))
        _copy_part(builder, source, into, out_of, calculate(ops.SUBTRACT, extents[axis], start), is_inside)

    def step(first: Value) -> list[Value]:
        run = calculate(ops.ADD, first, builder.rank)
        return builder.branch(total % builder.threads == 0 or calculate(ops.LESS, run, total), lambda: copy(run))

    total = math.prod(source.shape) // width
    builder.loop(0, total, step, stride=builder.threads, unroll=False)
