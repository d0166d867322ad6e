"""Finds the argument of which a view is a box, and the coordinates of its corner, so that TMA can copy it."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from bytewarp.lowering.intrinsics.tensor import tiles as shared_tiles
from bytewarp.lowering.requests import VECTOR_BYTES, dimensions_of, request_tensor_map
from bytewarp.tiles.lower.builder import Builder, Int
from bytewarp.tiles.lower.graph import Graph
from bytewarp.tiles.lower.memory import View
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Module, Opcode, Value
from bytewarp.tracer.requests import Question
from bytewarp.tracer.types import BOOL, I32, I64
from bytewarp.tracer.values.abstract import Scalar, Struct, lift

_MAX_AXES, _MAX_SIDE = 5, 256
_ALL = Constant(I32, I32.maximum)


class _Term(NamedTuple):
    """A part of an offset in elements: the product of the factors, and of the array's stride parameter if any."""

    stride: Value | None
    factors: tuple[Value, ...]


class _Side(NamedTuple):
    """One axis of a tensor map."""

    extent: Value
    terms: list[_Term]
    """The factors' products add up to the corner's coordinate."""
    axis: int | None
    """The view's axis that runs along it."""
    is_matched: bool = False
    """The view is known to fill its tiles along this axis just as far as the array does."""


class MappedView(NamedTuple):
    view: View
    along: int
    """The view's axis along which tiles follow one another."""
    descriptor: Value
    sides: list[_Side]
    swizzle: int | None

    def tensor_map(self) -> Struct:
        """Return what the `tma` intrinsics read of a `TensorMap`."""
        box, shape = _box(self.view, self.sides), tuple(Scalar(side.extent) for side in self.sides)
        fields = {"shape": shape, "box": box, "swizzle": self.swizzle, "dtype": self.view.type.dtype}
        return Struct.of(MappedView, {"descriptor": Scalar(self.descriptor)} | {k: lift(v) for k, v in fields.items()})

    def corner(self, builder: Builder) -> list[Value]:
        """Return the coordinates of the view's first element."""

        def fold(opcode: Opcode, values: Iterable[Value], neutral: int) -> Value:
            start: Value = Constant(I64, neutral)
            return functools.reduce(
                lambda total, it: builder.compute(opcode, total, builder.cast(it, I64)), values, start
            )

        return [fold(ops.ADD, (fold(ops.MULTIPLY, it.factors, 1) for it in side.terms), 0) for side in self.sides]

    def coordinates(self, builder: Builder, corner: list[Value], number: Value) -> tuple[Scalar, ...]:
        """Return those of a tile. They wrap if its number is out of bounds, and TMA is safe with any."""
        distance = builder.compute(ops.MULTIPLY, builder.cast(number, I32), Constant(I32, self.view.shape[self.along]))
        starts = [builder.cast(start, I32) for start in corner]
        return tuple(
            Scalar(builder.compute(ops.ADD, start, distance) if side.axis == self.along else start)
            for start, side in zip(starts, self.sides, strict=True)
        )

    def exact_tiles(self, builder: Builder, corner: list[Value]) -> Value | None:
        """Return how many tiles equal their boxes, or None for all. TMA stops at the array's edges, not the view's."""
        calculate, view, mapped = builder.calculate, self.view, {side.axis for side in self.sides}
        agreed = [calculate(ops.LESS, 0, extent) for axis, extent in enumerate(view.extents) if axis not in mapped]
        count: Value = _ALL
        for start, side in (pair for pair in zip(corner, self.sides, strict=True) if not pair[1].is_matched):
            room = builder.compute(ops.SUBTRACT, builder.cast(side.extent, I64), start)
            extent: Int = 1 if side.axis is None else view.extents[side.axis]
            size = 1 if side.axis is None else view.shape[side.axis]
            agreed.append(calculate(ops.LESS, -1, start))
            if side.axis == self.along:
                whole = builder.integer(calculate(ops.DIVIDE, calculate(ops.MINIMUM, room, extent), size))
                count = builder.select(calculate(ops.EQUAL, room, extent), _ALL, whole)
            else:
                agreed.append(calculate(ops.EQUAL, *(calculate(ops.MINIMUM, it, size) for it in (room, extent))))
        count = builder.select(builder.all_of(agreed), count, Constant(I32, 0))
        return None if count is _ALL else count


def _box(view: View, sides: list[_Side]) -> tuple[int, ...]:
    return tuple(1 if side.axis is None else view.shape[side.axis] for side in sides)


