"""The steps that differentiate a kernel with tiles. The backward kernel has tiles too, which are lowered as any are."""

from __future__ import annotations

import collections

from bytewarp.lowering.analysis.accesses import is_tile_operation
from bytewarp.lowering.gradients.activity import Activity, refusal
from bytewarp.lowering.gradients.canonical import canonicalise
from bytewarp.lowering.gradients.code import Code
from bytewarp.lowering.gradients.reverse import ReverseSweep
from bytewarp.lowering.gradients.structure import join_edges, normalise
from bytewarp.lowering.gradients.transform import Derivation
from bytewarp.lowering.passes import simplify
from bytewarp.lowering.passes.cursor import rewrite
from bytewarp.tiles import operations as tile_ops
from bytewarp.tiles.gradients.analysis import TileActivity, TileAddresses, TileShadows, view_of
from bytewarp.tiles.gradients.expansion import expand_rules
from bytewarp.tiles.gradients.sweep import Agreement, TileSweep
from bytewarp.tiles.gradients.values import Body, tile_type
from bytewarp.tiles.lower.aliases import resolve_views
from bytewarp.tiles.lower.graph import Graph
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import incoming_edges, reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Function, zero
from bytewarp.tracer.types import I64


class TileDerivation(Derivation):
    def run(self) -> None:
        machine = next(filter(is_tile_operation, self.module.kernel.operations())).attributes["machine"]
        super().run()
        expand_rules(self.module, machine)

    def _analyse(self) -> Activity:
        module, function = self.module, self.module.kernel
        for operation in function.operations():
            if operation.opcode is tile_ops.OWNERS:
                raise refusal(operation, "a tile that is owned by a warp or a warpgroup")
            if is_tile_operation(operation) and "geometry" in operation.attributes:
                raise refusal(operation, "an access to a swizzled Tile")
        simplify(module)
        resolve_views(module)
        _load_streams(function)
        canonicalise(module, self.aliases)
        _join_returns(function)
        normalise(function, joins_returns=True)
        graph = Graph(module)
        for token, (shape, element) in graph.types.items():
            token.type = tile_type(shape, element)
        for edge in (edge for block in function.blocks for edge in block.terminator.edges):
            pairs = zip(edge.arguments, edge.target.parameters, strict=True)
            edge.arguments = [it if it.type is to.type else zero(to.type) for it, to in pairs]
        values = {it for block in function.blocks for it in block.parameters}
        values.update(value for it in function.operations() for value in it.results)
        self._agreement = Agreement(values - graph.uniformity.divergent, set(graph.uniformity.parted))
        _reconverge(function, graph)
        return TileActivity(module, graph.regions, self.aliases, self.inputs, self.outputs)

    def _sweep(self, activity: Activity) -> ReverseSweep:
        assert isinstance(activity, TileActivity)
        addresses, agreed = TileAddresses(self.module, self.kind, self.roles), self._agreement.values
        shadows = TileShadows(self.module, activity, addresses, self.roles)
        agreed.update(twin for pointer, twin in shadows.twins.items() if pointer in agreed)
        for operation, region in activity.bodies.items():
            body = Body(region)
            operation.operands, operation.attributes = (
                operation.operands + body.captured,
                operation.attributes | {"body": body},
            )
        return TileSweep(activity, addresses, shadows, self.tapes, self._agreement)


def _load_streams(function: Function) -> None:
    """Make each step of a stream a load, which the reverse sweep can repeat in any order."""
    for at in rewrite(function):
        operation = at.operation
        if operation.opcode is tile_ops.STREAM:
            at.replace(zero(tile_ops.TOKEN))
        elif operation.opcode is tile_ops.FETCH:
            (pointer, extents, strides), (fill, _, step) = view_of(operation), operation.operands[-3:]
            axis = operation.attributes.pop("axis")
            start = at.emit(ops.MULTIPLY, step, Constant(I64, operation.attributes["shape"][axis]), exact=True)
            pointer = at.emit(ops.OFFSET, pointer, at.emit(ops.MULTIPLY, start, strides[axis], exact=True), scale=1)
            extents[axis] = at.emit(ops.SUBTRACT, extents[axis], start, exact=True)
            operation.opcode, operation.operands = tile_ops.LOAD, [pointer, *extents, *strides, fill]


def _join_returns(function: Function) -> None:
    """The whole block must turn round together."""
    end = Code(Block(), function.blocks[-1].terminator.location)
    for block in function.blocks:
        if block.terminator.opcode is ops.RETURN:
            Code(block, block.operations.pop().location).jump(end.block)
    end.append(ops.RETURN, [])
    function.blocks = reverse_postorder(function)


def _reconverge(function: Function, graph: Graph) -> None:
    """Let threads that have parted meet in a block of their own, so that they go back to it together."""
    for block, incoming in incoming_edges(function.blocks).items():
        groups = collections.defaultdict(list)
        for source, edge in incoming:
            groups[graph.last_convergent(source)].append(edge)
        for edges in groups.values() if len(groups) > 1 else ():
            if len(edges) > 1:
                join_edges(edges, block.terminator)
    function.blocks = reverse_postorder(function)
