"""Fetches the tiles of a stream ahead, by `cp.async` into a ring of buffers in shared memory."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from bytewarp.lowering.analysis.written import written_parameters
from bytewarp.lowering.intrinsics.tensor import async_copy, tma
from bytewarp.lowering.requests import VECTOR_BYTES
from bytewarp.lowering.safety.uniformity import reachable
from bytewarp.tiles import operations as tile_ops
from bytewarp.tiles.lower import memory
from bytewarp.tiles.lower.builder import Builder, Int
from bytewarp.tiles.lower.graph import Graph
from bytewarp.tiles.lower.layouts import Shape, coalesced
from bytewarp.tiles.lower.memory import View
from bytewarp.tiles.lower.products import Method, Product
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Module, Operation, Value
from bytewarp.tracer.types import GLOBAL, I64, U32

_FIRST_SM = 80
_SCRATCH_RESERVE = 16 * 1024
_MAX_PENDING = 63


class Ring(NamedTuple):
    source: View
    axis: int
    buffer: View
    """The first of them."""
    stages: int
    pending: int
    """How many groups of copies a thread is sure to commit between starting a tile and waiting for it."""

    def open(self, builder: Builder) -> None:
        if builder.repeats:  # The last use of the ring may have left copies in flight.
            builder.emit(async_copy.wait, pending=0)
            builder.barrier()
        for step in range(self.stages - 1):
            self._start(builder, builder.integer(step, I64))

    def fetch(self, builder: Builder, step: Value) -> View:
        """Return the buffer of this step. The barrier also frees that of the last, which is then filled again."""
        waits = (functools.partial(builder.emit, async_copy.wait, pending=count) for count in (0, self.pending))
        builder.branch(builder.calculate(ops.EQUAL, step, 0), *waits)
        if self.buffer.geometry:
            builder.emit(tma.fence)
        builder.barrier()
        self._start(builder, builder.calculate(ops.ADD, step, self.stages - 1))
        return self._slot(builder, step)

    def _slot(self, builder: Builder, step: Value) -> View:
        stage = builder.integer(builder.calculate(ops.REMAINDER, builder.cast(step, U32), self.stages))
        return self.buffer._replace(pointer=builder.advanced(self.buffer.pointer, stage, self.buffer.size))

    def _start(self, builder: Builder, step: Value) -> None:
        start = builder.calculate(ops.MULTIPLY, step, self.source.shape[self.axis])
        exists = builder.calculate(ops.LESS, start, self.source.extents[self.axis])
        builder.branch(
            exists, lambda: _copy(builder, self.source.moved(builder, self.axis, start), self._slot(builder, step))
        )
        builder.emit(async_copy.commit)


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
            size = builder.integer(VECTOR_BYTES, U32)
            if bounds:
                left = calculate(ops.SUBTRACT, bounds[axis], calculate(ops.ADD, corner[axis], offset[axis]))
                size = builder.integer(
                    calculate(ops.MULTIPLY, calculate(ops.MINIMUM, left, width), source.type.size), U32
                )
                inside = is_inside(offset)
                size, out_of = (
                    builder.select(inside, size, Constant(U32, 0)),
                    builder.select(inside, out_of, source.pointer),
                )
            builder.emit(async_copy.start, [into, out_of, size], size=VECTOR_BYTES)

        pairs = zip(*(memory.runs(builder, view, layout, width) for view in (target, source)), strict=True)
        for (into, offsets), (out_of, _) in pairs:
            builder.branch(is_held(offsets[0]), functools.partial(copy, into, out_of, offsets[0]))

    whole, cut = functools.partial(copy_all, None), functools.partial(copy_all, extents)
    builder.branch(builder.is_owner(layout), lambda: builder.branch(is_whole, whole, cut))


def _operands_of(graph: Graph, products: Iterable[Operation]) -> set[Value]:
    """Return the tiles that these products multiply, as they are or transposed."""
    found = {operand for product in products for operand in product.operands[:2]}
    for operation in reversed(graph.operations):
        if (
            operation.opcode is tile_ops.TRANSPOSE
            and operation.attributes["axes"] == (1, 0)
            and operation.result in found
        ):
            found.add(operation.operands[0])
    return found


def _always_between(graph: Graph, other: Operation, fetch: Operation, opening: Operation) -> bool:
    """Say whether an operation runs between each two steps of a stream."""
    home, stops = graph.homes[fetch], (graph.homes[other], graph.homes[opening])
    return home is stops[0] or home not in reachable(home.successors, lambda block: block in stops)


def plan_rings(
    builder: Builder,
    module: Module,
    graph: Graph,
    views: Mapping[Operation, View],
    products: Mapping[Operation, Product],
) -> dict[Operation, Ring]:
    """Return the ring of each stream that gets one, by the operation that opens it and the one that fetches."""
    written = [module.kernel.parameters[position] for position in written_parameters(module)]
    operands, openings = _operands_of(graph, products), {}
    for fetch in (it for it in graph.operations if it.opcode is tile_ops.FETCH and it.result in operands):
        fill, token, _ = fetch.operands[-3:]
        opening, view = graph.definitions.get(token), views[fetch]
        # With a second place that fetches, a tile could outlive its buffer.
        if opening is None or graph.uses[token] > 1 or opening.attributes["stages"] == 1:
            continue
        is_plain = isinstance(fill, Constant) and repr(fill.value) in ("0", "0.0") and view.pointer.type is GLOBAL
        is_steady = not any(graph.may_alias(view.pointer, pointer) for pointer in written)
        if is_plain and is_steady and view.vector * view.type.size == VECTOR_BYTES:
            openings[fetch] = opening

    swizzled = _operands_of(graph, (it for it, plan in products.items() if plan.method is Method.WGMMA))
    buffers = {}
    for fetch in openings:
        make, view = View.swizzled_buffer if fetch.result in swizzled else View.buffer, views[fetch]
        buffers[fetch] = make(view.shape, view.type, view.axis or 0)
    size, room = sum(buffer.size for buffer in buffers.values()), builder.scratch_room
    # A third stage is worth less than a second block on the multiprocessor.
    default = 3 if 6 * size <= room else 2 if 2 * size + _SCRATCH_RESERVE <= room else None
    depths = {fetch: depth for fetch, it in openings.items() if (depth := it.attributes["stages"] or default)}
    rings = {}
    for fetch, stages in depths.items() if builder.architecture.sm >= _FIRST_SM else ():
        opening, buffer = openings[fetch], buffers[fetch]
        builder.location = opening.location
        what = f"{stages} stages of {buffer.type.dtype} {buffer.shape}"
        pointer = builder.shared(stages * buffer.size, what, buffer.base_alignment)
        commits = sum(_always_between(graph, other, fetch, opening) for other in depths)
        pending = min((stages - 1) * commits - 1, _MAX_PENDING)
        ring = Ring(views[opening], opening.attributes["axis"], buffer._replace(pointer=pointer), stages, pending)
        rings[opening] = rings[fetch] = ring
    return rings
