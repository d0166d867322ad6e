"""Exports a Python device function as LTO-IR, with the calling convention of CUDA C++."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from types import FunctionType
from typing import Any

from bytewarp.core.variants.table import compiler_lock
from bytewarp.cpp.exports import Export, checked_name, use_cuda_assertions
from bytewarp.cpp.layout import CType, Prototype, identifier, pointer
from bytewarp.cpp.values import put_together, take_apart
from bytewarp.errors import CompileError, Location
from bytewarp.lowering.backends.nvvm.emitter import NvvmEmitter
from bytewarp.lowering.backends.protocol import Artifact, Program
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.lowering.options import CompileOptions
from bytewarp.lowering.passes import DEFAULT_PASSES, coarsen_threads
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Function, Module, Operation, Value
from bytewarp.tracer.options import TraceOptions
from bytewarp.tracer.values.abstract import Abstract, Scalar, Tuple

_EXTENSIONS = {"bool": "zeroext ", "signed": "signext ", "unsigned": "zeroext "}


def export_function(
    function: Callable[..., Any], *, name: str | None = None, arch: str = "sm_75", boundscheck: bool = True
) -> Export:
    """Compile a function whose annotations give its C++ types. The result links for `arch` and all later ones."""
    from bytewarp.tracer.trace import trace_function

    if not isinstance(function, FunctionType):
        raise CompileError(
            f"export_function() takes a plain function, not {function!r}", "for a kernel, use export_kernel()"
        )
    name, prototype = checked_name(name or function.__name__), Prototype.of(function)

    @Primitive
    def entry(context: Context, *scalars: Scalar) -> Abstract:
        code, values = function.__code__, (scalar.ssa for scalar in scalars)
        context.location = Location(code.co_filename, code.co_firstlineno, code.co_name)
        returned = context.call(function, [put_together(context, values, type) for _, type in prototype.parameters])
        results = take_apart(context, returned, prototype.result, f"the result of {name}()") if prototype.result else []
        if prototype.result is None and getattr(returned, "value", ...) is not None:
            raise CompileError(f"{name}() returns {context.describe(returned)}", "annotate its result")
        return Tuple(map(Scalar, results))

    arguments = [Scalar(Value(leaf)) for _, type in prototype.parameters for _, leaf, _ in type.leaves()]
    trace = TraceOptions("cuda", arch, boundscheck, small_grid=False)
    with compiler_lock:
        module = trace_function(entry, arguments, trace)
    code = compile_function(module, FunctionBackend(_symbol(name, prototype), prototype), CompileOptions(trace))
    title = f"// The Python function {function.__qualname__}, compiled by bytewarp into {name}.ltoir.\n#pragma once\n"
    header = "\n".join([title, *dict.fromkeys(prototype.definitions()), _declaration(name, prototype)])
    return Export(name, "ltoir", code, header)


def compile_function(module: Module, backend: FunctionBackend, options: CompileOptions) -> bytes:
    """Compile a traced function whose parameters and results are the leaves of the back end's prototype."""
    from bytewarp.lowering.pipeline import compile_module

    passes = (
        *(item for item in DEFAULT_PASSES if item is not coarsen_threads),
        _keep_shared_memory,
        use_cuda_assertions,
    )
    with compiler_lock:
        return compile_module(module, dataclasses.replace(options, backend=backend, passes=passes)).code


def _keep_shared_memory(module: Module) -> None:
    """Leave shared arrays uncleared: they outlive a call, which not every thread of the block need make."""
    for function in module.functions.values():
        for operation in function.operations():
            if operation.opcode is not ops.LOCAL:
                operation.attributes.pop("zeroed", None)


def _symbol(name: str, prototype: Prototype) -> str:
    return name if all(_is_scalar(member.type) for member in prototype.frame().members) else f"{name}_by_address"


