"""Tiles as differentiation sees them: values with types of their own, from operations that have no effects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from bytewarp.lowering.gradients import rules
from bytewarp.lowering.gradients.code import Code
from bytewarp.lowering.passes.cursor import clone_blocks, rewrite
from bytewarp.lowering.passes.dead import sweep
from bytewarp.tiles.handles import Shape
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder
from bytewarp.tracer.mir.ir import Constant, Effect, Function, Opcode, Value
from bytewarp.tracer.types import Type

RULE = Opcode("tile_rule", doc="What the device function `rule` gives for the operands, and then the `constants`.")
EFFECT = Opcode("tile_effect", Effect.READ | Effect.WRITE | Effect.ORDER, doc="As `tile_rule`, with effects.")


@dataclass(frozen=True, eq=False, repr=False)
class TileType(Type):
    """It has the kind and the bits of its elements. A `Constant` of it has one number everywhere."""

    shape: Shape = ()
    element: Type = None  # type: ignore[assignment]


@functools.cache
def tile_type(shape: Shape, element: Type) -> TileType:
    return TileType(f"{element}{list(shape)}", element.kind, element.bits, shape=shape, element=element)


def type_of(tile: Value) -> TileType:
    assert isinstance(tile.type, TileType)
    return tile.type


def gradient_type(type: Type) -> Type:
    is_tile = isinstance(type, TileType)
    return tile_type(type.shape, rules.gradient_type(type.element)) if is_tile else rules.gradient_type(type)  # type: ignore[attr-defined]


def apply(code: Code, rule: Callable[..., Any], operands: Sequence[Value], type: Type, *constants: Hashable) -> Value:
    """Append a call of device Python with one result, which is converted and broadcast to `type`."""
    return code.append(RULE, operands, [type], rule=rule, constants=constants)[0]


class Body:
    """A function of elements. Its last parameters stand for the `captured` values of the code around it."""

    def __init__(self, region: Function) -> None:
        sweep(region := Function("", clone_blocks(reverse_postorder(region), {})))
        blocks = region.blocks
        own = {value for block in blocks for it in block.operations for value in it.results}
        own.update(value for block in blocks for value in block.parameters)
        used = dict.fromkeys(
            value
            for it in region.operations()
            for value in (*it.operands, *(argument for edge in it.edges for argument in edge.arguments))
        )
        self.captured = [it for it in used if not (it in own or isinstance(it, Constant))]
        self.used = [it in used for it in region.parameters]
        """Whether it needs each of its own parameters."""
        copies = {it: Value(it.type) for it in self.captured}
        self.function = Function("", clone_blocks(blocks, copies))
        self.function.parameters.extend(copies[it] for it in self.captured)
        returned = next(it.operands for it in region.operations() if it.opcode is ops.RETURN)
        self.function.result_types = [it.type for it in returned]

    def drop_unused(self) -> None:
        parameters, count = self.function.parameters, len(self.used)
        parameters[:count] = [it for it, is_used in zip(parameters, self.used, strict=False) if is_used]


def drop_zero_terms(function: Function) -> None:
    """Remove the additions of the -0.0 with which each gradient starts."""
    for at in rewrite(function):
        if at.operation.opcode is ops.ADD:
            others = [it for it in at.operation.operands if not (isinstance(it, Constant) and repr(it.value) == "-0.0")]
            if len(others) < len(at.operation.operands):
                at.replace((others or at.operation.operands)[0])
