"""`mma.sync`: one warp multiplies small matrices that are in its registers."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Expansion, Needs, intrinsic
from bytewarp.lowering.intrinsics import emulation as cpu
from bytewarp.lowering.intrinsics.tensor.formats import (
    DEPTH_BYTES,
    FORMATS,
    SUMS_NAMES,
    common_format,
    factor,
    gather,
    sum_position,
)
from bytewarp.lowering.intrinsics.tensor.fragments import read_fragment
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.mir.ir import Operation, Value
from bytewarp.tracer.types import F64, Type
from bytewarp.tracer.values.abstract import Abstract, Scalar, Tuple, number_type

_DOUBLES = "row.col.f64.f64.f64.f64"
_DOUBLE_COUNTS = ((1, 1), (2, 1), (4, 2))
"""How many float64 numbers `a` and `b` may hold. Each of the latter is 4 deep."""


def read_sums(context: Context, sums: Abstract, count: int, type: Type) -> list[Value]:
    """Return the running sums of a product, which must have this count and type."""
    items = context.unpack(sums)
    if len(items) != count:
        raise CompileError(f"each thread holds {count} sums of this product, not {len(items)}")
    for item in items:
        number = number_type(context.number(item))
        if number is None or number.complex or not (number.weak or number.type is type):
            raise CompileError(f"the sums of this product are {type.dtype}, not {context.describe(item)}")
    return [context.scalar(item, type) for item in items]


def instruction_form(operation: Operation, depth_bytes: int) -> str:
    """Return the shape, layouts and types of a product, as the end of its PTX opcode."""
    a, b = (types.named(operation.attributes[name]) for name in "ab")
    total = SUMS_NAMES[FORMATS[a].sums]
    return f"m16n8k{depth_bytes // a.size}.row.col.{total}.{FORMATS[a].name}.{FORMATS[b].name}.{total}"


def _dot(a: Any, row: Any, b: Any, column: Any) -> Any:
    total = factor(a[row, 0], a.dtype) * factor(b[column, 0], b.dtype)
    for k in range(1, a.shape[1]):
        total += factor(a[row, k], a.dtype) * factor(b[column, k], b.dtype)
    return total


def _multiply_on_cpu(operands: Any, a_dtype: Any, b_dtype: Any, sums_type: Any, steps: int) -> Any:
    cpu.sync_warp()
    if a_dtype == np.float64:
        a, b = (
            cpu.scratch("warp", "a", (16, 4 * steps), np.float64),
            cpu.scratch("warp", "b", (8, 4 * steps), np.float64),
        )
        (row, depth), halves = divmod(cpu.lane(), 4), (len(operands) - steps) // (steps + 2)
        for step in unroll(steps):
            for half in unroll(halves):
                a[row + 8 * half, depth + 4 * step] = operands[halves * step + half]
            b[row, depth + 4 * step] = operands[halves * steps + step]
        sums = operands[-2 * halves :]
    else:
        a, b, sums = gather("a", operands[:4], 2, a_dtype), gather("b", operands[4:6], 1, b_dtype), operands[6:]
    cpu.sync_warp()
    results = []
    for register in unroll(len(sums)):
        row, column = sum_position(cpu.lane(), register)
        results.append((sums[register] + _dot(a, row, b, column)).astype(sums_type))
    return tuple(results)


def _double_steps(operation: Operation) -> int:
    """Return how many numbers `b` holds in float64. For each, `a` holds half as many as there are sums."""
    sums = len(operation.results)
    return (len(operation.operands) - sums) // (1 + sums // 2)


def _cpu_arguments(operation: Operation, operands: list[Abstract]) -> list[Any]:
    a, b = (types.named(operation.attributes[name]).dtype for name in "ab")
    return [tuple(operands), a, b, operation.operands[-1].type.dtype, _double_steps(operation)]


def _needs(operation: Operation) -> Needs:
    is_fp8 = types.named(operation.attributes["a"]) in (types.E4M3, types.E5M2)
    return Needs(sm=89, ptx=84) if is_fp8 else Needs(sm=80, ptx=70)


@intrinsic(convergent=True, needs=_needs, cpu=Expansion(_multiply_on_cpu, _cpu_arguments))
def mma(context: Context, a: Abstract, b: Abstract, sums: Abstract) -> Abstract:
    """Return `a @ b + sums`, computed by the whole warp (`mma.sync`).

    A has 16 rows and B 8 columns, and K is 32 bytes. `a` is a `Fragment` of 4 registers, `b` one of 2, and `sums` are
    4 float32 numbers, or int32 for integer operands. float32 operands are read as tf32. For float64, the shape is
    8 x 8 x 4, `a` and `b` are plain numbers, and there are 2 sums. With a pair for `a` and 4 sums, it is two such
    products, one below the other. With two such pairs for `a` and a pair for `b`, K is 8. Each of these forms is one
    instruction on sm_90.
    """
    lefts, rights = (it.items if isinstance(it, Tuple) else (it,) for it in map(context.content, (a, b)))
    numbers = [number_type(context.number(operand)) for operand in (*lefts, *rights)]
    if (len(lefts), len(rights)) in _DOUBLE_COUNTS and all(it and it.type is F64 and not it.complex for it in numbers):
        totals = read_sums(context, sums, 2 * len(lefts) // len(rights), F64)
        operands = [*(context.scalar(factor, F64) for factor in (*lefts, *rights)), *totals]
        return Tuple(map(Scalar, context.emit(mma, operands, [F64] * len(totals), a=F64.name, b=F64.name)))
    (left, a_type), (right, b_type) = read_fragment(context, a, "a"), read_fragment(context, b, "b")
    type = common_format(a_type, b_type).sums
    if (len(left), len(right)) != (4, 2):
        raise CompileError(f"mma takes fragments of 4 and 2 registers, not {len(left)} and {len(right)}")
    operands = [*left, *right, *read_sums(context, sums, 4, type)]
    return Tuple(map(Scalar, context.emit(mma, operands, [type] * 4, a=a_type.name, b=b_type.name)))


@mma.nvptx
def _multiply(emitter: Any, operation: Operation, *operands: Any) -> Any:
    def issue(form: str, left: Any, right: Any, sums: Any) -> Any:
        outputs = {"d": [operation.results[0].type] * len(sums)}
        return emitter.asm(f"mma.sync.aligned.{form} $d, $a, $b, $c;", outputs, a=left, b=right, c=sums)

    if operation.results[0].type is not F64:
        return issue(instruction_form(operation, DEPTH_BYTES), operands[:4], operands[4:6], operands[6:])
    halves, steps = len(operation.results) // 2, _double_steps(operation)
    left, right, sums = (
        operands[: halves * steps],
        operands[halves * steps : -2 * halves],
        list(operands[-2 * halves :]),
    )
    if halves == 2 and emitter.sm >= 90:
        return issue(f"m16n8k{4 * steps}.{_DOUBLES}", left, right, sums)
    for place, factor_of_a in enumerate(left):
        step, half = divmod(place, halves)
        own = slice(2 * half, 2 * half + 2)
        sums[own] = issue(f"m8n8k4.{_DOUBLES}", [factor_of_a], [right[step]], sums[own])
    return sums
