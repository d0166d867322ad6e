"""The barriers of a block."""

from __future__ import annotations

from typing import Any

from bytewarp.errors import CompileError
from bytewarp.lowering.backends.cpu.records import USER_BARRIERS, Reason, WarpField
from bytewarp.lowering.intrinsic import Effect, Expansion, Intrinsic
from bytewarp.lowering.intrinsics import emulation as cpu
from bytewarp.lowering.intrinsics.arguments import example, immediate, is_none, weak_int
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.types import BOOL, I32, Type
from bytewarp.tracer.values.abstract import Abstract, Scalar


def _checked(context: Context, value: Abstract, valid: Any, rule: str) -> Value:
    number = context.index(value, "a barrier's number or count")
    holds = context.truth(context.call(valid, [weak_int(context, number)]))
    if isinstance(holds, Constant) and isinstance(number, Constant) and not holds.value:
        raise CompileError(f"{rule}, not {number.value}")
    context.check(holds, ValueError, rule + ", not {}", number, kind="index")
    return context.cast(number, I32)


def _operands(context: Context, barrier: Abstract, threads: Abstract) -> list[Value]:
    """Return the barrier's number and, if there is one, its count."""
    operands = [_checked(context, barrier, _is_barrier, f"a barrier's number must be from 0 to {USER_BARRIERS - 1}")]
    if not is_none(threads):
        operands.append(_checked(context, threads, _is_count, "a barrier counts a multiple of 32 threads, up to 1024"))
    return operands


def _is_barrier(number: int) -> bool:
    return (number >= 0) & (number < USER_BARRIERS)


def _is_count(threads: int) -> bool:
    return (threads > 0) & (threads <= 1024) & (threads & 31 == 0)


def _declare(rule: Any, instruction: str, behaviour: Any, shown: Any, **more: Any) -> Intrinsic:
    def on_gpu(emitter: Any, operation: Operation, *operands: Operand) -> Any:
        outputs = {"result": operation.result.type} if operation.results else {}
        inputs = {f"in{position}": immediate(operand) for position, operand in enumerate(operands)}
        if outputs:
            inputs[f"in{len(operands) - 1}"] = operands[-1]
        return emitter.asm(f"{instruction} {', '.join(f'${name}' for name in outputs | inputs)};", outputs, **inputs)

    return Intrinsic(
        rule,
        effects=Effect.ORDER,
        convergent=True,
        traits={"barrier"},
        nvptx=on_gpu,
        cpu=Expansion(behaviour),
        example=example(shown),
        **more,
    )


def _sync_threads(context: Context, barrier: Any = 0, threads: Any = None) -> None:
    """Wait for the block's other threads, and see all that they wrote before. One that has returned counts as arrived.

    A block has 16 barriers. With `threads`, a multiple of 32, the barrier is for that many threads in whole warps.
    """
    context.emit(sync_threads, _operands(context, barrier, threads))


def _arrive(context: Context, barrier: Abstract, threads: Abstract) -> None:
    """Count this warp towards a barrier for `threads` threads, and go on without waiting for it."""
    if is_none(threads):
        raise CompileError("arrive needs the number of threads that the barrier counts")
    context.emit(arrive, _operands(context, barrier, threads))


sync_threads: Intrinsic = _declare(
    _sync_threads, "bar.sync", lambda barrier, count=0: cpu.barrier(barrier, count), lambda _: sync_threads()
)
arrive: Intrinsic = _declare(
    _arrive,
    "bar.arrive",
    lambda barrier, count: cpu.barrier(barrier, count, 0, Reason.ARRIVAL),
    lambda _: arrive(1, 32),
)


def _voting(name: str, instruction: str, type: Type, outcome: Any, doc: str) -> Intrinsic:
    def rule(context: Context, predicate: Abstract, barrier: Any = 0, threads: Any = None) -> Abstract:
        (result,) = context.emit(declared, [*_operands(context, barrier, threads), context.truth(predicate)], [type])
        return Scalar(result, weak=True) if type is BOOL else weak_int(context, result)

    def behaviour(barrier: Any, *rest: Any) -> Any:
        cpu.barrier(barrier, rest[0] if len(rest) == 2 else 0, rest[-1])
        warp = cpu.record("warp")
        return outcome(warp[WarpField.VOTES], warp[WarpField.VOTERS])

    rule.__name__, rule.__doc__ = name, doc
    bounds = {} if type is BOOL else {"bounds": (0, 1024)}
    declared: Intrinsic = _declare(rule, instruction, behaviour, lambda x: declared(x[0] > 0), **bounds)
    return declared


sync_any = _voting(
    "sync_any",
    "bar.red.or.pred",
    BOOL,
    lambda votes, _: votes != 0,
    "Wait as `sync_threads` does, and say whether the predicate is true in any thread.",
)
sync_all = _voting(
    "sync_all",
    "bar.red.and.pred",
    BOOL,
    lambda votes, voters: votes == voters,
    "Wait as `sync_threads` does, and say whether the predicate is true in every thread.",
)
sync_count = _voting(
    "sync_count",
    "bar.red.popc.u32",
    I32,
    lambda votes, _: votes,
    "Wait as `sync_threads` does, and return the number of threads in which the predicate is true.",
)
