"""Clocks, sleep, and inline PTX."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Effect, Needs, intrinsic
from bytewarp.lowering.intrinsics.arguments import Int, example, whole_number, word
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import Operation, Value
from bytewarp.tracer.types import I64, Type
from bytewarp.tracer.values.abstract import Abstract, Array, Scalar, Static, Tuple, number_type

_TIME_UTC = Operand("i32", "1")


def _time_on_cpu(emitter: Any, _: Operation) -> Any:
    place = emitter.allocate(16, 8)
    emitter.call("i32", "bytewarp_timespec_get", place, _TIME_UTC)
    seconds, rest = emitter.load("i64", place, 8), emitter.load("i32", emitter.offset(place, 8), 4)
    return emitter.binary("add", emitter.binary("mul", seconds, 10**9), emitter.cast("zext", rest, "i64"))


@intrinsic(effects=Effect.ORDER, nvptx="mov.u64 $0, %clock64;", cpu=_time_on_cpu)
def clock(context: Context) -> Int:
    """Return the cycle count of the multiprocessor that runs this thread. On the CPU, a cycle is a nanosecond."""
    return Scalar(context.emit(clock, [], [I64])[0], weak=True)


clock.example = example(lambda _: clock(), "int64")


@intrinsic(effects=Effect.ORDER, nvptx="mov.u64 $0, %globaltimer;", cpu=_time_on_cpu)
def nanoseconds(context: Context) -> Int:
    """Return the time on a clock that all threads share. It may tick as seldom as once a microsecond."""
    return Scalar(context.emit(nanoseconds, [], [I64])[0], weak=True)


nanoseconds.example = example(lambda _: nanoseconds(), "int64")


@intrinsic(effects=Effect.ORDER, nvptx="nanosleep.u32 $0;", cpu=lambda *_: None)
def sleep(context: Context, nanoseconds: Abstract) -> None:
    """Give way to other warps for up to twice this long, and at most a millisecond. The CPU does not wait."""
    context.emit(sleep, [word(context, nanoseconds, "the time")], steady=True)


sleep.example = example(lambda _: sleep(20))


def _result_type(context: Context, dtype: Abstract) -> Type:
    type = types.from_dtype(context.dtype(dtype))
    if type is None:
        raise CompileError(f"inline PTX gives real numbers and bools, not {context.dtype(dtype)}")
    return type


def _operand(context: Context, value: Abstract) -> Value:
    if isinstance(value, Array):
        return value.pointer
    kind = number_type(value)
    if kind is None or kind.complex:
        raise CompileError(f"inline PTX takes real numbers, bools and arrays, not {context.describe(value)}")
    if kind.weak and kind.type is not types.BOOL:
        hint = "give it a type, as in np.int32(x) or np.float32(x)"
        raise CompileError(f"a Python {kind} has no one register type in inline PTX", hint)
    return context.scalar(value)


@intrinsic(
    effects=Effect.READ | Effect.WRITE | Effect.ORDER,
    convergent=True,
    needs=lambda operation: Needs(operation.attributes["sm"], operation.attributes["ptx"]),
    writes=lambda operation: operation.attributes["writes"],
    traits={"inline_ptx"},
    nvptx=lambda emitter, operation, *operands: emitter.assembly(operation.attributes["text"], operation, operands),
)
def inline_ptx(
    context: Context, text: Abstract, returns: Any = None, *operands: Abstract, sm: Any = 0, ptx: Any = 0
) -> Any:
    """Run PTX instructions on the GPU. There is no CPU behaviour.

    `returns` is None, a dtype or a tuple of dtypes. In `text`, `$0`, `$1`, ... are the results and then the operands,
    each in a register of its own type. A bool is a predicate, and an array the address of its first element in its
    own state space. `sm=90, ptx=80` would say that the text needs sm_90 and PTX 8.0.
    """
    template = context.static(text, "the text of inline PTX")
    if not isinstance(template, str):
        raise CompileError(f"inline PTX is a string, not {context.describe(text)}")
    if context.options.target == "cpu":
        raise CompileError("inline PTX cannot run on the CPU", "run the kernel on a GPU")
    nothing = isinstance(returns, Static) and returns.value is None
    dtypes = [] if nothing else returns.items if isinstance(returns, Tuple) else [returns]
    result_types, values = [_result_type(context, it) for it in dtypes], [_operand(context, it) for it in operands]
    for name in re.findall(r"\$\$|\$\{?(\w*)", template):
        if name and not (name.isdecimal() and int(name) < len(result_types) + len(values)):
            counts = f"{len(result_types)} results and {len(values)} operands"
            raise CompileError(f"the inline PTX names ${name}, and has {counts}", "write $$ for a $")
    results = context.emit(
        inline_ptx,
        values,
        result_types,
        text=template,
        sm=whole_number(context, sm, "sm"),
        ptx=whole_number(context, ptx, "ptx"),
        writes=tuple(place for place, it in enumerate(operands) if isinstance(it, Array) and it.layout.writable),
    )
    return None if nothing else Tuple(map(Scalar, results)) if isinstance(returns, Tuple) else Scalar(results[0])


inline_ptx.example = example(lambda x: inline_ptx("brev.b32 $0, $1;", np.uint32, x[0]))
