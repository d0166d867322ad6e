"""What the scheduler needs beyond the kernel language: raw memory, and calls of native functions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from bytewarp.lowering.intrinsic import Effect, intrinsic
from bytewarp.lowering.intrinsics.emulation import view
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir.ir import Operation, Value
from bytewarp.tracer.types import GENERIC, I64, U64
from bytewarp.tracer.values.abstract import Abstract, Array, Scalar

if TYPE_CHECKING:
    from bytewarp.lowering.llvm.emitter import Emitter

__all__ = ["call_address", "call_library", "count_busy", "is_set", "lowest", "view", "words"]

_ANYTHING = Effect.READ | Effect.WRITE | Effect.ORDER


@Primitive
def words(context: Context, address: Abstract) -> Array:
    """Return the record at an address."""
    pointer = context.cast(context.cast(context.index(address), U64), GENERIC)
    return Array.contiguous(pointer, (1 << 20,), np.dtype(np.int64))


def _word(context: Context, value: Abstract) -> Value:
    return context.cast(context.cast(value.pointer, U64), I64) if isinstance(value, Array) else context.index(value)


def _call_library(emitter: Emitter, operation: Operation, *arguments: Operand) -> Operand:
    return emitter.call(I64, operation.attributes["name"], *arguments, attributes="nobuiltin")


@intrinsic(name="cpu_call_library", effects=_ANYTHING, cpu=_call_library)
def call_library(context: Context, name: Abstract, *arguments: Abstract) -> Any:
    """Call a C function whose parameters and result each fit a register."""
    operands = [_word(context, argument) for argument in arguments]
    return Scalar(context.emit(call_library, operands, [I64], name=context.static(name, "a name"))[0], weak=True)


def _call_address(emitter: Emitter, _: Operation, address: Operand, *arguments: Operand) -> Operand:
    function = emitter.cast("inttoptr", address, f"i64 ({', '.join('i8*' for _ in arguments)})*")
    pointers = ", ".join(str(emitter.cast("inttoptr", argument, "i8*")) for argument in arguments)
    return emitter.invoke("i64", f"{function.name}({pointers})")


@intrinsic(name="cpu_call_address", effects=_ANYTHING, cpu=_call_address)
def call_address(context: Context, *operands: Abstract) -> Any:
    """Call the function at an address with pointers, given as addresses or records."""
    return Scalar(context.emit(call_address, [_word(context, operand) for operand in operands], [I64])[0], weak=True)


def _count_busy(emitter: Emitter, _: Operation, change: Operand) -> Operand:
    counter = emitter.variable("busy", "internal global", 8, "zeroinitializer", 8, GENERIC)
    step = emitter.select(emitter.compare("eq", change, 0), change, emitter.binary("add", change, 1 << 32))
    old = emitter.let(I64, f"atomicrmw add {emitter.pointer_to(I64, counter)}, {step} monotonic")
    return emitter.binary("add", old, step)


@intrinsic(name="cpu_count_busy", effects=_ANYTHING, cpu=_count_busy)
def count_busy(context: Context, change: Abstract) -> Any:
    """Change the process's count of workers that make progress. Return it, below 2^32 times the number of changes."""
    return Scalar(context.emit(count_busy, [context.index(change)], [I64])[0], weak=True)


def _is_set(emitter: Emitter, _: Operation, address: Operand) -> Operand:
    return emitter.cast("zext", emitter.load("i32", emitter.cast("inttoptr", address, "i8*"), 4, volatile=True), I64)


@intrinsic(name="cpu_is_set", effects=_ANYTHING, cpu=_is_set)
def is_set(context: Context, address: Abstract) -> Any:
    """Read a 32-bit flag that another worker may write."""
    return Scalar(context.emit(is_set, [context.index(address)], [I64])[0], weak=True)


@intrinsic(
    name="cpu_lowest",
    bounds=(0, 63),
    cpu=lambda emitter, _, bits: emitter.call(I64, "llvm.cttz.i64", bits, Operand("i1", "true")),
)
def lowest(context: Context, bits: Abstract) -> Any:
    """Return the least member of a set that is not empty."""
    return Scalar(context.emit(lowest, [context.index(bits)], [I64])[0], weak=True)
