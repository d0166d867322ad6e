"""Gradients that many threads add to one element: summed in registers, warps and blocks before an atomic add."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bytewarp.lowering.gradients.code import Code, Variable, device_operation
from bytewarp.lowering.gradients.rules import gradient_type
from bytewarp.lowering.intrinsic import Expansion, Intrinsic
from bytewarp.lowering.intrinsics.arguments import ALL_LANES
from bytewarp.lowering.intrinsics.collectives import warp
from bytewarp.lowering.intrinsics.collectives.barriers import sync_count
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.intrinsics.memory.spaces import shared
from bytewarp.lowering.intrinsics.position import block_size, thread_rank
from bytewarp.lowering.operations import POSITIONS
from bytewarp.lowering.passes.cursor import rewrite
from bytewarp.lowering.requests import request_coarsening
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Function, Module, Opcode, Operation, Value
from bytewarp.tracer.types import I32, I64, U64, Type
from bytewarp.tracer.values.abstract import Abstract, Array

RELAXED: dict[str, Any] = {"order": "relaxed", "scope": "device", "steady": False}
ACCUMULATE = Opcode(
    "accumulate", Effect.ORDER, doc="Adds the operand to the variable `total`, which outlives the sweeps."
)
BLOCKS_TOGETHER, MIN_THREADS = 8, 1 << 20
"""In a launch of so many threads, a block does the work of several, and adds their totals once."""
MAX_TOTALS = 32
"""Each takes a register throughout the kernel, and a column of shared memory."""
_AT_ONCE, _WARP = 4, 32


def accumulator(type: Type) -> Variable:
    """Return a variable for the sum of gradients of a float type. Adding to its -0.0 folds away."""
    return Variable(gradient_type(type), Constant(gradient_type(type), -0.0))


def _add_each(cells: Any, address: Any, values: Any, offsets: Any) -> None:
    """The gradient of a load that never ran is zero, and its address may be anything."""
    for value, offset in zip(values, offsets, strict=True):
        if value != 0:
            atomic.add(cells, offset, value)


def _halve(low: Any, high: Any, step: int) -> Any:
    """Sum two numbers over pairs of lanes with one shuffle. The lower lane gets one sum, and the upper the other."""
    is_upper = warp.lane() & step != 0
    return (high if is_upper else low) + warp.shuffle_xor(low if is_upper else high, step)


def sum_each(values: Any) -> Any:
    """Sum up to 32 values over a whole warp, with about one shuffle for each. Lane `n` gets the sum of `values[n]`."""
    for step in warp.STEPS:
        values = [
            _halve(values[at], values[at + 1], step)
            if at + 1 < len(values)
            else values[at] + warp.shuffle_xor(values[at], step)
            for at in unroll(0, len(values), 2)
        ]
    return values[0]


def _add_in_warp(cells: Any, address: Any, values: Any, offsets: Any) -> None:
    """Add a few values with one instruction for the warp, if all its lanes are here with one address."""
    if warp.active_mask() != ALL_LANES:
        return _add_each(cells, address, values, offsets)
    lane, first, total = warp.lane(), warp.shuffle(address, 0), sum_each(values)
    if not warp.all(first == address):  # Asking only now lets the shuffles overlap.
        _add_each(cells, address, values, offsets)
    elif lane < len(values) and total != 0:
        atomic.add(cells, offsets[lane], total)


def _add_in_block(cells: Any, address: Any, values: Any, offsets: Any) -> None:
    """The block has whole warps. If a thread has failed, or has run out of tape, the totals are of no use."""
    parts, rank = shared((len(values), _WARP), cells.dtype), thread_rank()
    for at in unroll(len(values)):
        total = values[at]
        for step in warp.STEPS:
            total += warp.shuffle_xor(total, step)
        if rank % _WARP == 0:
            parts[at, rank // _WARP] = total
    if sync_count(True) == block_size() and rank < len(values):
        total = parts[rank, 0]
        for other in range(1, block_size() // _WARP):
            total += parts[rank, other]
        _add_each(cells, address, (total,), (offsets[rank],))


def _as_cells(operation: Operation, operands: list[Abstract]) -> list[Any]:
    cells = Array.contiguous(operation.operands[0], [I32.maximum], operation.operands[2].type.dtype)
    return [cells, operands[1], tuple(operands[2:]), operation.attributes["offsets"]]


def _declare(on_gpu: Callable[..., None], on_cpu: Callable[..., None] = _add_each) -> Intrinsic:
    """On the CPU, a collective would cost more than it saves."""
    nvptx, cpu = Expansion(on_gpu, _as_cells), Expansion(on_cpu, _as_cells)
    effects = Effect.READ | Effect.WRITE | Effect.ORDER
    return device_operation(on_gpu, effects=effects, writes=[0], traits={"atomic"}, nvptx=nvptx, cpu=cpu)


ADD_IN_WARP, ADD_IN_BLOCK = _declare(_add_in_warp), _declare(_add_in_block)


def add_in_warp(code: Code, pointer: Value, terms: Sequence[tuple[int, Value]]) -> None:
    """Add values of one type at offsets from a pointer that the lanes are likely to share."""
    for start in range(0, len(terms), _AT_ONCE):
        _append(code, ADD_IN_WARP, pointer, terms[start : start + _AT_ONCE])


def _append(code: Code, opcode: Intrinsic, pointer: Value, terms: Sequence[tuple[int, Value]]) -> None:
    offsets, values = zip(*terms, strict=True)
    pointer = code.offset(pointer, min(offsets), values[0].type.size)
    distances = tuple(it - min(offsets) for it in offsets)
    code.append(opcode, [pointer, code.convert(pointer, U64), *values], offsets=distances, **RELAXED)


class Total(NamedTuple):
    """Gradients at an address that is the same throughout the launch, by their offsets in elements from there."""

    address: Callable[[Code], Value]
    sums: dict[int, Variable]

    def add(self, code: Code, in_block: bool) -> None:
        """With `in_block`, the block has whole warps, and all its threads come here past the same barriers."""
        terms = [(offset, code.get(total)) for offset, total in self.sums.items()]
        if in_block and len(terms) <= MAX_TOTALS:
            _append(code, ADD_IN_BLOCK, self.address(code), terms)
        else:
            add_in_warp(code, self.address(code), terms)


def resolve_accumulations(function: Function) -> None:
    for block in function.blocks:
        operations, block.operations = block.operations, []
        for operation in operations:
            if operation.opcode is ACCUMULATE:
                code, total = Code(block, operation.location), operation.attributes["total"]
                code.set(total, code.add(code.get(total), operation.operands[0]))
            else:
                block.operations.append(operation)


def repeat_for_blocks(module: Module, end: Code, block_size: int) -> None:
    """Make each block do the work of several along x, in turn, before it goes on at `end`."""
    function = module.kernel
    blocks, number = request_coarsening(module, 0, BLOCKS_TOGETHER, MIN_THREADS), Value(I64)
    body, size = function.blocks[0], Constant(I64, block_size)
    for at in rewrite(function):
        operation, name = at.operation, at.operation.opcode.name
        if name in POSITIONS - {"thread_idx", "block_dim"} and operation.attributes["axis"] == 0:
            value = number if name in ("block_idx", "global_id") else blocks
            if name.startswith("global"):
                value = at.emit(ops.MULTIPLY, value, size, exact=True)
            if name == "global_id":
                thread = at.emit(Opcode.registry["thread_idx"], type=I32, axis=0)
                value = at.emit(ops.ADD, value, at.emit(ops.CONVERT, thread, type=I64), exact=True)
            at.replace(at.emit(ops.CONVERT, value, type=operation.result.type))
    start, header = Code(Block(body.parameters), end.location), Code(Block([number]), end.location)
    first, step = (start.emit(Opcode.registry[it], type=I32, axis=0) for it in ("block_idx", "grid_dim"))
    first, step, body.parameters = start.convert(first, I64), start.convert(step, I64), []
    start.jump(header.block, first)
    end.block.operations.pop()
    end.jump(header.block, end.emit(ops.ADD, number, step, exact=True))
    end.block = Block([], [Operation(ops.RETURN, [], [], {}, end.location)])
    header.branch(header.emit(ops.LESS, number, blocks), body, end.block)
    function.blocks = [start.block, header.block, *function.blocks, end.block]
