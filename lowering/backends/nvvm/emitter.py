"""NVVM IR: the default back end's LLVM IR, in the words of LLVM 7, which is what libNVVM reads below sm_100."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bytewarp.lowering.backends.nvptx.emitter import NvptxEmitter
from bytewarp.lowering.backends.protocol import Program
from bytewarp.lowering.backends.toolkit import Input
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.tracer import types
from bytewarp.tracer.mir.ir import Function, Operation, Parameter
from bytewarp.tracer.types import Type

Builder = Callable[[str, tuple[str, ...]], Sequence[Input]]
"""Gives code to link with, for an architecture and the pieces that the kernel asked of it."""

_LAYOUT = (
    "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64-"
    "v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
)
_OPAQUE_FROM = 100
_LIBDEVICE = {name: name for name in ("fabs", "floor", "ceil", "trunc", "rint", "copysign")} | {
    "minimumnum": "fmin",
    "maximumnum": "fmax",
}
"""LLVM's float intrinsics that NVVM IR lacks, and the functions that do the same."""
_METADATA = {
    "spFlags: DISPFlagDefinition | DISPFlagOptimized": "isDefinition: true, isOptimized: true",
    'i32 2, !"Debug Info Version"': 'i32 1, !"Debug Info Version"',  # As NVRTC has it, or the two would not link.
}
_ANNOTATIONS = {"reqntid": "reqntid{}", "maxntid": "maxntid{}", "cluster_dim": "cluster_dim_{}"}