def _terms(graph: Graph, offset: Value, strides: Collection[Value], mask: int) -> list[_Term]:
    """Write an offset as a sum over the array's strides, which the tracer has masked and widened."""
    parameter, made = offset, graph.definitions.get(offset)
    for opcode, rest in ((ops.CONVERT, []), (ops.AND, [mask])):
        step = graph.definitions.get(parameter)
        if step and step.opcode is opcode and [getattr(it, "value", None) for it in step.operands[1:]] == rest:
            parameter = step.operands[0]
    if parameter in strides and offset.type is I64:
        return [_Term(parameter, ())]
    if made and made.opcode is ops.ADD and "exact" in made.attributes:
        return [term for operand in made.operands for term in _terms(graph, operand, strides, mask)]
    if made and made.opcode is ops.MULTIPLY and "exact" in made.attributes:
        for one, other in (made.operands, made.operands[::-1]):
            found = _terms(graph, one, strides, mask)
            if any(term.stride for term in found):
                return [_Term(stride, (*factors, other)) for stride, factors in found]
    return [_Term(None, (offset,))]


def _is_matched(module: Module, graph: Graph, view: View, side: _Side) -> bool:
    def made_by(opcode: Opcode, value: Int) -> list[Value]:
        made = graph.definitions.get(value) if isinstance(value, Value) else None
        return made.operands if made and made.opcode is opcode else []

    def reaches(least: int) -> bool:
        return bool(module.requests.ask(Question("at_least", module.kernel.parameters.index(side.extent), least)))

    if side.axis is not None:
        extent, size = view.extents[side.axis], view.shape[side.axis]
        return not side.terms and (reaches(size) if extent == size else made_by(ops.CONVERT, extent) == [side.extent])
    factors = [term.factors or (Constant(I64, 1),) for term in side.terms]
    if len(factors) != 1 or len(factors[0]) != 1:
        return not factors
    ((index,),) = factors
    if isinstance(index, Constant):
        return index.value >= 0 and reaches(index.value + 1)
    # The tracer adds the extent to a negative index of this axis. It has checked the result, or the kernel vouches.
    wrapped = made_by(ops.SELECT, index)[1:2]
    return any(made_by(ops.CONVERT, it) == [side.extent] for each in wrapped for it in made_by(ops.ADD, each)[1:])


def map_view(module: Module, graph: Graph, view: View, along: int, buffer: View) -> MappedView | None:
    """Request a tensor map for a view whose lines are aligned, unless TMA cannot copy its tiles to this buffer."""
    array, offsets, size = view.pointer, list[Value](), view.type.size
    while (made := graph.definitions.get(array)) and made.opcode is ops.OFFSET and made.attributes["scale"] == size:
        array, offsets = made.operands[0], [*offsets, made.operands[1]]
    dimensions = dimensions_of(module, array)
    strides = [it.stride for it in dimensions if it.stride]
    if not len(strides) + 1 == len(dimensions) <= _MAX_AXES:
        return None
    if view.type is BOOL or module.parameters[module.kernel.parameters.index(array)].element != view.type.name:
        return None
    split = functools.partial(_terms, graph, strides=strides, mask=-VECTOR_BYTES // size)

    axes: dict[Value | None, int | None] = {None: view.axis}
    for axis, stride in enumerate(view.strides):
        if axis != view.axis and (view.shape[axis] > 1 or axis == along):
            (parameter, factors), *others = split(stride) if isinstance(stride, Value) else [_Term(None, ())]
            if others or parameter in axes or math.prod(getattr(it, "value", 0) for it in factors) != size:
                return None
            axes[parameter] = axis
    order = sorted(range(len(dimensions)), key=lambda axis: dimensions[axis].stride is None)
    terms = [term for offset in offsets for term in split(offset)]
    sides = [
        _Side(extent, [term for term in terms if term.stride is stride], axes.get(stride))
        for extent, stride in (dimensions[axis] for axis in order)
    ]
    box, swizzle = _box(view, sides), buffer.geometry.swizzle if buffer.geometry else None
    if len(axes) > 2 or max(box[:-1] if swizzle else box) > _MAX_SIDE:
        return None
    sides = [side._replace(is_matched=_is_matched(module, graph, view, side)) for side in sides]
    descriptor = request_tensor_map(module, array, box, swizzle, None if order == sorted(order) else order)
    return MappedView(view, along, descriptor, sides, swizzle) if descriptor else None


def as_box(buffer: View) -> Struct:
    """Return a buffer as the `Tile` that TMA fills."""
    assert buffer.axis is not None
    line = buffer.shape[buffer.axis]
    shape, swizzle = (math.prod(buffer.shape) // line, line), buffer.geometry.swizzle if buffer.geometry else None
    return shared_tiles.View(buffer.pointer, shared_tiles.lay_out(buffer.type, shape, swizzle)).abstract()
