"""Moves long rows that start anywhere in aligned *chunks* of 16 bytes, and shifts their elements into place."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping

from bytewarp.lowering.intrinsics.arguments import from_bits
from bytewarp.lowering.intrinsics.arithmetic.bits import funnel_shift_right
from bytewarp.lowering.requests import VECTOR_BYTES
from bytewarp.tiles import operations as tile_ops
from bytewarp.tiles.lower import memory
from bytewarp.tiles.lower.builder import Builder, Int, Share
from bytewarp.tiles.lower.graph import Graph
from bytewarp.tiles.lower.layouts import Layout, Shape, coalesced
from bytewarp.tiles.lower.memory import View
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value, zero
from bytewarp.tracer.types import BOOL, GLOBAL, I32, U32, U64

_WORDS = VECTOR_BYTES // U32.size
_MAX_STAGED_BYTES = 32 * 1024


def choose_rows(builder: Builder, graph: Graph, views: Mapping[Operation, View]) -> dict[Shape, Layout]:
    """Return the shapes that move in chunks, each with its layout. It pays for elements that are narrower than a word.

    A first or last chunk reaches beyond the view, so an array that the kernel writes is not read in this way.
    """
    groups: dict[Shape, dict[Operation, View]] = collections.defaultdict(dict)
    layouts = {}
    for operation, view in views.items():
        groups[view.shape][operation] = view
    for shape, group in groups.items():
        unaligned = {operation: view for operation, view in group.items() if view.alignment < VECTOR_BYTES}
        run = VECTOR_BYTES // min((view.type.size for view in unaligned.values()), default=VECTOR_BYTES)
        is_long = len(shape) == 1 and 2 * shape[0] > run * builder.threads
        if is_long and run > _WORDS and all(_can_move(graph, *pair) for pair in unaligned.items()):
            layouts[shape] = coalesced((shape[0] + -shape[0] % run,), builder.threads, 0, run)._replace(shape=shape)
    return layouts


def _can_move(graph: Graph, operation: Operation, view: View) -> bool:
    size = view.type.size
    if view.pointer.type is not GLOBAL or view.axis != 0 or view.type is BOOL or not size <= min(view.alignment, 4):
        return False
    return view.shape[0] * size <= _MAX_STAGED_BYTES and (
        operation.opcode in tile_ops.WRITES or graph.is_steady(view.pointer)
    )


def applies(view: View, layout: Layout) -> bool:
    """Say whether a view of a chosen shape is unaligned, and a thread holds whole chunks of the tile."""
    first = layout.axes[0][0]
    return view.alignment < VECTOR_BYTES and not first.step and first.size * view.type.size % VECTOR_BYTES == 0


def _misalignment(builder: Builder, pointer: Value) -> Value:
    return builder.compute(ops.AND, builder.cast(builder.cast(pointer, U64), I32), Constant(I32, VECTOR_BYTES - 1))


def _shifted(builder: Builder, words: list[Value], distance: Value, size: int) -> list[Value]:
    """Return the chunk that starts so many bytes into two."""
    for count in (2, 1):
        bit = builder.compute(ops.AND, distance, Constant(I32, count * U32.size))
        is_clear = builder.calculate(ops.EQUAL, bit, 0)
        words = list(map(functools.partial(builder.select, is_clear), words[: _WORDS + count], words[count:]))
    if size == U32.size:
        return words[:_WORDS]
    bits = builder.cast(builder.calculate(ops.MULTIPLY, distance, 8), U32)
    return [builder.emit(funnel_shift_right, [*words[at : at + 2], bits], [U32])[0] for at in range(_WORDS)]


def _chunks(builder: Builder, view: View, layout: Layout, extent: Int) -> dict[int, list[Value]]:
    """Return the words of each of a thread's runs, by its offset. Those beyond the extent are arbitrary."""
    calculate, size, (corner,) = builder.calculate, view.type.size, builder.corner(layout)
    distance, reach = _misalignment(builder, view.pointer), layout.reach(0)
    start = builder.advanced(builder.advanced(view.pointer, calculate(ops.SUBTRACT, 0, distance), 1), corner, size)
    end = calculate(ops.ADD, distance, calculate(ops.MULTIPLY, extent, size))
    end = builder.select(calculate(ops.LESS, 0, extent), end, Constant(I32, 0))
    left = calculate(ops.SUBTRACT, end, calculate(ops.MULTIPLY, corner, size))

    def load(at: int) -> list[Value]:
        pointer = builder.advanced(start, at, 1)
        is_inside = (isinstance(extent, int) and reach * size + at < extent * size) or calculate(ops.LESS, at, left)
        access = functools.partial(builder.emit, ops.LOAD, [pointer], [U32] * _WORDS, alignment=VECTOR_BYTES)
        return builder.branch(is_inside, access, lambda: [zero(U32)] * _WORDS)

    firsts = [offset * size for offset in layout.offsets_along(0) if offset * size % VECTOR_BYTES == 0]
    loaded = {at: load(at) for at in sorted({*firsts, *(at + VECTOR_BYTES for at in firsts)})}
    return {at // size: _shifted(builder, loaded[at] + loaded[at + VECTOR_BYTES], distance, size) for at in firsts}


def _unpacked(builder: Builder, view: View, layout: Layout, chunks: dict[int, list[Value]]) -> Share:
    type, values = view.type, dict[int, Value]()
    for first, words in chunks.items():
        groups = (
            builder.unpack_word(it, type) if type.size < U32.size else [from_bits(builder, it, type)] for it in words
        )
        values.update(enumerate((value for group in groups for value in group), first))
    return Share(layout, type, {at: values[at[0]] for at in layout.offsets()})


def read(builder: Builder, view: View, layout: Layout, fill: Value) -> Share:
    (extent,), is_whole = view.clipped(builder)
    share = _unpacked(builder, view, layout, _chunks(builder, view, layout, extent))
    is_inside = builder.bounds_test(layout, [extent])

    def filled() -> list[Value]:
        return [builder.select(is_inside(at), value, fill) for at, value in share.values.items()]

    # Few warps hold the row's end.
    values = builder.branch(is_whole is True or is_inside(max(share.values)), share.values.values, filled)
    return share._replace(values=dict(zip(share.values, values, strict=True)))


def write(builder: Builder, view: View, share: Share) -> None:
    """Pass the row through shared memory. The elements before its first chunk and after its last go one by one."""
    calculate, size, run = builder.calculate, view.type.size, VECTOR_BYTES // view.type.size
    layout = share.layout._replace(shape=(view.shape[0] + -view.shape[0] % run,))
    values = {at: share.values.get(at, zero(view.type)) for at in layout.offsets()}
    (staged,) = memory.stage(builder, [Share(layout, view.type, values)], [0])

    extent = calculate(ops.MAXIMUM, view.clipped(builder)[0][0], 0)
    gap = calculate(
        ops.REMAINDER, calculate(ops.SUBTRACT, VECTOR_BYTES, _misalignment(builder, view.pointer)), VECTOR_BYTES
    )
    head = calculate(ops.MINIMUM, calculate(ops.DIVIDE, gap, size), extent)
    body = calculate(ops.MULTIPLY, calculate(ops.DIVIDE, calculate(ops.SUBTRACT, extent, head), run), run)
    chunks = _chunks(builder, staged.moved(builder, 0, head), layout, body)
    (corner,), start = builder.corner(layout), builder.advanced(view.pointer, head, size)
    start, left = builder.advanced(start, corner, size), calculate(ops.SUBTRACT, body, corner)
    is_owner = builder.is_owner(layout)
    for first, words in chunks.items():
        operands = [builder.advanced(start, first, size), *words]
        store = functools.partial(builder.emit, ops.STORE, operands, alignment=VECTOR_BYTES)
        builder.branch(builder.all_of([is_owner, calculate(ops.LESS, first, left)]), store)

    place = builder.select(
        calculate(ops.LESS, builder.rank, head), builder.rank, calculate(ops.ADD, builder.rank, body)
    )

    def copy_one() -> None:
        value = builder.emit(ops.LOAD, [staged.address(builder, [place])], [view.type], alignment=size)
        builder.emit(ops.STORE, [view.address(builder, [place]), *value], alignment=size)

    builder.branch(calculate(ops.LESS, place, extent), copy_one)
