"""What exported functions and kernels have in common: their files, and checks that work without bytewarp."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Effect, intrinsic
from bytewarp.lowering.llvm.builder import Operand, i32, i64
from bytewarp.lowering.passes import rewrite
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Module, Operation


@dataclasses.dataclass(frozen=True)
class Export:
    """Code, and the header that C++ needs to use it."""

    name: str
    format: str
    """One of "ltoir", "ptx" and "cubin"."""
    code: bytes = dataclasses.field(repr=False)
    header: str = dataclasses.field(repr=False)

    def write(self, folder: str | os.PathLike[str] = ".") -> tuple[Path, Path]:
        """Write NAME.FORMAT and NAME.h, and return their paths."""
        os.makedirs(folder, exist_ok=True)
        code, header = Path(folder, f"{self.name}.{self.format}"), Path(folder, f"{self.name}.h")
        code.write_bytes(self.code)
        header.write_text(self.header, encoding="utf-8")
        return code, header


def checked_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise CompileError(f"{name!r} is not a name in C++", "export it under another, with name=...")
    return name


@intrinsic(effects=Effect.ORDER | Effect.FAIL)
def cuda_assert(context: Context) -> None:
    """Unless the operand is true, fail with `message` as `assert` does in CUDA C++."""
    raise CompileError("write assert")


@cuda_assert.nvptx
def _lower(emitter: Any, operation: Operation, condition: Operand) -> None:
    def string(text: str) -> Any:
        table = emitter.table(text.encode(errors="replace") + b"\0", types.GLOBAL, 1)
        return emitter.cast("addrspacecast", table, types.GENERIC)

    file, line, function = operation.location.shown[:3] if operation.location else ("", 0, "")
    onward, failed = emitter.label(), emitter.label()
    emitter.branch(condition, onward, failed, likely=True)
    emitter.start(failed)
    emitter.break_off()
    message, place = string(operation.attributes["message"]), string(os.path.basename(file))
    emitter.call("void", "__assertfail", message, place, i32(line), string(function), i64(1))
    emitter.end_thread()
    emitter.start(onward)


def use_cuda_assertions(module: Module) -> None:
    """Make a module independent of the status block, which only bytewarp's launcher provides."""
    for at in rewrite(module):
        operation, attributes = at.operation, at.operation.attributes
        if operation.opcode is ops.PRINT or (operation.opcode is ops.CALL and "recursive" in attributes):
            what = "print" if operation.opcode is ops.PRINT else "recursion"
            raise CompileError(f"exported code cannot use {what}", "it needs bytewarp's launcher", operation.location)
        if operation.opcode is ops.CHECK:
            message = re.sub(r"\{[^{}]*\}", "?", f"{attributes['exception']}: {attributes['message']}")
            at.insert(Operation(cuda_assert, operation.operands[:1], [], {"message": message}, operation.location))
            at.replace()
