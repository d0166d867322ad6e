"""The reverse sweep of a kernel with tiles. The gradient of a tile is a tile, in floats of at least 32 bits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bytewarp.lowering.analysis.accesses import Access, is_tile_operation
from bytewarp.lowering.gradients.activity import refusal
from bytewarp.lowering.gradients.code import Code, Variable, promote_variables
from bytewarp.lowering.gradients.reverse import ReverseSweep
from bytewarp.lowering.gradients.shadows import Primal, element_of
from bytewarp.lowering.gradients.tape import Tape, Tapes
from bytewarp.lowering.gradients.totals import ACCUMULATE
from bytewarp.lowering.passes import simplify
from bytewarp.lowering.passes.cursor import is_speculable
from bytewarp.lowering.requests import VECTOR_BYTES
from bytewarp.tiles import operations as tile_ops
from bytewarp.tiles.gradients import rules
from bytewarp.tiles.gradients.analysis import TileActivity, TileAddresses, TileShadows, returned_by, view_of
from bytewarp.tiles.gradients.values import (
    EFFECT,
    RULE,
    Body,
    TileType,
    apply,
    drop_zero_terms,
    gradient_type,
    tile_type,
    type_of,
)
from bytewarp.tiles.handles import Shape
from bytewarp.tiles.lower.layouts import strides_of
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Module, Opcode, Operation, Value, zero
from bytewarp.tracer.types import BF16, BOOL, F16, F32, I64, Type

FROM_COPIES = Opcode("tile_from_copies", doc="The sum of the operand over the block's threads.")
CALL_BODY = Opcode("tile_call_body", EFFECT.effects, doc="Runs the `body` in this thread.")


class Agreement(NamedTuple):
    """On what the threads of a block agree."""

    values: set[Value]
    parted: set[Block]
    """The blocks that only some of them may run."""


class _TileTotal(NamedTuple):
    """The gradient of a tile that every block loads."""

    write: Callable[[Code, Value], None]
    sum: Variable

    def add(self, code: Code, in_block: bool) -> None:
        self.write(code, code.get(self.sum))


class TileSweep(ReverseSweep):
    shadows: TileShadows
    _activity: TileActivity

    def __init__(
        self, activity: TileActivity, addresses: TileAddresses, shadows: TileShadows, tapes: Tapes, agreement: Agreement
    ) -> None:
        self._addresses, self._agreement, self._threads = addresses, agreement, math.prod(addresses.kind.block)
        super().__init__(activity.functions[0], activity, shadows, tapes)

    def _accumulator(self, type: Type) -> Variable:
        return Variable(gradient_type(type), Constant(gradient_type(type), -0.0))

    def _may_repeat(self, operation: Operation, reader: Block) -> bool:
        return not (is_tile_operation(operation) and reader in self._agreement.parted)

    # The tape holds each thread's share of a tile.

    def _push(self, tape: Tape, code: Code, value: Value) -> None:
        for part in self._values(code, value) if isinstance(value.type, TileType) else [value]:
            tape.push(code, part)

    def _pop(self, tape: Tape, code: Code, type: Type, like: Value) -> Value:
        if isinstance(type, TileType):
            parts = [tape.pop(code, type.element) for _ in range(self._share(type.shape))]
            return apply(code, rules.from_values, parts[::-1], type, type.shape)
        return tape.pop(code, type, uniform=like in self._agreement.values)

    def _has_room(self, tape: Tape, code: Code) -> Value:
        return code.emit(EFFECT, tape.has_room(code), type=BOOL, rule=rules.all_threads, constants=())

    def _new_choice(self, join: Block) -> Value:
        choice = super()._new_choice(join)
        if self._agreement.parted.isdisjoint(source for source, _ in self._structure.flow.incoming[join]):
            self._agreement.values.add(choice)
        return choice

    def _share(self, shape: Shape) -> int:
        return -(-math.prod(shape) // self._threads)

    def _values(self, code: Code, tile: Value, shape: Shape | None = None) -> list[Value]:
        shape = shape or type_of(tile).shape
        return code.append(
            RULE, [tile], [type_of(tile).element] * self._share(shape), rule=rules.values, constants=(shape,)
        )

    # One rule for each operation.

    def _reverse_operation(self, code: Code, block: Block, operation: Operation, primal: Primal) -> None:
        if operation.opcode not in RULES:
            super()._reverse_operation(code, block, operation, primal)
        elif not self._activity.active.isdisjoint(operation.results):
            RULES[operation.opcode](self, code, operation, primal)

    def _gradient(self, code: Code, value: Value) -> Value:
        return self._take(code, value) if value in self._activity.active else zero(gradient_type(value.type))

    def _pass(
        self, code: Code, to: Value, rule: Callable[..., Any], operands: Sequence[Value], *constants: Any
    ) -> None:
        self._add(code, to, apply(code, rule, operands, gradient_type(to.type), *constants))

    def _transpose(self, code: Code, operation: Operation, primal: Primal) -> None:
        (source,), axes = operation.operands, operation.attributes["axes"]
        back = tuple(axes.index(axis) if axis in axes else None for axis in range(len(type_of(source).shape)))
        gradient, attributes = self._take(code, operation.result), operation.attributes | {"axes": back}
        self._add(code, source, code.emit(tile_ops.TRANSPOSE, gradient, type=gradient_type(source.type), **attributes))

    def _gather(self, code: Code, operation: Operation, primal: Primal) -> None:
        (source, places), gradient = operation.operands, self._take(code, operation.result)
        whole, shape, affine = type_of(source).shape, type_of(places).shape, operation.attributes.get("affine")
        if window := operation.attributes.get("window"):
            self._pass(code, source, rules.of_part, [gradient], *window)
        elif shape and affine == (0, tuple(strides_of(shape))) and math.prod(shape) == math.prod(whole):
            self._pass(code, source, rules.of_reshape, [gradient], whole)
        elif affine and (corner := _corner(whole, shape, *affine)):
            self._pass(code, source, rules.of_slice, [gradient], corner, whole)
        else:
            tiles = [
                apply(code, rules.same, [it], tile_type(shape or (1,), type_of(it).element))
                for it in (gradient, primal(places))
            ]
            self._pass(code, source, rules.of_gather, tiles, whole)

    def _scan(self, code: Code, operation: Operation, primal: Primal) -> None:
        tile, gradient, axis = operation.operands[0], self._take(code, operation.result), operation.attributes["axis"]
        if operation.attributes["name"] == "sum":
            self._pass(code, tile, rules.of_cumsum, [gradient], axis)
        else:
            self._pass(code, tile, rules.of_cumprod, [gradient, primal(tile)], axis)

    def _product(self, code: Code, operation: Operation, primal: Primal) -> None:
        gradient, (left, right) = self._take(code, operation.result), operation.operands
        element = type_of(left).element if left.type.bits >= 16 else BF16
        rounded, scale = tile_type(type_of(gradient).shape, element), None
        if element is F16:
            scale = apply(code, rules.half_scale, [gradient], F32)
            gradient = apply(code, rules.times, [gradient, scale], gradient.type)
        gradient = apply(code, rules.same, [gradient], rounded)
        for own, other, rule in ((left, right, rules.of_left), (right, left, rules.of_right)):
            if own in self._activity.active:
                factor = primal(other)
                if type_of(factor).element is not element:
                    factor = apply(code, rules.same, [factor], tile_type(type_of(factor).shape, element))
                term = apply(code, rule, [gradient, factor], gradient_type(own.type))
                self._add(code, own, apply(code, rules.over, [term, scale], term.type) if scale else term)

    def _item(self, code: Code, operation: Operation, primal: Primal) -> None:
        total = code.emit(FROM_COPIES, self._take(code, operation.result), uniform=True)
        self._pass(code, operation.operands[0], rules.same, [total])

    def _to_values(self, code: Code, operation: Operation, primal: Primal) -> None:
        (tile,), gradients = operation.operands, [self._gradient(code, it) for it in operation.results]
        self._pass(code, tile, rules.from_values, gradients, type_of(tile).shape)

    def _from_values(self, code: Code, operation: Operation, primal: Primal) -> None:
        for value, gradient in zip(
            operation.operands, self._values(code, self._take(code, operation.result)), strict=True
        ):
            self._add(code, value, gradient)

    def _reduce(self, code: Code, operation: Operation, primal: Primal) -> None:
        tile, axes = operation.operands[0], operation.attributes["axes"]
        steps = [
            it for it in self._activity.bodies[operation].operations() if it.opcode not in (ops.CONVERT, ops.RETURN)
        ]
        name = (
            steps[0].attributes.get("name", steps[0].opcode.name) if len(steps) == len(operation.results) == 1 else ""
        )
        if name not in ("add", "multiply", "minimum", "maximum", "fmin", "fmax"):
            raise refusal(operation, "this reduction")
        gradient = self._take(code, operation.result)
        if name == "add":
            self._pass(code, tile, rules.same, [gradient])
        elif name == "multiply":
            self._pass(code, tile, rules.of_prod, [gradient, primal(tile)], axes)
        else:  # The result must be that of these very elements, however they were recomputed.
            operands = [primal(it) for it in operation.operands]
            result = code.emit(tile_ops.REDUCE, *operands, type=operation.result.type, **operation.attributes)
            self._pass(code, tile, rules.of_extreme, [gradient, operands[0], result], axes)

    def _map(self, code: Code, operation: Operation, primal: Primal) -> None:
        active, region, shape = (
            self._activity.active,
            self._activity.bodies[operation],
            type_of(operation.results[0]).shape,
        )
        elements, returned = region.parameters[:], returned_by(region)
        seeds = {at: Value(gradient_type(returned[at].type)) for at, it in enumerate(operation.results) if it in active}
        sources = [it for it in (*elements, *operation.attributes["body"].captured) if it in active]
        self.shadows.end_block(code)
        body = self._differentiate(operation, seeds, sources)
        gradients = [self._take(code, operation.results[at]) for at in seeds]
        # Only the elements that the derivative needs are recomputed or saved.
        tiles = [
            primal(it) for it, is_used in zip(operation.operands[: len(elements)], body.used, strict=False) if is_used
        ]
        tiles += [it for it, is_used in zip(gradients, body.used[len(elements) :], strict=True) if is_used]
        body.drop_unused()
        numbers, kinds = [*map(primal, body.captured)], [tile_type(shape, it) for it in body.function.result_types]
        if any(Effect.WRITE in it.opcode.effects for it in body.function.operations()):
            results = self._in_one_thread_each(code, body, tiles, numbers, shape)
        else:
            results = code.append(tile_ops.MAP, [*tiles, *numbers], kinds, **operation.attributes | {"body": body})
        for source, result in zip(sources, results, strict=True):
            if source not in elements:
                self._pass(code, source, rules.to_copies, [result], self._threads)
                continue
            tile = operation.operands[elements.index(source)]
            if axes := tuple(axis for axis, size in enumerate(type_of(tile).shape) if size < shape[axis]):
                self._pass(code, tile, rules.of_broadcast, [result], axes)
            else:
                self._add(code, tile, result)

    def _differentiate(self, operation: Operation, seeds: dict[int, Value], sources: list[Value]) -> Body:
        """Return the function from a map's elements and its results' gradients to the gradients of `sources`."""
        region = self._activity.bodies[operation]
        region.parameters.extend(seeds.values())
        region.result_types = [gradient_type(it.type) for it in sources]
        sweep = ReverseSweep(region, self._activity, self.shadows, self._tapes, seeds)
        sweep.end.append(ops.RETURN, [sweep.adjoints.take(sweep.end, it) for it in sources])
        sweep.attach()
        promote_variables(region)
        simplify(Module(region, [], {region.name: region}))
        drop_zero_terms(region)
        return Body(region)

    def _in_one_thread_each(
        self, code: Code, body: Body, tiles: list[Value], numbers: list[Value], shape: Shape
    ) -> list[Value]:
        """Do a map that writes. In a `tile_map`, several threads may compute one element."""
        flags = Constant(tile_type(shape, BOOL), True)
        columns: list[list[Value]] = [[] for _ in body.function.result_types]
        for is_inside, *elements in zip(*[self._values(code, it, shape) for it in (flags, *tiles)], strict=True):
            results = [Variable(it) for it in body.function.result_types]
            for result in results:
                code.set(result, result.initial)
            with code.when(is_inside):
                given = code.append(CALL_BODY, [*elements, *numbers], body.function.result_types, body=body)
                for result, value in zip(results, given, strict=True):
                    code.set(result, value)
            for column, result in zip(columns, results, strict=True):
                column.append(code.get(result))
        return [apply(code, rules.from_values, it, tile_type(shape, it[0].type), shape) for it in columns]

    # Memory.

    def _reverse_access(self, code: Code, block: Block, access: Access, primal: Primal) -> None:
        if not is_tile_operation(operation := access.operation):
            return super()._reverse_access(code, block, access, primal)
        shadows, tile = self.shadows, operation.operands[-1]
        if tile in self._activity.active and not (self._may_change(access) or block in self._structure.innermost):
            self._pass(code, tile, rules.same, [primal(self._load_early(block, access))])
        elif tile in self._activity.active or shadows.clears(access):
            view = self._shadow_view(code, access, primal)
            type = tile_type(type_of(tile).shape, shadows.type_of(access))
            if shadows.clears(access) and not (shadows.is_private(access) or view[0].type is types.SHARED):
                constants = type.shape, type.element.name
                gradient = code.emit(EFFECT, *view, type=type, rule=rules.take_atomically, constants=constants)
            else:
                gradient = code.emit(tile_ops.LOAD, *view, zero(type.element), type=type, **self._attributes(access))
                if shadows.clears(access):
                    code.append(tile_ops.STORE, [*view, zero(type)], **self._attributes(access))
            if tile in self._activity.active:
                self._pass(code, tile, rules.same, [gradient])

    def _may_change(self, access: Access) -> bool:
        """Say whether the reverse sweep may change the shadow that a write's gradient comes from."""
        region = self._activity.region(access.operation.operands[0])
        return region.is_read or any(map(self.shadows.clears, region.accesses))

    def _load_early(self, block: Block, access: Access) -> Value:
        """Load an output's gradient in the forward sweep, so that it is on its way together with the inputs."""
        code, type = Code(Block(), access.operation.location), self.shadows.type_of(access)
        view = self._shadow_view(code, access, lambda value: value)
        kind = tile_type(access.operation.attributes["shape"], type)
        gradient = code.emit(tile_ops.LOAD, *view, zero(type), type=kind, **self._attributes(access))
        earlier = block.operations[: (end := block.operations.index(access.operation))]
        # It goes after every check, and the checks go ahead of the arithmetic on tiles that they do not depend on.
        first, rest, late = list[Operation](), list[Operation](), set[Value]()
        for operation in earlier:
            is_check = operation.opcode in (ops.CHECK, ops.ASSUME)
            is_free = is_speculable(operation) or is_check or (self._activity.is_constant_load(operation) and not rest)
            if is_free and late.isdisjoint(operation.operands):
                first.append(operation)
            elif is_check or not self._activity.can_repeat(operation):
                first, rest, late = [*first, *rest, operation], [], set()
            else:
                rest.append(operation)
                late.update(operation.results)
        is_early = late.isdisjoint(access.operation.operands[:-1])
        block.operations[:end] = (
            [*first, *code.block.operations, *rest] if is_early else [*earlier, *code.block.operations]
        )
        self._structure.homes[gradient] = block
        return gradient

    def _load(self, code: Code, operation: Operation, primal: Primal) -> None:
        shadows, gradient, fill = self.shadows, self._take(code, operation.result), operation.operands[-1]
        if fill in self._activity.active:
            beyond = apply(code, rules.of_fill, [gradient, *map(primal, view_of(operation)[1])], gradient.type)
            self._pass(code, fill, rules.to_copies, [beyond], self._threads)
        if operation.operands[0] not in shadows.twins:
            return
        access = next(it for it in self._activity.region(operation.operands[0]).accesses if it.operation is operation)

        def write(code: Code, term: Value, primal: Primal | None = None) -> None:
            view = self._shadow_view(code, access, primal or (lambda value: shadows.recompute(code, value)))
            attributes, type = self._attributes(access), tile_type(type_of(term).shape, shadows.type_of(access))
            if shadows.is_once(access):
                code.append(tile_ops.STORE, [*view, apply(code, rules.same, [term], type)], **attributes)
            elif shadows.is_private(access):
                earlier = code.emit(tile_ops.LOAD, *view, zero(type.element), type=type, **attributes)
                code.append(tile_ops.STORE, [*view, code.add(earlier, term)], **attributes)
            else:
                code.append(tile_ops.ADD, [*view, term], **attributes, scope="device", order="relaxed")

        if shadows.is_fixed(access, operation.operands[:-1]) and self._addresses.always_runs(operation):
            shadows.totals[operation] = total = _TileTotal(write, self._accumulator(gradient.type))
            code.append(ACCUMULATE, [gradient], total=total.sum)
        else:
            write(code, gradient, primal)

    def _widening(self, access: Access) -> int:
        return self.shadows.type_of(access).size // element_of(access).size

    def _shadow_view(self, code: Code, access: Access, primal: Primal) -> list[Value]:
        pointer, extents, strides = view_of(access.operation)
        factor = Constant(I64, self._widening(access))
        wider = [code.emit(ops.MULTIPLY, primal(it), factor, exact=True) for it in strides]
        return [primal(self.shadows.twins[pointer]), *map(primal, extents), *wider]

    def _attributes(self, access: Access) -> dict[str, Any]:
        given = access.operation.attributes
        alignment = min(given["alignment"] * self._widening(access), VECTOR_BYTES)
        kept = {name: given[name] for name in ("machine", "shape")}
        return kept | {"element": self.shadows.type_of(access).name, "alignment": alignment}


def _corner(whole: Shape, shape: Shape, start: int, steps: Shape) -> Shape | None:
    """Return where an affine gather starts, if it takes a box of neighbouring elements."""
    strides = strides_of(whole)
    corner = tuple(start // stride % size for stride, size in zip(strides, whole, strict=True))
    sides = zip(whole, shape, corner, strides, steps, strict=False)
    is_box = all(first + size <= end and (size == 1 or step == stride) for end, size, first, stride, step in sides)
    return corner if is_box and len(whole) == len(shape) else None


RULES: dict[Opcode, Callable[[TileSweep, Code, Operation, Primal], None]] = {
    tile_ops.LOAD: TileSweep._load,
    tile_ops.TRANSPOSE: TileSweep._transpose,
    tile_ops.GATHER: TileSweep._gather,
    tile_ops.PRODUCT: TileSweep._product,
    tile_ops.MAP: TileSweep._map,
    tile_ops.REDUCE: TileSweep._reduce,
    tile_ops.SCAN: TileSweep._scan,
    tile_ops.ITEM: TileSweep._item,
    tile_ops.VALUES: TileSweep._to_values,
    tile_ops.FROM_VALUES: TileSweep._from_values,
}
"""Each runs if a result carries a gradient. Stores and adds have no result."""
