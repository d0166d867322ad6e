"""A transform for the CPU that keeps large local arrays off the stack."""

from __future__ import annotations

from bytewarp.lowering.passes.cursor import rewrite
from bytewarp.lowering.requests import request_scratch
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Module, Opcode
from bytewarp.tracer.types import GENERIC, I32, I64, LOCAL

_MAX_LOCAL_BYTES = 1 << 12
_PADDING = 320
"""Arrays whose distance is a large power of two would compete for the same sets of the cache."""


def move_locals_to_scratch(module: Module) -> None:
    """Give each thread of a flat launch a stretch of scratch memory. Pages that it never touches cost nothing."""
    offsets, size = {}, 0
    for operation in module.kernel.operations():
        if operation.opcode is ops.LOCAL and operation.attributes["size"] > _MAX_LOCAL_BYTES:
            offsets[operation] = size
            size += -(-operation.attributes["size"] // 64) * 64 + _PADDING
    if not offsets:
        return
    scratch = request_scratch(module, size, "threads")
    for at in rewrite(module.kernel):
        if at.operation in offsets:
            thread = at.emit(ops.CONVERT, at.emit(Opcode.registry["global_id"], type=I32, axis=0), type=I64)
            own = at.emit(ops.OFFSET, scratch, thread, scale=size)
            start = at.emit(ops.OFFSET, own, Constant(I64, offsets[at.operation]), scale=1)
            at.replace(at.emit(ops.CONVERT, at.emit(ops.CONVERT, start, type=GENERIC), type=LOCAL))
