"""The tensor memory accelerator: one thread has it copy a box of a `TensorMap` to or from a `Tile`."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Effect, Expansion, Needs, intrinsic
from bytewarp.lowering.intrinsics import emulation as cpu
from bytewarp.lowering.intrinsics.arguments import choice, is_none
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.intrinsics.tensor import arguments, barriers, descriptors, tiles
from bytewarp.lowering.intrinsics.tensor.arguments import NOTHING, SYNCHRONISES, calculate
from bytewarp.lowering.intrinsics.tensor.state import check_states
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.types import BF16, F16, F32, I32, I64, U16, U32, U64
from bytewarp.tracer.values.abstract import Abstract, Struct, number_type

__all__ = ["load", "store", "reduce", "commit", "wait", "fence", "prefetch"]

_HOPPER = Needs(sm=90, ptx=80)
_MULTICAST = Needs(ptx=80, only=(90, 100, 103, 110, 120, 121))
"""Multicast is fast only in code for one architecture."""
_MOST_AXES = 5
_FORMAT_WORD = 1 + 2 * _MOST_AXES
MAX_BLOCKS = 16
_CACHES = (None, "evict_first", "evict_last")
_ORDERED, _BITS = (I32, U32, I64, U64, F16, BF16), (I32, U32, I64, U64)
_REDUCTIONS = {
    "add": (atomic.add, (I32, U32, U64, F16, BF16, F32)),
    "min": (atomic.min, _ORDERED),
    "max": (atomic.max, _ORDERED),
    "and": (atomic.and_, _BITS),
    "or": (atomic.or_, _BITS),
    "xor": (atomic.xor, _BITS),
    "inc": (atomic.inc, (U32,)),
    "dec": (atomic.dec, (U32,)),
}


def encode_for_cpu(
    address: int, shape: Sequence[int], strides: Sequence[int], size: int, panel: Sequence[int], swizzle: int
) -> bytes:
    """Return the CPU's form of a tensor map: the address, the extent and stride of each axis, and its format."""
    words = [address, *(number for axis in zip(shape, strides, strict=True) for number in axis)]
    words += [0] * (_FORMAT_WORD - len(words)) + [_format(panel, swizzle or tiles.CHUNK, strides[-1])]
    return struct.pack(f"{len(words)}q", *words).ljust(size, b"\0")


def _format(panel: Sequence[int], swizzle: int, element_size: int) -> int:
    """Pack what the hardware takes from the tensor map, and the emulation from the operation, so that they compare."""
    return int.from_bytes(bytes([element_size, swizzle, *((side - 1) % 256 for side in panel)]), "big")


def _read_map(context: Context, tensor_map: Abstract) -> dict[str, Abstract]:
    content = context.content(tensor_map)
    if not (
        isinstance(content, Struct) and {"descriptor", "shape", "box", "swizzle", "dtype"} <= content.fields.keys()
    ):
        raise CompileError(
            f"TMA needs a tensor map, not {context.describe(tensor_map)}",
            "pass bw.TensorMap(array, box, swizzle) as an argument of the kernel",
        )
    return content.fields


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [extent for extent in shape if extent > 1]


def _match(geometry: tiles.Geometry, box: tuple[int, ...], dtype: np.dtype[Any], swizzle: int | None) -> None:
    """Refuse a tile that is not laid out as the copy engine would lay out the box."""
    if geometry.type.dtype != dtype:
        raise CompileError(f"a copy cannot convert between a tensor map of {dtype} and {geometry}")
    if geometry.swizzle != swizzle:
        raise CompileError(f"the tile's swizzle, {geometry.swizzle}, must be the tensor map's, {swizzle}")
    if geometry.transposed:
        raise CompileError("a copy cannot transpose", "copy the tile itself, and use its .T afterwards")
    if _squeezed(geometry.shape) != _squeezed(box):
        raise CompileError(f"the tile's shape, {geometry.shape}, must be the tensor map's box, {box}")
    run = swizzle or geometry.row_bytes
    dense = [math.prod(geometry.shape[axis + 1 : -1]) * run for axis in range(len(geometry.shape) - 1)]
    gaps = any(n > 1 and a != b for n, a, b in zip(geometry.shape, geometry.strides, dense, strict=False))
    if gaps or geometry.first_column:
        raise CompileError(f"the rows of {geometry} must follow one another without gaps", "copy a whole tile")
    if math.gcd(geometry.alignment, geometry.panel_stride) % tiles.LINE:
        raise CompileError(
            f"a tile must start at a multiple of {tiles.LINE} bytes, and this one may not",
            f"make each tile of a stack a multiple of {tiles.LINE} bytes",
        )


