"""`mma.sp`: one warp multiplies small matrices, of which the left one is half zeros and is stored without them."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Expansion, Needs, intrinsic
from bytewarp.lowering.intrinsics import emulation as cpu
from bytewarp.lowering.intrinsics.arguments import choice, word
from bytewarp.lowering.intrinsics.tensor.formats import DEPTH_BYTES, common_format, factor, gather, sum_position
from bytewarp.lowering.intrinsics.tensor.fragments import read_fragment
from bytewarp.lowering.intrinsics.tensor.warp_mma import instruction_form, read_sums
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.mir.ir import Operation
from bytewarp.tracer.values.abstract import Abstract, Scalar, Tuple

_ORDERED_FROM_PTX = 85


def _column(metadata: Any, selector: int, size: int, row: Any, k: Any) -> Any:
    """Return where in its row of A the stored element `k` lies, for elements of `size` bytes."""
    quad, lower = row % 8 * 4, row // 8
    if size == 1:
        return k // 2 * 4 + (int(metadata[quad + k // 16 * 2 + lower]) >> k % 16 * 2 & 3)
    half = k * size // 2  # A float32 has the fields of its two halves.
    field = int(metadata[quad + 2 * selector + half // 8]) >> 16 * lower + half % 8 * 2 & 3
    return (half // 2 * 4 + field) * 2 // size


def _multiply_on_cpu(operands: Any, a_dtype: Any, b_dtype: Any, sums_type: Any, selector: int) -> Any:
    cpu.sync_warp()
    a, b = gather("a", operands[:4], 2, a_dtype), gather("wide b", operands[4:8], 1, b_dtype)
    metadata = cpu.scratch("warp", "metadata", 32, np.uint32)
    metadata[cpu.lane()] = operands[12]
    cpu.sync_warp()
    results = []
    for register in unroll(4):
        row, column = sum_position(cpu.lane(), register)
        total = np.int64(0) if sums_type.kind == "i" else np.float64(0)
        for k in range(a.shape[1]):
            depth = _column(metadata, selector, a_dtype.itemsize, row, k)
            total += factor(a[row, k], a_dtype) * factor(b[column, depth], b_dtype)
        results.append((operands[8 + register] + total).astype(sums_type))
    return tuple(results)


def _cpu_arguments(operation: Operation, operands: list[Abstract]) -> list[Any]:
    a, b = (types.named(operation.attributes[name]).dtype for name in "ab")
    return [tuple(operands), a, b, operation.results[0].type.dtype, operation.attributes["selector"]]


def _needs(operation: Operation) -> Needs:
    is_fp8 = types.named(operation.attributes["a"]) in (types.E4M3, types.E5M2)
    return Needs(sm=89, ptx=84) if is_fp8 else Needs(sm=80, ptx=71)


@intrinsic(convergent=True, needs=_needs, cpu=Expansion(_multiply_on_cpu, _cpu_arguments))
def sparse_mma(
    context: Context, a: Abstract, b: Abstract, sums: Abstract, metadata: Abstract, selector: Any = 0
) -> Abstract:
    """Return `a @ b + sums` as `mma` does, for an A with two zeros in each run of four along a row (`mma.sp`).

    K is 64 bytes. `a` is a `Fragment` of 4 registers, which holds the other elements as `mma` takes a dense A, and `b`
    is one of 4. `metadata` is a 32-bit word of 2-bit fields, lowest first. Each is a stored element's place in its run,
    and the two of a run must increase. Lanes `4 * r` to `4 * r + 3` describe rows `r` and `r + 8`:

    - 16-bit elements: lane `4 * r + 2 * selector` describes the first half of K, and the next lane the second. The low
      16 bits are for row `r`. `selector` is 0 or 1.
    - float32: likewise, but one element of each two is zero. `0b0100` keeps the first and `0b1110` the second.
    - 8-bit elements: lanes `4 * r` and `4 * r + 1` describe the first half of K, in one row each, and the next two the
      second. `selector` is 0.
    """
    (left, a_type), (right, b_type) = read_fragment(context, a, "a"), read_fragment(context, b, "b")
    type = common_format(a_type, b_type).sums
    if (len(left), len(right)) != (4, 4):
        raise CompileError(f"sparse_mma takes fragments of 4 and 4 registers, not {len(left)} and {len(right)}")
    chosen = choice(context, selector, "the selector", (0,) if a_type.size == 1 else (0, 1))
    operands = [*left, *right, *read_sums(context, sums, 4, type), word(context, metadata, "the metadata")]
    results = context.emit(sparse_mma, operands, [type] * 4, a=a_type.name, b=b_type.name, selector=chosen)
    return Tuple(map(Scalar, results))


@sparse_mma.nvptx
def _multiply(emitter: Any, operation: Operation, *operands: Any) -> Any:
    # The ISA advises the ordered form for speed on newer GPUs, but it would shut out drivers before 555.
    name = "mma.sp::ordered_metadata" if emitter.program.architecture.ptx >= _ORDERED_FROM_PTX else "mma.sp"
    return emitter.asm(
        f"{name}.sync.aligned.{instruction_form(operation, 2 * DEPTH_BYTES)} $d, $a, $b, $c, $metadata, $selector;",
        {"d": [result.type for result in operation.results]},
        a=operands[:4],
        b=operands[4:8],
        c=operands[8:12],
        metadata=operands[12],
        selector=operation.attributes["selector"],
    )
