"""Loads and stores of several elements at once, with hints to the caches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Effect, intrinsic
from bytewarp.lowering.intrinsics.arguments import choice, example, whole_number
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.lowering.llvm.core import CORE
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.semantics.conversion import to_element
from bytewarp.tracer.types import U32, U64, Type
from bytewarp.tracer.values.abstract import Abstract, Array, Complex, NumberType, Scalar, Tuple

_LOAD_HINTS = {
    None: "",
    "all": ".ca",
    "l2": ".cg",
    "streaming": ".cs",
    "last_use": ".lu",
    "uncached": ".cv",
    "read_only": ".nc",
}
_STORE_HINTS = {None: "", "write_back": ".wb", "l2": ".cg", "streaming": ".cs", "write_through": ".wt"}
_WIDEST = 16


class _Run(NamedTuple):
    """Adjacent real numbers in memory."""

    pointer: Value
    length: int
    attributes: dict[str, int]
    """Its `alignment`. The CPU needs none for a wide access, and the sanitizer checks its `gpu_alignment`."""


def element_type(context: Context, array: Array, what: str) -> NumberType:
    element = NumberType.of_dtype(array.dtype)
    if element is None:
        raise CompileError(f"{what} needs an array of numbers, not {context.describe(array)}", "select one field")
    return element


def _runs(context: Context, array: Array, index: Abstract, count: int, element: NumberType, write: bool) -> list[_Run]:
    """Return where `count` elements lie: in one checked run if they are adjacent, and otherwise each in its own."""
    pointer, layout = context.address(array, index, count, write), array.layout
    parts, itemsize = 1 + element.complex, array.dtype.itemsize
    narrow = {"alignment": layout.alignment}
    stride = context.index(array.strides[-1]) if count > 1 else None
    if stride is not None and not (isinstance(stride, Constant) and stride.value * layout.unit == itemsize):
        steps = (context.compute(ops.OFFSET, pointer, stride, scale=step * layout.unit) for step in range(1, count))
        return [_Run(place, parts, narrow) for place in (pointer, *steps)]
    size = count * itemsize
    alignment = min(size & -size, _WIDEST)
    # A local array must stay free to live in registers, and an array of unaligned elements has no wide access.
    if count == 1 or pointer.type is types.LOCAL or layout.alignment < element.type.size:
        return [_Run(pointer, count * parts, narrow)]
    excess = context.compute(ops.AND, context.cast(context.cast(pointer, U64), U32), Constant(U32, alignment - 1))
    message = f"an access of {size} bytes must be aligned to {alignment}, and this one is {{}} bytes past that"
    context.check(context.compute(ops.EQUAL, excess, Constant(U32, 0)), ValueError, message, excess, kind="alignment")
    wide = narrow | {"gpu_alignment": alignment} if context.options.target == "cpu" else {"alignment": alignment}
    return [_Run(pointer, count * parts, wide)]


def _hint(context: Context, cache: Abstract, hints: dict[str | None, str], array: Array, type: Type) -> str:
    hint = hints[choice(context, cache, "the cache hint", hints)]
    if hint and array.pointer.type is not types.GLOBAL:
        raise CompileError(f"a cache hint needs an array in global memory, not in {array.pointer.type.space} memory")
    return hint if type is not types.BOOL and array.layout.alignment >= type.size else ""


def _instructions(emitter: Any, operation: Operation, pointer: Operand, type: Type, count: int) -> Iterator[Any]:
    """Yield, for each instruction of an access: its pointer, its type in PTX, its words, and its elements' places."""
    total = count * type.size
    size = min(operation.attributes["alignment"], total & -total, _WIDEST)
    word = types.integer(8 * min(size, max(type.size, 4)), False)
    words = [word] * (size // word.size)
    suffix = f"{f'.v{len(words)}' * (len(words) > 1)}.b{word.bits}"
    for start in range(0, total, size):
        yield emitter.offset(pointer, start), suffix, words, slice(start // type.size, (start + size) // type.size)


def _regroup(emitter: Any, values: list[Operand], wanted: list[Type]) -> list[Operand]:
    """Return the same bits as other numbers."""
    whole = emitter.cast("bitcast", emitter.pack(values, vector=True), f"<{len(wanted)} x {emitter.type(wanted[0])}>")
    regrouped: list[Operand] = emitter.unpack(whole, wanted)
    return regrouped


def _hinted_load(emitter: Any, operation: Operation, pointer: Operand) -> list[Operand]:
    wanted, results = [result.type for result in operation.results], []
    for place, suffix, words, elements in _instructions(emitter, operation, pointer, wanted[0], len(wanted)):
        template = f"ld.global{operation.attributes['hint']}{suffix} $words, [$place];"
        loaded = emitter.asm(template, {"words": words if len(words) > 1 else words[0]}, place=place)
        results += _regroup(emitter, loaded, wanted[elements])
    return results


def _hinted_store(emitter: Any, operation: Operation, pointer: Operand, *values: Operand) -> None:
    type = operation.operands[1].type
    for place, suffix, words, elements in _instructions(emitter, operation, pointer, type, len(values)):
        stored = _regroup(emitter, list(values[elements]), words)
        template = f"st.global{operation.attributes['hint']}{suffix} [$place], $words;"
        emitter.asm(template, place=place, words=stored if len(stored) > 1 else stored[0])


@intrinsic(name="hinted_load", effects=Effect.READ, nvptx=_hinted_load, cpu=CORE[ops.LOAD])
def load(context: Context, array: Abstract, index: Abstract, count: Any = 1, cache: Any = None) -> Tuple:
    """Return a tuple of `count` elements, from `array[index]` on along the last axis.

    Adjacent elements move up to 16 bytes at a time, and the first must be aligned to match: to 16 bytes for four
    float32. `cache` may be "all" (keep at every level), "l2" (bypass L1), "streaming" (read once), "last_use",
    "uncached" or "read_only" (the kernel never writes there).
    """
    source = context.array(array, "what is loaded from")
    element, number = element_type(context, source, "load"), whole_number(context, count, "the count", 1)
    hint = _hint(context, cache, _LOAD_HINTS, source, element.type)
    opcode, attributes = (load, {"hint": hint}) if hint else (ops.LOAD, {})
    parts = [
        Scalar(part)
        for run in _runs(context, source, index, number, element, write=False)
        for part in context.emit(opcode, [run.pointer], [element.type] * run.length, **run.attributes, **attributes)
    ]
    return Tuple(map(Complex, zip(parts[::2], parts[1::2], strict=True)) if element.complex else parts)


load.example = example(lambda x: sum(load(x, 0, 4, "streaming")))


@intrinsic(name="hinted_store", effects=Effect.WRITE, writes=[0], nvptx=_hinted_store, cpu=CORE[ops.STORE])
def store(context: Context, array: Abstract, index: Abstract, values: Abstract, cache: Any = None) -> None:
    """Write a sequence of values, from `array[index]` on along the last axis, aligned as for `load`.

    `cache` may be "write_back", "l2" (bypass L1), "streaming" (not read again soon) or "write_through".
    """
    target = context.array(array, "what is stored to")
    element, items = element_type(context, target, "store"), context.unpack(values)
    if not items:
        raise CompileError("store needs at least one value")
    hint = _hint(context, cache, _STORE_HINTS, target, element.type)
    opcode, attributes = (store, {"hint": hint}) if hint else (ops.STORE, {})
    parts = [part for item in items for part in to_element(context, item, element)]
    for number, run in enumerate(_runs(context, target, index, len(items), element, write=True)):
        stored = parts[number * run.length : (number + 1) * run.length]
        context.emit(opcode, [run.pointer, *stored], [], **run.attributes, **attributes)


store.example = example(lambda x: store(x, 0, (1, 2, 3, 4), "streaming"))


@intrinsic(effects=Effect.ORDER, nvptx="prefetch.global.L2 [$0];", cpu=lambda *_: None)
def prefetch(context: Context, array: Abstract, index: Abstract) -> None:
    """Start to bring the cache line that holds `array[index]` into the L2 cache."""
    source = context.array(array, "what is prefetched")
    if source.pointer.type is not types.GLOBAL:
        raise CompileError(f"prefetch needs an array in global memory, not in {source.pointer.type.space} memory")
    context.emit(prefetch, [context.address(source, index)])


prefetch.example = example(lambda x: prefetch(x, 0))