def _panels(
    context: Context, tile: Abstract, tensor_map: Abstract, corner: Abstract, storing: bool
) -> Iterator[tuple[list[Value], dict[str, Any]]]:
    """Yield the operands and attributes of each instruction: the hardware copies one panel at a time."""
    fields, view = _read_map(context, tensor_map), tiles.View.of(context, tile, "the tile")
    box, swizzle = (context.static(fields[name], f"the tensor map's {name}") for name in ("box", "swizzle"))
    geometry = view.geometry
    _match(geometry, box, context.dtype(fields["dtype"]), swizzle)
    given = arguments.several(context, corner)
    if len(given) != len(box):
        raise CompileError(f"the tensor map has {len(box)} axes, and the corner {len(given)}")
    coordinates = [
        context.cast(arguments.in_range(context, item, 0 if storing else I32.minimum, I32.maximum, "a coordinate"), I32)
        for item in given
    ]
    run = tiles.CHUNK // geometry.type.size
    rule = f"a box must start at a multiple of {tiles.CHUNK} bytes, or {run} elements, in its rows, not at {{}}"
    arguments.require_multiple(context, coordinates[-1], run, rule)
    if storing:  # The hardware clips a row only to the next multiple of 16 bytes.
        rule = f"the rows of an array that TMA writes must be a multiple of {run} elements long, not {{}}"
        arguments.require_multiple(context, context.index(context.unpack(fields["shape"])[-1]), run, rule)
    width = swizzle // geometry.type.size if swizzle else box[-1]
    attributes = {"box": (*box[:-1], width), "swizzle": swizzle or tiles.CHUNK, "element": geometry.type.name}
    for panel in range(box[-1] // width):
        pointer = arguments.advance(context, view.pointer, panel, geometry.panel_stride)
        column = calculate(context, ops.ADD, coordinates[-1], panel * width)
        yield [pointer, arguments.ssa_of(fields["descriptor"]), *coordinates[:-1], column], attributes


def _copy(emitter: Any, operation: Operation, name: str, rest: str, coordinates: Sequence[Any], **inputs: Any) -> None:
    text = f"{name} {rest};"
    if cache := operation.attributes["cache"]:
        policy = f".reg .b64 policy; createpolicy.fractional.L2::{cache}.b64 policy, 1.0;"
        text = f"{{ {policy} {name}.L2::cache_hint {rest}, policy; }}"
    emitter.asm(text, corner=coordinates[::-1], **inputs)


def _each_element(
    visit: Callable[..., Any], tile: Any, descriptor: Any, corner: Any, format: int, box: Any, swizzle: int, dtype: Any
) -> None:
    """Call `visit` with each element's shared address, its place in the array, and whether it lies inside that."""
    words = cpu.view(descriptor, _FORMAT_WORD + 1, np.int64)
    assert words[_FORMAT_WORD] == format, "the copy's box, swizzle and element size must be its tensor map's"
    assert cpu.shared_address(tile) % tiles.LINE == 0, "the tile of a copy must start at a multiple of 128 bytes"
    assert corner[-1] * dtype.itemsize % tiles.CHUNK == 0, "a box must start at a multiple of 16 bytes in its rows"
    for number in range(math.prod(box)):
        rest, address, inside = number, int(words[0]), True
        for axis in unroll(len(box) - 1, -1, -1):
            rest, position = divmod(rest, box[axis])
            position += int(corner[axis])
            inside = inside and 0 <= position < words[1 + 2 * axis]
            address += position * int(words[2 + 2 * axis])
        own = descriptors.swizzled(int(cpu.shared_address(tile)) + number * dtype.itemsize, swizzle)
        visit(np.uint32(own), cpu.view(np.int64(address), 1, dtype), inside)


def _load_into(block: Any, barrier: Any, *copy: Any) -> None:
    box, _, dtype = copy[-3:]

    def visit(own: Any, element: Any, inside: bool) -> None:
        cpu.view(cpu.shared_pointer(cpu.peer(own, block)), 1, dtype)[0] = element[0] if inside else dtype.type(0)

    _each_element(visit, *copy)
    barriers.account(cpu.peer(barrier, block), 0, -math.prod(box) * dtype.itemsize)


def _load_on_cpu(copy: Any, barrier: Any, mask: Any, multicast: bool) -> None:
    blocks = int(mask) if multicast else 1 << cpu.cluster_rank()
    for block in range(MAX_BLOCKS):
        if blocks >> block & 1:
            barriers.require_rank(block)
            _load_into(block, barrier, *copy)


def _copy_arguments(operation: Operation, operands: list[Abstract]) -> list[Any]:
    box, dtype = operation.attributes["box"], types.named(operation.attributes["element"]).dtype
    corner, swizzle = tuple(operands[2 : 2 + len(box)]), operation.attributes["swizzle"]
    return [*operands[:2], corner, _format(box, swizzle, dtype.itemsize), box, swizzle, dtype]


def _load_arguments(operation: Operation, operands: list[Abstract]) -> list[Any]:
    return [tuple(_copy_arguments(operation, operands)), *operands[-2:], operation.attributes["multicast"]]


def _mask(context: Context, blocks: Abstract) -> Value:
    if is_none(blocks):
        return Constant(U16, 0)
    if number_type(blocks) is not None:
        raise CompileError("`blocks` lists ranks, and is no mask", "write blocks=(0, 1) or blocks=range(2)")
    mask: Value = Constant(U32, 0)
    for item in context.unpack(blocks):
        rank = arguments.in_range(context, item, 0, MAX_BLOCKS - 1, "a block's rank")
        mask = calculate(context, ops.OR, mask, calculate(context, ops.SHIFT_LEFT, Constant(U32, 1), rank))
    return context.cast(mask, U16)


@intrinsic(
    name="tma_load",
    effects=SYNCHRONISES,
    needs=lambda operation: _MULTICAST if operation.attributes["multicast"] else _HOPPER,
    writes=(0,),
    validate=check_states,
    cpu=Expansion(_load_on_cpu, _load_arguments),
)
def load(
    context: Context,
    tile: Abstract,
    tensor_map: Abstract,
    corner: Abstract,
    barrier: Abstract,
    *,
    blocks: Any = None,
    cache: Any = None,
) -> None:
    """Start to copy the box at `corner` into a tile. Elements outside the array are zeros.

    The mbarrier is credited with `tile.nbytes`. With `blocks`, a sequence of ranks, the box goes to the same tile and
    barrier in each of those blocks of the cluster. `cache` is "evict_first" or "evict_last".
    """
    rest = [barriers.barrier_pointer(context, barrier), _mask(context, blocks)]
    options = {"multicast": not is_none(blocks), "cache": choice(context, cache, "cache", _CACHES)}
    for operands, attributes in _panels(context, tile, tensor_map, corner, storing=False):
        context.emit(load, operands + rest, **attributes, **options)


@load.nvptx
def _load(emitter: Any, operation: Operation, tile: Any, descriptor: Any, *rest: Any) -> None:
    *corner, barrier, mask = rest
    multicast = operation.attributes["multicast"]
    name = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    name += ".multicast::cluster" * multicast
    text = "[$tile], [$map, $corner], [$barrier]" + ", $mask" * multicast
    _copy(emitter, operation, name, text, corner, tile=tile, map=descriptor, barrier=barrier, mask=mask)


def _store_on_cpu(combine: Any, *copy: Any) -> None:
    _, descriptor, corner, *_, dtype = copy
    row = cpu.view(descriptor, _FORMAT_WORD, np.int64)[2 * len(corner) - 1] * dtype.itemsize
    assert row % tiles.CHUNK == 0, "the rows of an array that TMA writes must be a multiple of 16 bytes long"
    for coordinate in corner:
        assert coordinate >= 0, "the corner of a box that TMA writes must not be negative"

    def visit(own: Any, element: Any, inside: bool) -> None:
        value = cpu.view(cpu.shared_pointer(own), 1, dtype)[0]
        if inside and combine is None:
            element[0] = value
        elif inside and combine is not None:
            combine(element, 0, value)

    _each_element(visit, *copy)


def _store_arguments(operation: Operation, operands: list[Abstract]) -> list[Any]:
    name = operation.attributes.get("operation")
    return [name and _REDUCTIONS[name][0], *_copy_arguments(operation, operands)]


def _store(emitter: Any, operation: Operation, tile: Any, descriptor: Any, *corner: Any) -> None:
    combine = operation.attributes.get("operation")
    name = f"cp{'.reduce' if combine else ''}.async.bulk.tensor.{len(corner)}d.global.shared::cta"
    name += f".{combine}.bulk_group" if combine else ".bulk_group"
    _copy(emitter, operation, name, "[$map, $corner], [$tile]", corner, tile=tile, map=descriptor)


_STORES: Any = {
    "effects": SYNCHRONISES,
    "needs": _HOPPER,
    "writes": (1,),
    "nvptx": _store,
    "cpu": Expansion(_store_on_cpu, _store_arguments),
}


@intrinsic(name="tma_store", **_STORES)
def store(context: Context, tensor_map: Abstract, corner: Abstract, tile: Abstract, *, cache: Any = None) -> None:
    """Start to copy a tile to the box at `corner`. Elements outside the array are dropped.

    Each thread that wrote the tile must have called `fence`, before a barrier. `commit` and `wait` follow.
    """
    for operands, attributes in _panels(context, tile, tensor_map, corner, storing=True):
        context.emit(store, operands, **attributes, cache=choice(context, cache, "cache", _CACHES))


@intrinsic(name="tma_reduce", **_STORES)
def reduce(context: Context, tensor_map: Abstract, corner: Abstract, tile: Abstract, operation: Any = "add") -> None:
    """Like `store`, but combine each element atomically: "add", "min", "max", "and", "or", "xor", "inc" or "dec"."""
    name = choice(context, operation, "the operation", _REDUCTIONS)
    for operands, attributes in _panels(context, tile, tensor_map, corner, storing=True):
        if (type := types.named(attributes["element"])) not in _REDUCTIONS[name][1]:
            known = ", ".join(known.dtype_name for known in _REDUCTIONS[name][1])
            raise CompileError(f"TMA can reduce with {name!r} only {known}, not {type.dtype_name}")
        context.emit(reduce, operands, **attributes, cache=None, operation=name)


@intrinsic(name="tma_commit", effects=SYNCHRONISES, needs=_HOPPER, nvptx="cp.async.bulk.commit_group;", cpu=NOTHING)
def commit(context: Context) -> None:
    """Make a group of the stores that this thread has started since the last one."""
    context.emit(commit)


@intrinsic(
    name="tma_wait",
    effects=SYNCHRONISES,
    needs=_HOPPER,
    nvptx="cp.async.bulk.wait_group${until} $pending;",
    cpu=NOTHING,
)
def wait(context: Context, pending: Any = 0, *, until: Any = "written") -> None:
    """Wait until all of this thread's groups but the latest `pending` are "written", or their tiles are "read"."""
    only_read = choice(context, until, "until", ("written", "read")) == "read"
    context.emit(wait, pending=choice(context, pending, "pending", range(64)), until=".read" * only_read)


@intrinsic(name="tma_fence", effects=SYNCHRONISES, needs=_HOPPER, nvptx="fence.proxy.async.shared::cta;", cpu=NOTHING)
def fence(context: Context) -> None:
    """Order this thread's accesses to shared memory before those of the copy engine and the tensor cores."""
    context.emit(fence)


@intrinsic(name="tma_prefetch", effects=Effect.ORDER, needs=_HOPPER, nvptx="prefetch.tensormap [$0];", cpu=NOTHING)
def prefetch(context: Context, tensor_map: Abstract) -> None:
    """Fetch a tensor map's descriptor, so that the first copy does not wait for it."""
    context.emit(prefetch, [arguments.ssa_of(_read_map(context, tensor_map)["descriptor"])])
