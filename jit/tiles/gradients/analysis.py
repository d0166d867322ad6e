"""What carries a gradient through tile operations, and which elements of an array a block's tiles reach."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from bytewarp.lowering.analysis.accesses import Access, is_tile_operation
from bytewarp.lowering.analysis.facts import plus
from bytewarp.lowering.analysis.solver import Either, at_most, constant, is_impossible, less, scaled, unequal
from bytewarp.lowering.analysis.uniformity import post_dominators
from bytewarp.lowering.gradients.activity import Activity, Region, refusal
from bytewarp.lowering.gradients.addresses import ZERO, Addresses, GridThread, Place
from bytewarp.lowering.gradients.shadows import Shadows
from bytewarp.tiles import operations as tile_ops
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Effect, Function, Module, Operation, Value

COMPUTING = (
    *(tile_ops.ARANGE, tile_ops.TRANSPOSE, tile_ops.GATHER, tile_ops.PRODUCT, tile_ops.MAP, tile_ops.REDUCE),
    *(tile_ops.SCAN, tile_ops.ITEM, tile_ops.VALUES, tile_ops.FROM_VALUES),
)
"""The operations whose results follow from their operands."""


def view_of(operation: Operation) -> tuple[Value, list[Value], list[Value]]:
    """Return the pointer, the extents and the strides of a load, a store or an add."""
    rank, (pointer, *rest) = len(operation.attributes["shape"]), operation.operands
    return pointer, rest[:rank], rest[rank : 2 * rank]


def returned_by(region: Function) -> list[Value]:
    return next(it.operands for it in region.operations() if it.opcode is ops.RETURN)


class TileActivity(Activity):
    def __init__(
        self,
        module: Module,
        regions: Mapping[Operation, Function],
        aliases: Mapping[Value, Value],
        inputs: list[Value],
        outputs: list[Value],
    ) -> None:
        self.bodies = regions
        super().__init__(module, aliases, inputs, outputs, regions.values())

    def can_repeat(self, operation: Operation) -> bool:
        return (
            not self.reads_what_changes(operation) if operation.opcode in COMPUTING else super().can_repeat(operation)
        )

    def reads_what_changes(self, operation: Operation) -> bool:
        """Say whether a function of elements may give other results when it runs again."""
        inner = self.bodies[operation].operations() if operation in self.bodies else ()
        pointers = (value for it in inner if Effect.READ in it.opcode.effects for value in it.operands)
        return any(it.type.space not in ("", "local") and self.region(it).is_written for it in pointers)

    def _connect(self, operation: Operation) -> None:
        if (region := self.bodies.get(operation)) is None:
            return super()._connect(operation)
        tiles = (
            operation.operands[: len(operation.results)] if operation.opcode is not tile_ops.MAP else operation.operands
        )
        pairs = (
            *zip(itertools.cycle(tiles), region.parameters),
            *zip(returned_by(region), operation.results, strict=True),
        )
        for source, target in pairs:
            self._link([source], [target])

    def _check_replay(self, operation: Operation) -> None:
        if operation.opcode not in COMPUTING:
            super()._check_replay(operation)

    def _check_rule(self, operation: Operation) -> None:
        if operation.opcode not in COMPUTING:
            super()._check_rule(operation)
        elif not self.active.isdisjoint(operation.results) and self.reads_what_changes(operation):
            raise refusal(operation, "a function of elements that reads an array which the kernel writes")


class TileAddresses(Addresses):
    def place(self, thread: GridThread, access: Access) -> Place | None:
        """A tile belongs to its block, whose tile operations see each other's writes."""
        place = super().place(thread, access)
        if place is None or not is_tile_operation(operation := access.operation):
            return place
        _, extents, strides = view_of(operation)
        for axis, (size, extent, stride) in enumerate(
            zip(operation.attributes["shape"], extents, strides, strict=True)
        ):
            if (direction := self.direction(place.array, stride, 1)) is None:
                return None
            position = thread.pair.atom((thread, axis)) if size > 1 else ZERO
            place.coordinates[direction[0]] = plus(place.coordinates[direction[0]], position, direction[1])
            place.facts.extend(
                [at_most(ZERO, position), less(position, constant(size)), less(position, thread.form(extent))]
            )
            place.within.append(position)
        return place._replace(owner=thread.block)

    def always_runs(self, operation: Operation) -> bool:
        """Say whether each block that does not fail runs an operation at least once."""
        flow = self.subject.flow
        return self.blocks.get(operation) in post_dominators(flow).get(flow.blocks[0], ())

    def coverage(self, access: Access) -> dict[str, Any]:
        """Return the `axes` and `reach` of a `GradientOf`, if the blocks' tiles lie side by side from the corner on."""
        (thread,), (_, extents, strides) = self.threads(1), view_of(access.operation)
        corner = Addresses.place(self, thread, access)
        assert corner is not None
        array, units = corner.array, [1] * (len(corner.coordinates) - 1) + [corner.array.itemsize]
        sizes, lengths = [1] * len(units), [constant(1)] * len(units)
        for size, extent, stride in zip(access.operation.attributes["shape"], extents, strides, strict=True):
            axis, step = self.direction(array, stride, 1) or (0, 0)
            if step != units[axis] or sizes[axis] > 1 or array.role.parts > 1:
                return {}
            sizes[axis], lengths[axis] = size, thread.form(extent)

        def follows(axis: int, launch_axis: int) -> bool:
            first = scaled(thread.block[launch_axis], sizes[axis]) if launch_axis >= 0 else ZERO
            position, end = thread.pair.atom("position"), thread.form(array.extents[axis])
            inside = [at_most(ZERO, position), less(position, constant(sizes[axis])), less(plus(first, position), end)]
            missed = [unequal(corner.coordinates[axis], scaled(first, units[axis])), at_most(lengths[axis], position)]
            return is_impossible([*inside, Either(missed), *thread.pair.facts])

        axes = [next((it for it in (-1, *self.kind.axes) if follows(axis, it)), None) for axis in range(len(units))]
        moving = [it for it in axes if it != -1]
        return {} if None in axes or len({*moving}) < len(moving) else {"axes": tuple(axes), "reach": tuple(sizes)}


class TileShadows(Shadows):
    _addresses: TileAddresses

    def _promises(self, region: Region) -> dict[str, Any]:
        for access in region.accesses:
            if access.operation.opcode is tile_ops.LOAD and self.is_once(access) and len(region.roots) == 1:
                if self._addresses.always_runs(access.operation) and access.operation.result in self._activity.active:
                    return self._addresses.coverage(access)
        return super()._promises(region)
