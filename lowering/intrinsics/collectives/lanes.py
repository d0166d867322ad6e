"""The instructions by which the lanes of a warp exchange values. Each one's last operand is its mask."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.architecture import Architecture
from bytewarp.lowering.backends.cpu.records import ThreadField
from bytewarp.lowering.intrinsic import Effect, Expansion, Intrinsic, Needs, intrinsic
from bytewarp.lowering.intrinsics import emulation as cpu
from bytewarp.lowering.intrinsics.arguments import (
    ALL_LANES,
    Bool,
    Int,
    choice,
    example,
    from_bits,
    to_bits,
    weak_int,
    word,
)
from bytewarp.lowering.llvm.builder import Operand, i32
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.types import BOOL, I32, U32, U64
from bytewarp.tracer.values.abstract import Abstract, Scalar

WIDTHS = (1, 2, 4, 8, 16, 32)
_COLLECTIVE: dict[str, Any] = {"effects": Effect.ORDER, "convergent": True, "traits": {"warp"}}


def _mask(context: Context, mask: Abstract) -> Value:
    lanes = word(context, mask, "the mask")
    if isinstance(lanes, Constant):
        if not lanes.value:
            raise CompileError("a mask must hold the lane that uses it, and this one is empty")
        if lanes.value == ALL_LANES:
            return lanes
    own = context.call(_holds_own_lane, [Scalar(lanes)])
    message = "a mask must hold the lane that uses it, and {:#010x} does not"
    context.check(context.truth(own), ValueError, message, lanes, kind="index")
    return lanes


def _holds_own_lane(mask: Any) -> Any:
    return mask >> np.uint32(lane()) & 1


@intrinsic(
    name="warp_lane",
    bounds=(0, 31),
    nvptx=lambda emitter, _: emitter.special_register("laneid"),
    cpu=Expansion(cpu.lane),
)
def lane(context: Context) -> Int:
    """Return the thread's place in its warp, from 0 to 31."""
    return weak_int(context, context.emit(lane, [], [I32])[0])


lane.example = example(lambda _: lane())


def _shuffle(name: str, mode: str, source_of: Callable[[int, int, int], int], doc: str) -> Intrinsic:
    def move(context: Context, value: Abstract, selector: Abstract, mask: Abstract, width: Abstract) -> Abstract:
        operands = word(context, selector, "the lane"), _mask(context, mask)
        lanes = choice(context, width, "the width", WIDTHS)

        def move_word(bits: Value) -> Value:
            return context.emit(declared, [context.cast(bits, U32), *operands], [U32], width=lanes)[0]

        def move_leaf(leaf: Value) -> Value:
            bits, half = to_bits(context, leaf), Constant(U64, 32)
            moved = move_word(bits)
            if bits.type is U64:
                high = context.cast(move_word(context.compute(ops.SHIFT_RIGHT, bits, half)), U64)
                moved = context.compute(ops.OR, context.compute(ops.SHIFT_LEFT, high, half), context.cast(moved, U64))
            return from_bits(context, moved, leaf.type)

        return context.map_scalars(value, move_leaf)

    def by_lane(context: Context, value: Abstract, lane: Abstract, mask: Any = ALL_LANES, width: Any = 32) -> Abstract:
        return move(context, value, lane, mask, width)

    def by_step(context: Context, value: Abstract, n: Abstract, mask: Any = ALL_LANES, width: Any = 32) -> Abstract:
        return move(context, value, n, mask, width)

    def on_gpu(emitter: Any, operation: Operation, value: Operand, selector: Operand, mask: Operand) -> Any:
        # Bits 8 to 12 split the warp into segments, and the low bits say where a source is out of range.
        bounds = i32(32 - operation.attributes["width"] << 8 | (0 if mode == "up" else 31))
        function = f"llvm.nvvm.shfl.sync.{mode}.i32"
        return emitter.call(U32, function, mask, value, selector, bounds, attributes="convergent")

    def on_cpu(value: Any, selector: Any, mask: Any, width: int) -> Any:
        cpu.meet(mask, value)
        return cpu.offered(source_of(cpu.lane(), int(selector) & 31, width))

    rule = by_lane if mode == "idx" else by_step
    rule.__name__, rule.__doc__ = name, doc
    declared: Intrinsic = Intrinsic(
        rule,
        name=f"warp_{name}",
        nvptx=on_gpu,
        cpu=Expansion(on_cpu),
        example=example(lambda x: declared(x[lane()], 1)),
        **_COLLECTIVE,
    )
    return declared


