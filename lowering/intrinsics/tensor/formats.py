"""The element types that tensor cores multiply, and the registers in which a warp holds A and the sums."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsics import emulation as cpu
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.types import BF16, E4M3, E5M2, F16, F32, I8, I32, U8, Type

DEPTH_BYTES = 32
"""The extent along K of every dense instruction."""
_TF32_BITS = 0xFFFFE000


class Format(NamedTuple):
    name: str
    """As PTX spells it."""
    family: str
    """A and B may differ within one family."""
    sums: Type


FORMATS = {
    F16: Format("f16", "f16", F32),
    BF16: Format("bf16", "bf16", F32),
    F32: Format("tf32", "tf32", F32),
    E4M3: Format("e4m3", "fp8", F32),
    E5M2: Format("e5m2", "fp8", F32),
    I8: Format("s8", "int8", I32),
    U8: Format("u8", "int8", I32),
}
SUMS_NAMES = {F32: "f32", I32: "s32"}


def common_format(a: Type, b: Type) -> Format:
    """Return the format of A, if the tensor cores can multiply it by B."""
    for type in (a, b):
        if type not in FORMATS:
            known = ", ".join(known.dtype_name for known in FORMATS)
            raise CompileError(f"tensor cores cannot multiply {type.dtype_name}", f"they take {known}")
    if FORMATS[a].family != FORMATS[b].family:
        raise CompileError(f"tensor cores cannot multiply {a.dtype_name} by {b.dtype_name}")
    return FORMATS[a]


def sum_position(lane: Any, register: Any) -> tuple[Any, Any]:
    """Return the row, of a warp's 16, and the column of the sum that a lane holds in a register."""
    return lane // 4 + register // 2 % 2 * 8, lane % 4 * 2 + register // 4 * 8 + register % 2


# The rest serves the CPU.


def gather(name: str, registers: Any, row_groups: int, dtype: Any) -> Any:
    """Put a lane's registers where they belong in an operand of 8 * `row_groups` rows. Sync the warp to use it."""
    row_words = 4 * len(registers) // row_groups
    words = cpu.scratch("warp", name, (8 * row_groups, row_words), np.uint32)
    row, word = divmod(cpu.lane(), 4)
    for index in unroll(len(registers)):
        words[row + index % row_groups * 8, word + index // row_groups * 4] = registers[index]
    return cpu.scratch("warp", name, (8 * row_groups, 4 * row_words // dtype.itemsize), dtype)


def factor(element: Any, dtype: Any) -> Any:
    """Return the number that the hardware sees in an element, wide enough that a step's sum is not rounded twice."""
    if dtype == np.float32:
        return np.float64((element.view(np.uint32) & _TF32_BITS).view(np.float32))
    return np.int64(element) if dtype.kind in "iu" else np.float64(element)
