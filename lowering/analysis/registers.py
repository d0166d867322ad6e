"""Refuses a kernel whose warpgroups claim registers that the block does not have, since it would hang on a GPU.

Each warp is followed through the kernel with its own position as a constant, to find the releases and claims that it
can reach. Where a branch depends on data, the way that needs the fewest registers counts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsics.collectives.lanes import shuffle
from bytewarp.lowering.intrinsics.tensor.warpgroup import THREADS, claim_registers, release_registers
from bytewarp.lowering.options import CompileOptions
from bytewarp.lowering.passes.folding import FOLDS
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import incoming_edges, reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Operation, Value

_WARP = 32
_QUADRANTS = 4
_REGISTERS_PER_LANE = 512
"""In each quadrant of a multiprocessor, to be shared by its warps."""
_GRANULE = 8
_TRADES = (release_registers, claim_registers)

_Trades = frozenset[Operation | None]
"""The releases and claims that a warp may have made last. None stands for its launch."""


def check_register_claims(kernel: Function, options: CompileOptions) -> None:
    shape = options.block or (options.max_threads or 1024, 1, 1)
    warps = -(-math.prod(shape) // _WARP)
    if options.max_registers:
        limit = options.max_registers + -options.max_registers % _GRANULE
    elif options.min_blocks:
        limit = _REGISTERS_PER_LANE // -(-warps * options.min_blocks // _QUADRANTS) // _GRANULE * _GRANULE
    else:
        return  # The assembler ignores the trades, and warns of that.
    trades = [it for it in kernel.operations() if it.opcode in _TRADES]
    if not trades or not (options.block or options.max_threads):
        return
    at_launch = min(limit, max(it.attributes["count"] for it in trades))

    def count(trade: Operation | None) -> int:
        return at_launch if trade is None else int(trade.attributes["count"])

    blocks = _leading_to_trades(kernel)
    walks = [_Walk(blocks, shape, warp * _WARP) for warp in range(warps)]
    for warp, walk in enumerate(walks):
        first = walks[warp - warp % (THREADS // _WARP)]
        for trade in trades:
            if (trade in walk.before) != (trade in first.before):
                cause = "only some warps of a warpgroup come here, and all four must trade registers together"
                raise CompileError(cause, "branch on warpgroup.index()", trade.location)
            sign, held = 1 if trade.opcode is claim_registers else -1, sorted(map(count, walk.before.get(trade, ())))
            if held and all(sign * (count(trade) - it) < 0 for it in held):
                change = "claim cannot lower" if sign > 0 else "release cannot raise"
                cause = f"a {change} a thread's registers, and this one goes from {held[0]} to {count(trade)}"
                raise CompileError(cause, "", trade.location)

    ends = [min([it for it in trades if it in walk.last], key=count, default=None) for walk in walks]
    if (needed := sum(map(count, ends))) > at_launch * warps:
        counts = ", ".join(str(count(it)) for it in ends[:: THREADS // _WARP])
        cause = (
            f"the warpgroups take {counts} registers for each thread, or {needed * _WARP} in all, and the block has "
            f"{at_launch * warps * _WARP}: {at_launch} for each of {warps * _WARP} threads"
        )
        claim = cast(Operation, max(ends, key=count))
        raise CompileError(cause, "release more registers, or claim fewer", claim.location)


def _leading_to_trades(kernel: Function) -> list[Block]:
    blocks = reverse_postorder(kernel)
    incoming = incoming_edges(blocks)
    reached = [block for block in blocks if any(it.opcode in _TRADES for it in block.operations)]
    seen = set(reached)
    for block in reached:
        sources = {source for source, _ in incoming[block]} - seen
        seen |= sources
        reached += sources
    return [block for block in blocks if block in seen]


class _Walk:
    """Conditional constant propagation for the first thread of one warp."""

    def __init__(self, blocks: list[Block], shape: Sequence[int], rank: int) -> None:
        position = rank % shape[0], rank // shape[0] % shape[1], rank // (shape[0] * shape[1])
        self._positions = {"thread_idx": position, "block_dim": shape}
        self._values: dict[Value, Any] = {}
        """None for what is not constant."""
        self._entries: dict[Block, _Trades] = {blocks[0]: frozenset([None])}
        self._stale, self._blocks = {blocks[0]}, set(blocks)
        self.before: dict[Operation, _Trades] = {}
        """For each trade that the warp can reach."""
        self.last: _Trades = frozenset()
        while self._stale:
            for block in blocks:
                if block in self._stale:
                    self._stale.remove(block)
                    self._visit(block)

    def _value(self, value: Value) -> Any:
        return value.value if isinstance(value, Constant) else self._values.get(value)

    def _merge(self, value: Value, number: Any) -> None:
        if self._values.setdefault(value, number) not in (None, number):
            self._values[value] = None
            self._stale |= self._entries.keys()

    def _visit(self, block: Block) -> None:
        trades = self._entries[block]
        for operation in block.operations:
            if operation.opcode in _TRADES:
                self.before[operation], trades = trades, frozenset([operation])
            elif len(operation.results) == 1 and not operation.result.type.is_float:
                self._merge(operation.result, self._evaluate(operation))
        edges = block.terminator.edges
        if block.terminator.opcode is ops.BRANCH and (taken := self._value(block.terminator.operands[0])) is not None:
            edges = edges[:1] if taken else edges[1:]
        if not edges or any(edge.target not in self._blocks for edge in edges):
            self.last |= trades
        for edge in edges:
            if edge.target in self._blocks:
                self._follow(edge, trades)

    def _follow(self, edge: Edge, trades: _Trades) -> None:
        for parameter, argument in zip(edge.target.parameters, edge.arguments, strict=True):
            self._merge(parameter, None if argument.type.is_float else self._value(argument))
        if not trades <= (known := self._entries.get(edge.target, frozenset())):
            self._entries[edge.target] = known | trades
            self._stale.add(edge.target)

    def _evaluate(self, operation: Operation) -> Any:
        opcode, numbers = operation.opcode, [self._value(it) for it in operation.operands]
        if opcode.name in self._positions:
            return self._positions[opcode.name][operation.attributes["axis"]]
        if None in numbers:
            return None
        if opcode is shuffle:
            return numbers[0] if numbers[1] == 0 else None
        if opcode in (ops.DIVIDE, ops.REMAINDER):
            return (
                divmod(numbers[0], numbers[1])[opcode is ops.REMAINDER] if numbers[0] >= 0 and numbers[1] > 0 else None
            )
        if opcode not in FOLDS:
            return None
        constants: list[Value] = [
            Constant(it.type, number) for it, number in zip(operation.operands, numbers, strict=True)
        ]
        # A fold needs its cursor only for operands that are not constant.
        result = FOLDS[opcode](cast(Any, None), Operation(opcode, constants, operation.results))
        return None if result is None else self._value(result)