shuffle = _shuffle(
    "shuffle",
    "idx",
    lambda own, lane, width: own & -width | lane & width - 1,
    "Return `value` as another lane has it. It may be a number, or a tuple or struct of numbers.\n\n"
    "`width` splits the warp into segments, within which `lane` counts, modulo the width.",
)
shuffle_up = _shuffle(
    "shuffle_up",
    "up",
    lambda own, n, width: own - n if own & width - 1 >= n else own,
    "Return `value` as the lane `n` below has it. The first `n` lanes of a segment keep their own.",
)
shuffle_down = _shuffle(
    "shuffle_down",
    "down",
    lambda own, n, width: own + n if (own & width - 1) + n < width else own,
    "Return `value` as the lane `n` above has it. The last `n` lanes of a segment keep their own.",
)
shuffle_xor = _shuffle(
    "shuffle_xor",
    "bfly",
    lambda own, n, width: own ^ n if own ^ n <= own | width - 1 else own,
    "Return `value` as the lane `lane() ^ n` has it, unless that lane is in a later segment.",
)


def _vote(name: str, outcome: Callable[[Any], Any], doc: str) -> Intrinsic:
    type = U32 if name == "ballot" else BOOL

    def rule(context: Context, predicate: Abstract, mask: Any = ALL_LANES) -> Scalar:
        return Scalar(context.emit(declared, [context.truth(predicate), _mask(context, mask)], [type])[0], type is BOOL)

    def on_gpu(emitter: Any, _: Operation, predicate: Operand, mask: Operand) -> Any:
        return emitter.call(type, f"llvm.nvvm.vote.{name}.sync", mask, predicate, attributes="convergent")

    rule.__name__, rule.__doc__ = name, doc
    declared: Intrinsic = Intrinsic(
        rule,
        name=f"warp_{name}",
        nvptx=on_gpu,
        cpu=Expansion(lambda predicate, mask: outcome(cpu.meet(mask, predicate))),
        example=example(lambda x: declared(x[lane()] > 0)),
        **_COLLECTIVE,
    )
    return declared


ballot = _vote(
    "ballot", lambda met: met[ThreadField.BALLOT], "Return the lanes in which the predicate is true, as a uint32."
)
any = _vote("any", lambda met: met[ThreadField.BALLOT] != 0, "Say whether the predicate is true in any lane.")
all = _vote(
    "all", lambda met: met[ThreadField.BALLOT] == met[ThreadField.GROUP], "Say whether it is true in every lane."
)


def _match_on_gpu(emitter: Any, operation: Operation, bits: Operand, mask: Operand) -> Any:
    template = f"match.any.sync.b{operation.operands[0].type.bits} $lanes, $bits, $mask;"
    return emitter.asm(template, {"lanes": U32}, bits=bits, mask=mask)


def _match_on_cpu(bits: Any, mask: Any) -> Any:
    group, alike = cpu.meet(mask, bits)[ThreadField.GROUP], 0
    for other in range(32):
        alike |= int(cpu.offered(other) == np.int64(bits)) << other
    return group & alike


@intrinsic(
    name="warp_match_any",
    nvptx=_match_on_gpu,
    cpu=Expansion(_match_on_cpu),
    **_COLLECTIVE,
)
def match_any(context: Context, value: Abstract, mask: Any = ALL_LANES) -> Scalar:
    """Return the lanes in which a real number has the same bits as in this one, as a uint32."""
    return Scalar(context.emit(match_any, [to_bits(context, context.scalar(value)), _mask(context, mask)], [U32])[0])