class NvvmEmitter(NvptxEmitter):
    """Every `nvptx` lowering works with this emitter too."""

    typed_pointers = True

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.to_lto = "links" in program.traits
        """The result is LTO-IR, and not PTX."""
        self.links: dict[Builder, dict[str, None]] = {}
        self._annotations: list[str] = []
        self._parameter_types: list[str] = []

    def link(self, builder: Builder, piece: str) -> None:
        """Have the kernel linked with other code. Each builder is called once, with all of its pieces."""
        self.links.setdefault(builder, {})[piece] = None

    def put(self, value: Operand, type: Type, frame: Operand, offset: int) -> None:
        """Store a scalar in a struct, as C++ would."""
        stored = self.cast("zext", value, "i8") if type is types.BOOL else value
        self.store(stored, self.offset(frame, offset), type.size)

    def get(self, type: Type, frame: Operand, offset: int) -> Operand:
        """Load a scalar from a struct."""
        value = self.load("i8" if type is types.BOOL else type, self.offset(frame, offset), type.size)
        return self.compare("ne", value, 0) if type is types.BOOL else value

    def text(self) -> str:
        """Return the whole module."""
        heading = [f'target datalayout = "{_LAYOUT}"', 'target triple = "nvptx64-nvidia-cuda"']
        heading += self.lines.heading() if self.lines else ()
        heading.append(f"!nvvmir.version = !{{{self.node('!{i32 2, i32 0, i32 3, i32 1}')}}}")
        heading.append(f"!nvvm.annotations = !{{{', '.join(self._annotations)}}}")
        return self.render(*heading)

    def node(self, text: str) -> str:
        for modern, older in _METADATA.items():
            text = text.replace(modern, older)
        return super().node(text)

    def emit_kernel(self, function: Function) -> None:
        super().emit_kernel(function)
        properties = ['!"kernel", i32 1']
        for name, values in re.findall(r'"nvvm\.(\w+)"="([\d,]+)"', super()._kernel_attributes()):
            pattern = _ANNOTATIONS.get(name, name)
            properties += [
                f'!"{pattern.format(axis)}", i32 {n}' for axis, n in zip("xyz", values.split(","), strict=False)
            ]
        blobs = [f"i32 {place}" for place, parameter in enumerate(self.program.parameters, 1) if parameter.blob_size]
        if blobs:
            properties.append('!"grid_constant", ' + self.node(f"!{{{', '.join(blobs)}}}"))
        signature = f"void ({', '.join(self._parameter_types)})"
        self._annotations = [self.node(f"!{{{signature}* @{self.entry}, {text}}}") for text in properties]
        # Or link-time optimisation would remove the kernel, which nothing calls.
        used = f"[1 x i8*] [i8* bitcast ({signature}* @{self.entry} to i8*)]"
        self.definitions["llvm.used"] = f'@llvm.used = appending global {used}, section "llvm.metadata"'

    def _kernel_attributes(self) -> str:
        return self.function_attributes

    def _declare(self, position: int, parameter: Parameter) -> tuple[Operand, str]:
        value, text = super()._declare(position, parameter)
        self._parameter_types.append(value.type)
        if parameter.blob_size:
            pointee = f"({value.type[:-1]})" * (self.sm >= _OPAQUE_FROM)
            text = f"{value.type} byval{pointee} align {parameter.alignment} {value.name}"
        return value, text

    def binary(self, instruction: str, left: Operand, right: Operand | int) -> Operand:
        if instruction == "fmul" and self.to_lto and isinstance(right, Operand):
            # The linker fuses plain products as C++ wants, but here that is for a pass to decide.
            return self.call(left.type, f"llvm.nvvm.mul.rn.{left.type[0]}", left, right)
        return super().binary(instruction, left, right)

    def let(self, type: Type | str, instruction: str) -> Operand:
        if instruction.startswith("fneg "):
            _, kind, value = instruction.split(" ", 2)
            instruction = f"fsub {kind} -0.0, {value}"
        return super().let(type, instruction)

    def call(self, result: Type | str, name: str, *arguments: Operand, attributes: str = "") -> Operand:
        if match := re.fullmatch(r"(llvm\.m..imum)(\.f\d+)", name):
            number = self.call(result, f"{match[1]}num{match[2]}", *arguments)
            return self.select(self.compare("uno", *arguments), self.binary("fadd", *arguments), number)
        if (match := re.fullmatch(r"llvm\.(\w+)\.f(32|64)", name)) and match[1] in _LIBDEVICE:
            name = f"__nv_{_LIBDEVICE[match[1]]}{'f' * (match[2] == '32')}"
        return super().call(result, name, *arguments, attributes=attributes)

    def cast(self, instruction: str, value: Operand, type: Type | str) -> Operand:
        # NVVM IR has no 16-bit floats, so they stay integers, and are converted by inline PTX.
        if instruction == "bitcast" and {value.type, type} & {"half", "bfloat"}:
            return Operand(self.type(type), value.name)
        if instruction == "fpext" and value.type == "half":
            return self._convert("cvt.f32.f16", Operand("i16", value.name), types.F32)
        if instruction == "fptrunc" and type in ("half", "bfloat"):
            kinds = f"{'f16' if type == 'half' else 'bf16'}.{'f32' if value.type == 'float' else 'f64'}"
            return Operand(self.type(type), self._convert(f"cvt.rn.{kinds}", value, types.U16).name)
        return super().cast(instruction, value, type)

    def asm(
        self,
        template: str,
        outputs: Mapping[str, Type | Sequence[Type]] | None = None,
        tied: Mapping[str, Operand | Sequence[Operand]] | None = None,
        **inputs: Any,
    ) -> list[Operand]:
        """libNVVM's inline PTX takes no predicates, so a bool crosses as an integer, and is converted inside."""
        wanted = dict(outputs or {})
        read = [name for name, value in inputs.items() if isinstance(value, Operand) and value.type == "i1"]
        written = [name for name, type in wanted.items() if type in (types.BOOL, "i1")]
        if not read + written:
            return super().asm(template, outputs, tied, **inputs)
        before = [f".reg .pred flag_{name};" for name in read + written]
        before += [f"setp.ne.u32 flag_{name}, ${{word_{name}}}, 0;" for name in read]
        after = [f"selp.u32 ${{word_{name}}}, 1, 0, flag_{name};" for name in written]
        inputs |= {f"word_{name}": self.cast("zext", inputs[name], "i32") for name in read}
        inputs |= {name: f"flag_{name}" for name in read + written}
        flags: list[bool] = []
        carried: dict[str, Type | Sequence[Type]] = {}
        for name, type in wanted.items():
            flags += [name in written] * (1 if isinstance(type, Type | str) else len(type))
            carried |= {f"word_{name}": types.U32} if name in written else {name: type}
        results = super().asm("\n".join(["{", *before, template, *after, "}"]), carried, tied, **inputs)
        flags += [False] * (len(results) - len(flags))
        return [self.compare("ne", value, 0) if flag else value for value, flag in zip(results, flags, strict=True)]

    def assembly(self, template: str, operation: Operation, operands: Sequence[Operand]) -> Sequence[Operand]:
        outputs = {str(index): value.type for index, value in enumerate(operation.results)}
        inputs = {str(index): value for index, value in enumerate(operands, len(outputs))}
        return self.asm(template, outputs, {}, **(operation.attributes | inputs))