def _declaration(name: str, prototype: Prototype) -> str:
    """Return the header's declaration of the function.

    Structs cross by address, behind an inline wrapper: by value, the linker would not inline the call.
    """
    symbol, result = _symbol(name, prototype), prototype.result
    if symbol == name:
        return f'extern "C" __device__ {prototype.head(name)};\n'
    parameters = [type if _is_scalar(type) else pointer(type, "const ") for _, type in prototype.parameters]
    arguments = ["&" * (not _is_scalar(type)) + identifier(title) for title, type in prototype.parameters]
    if result is None or _is_scalar(result):
        body = f"return {symbol}({', '.join(arguments)});"
    else:
        body = f"{result.name} result_; {symbol}({', '.join([*arguments, '&result_'])}); return result_;"
        parameters, result = [*parameters, pointer(result, "")], None
    inner = Prototype(tuple((f"argument{n}", type) for n, type in enumerate(parameters)), result)
    return (
        f'extern "C" __device__ {inner.head(symbol)};\n\n__device__ inline {prototype.head(name)} {{\n    {body}\n}}\n'
    )


@dataclasses.dataclass
class FunctionBackend:
    """Compiles a module's entry as a device function, with libNVVM."""

    symbol: str
    prototype: Prototype
    format: str = "ltoir"
    """Or "ptx"."""
    returns_structs: bool = False
    """A struct is returned by value, and not through a last parameter."""

    name = "nvvm function"
    target = "cuda"
    dialect = "nvptx"

    def compile(self, program: Program) -> Artifact:
        from bytewarp.lowering.backends.nvvm.backend import translate

        emitter = _FunctionEmitter(program, self)
        if emitter.extra_shared_bytes or program.traits & {"links", "cooperative"}:
            cause = "an exported function cannot call C++, synchronise the grid or have over 48 KB of shared arrays"
            raise CompileError(cause, "export the whole kernel")
        return Artifact(self.format, translate(emitter), self.symbol)


class _FunctionEmitter(NvvmEmitter):
    """Emits the module's entry as the device function that `_declaration` declares."""

    def __init__(self, program: Program, backend: FunctionBackend) -> None:
        super().__init__(program)
        self.entry, self._prototype, self.to_lto = backend.symbol, backend.prototype, backend.format == "ltoir"
        result = backend.prototype.result
        self._result_type = self._spell(result) if result and _is_scalar(result) else None
        if result and not self._result_type and backend.returns_structs:
            self._result_type = f"{{{', '.join(self.type(leaf) for _, leaf, _ in result.leaves())}}}"
        self._result_address = [self.fresh("i8*")] if result and not self._result_type else []

    def _spell(self, type: CType) -> str:
        return self.type(next(type.leaves())[1]) if _is_scalar(type) else "i8*"

    def emit_kernel(self, function: Function) -> None:
        given = [(self.fresh(self._spell(type)), type) for _, type in self._prototype.parameters]
        declared = [f"{value.type} {_extension(type)}{value.name}" for value, type in given]
        declared += map(str, self._result_address)
        head = f"{_extension(self._prototype.result)}{self._result_type or 'void'} @{self.entry}"
        lines = f" !dbg {self.lines.subprogram()}" if self.lines else ""
        with self.define(self.entry, f"{head}({', '.join(declared)}) {self.function_attributes}{lines}"):
            scalars: list[Operand] = []
            for value, type in given:
                scalars += [value] if _is_scalar(type) else [self.get(leaf, value, at) for at, leaf, _ in type.leaves()]
            self.emit_body(function, scalars)

    def _terminate(self, operation: Operation, operands: list[Operand]) -> None:
        result = self._prototype.result
        if operation.opcode is not ops.RETURN or self.function is not self.program.module.kernel or result is None:
            super()._terminate(operation, operands)
        elif self._result_type:
            self.do(f"ret {operands[0] if _is_scalar(result) else self.pack(operands)}")
        else:
            for operand, (offset, leaf, _) in zip(operands, result.leaves(), strict=True):
                self.put(operand, leaf, self._result_address[0], offset)
            self.do("ret void")

    def leave_kernel(self) -> None:
        self.do(f"ret {self._result_type} undef" if self._result_type else "ret void")


def _is_scalar(type: CType) -> bool:
    """Say whether a type is a scalar in C++, where complex numbers and floats below 32 bits are structs."""
    if type.kind != "number":
        return type.kind == "pointer"
    return not type.number.complex and (not type.number.type.is_float or type.dtype.itemsize >= 4)


def _extension(type: CType | None) -> str:
    return _EXTENSIONS[type.number.type.kind] if type and _is_scalar(type) and type.dtype.itemsize < 4 else ""