match_any.example = example(lambda x: match_any(x[lane()]))


REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
"""The operators that the hardware applies to 32-bit integers."""


def _redux_on_gpu(emitter: Any, operation: Operation, value: Operand, mask: Operand) -> Any:
    name, type = operation.attributes["operator"], operation.result.type
    letter = type.kind[0] if name in ("add", "min", "max") else "b"
    return emitter.asm(f"redux.sync.{name}.{letter}32 $all, $own, $mask;", {"all": type}, own=value, mask=mask)


def _redux_on_cpu(value: Any, mask: Any, operator: str) -> Any:
    others, result = cpu.meet(mask, value)[ThreadField.GROUP] ^ 1 << cpu.lane(), np.int64(value)
    for other in range(32):
        if others >> other & 1:
            result = REDUCTIONS[operator](result, cpu.offered(other))
    return result


@intrinsic(
    name="warp_redux",
    needs=Needs(80, 70),
    nvptx=_redux_on_gpu,
    cpu=Expansion(_redux_on_cpu),
    **_COLLECTIVE,
)
def redux(context: Context, value: Abstract, operator: Abstract, mask: Any = ALL_LANES) -> Scalar:
    """Combine an int32 or uint32 over the lanes in one instruction: "add", "min", "max", "and", "or" or "xor"."""
    own, name = context.scalar(value), choice(context, operator, "the operator", REDUCTIONS)
    if own.type not in (I32, U32):
        raise CompileError(f"redux takes an int32 or a uint32, not {context.describe(value)}", "use warp.reduce")
    return Scalar(context.emit(redux, [own, _mask(context, mask)], [own.type], operator=name)[0])


redux.example = example(lambda x: redux(x[lane()], "add"))


def _elect_on_gpu(emitter: Any, _: Operation, mask: Operand) -> Any:
    if emitter.sm >= 90:
        return emitter.asm("elect.sync _|$chosen, $mask;", {"chosen": BOOL}, mask=mask)
    present = emitter.call(U32, "llvm.nvvm.vote.ballot.sync", mask, Operand("i1", "true"), attributes="convergent")
    return emitter.compare("eq", emitter.binary("and", present, emitter.special_register("lanemask.lt")), 0)


@intrinsic(
    name="warp_elect",
    needs=lambda operation: Needs(90, 80) if operation.attributes["native"] else Needs(),
    nvptx=_elect_on_gpu,
    cpu=Expansion(lambda mask, native: cpu.meet(mask)[ThreadField.GROUP] & (1 << cpu.lane()) - 1 == 0),
    **_COLLECTIVE,
)
def elect(context: Context, mask: Any = ALL_LANES) -> Bool:
    """Return True in exactly one lane, the same one each time for one mask."""
    native = Architecture.parse(context.options.arch).sm >= 90
    return Scalar(context.emit(elect, [_mask(context, mask)], [BOOL], native=native)[0], weak=True)


elect.example = example(lambda _: elect())


@intrinsic(
    name="warp_sync",
    nvptx="bar.warp.sync $0;",
    cpu=Expansion(cpu.sync_warp),
    **_COLLECTIVE,
)
def sync(context: Context, mask: Any = ALL_LANES) -> None:
    """Wait for the other lanes, and see all that they wrote before."""
    context.emit(sync, [_mask(context, mask)])


sync.example = example(lambda _: sync())


@intrinsic(
    name="warp_active_mask",
    effects=Effect.ORDER,
    convergent=True,
    nvptx="activemask.b32 $0;",
    cpu=Expansion(lambda: cpu.meet(0)[ThreadField.GROUP]),
)
def active_mask(context: Context) -> Scalar:
    """Return the lanes that happen to run this line together with this one, as a uint32."""
    return Scalar(context.emit(active_mask, [], [U32])[0])


active_mask.example = example(lambda _: active_mask())
