"""Turns a backward kernel's typed tiles back into tokens, and its rules into the tile operations that they call."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.lowering.analysis.symbols import Subject
from bytewarp.lowering.analysis.uniformity import Uniformity
from bytewarp.lowering.analysis.written import written_parameters
from bytewarp.lowering.gradients.code import Code
from bytewarp.lowering.passes import simplify
from bytewarp.lowering.passes.branches import identity
from bytewarp.lowering.passes.cursor import rewrite
from bytewarp.lowering.passes.inline import inline
from bytewarp.lowering.requests import VECTOR_BYTES
from bytewarp.tiles import handles
from bytewarp.tiles import operations as tile_ops
from bytewarp.tiles.gradients import rules
from bytewarp.tiles.gradients.analysis import COMPUTING
from bytewarp.tiles.gradients.sweep import CALL_BODY, FROM_COPIES
from bytewarp.tiles.gradients.values import EFFECT, RULE, TileType, apply, drop_zero_terms, type_of
from bytewarp.tiles.handles import Handle
from bytewarp.tiles.tile import on_tiles, unwrap
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Function, Module, Opcode, Operation, Value
from bytewarp.tracer.options import TraceOptions
from bytewarp.tracer.trace import trace_function
from bytewarp.tracer.types import Type
from bytewarp.tracer.values.abstract import Abstract, Scalar, Tuple

Machine = tuple[int, str, str]
"""The threads of a block, the target and the architecture."""
_PURE = Opcode("tile_pure", doc="Stands for the operation `original`, so that the passes may merge or remove it.")
_READING = Opcode("tile_reading", Effect.READ, doc="As `tile_pure`, for one that may only be removed.")


def expand_rules(module: Module, machine: Machine) -> None:
    function = module.kernel
    _remove_needless_work(module)
    start, buffer = Code(Block(), function.blocks[0].terminator.location), Value(types.SHARED)
    size = max(
        (_bytes(it.result) for it in function.operations() if it.attributes.get("rule") is rules.of_gather), default=0
    )
    if size:
        buffer = start.emit(ops.SHARED, type=types.SHARED, size=size, alignment=VECTOR_BYTES)

    constants: dict[object, Value] = {}

    def made(value: Value) -> Value:
        """Equal constants stay one value, or threads that meet again would seem to disagree on it."""
        if not (isinstance(value, Constant) and isinstance(value.type, TileType)):
            return value
        if identity(value) not in constants:
            constants[identity(value)] = apply(
                start, rules.same, [Constant(value.type.element, value.value)], value.type
            )
        return constants[identity(value)]

    for operation in function.operations():
        operation.operands = [
            *[buffer] * (operation.attributes.get("rule") is rules.of_gather),
            *map(made, operation.operands),
        ]
        for edge in operation.edges:
            edge.arguments = [*map(made, edge.arguments)]
    function.blocks[0].operations[:0] = start.block.operations
    _expand(module, machine)

    # Only now can it be seen where the threads agree on a gradient.
    if sums := [it for it in function.operations() if it.opcode is FROM_COPIES]:
        written = [function.parameters[position] for position in written_parameters(module)]
        divergent = Uniformity(Subject(module), written).divergent
        for operation in sums:
            given = machine[0], operation.operands[0] not in divergent
            operation.opcode, operation.attributes = RULE, {"rule": rules.from_copies, "constants": given}
        _expand(module, machine)


def _bytes(tile: Value) -> int:
    return math.prod(type_of(tile).shape) * type_of(tile).element.size


def _remove_needless_work(module: Module) -> None:
    """Tile operations declare effects that keep them in place. Without those, most of the forward sweep is dead."""
    for operation in module.kernel.operations():
        if operation.opcode in (*COMPUTING, tile_ops.LOAD):
            inner = (
                operation.attributes["body"].function.operations() if "body" in operation.attributes else [operation]
            )
            stand_in = _READING if any(Effect.READ in it.opcode.effects for it in inner) else _PURE
            operation.opcode, operation.attributes = stand_in, operation.attributes | {"original": operation.opcode}
    simplify(module)
    drop_zero_terms(module.kernel)
    for at in rewrite(module.kernel):
        operation = at.operation
        if operation.opcode in (_PURE, _READING):
            operation.opcode = operation.attributes.pop("original")
        elif operation.attributes.get("rule") is rules.same and operation.operands[0].type is operation.result.type:
            at.replace(*operation.operands)
        elif operation.opcode is ops.ADD and isinstance(operation.result.type, TileType):
            operation.opcode, operation.attributes = RULE, {"rule": np.add, "constants": ()}


def _expand(module: Module, machine: Machine) -> None:
    function, names = module.kernel, (f"tile_rule_{number}" for number in itertools.count())

    def call(code: Code, callee: Function, operands: list[Value], results: list[Value]) -> None:
        name = next(it for it in names if it not in module.functions)
        module.functions[name] = Function(name, callee.blocks, callee.result_types)
        code.block.operations.append(Operation(ops.CALL, operands, results, {"callee": name}, code.location))

    for block in function.blocks:
        operations, block.operations = block.operations, []
        for operation in operations:
            code, operands, results = Code(block, operation.location), operation.operands, operation.results
            attributes = {name: it for name, it in operation.attributes.items() if name != "body"}
            if results and isinstance(kind := results[0].type, TileType):
                attributes |= {"shape": kind.shape, "types": tuple(type_of(it).element.name for it in results)}
            if operation.opcode in (RULE, EFFECT):
                signature = (tuple(it.type for it in values) for values in (operands, results))
                call(code, _trace(attributes["rule"], attributes["constants"], *signature, machine), operands, results)
            elif operation.opcode is CALL_BODY:
                call(code, operation.attributes["body"].function, operands, results)
            elif body := operation.attributes.get("body"):
                own, count = len(operands) - len(body.captured), len(body.function.parameters) - len(body.captured)
                elements = code.append(
                    operation.opcode, operands[:own], [it.type for it in body.function.parameters[:count]], **attributes
                )
                call(
                    code,
                    body.function,
                    [*elements, *operands[own:]],
                    numbers := [*map(Value, body.function.result_types)],
                )
                block.operations.append(Operation(tile_ops.COLLECT, numbers[:], results, attributes, code.location))
            else:
                operation.attributes = attributes
                block.operations.append(operation)
    for block in function.blocks:
        for value in (*block.parameters, *(value for it in block.operations for value in it.results)):
            value.type = tile_ops.TOKEN if isinstance(value.type, TileType) else value.type
    inline(module)


@functools.lru_cache(maxsize=512)
def _trace(
    rule: Callable[..., Any],
    constants: tuple[Any, ...],
    takes: tuple[Type, ...],
    gives: tuple[Type, ...],
    machine: Machine,
) -> Function:
    """Return a rule as one function of tokens and numbers, which inlining copies and never changes."""

    def argument(context: Context, value: Scalar, type: Type) -> Abstract:
        if not isinstance(type, TileType):
            return value
        return context.call(on_tiles(lambda context: Handle(value.ssa, type.shape, type.element)))

    def result(context: Context, value: Abstract, type: Type) -> Scalar:
        if not isinstance(type, TileType):
            return Scalar(context.scalar(value, type))
        tile = unwrap(context, value)
        if not (isinstance(tile, Handle) and (tile.shape, tile.type) == (type.shape, type.element)):
            tile = handles.map_one(context, type.element.dtype.type, tile, shape=type.shape)
        return Scalar(tile.token)

    @Primitive
    def call(context: Context, *values: Scalar) -> Tuple:
        given = context.call(rule, [*map(functools.partial(argument, context), values, takes), *constants])
        return Tuple(map(functools.partial(result, context), handles.items_of(context, given), gives))

    threads, target, arch = machine
    values = [Scalar(Value(tile_ops.TOKEN if isinstance(it, TileType) else it)) for it in takes]
    module = trace_function(call, values, TraceOptions(target, arch, boundscheck=False, threads=threads))
    inline(module)
    return module.kernel
