"""Compiles the LLVM IR of a kernel to PTX, linking libdevice when the kernel calls it."""

from __future__ import annotations

import functools
import re
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.lowering.architecture import Architecture, Needs
from bytewarp.lowering.backends.nvptx import errata, libdevice
from bytewarp.lowering.backends.nvptx.emitter import STACK_LIMIT, NvptxEmitter
from bytewarp.lowering.backends.protocol import Artifact, Program, find_backend
from bytewarp.lowering.compiled import lay_out

_TRIPLE = "nvptx64-nvidia-cuda"
_SWITCHES = (
    "-nvvm-reflect-add=__CUDA_PREC_SQRT=1",  # Or libdevice's square roots would be approximate.
    "-nvptx-short-ptr",  # Shared, local and constant addresses take 32 bits, as they do in the hardware.
)
_USUAL_PARAMETER_BYTES, _MOST_PARAMETER_BYTES = 4096, 32764
_MAX_BLOCKS_FOR_GVN = 256
"""At level 3, the code generator runs GVN after it has chained addresses, which takes cubic time in the blocks."""


class NvptxBackend:
    name = "nvptx"
    target = "cuda"
    dialect = "nvptx"

    def compile(self, program: Program) -> Artifact:
        from bytewarp.lowering.llvm import native

        if "links" in program.traits and program.options.backend is None:
            return find_backend("nvvm", self.target).compile(program)  # Only its output can be optimised with C++.
        admit_parameters(program)
        with program.timing("emit"):
            emitter = NvptxEmitter(program)
            emitter.emit_module()
        level = program.options.opt
        with native.LOCK:
            machine = _machine(program.architecture, level)
            heading = [f'target datalayout = "{machine.target_data}"', f'target triple = "{_TRIPLE}"']
            text = emitter.render(*heading, *(emitter.lines.heading() if emitter.lines else ()))
            program.show("llvm", lambda: text)
            with program.timing("llvm"):
                module = native.parse(text)
                if called := [name for name in emitter.definitions if name.startswith("__nv_")]:
                    libdevice.link(module, called)
                if level:
                    native.optimise(module, machine, level)
            program.show("optimised llvm", lambda: str(module))
            with program.timing("ptx"):
                if level > 2 and sum(1 for function in module.functions for _ in function.blocks) > _MAX_BLOCKS_FOR_GVN:
                    machine = _machine(program.architecture, 2)
                # LLVM numbers calls in its comments with a counter that outlives the module.
                ptx = errata.corrected(re.sub(r" // callseq .*", "", machine.emit_assembly(module)))
        program.show("ptx", lambda: ptx)
        if unknown := re.search(r"^\.extern \.func\s*(?:\([^)]*\))?\s*(llvm[^\s(]*)", ptx, re.MULTILINE):
            raise CompileError(f"a lowering calls {unknown[1]}, which LLVM does not have")
        return Artifact(
            "ptx",
            ptx.encode(),
            emitter.entry,
            static_shared_bytes=0 if emitter.extra_shared_bytes else emitter.shared_bytes,
            extra_shared_bytes=emitter.extra_shared_bytes,
            stack_bytes=bound_stack(ptx, program.options.max_depth) if emitter.is_recursive else 0,
            details={"ptx": program.architecture.ptx},
        )


BACKEND = NvptxBackend()


def admit_parameters(program: Program) -> None:
    size = max((slot.offset + slot.size for slot in lay_out(program.parameters)), default=0)
    if size > _MOST_PARAMETER_BYTES:
        cause = f"the kernel's arguments take {size} bytes, and a launch can pass {_MOST_PARAMETER_BYTES}"
        raise CompileError(cause, "pass a long tuple as an array")
    if size > _USUAL_PARAMETER_BYTES:
        program.architecture = program.architecture.granting(Needs(ptx=81))


@functools.cache
def _target() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # These switches are global to LLVM, but only its NVPTX target reads them.
    for switch in _SWITCHES:
        llvm.set_option("bytewarp", switch)
    return llvm.Target.from_triple(_TRIPLE)


@functools.cache
def _machine(architecture: Architecture, level: int) -> Any:
    return _target().create_target_machine(cpu=str(architecture), features=f"+ptx{architecture.ptx}", opt=level)


def bound_stack(ptx: str, depth: int) -> int:
    """Bound a recursive kernel's stack. A frame holds at most its local arrays and each of its virtual registers."""
    total = 1024
    for text in re.split(r"^(?=\.func|\.visible \.entry)", ptx, flags=re.MULTILINE):
        frame = 32 + sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", text)))
        registers = re.findall(r"\.reg \.[bf](\d+)\s+%\w+<(\d+)>", text)
        frame += sum(max(int(bits) // 8, 4) * int(count) for bits, count in registers)
        total += frame * (depth + 1 if text.startswith(".func") and registers else 1)
    if total > STACK_LIMIT:
        cause = f"recursion {depth} calls deep may need {total} bytes of stack, and a thread can have {STACK_LIMIT}"
        raise CompileError(cause, "lower max_depth, or use smaller local arrays")
    return total + -total % 16
