"""Rounds float32 to fp8 with the hardware's packed instruction, four values to a word.

The instruction saturates and drops the sign of a NaN, where ml_dtypes overflows and keeps it. So the word is corrected,
unless the program has clamped the values itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bytewarp.lowering.backends.nvptx.assembly import inline_assembly
from bytewarp.lowering.llvm.builder import Builder, Operand, i32
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Module, Operation, Value
from bytewarp.tracer.types import E4M3, E5M2, F32, U32, Type

_LARGEST = {E4M3: 448.0, E5M2: 57344.0}
_FIRST_OVERFLOW = {E4M3: 0x43E8_0001, E5M2: 0x4770_0000}
"""The bits of the least float32 that rounds to more than the largest."""
_WORD = 4


class Group(NamedTuple):
    """Conversions of `sources` to one fp8 type. No result is used before the last of the `operations`."""

    type: Type
    saturates: bool
    operations: list[Operation]
    sources: list[Value]


def find_groups(module: Module) -> dict[Operation, Group]:
    """Return the group of each conversion from float32 to fp8."""
    blocks = [block for function in module.functions.values() for block in function.blocks]
    definitions = {value: it for block in blocks for it in block.operations for value in it.results}
    groups: dict[Operation, Group] = {}
    for block in blocks:
        group: Group | None = None
        for operation in block.operations:
            if group and any(it.result in operation.operands for it in group.operations):
                group = None
            if operation.opcode is ops.CONVERT and operation.result.type in _LARGEST:
                type, (source,) = operation.result.type, operation.operands
                assert source.type is F32
                unclamped = _before_clamp(source, _LARGEST[type], definitions)
                saturates = unclamped is not None
                if not group or (group.type, group.saturates) != (type, saturates) or len(group.sources) == _WORD:
                    group = Group(type, saturates, [], [])
                group.operations.append(operation)
                group.sources.append(unclamped or source)
                groups[operation] = group
    return groups


def _before_clamp(value: Value, largest: float, definitions: Mapping[Value, Operation]) -> Value | None:
    """Return `x` if the value is `x` clamped to [-largest, largest] in a way that keeps a NaN."""
    bounds = {ops.MINIMUM: largest, ops.MAXIMUM: -largest}
    while bounds:
        clamp = definitions.get(value)
        if clamp is None or clamp.opcode not in bounds or clamp.attributes.get("skips_nan"):
            return None
        value, bound = sorted(clamp.operands, key=lambda operand: isinstance(operand, Constant))
        if not isinstance(bound, Constant) or bound.value != bounds.pop(clamp.opcode):
            return None
    return value


def convert(builder: Builder, group: Group, sources: Sequence[Operand]) -> list[Operand]:
    """Emit a group, and return its results."""
    instruction = f"cvt.rn.satfinite.{group.type.name}x2.f32"
    steps = [f"{instruction} low, $b, $a;", f"{instruction} high, $d, $c;" if len(sources) > 2 else "mov.b16 high, 0;"]
    template = f"{{ .reg .b16 low, high; {' '.join(steps)} mov.b32 $word, {{low, high}}; }}"
    inputs = dict(zip("abcd", itertools.cycle(sources)))
    (word,) = inline_assembly(builder, ops.CONVERT, template, {"word": U32}, {}, inputs)
    if not group.saturates:
        word = _unsaturated(builder, word, [builder.cast("bitcast", source, U32) for source in sources], group.type)
    return builder.unpack(builder.cast("bitcast", word, f"<{_WORD} x i8>"), [group.type] * len(sources))


def _unsaturated(builder: Builder, word: Operand, sources: Sequence[Operand], type: Type) -> Operand:
    """Replace each byte whose source is too large, or is a NaN, by what ml_dtypes gives."""
    magnitudes = [builder.binary("and", bits, 0x7FFF_FFFF) for bits in sources]
    overflows = _sign_masks(builder, [builder.binary("sub", i32(_FIRST_OVERFLOW[type] - 1), it) for it in magnitudes])
    special = i32(0x7F7F7F7F)
    if type is E5M2:
        # Infinity is 0x7C and NaN 0x7E. Bit 2 tells the hardware's NaN from its largest number, 0x7B.
        special = builder.binary("or", builder.binary("and", builder.binary("lshr", word, 1), 0x02020202), 0x7C7C7C7C)
    special = builder.binary("or", special, builder.binary("and", _sign_masks(builder, sources), 0x80808080))
    return builder.binary("xor", word, builder.binary("and", builder.binary("xor", word, special), overflows))


def _sign_masks(builder: Builder, words: Sequence[Operand]) -> Operand:
    """Return a word whose byte n is filled with the top bit of `words[n]`."""

    def permute(low: Operand, high: Operand, selector: int) -> Operand:
        inputs = {"low": low, "high": high, "selector": selector}
        return inline_assembly(builder, ops.CONVERT, "prmt.b32 $to, $low, $high, $selector;", {"to": U32}, {}, inputs)[
            0
        ]

    pairs = [permute(pair[0], pair[-1], 0xFB) for pair in (words[:2], words[2:]) if pair]
    return permute(pairs[0], pairs[1], 0x5410) if len(pairs) == 2 else pairs[0]
