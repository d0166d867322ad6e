"""What is particular to the GPU in the LLVM IR: the kernel's header, address spaces, shared memory and inline PTX."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from bytewarp.errors import CompileError
from bytewarp.lowering.analysis.aliasing import alias_attributes
from bytewarp.lowering.backends.nvptx import erf, fp8
from bytewarp.lowering.backends.nvptx.assembly import inline_assembly
from bytewarp.lowering.backends.nvptx.latches import MEET, pin_latches
from bytewarp.lowering.backends.nvptx.lines import LineTable
from bytewarp.lowering.backends.nvptx.unrolling import FULLY, choose_unrolling
from bytewarp.lowering.backends.protocol import Program
from bytewarp.lowering.llvm.builder import Operand, i32
from bytewarp.lowering.llvm.emitter import Emitter
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Edge, Function, Operation, Parameter, Value
from bytewarp.tracer.types import Type

STATIC_SHARED_LIMIT = 48 * 1024
STACK_LIMIT = 512 * 1024
_CONSTANT_LIMIT = 64 * 1024
_DYNAMIC_ALIGNMENT = 1024
"""Enough for the widest swizzle pattern."""
_CHAINED = frozenset({ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.REMAINDER, ops.SHIFT_LEFT, ops.SHIFT_RIGHT, ops.CONVERT})
_MAX_CHAIN = 128
"""LLVM's scalar evolution walks a whole chain of such operations for each of its links, so longer ones are cut."""


class NvptxEmitter(Emitter):
    """The emitter that an intrinsic's `nvptx` lowering is given."""

    dialect = "nvptx"
    function_attributes = "convergent nounwind"
    address_spaces: ClassVar[Mapping[str, int]] = {"global": 1, "shared": 3, "constant": 4, "local": 5}

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.sm = program.architecture.sm
        # The suffix keeps the name apart from PTX's reserved words and from every other symbol.
        self.entry = re.sub(r"\W", "_", program.module.kernel.name, flags=re.ASCII).lstrip("_0123456789") + "_kernel"
        operations = [
            operation for function in program.module.functions.values() for operation in function.operations()
        ]
        has_breakpoint = any(operation.opcode is ops.BREAKPOINT for operation in operations)
        self.lines = LineTable(self) if program.options.lineinfo or has_breakpoint else None
        self._aliasing = alias_attributes(program.module, program.written)
        self._shared_offsets: dict[Operation, int] = {}
        self.shared_bytes = 0
        arrays = [operation for operation in operations if operation.opcode is ops.SHARED]
        for operation in sorted(arrays, key=lambda array: -array.attributes["alignment"]):
            self.shared_bytes += -self.shared_bytes % operation.attributes["alignment"]
            self._shared_offsets[operation] = self.shared_bytes
            self.shared_bytes += operation.attributes["size"]
            if self.shared_bytes > program.architecture.shared_limit:
                raise CompileError(
                    f"the kernel's shared arrays take {sum(array.attributes['size'] for array in arrays)} bytes, and "
                    f"a block on sm_{self.sm} has {program.architecture.shared_limit}",
                    "use smaller tiles",
                    operation.location,
                )
        self.extra_shared_bytes = 0
        """CUDA allows 48 KB of static shared memory. Above that, the arrays go at the start of the dynamic part."""
        if self.shared_bytes > STATIC_SHARED_LIMIT:
            self.extra_shared_bytes = self.shared_bytes + -self.shared_bytes % 128
        self._local_bytes = 0
        self._constant_tables: set[bytes] = set()
        self._unrolling = choose_unrolling(program.module.kernel) if program.options.opt >= 2 else {}
        for function in program.module.functions.values():
            pin_latches(function)
        self._loop_nodes: dict[Block, str] = {}
        self._chain_lengths: dict[Value, int] = {}
        self._converts_fp8 = self.sm >= 89 and program.architecture.ptx >= (78 if self.sm > 89 else 81)
        self._fp8_groups = fp8.find_groups(program.module) if self._converts_fp8 else {}
        self._awaited_sums: set[Value] = set()

    # For intrinsics.

    def asm(
        self,
        template: str,
        outputs: Mapping[str, Type | Sequence[Type]] | None = None,
        tied: Mapping[str, Operand | Sequence[Operand]] | None = None,
        **inputs: Any,
    ) -> list[Operand]:
        """Emit inline PTX, and return its outputs and then the new values of its tied operands, in one flat list.

            emitter.asm("ld.shared.v2.f32 $pair, [$address + $skip];", {"pair": [F32, F32]}, address=pointer, skip=8)

        `$name` or `${name}` is an output, a tied operand (read and written) or an input. A sequence becomes a vector,
        `{a, b}`. An input that is no `Operand` is pasted as text. A bool is a predicate, a shared pointer a 32-bit
        address, and an 8-bit value is held in 16 bits. Effects and convergence are those of the current operation.
        """
        return inline_assembly(self, self.operation.opcode, template, outputs or {}, tied or {}, inputs)

    def special_register(self, name: str) -> Operand:
        """Read a 32-bit register that LLVM knows, such as "tid.x"."""
        return self.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}")

    def dynamic_shared(self) -> Operand:
        """Return the start of the shared memory that the launch asked for, which is aligned to 128 bytes at least."""
        return self.offset(self._dynamic_base(), self.extra_shared_bytes)

    def _dynamic_base(self) -> Operand:
        # Static arrays are padded up to this alignment, so the widest is asked for only when there are none.
        alignment = 128 if self.shared_bytes and not self.extra_shared_bytes else _DYNAMIC_ALIGNMENT
        return self.variable("dynamic_shared", "external global", 0, "", alignment, types.SHARED)

    # The emitter's hooks.

    def emit_kernel(self, function: Function) -> None:
        parameters = self.program.parameters
        declared = [self._declare(position, parameter) for position, parameter in enumerate(parameters)]
        header = f"ptx_kernel void @{self.entry}({', '.join(text for _, text in declared)}) {self._kernel_attributes()}"
        with self.define(self.entry, header + (f" !dbg {self.lines.subprogram()}" if self.lines else "")):
            values = [
                self._receive(value, parameter) for (value, _), parameter in zip(declared, parameters, strict=True)
            ]
            if self.program.has_status:
                self.context = {"status": values[-2], "token": values[-1]}
            self.emit_body(function, values[: len(function.parameters)])

    def _declare(self, position: int, parameter: Parameter) -> tuple[Operand, str]:
        if parameter.blob_size:
            value = self.fresh(f"[{parameter.blob_size} x i8]*")
            facts = f'byval([{parameter.blob_size} x i8]) align {parameter.alignment} "nvvm.grid_constant"'
        elif parameter.type.is_pointer:
            value = self.fresh(parameter.type)
            facts = f"align {parameter.alignment} {self._aliasing.get(position, '')}".rstrip()
        else:
            value, facts = self.fresh("i8" if parameter.type is types.BOOL else parameter.type), ""
        return value, f"{value.type} {facts} {value.name}"

    def _receive(self, value: Operand, parameter: Parameter) -> Operand:
        if parameter.type is types.BOOL:
            return self.compare("ne", value, 0)
        if parameter.nonnegative:
            self.call("void", "llvm.assume", self.compare("sge", value, 0))
        return self.cast("bitcast", value, parameter.type)

    def _kernel_attributes(self) -> str:
        options = self.program.options
        bounded = options.max_threads or (1024 if options.min_blocks else None)
        settings = {
            "reqntid": options.block,
            "maxntid": None if options.block else bounded,
            "minctasm": options.min_blocks,
            "maxnreg": options.max_registers,
            "cluster_dim": options.cluster if options.cluster and math.prod(options.cluster) > 1 else None,
        }
        given = {name: value if isinstance(value, tuple) else (value,) for name, value in settings.items() if value}
        return self.function_attributes + "".join(f' "nvvm.{k}"="{",".join(map(str, v))}"' for k, v in given.items())

    def emit_operation(self, operation: Operation) -> None:
        if operation.opcode is MEET:
            self.invoke("void", 'asm sideeffect "", ""() nounwind convergent inaccessiblememonly')
            return
        if (group := self._fp8_groups.get(operation)) is not None:
            if operation is group.operations[-1]:
                self.locate(operation)
                results = fp8.convert(self, group, [self.operand(source) for source in group.sources])
                self.values.update(zip((it.result for it in group.operations), results, strict=True))
            return
        if operation.opcode is ops.CONVERT and operation.operands[0] in self._awaited_sums:
            if operation.result.type in (types.F16, types.BF16):
                return self._round_sum(operation)
        super().emit_operation(operation)
        if operation.opcode.name == "wgmma_wait":
            self._awaited_sums.update(it for it in operation.results if it.type is types.F32)
        elif operation.opcode.name == "global_size" and self._unrolling:
            # Seeing a product, LLVM would multiply it out in a loop that it strides, at a cost of many registers.
            self.call("void", "llvm.assume", self.compare("sgt", self._hide(operation.result), 0))
        elif operation.opcode in _CHAINED and operation.result.type.is_integer and operation.result.type.bits > 8:
            length = 1 + max(self._chain_lengths.get(value, 0) for value in operation.operands)
            self._chain_lengths[operation.result] = length % _MAX_CHAIN
            if length == _MAX_CHAIN:
                self._hide(operation.result)

    def _round_sum(self, conversion: Operation) -> None:
        """ptxas would pair it with its neighbour's, move that before the wait, and then serialise every `wgmma`."""
        self.locate(conversion)
        given = {"from": self.operand(conversion.operands[0])}
        (same,) = inline_assembly(self, ops.ADD, "add.rn.f32 $to, $from, 0f80000000;", {"to": types.F32}, {}, given)
        self.values[conversion.result] = self.narrow(same, conversion.result.type)

    def stop_in_debugger(self) -> None:
        self.asm("brkpt;")

    def _hide(self, value: Value) -> Operand:
        """Keep LLVM from seeing how an integer was computed. The move that does so costs nothing after ptxas."""
        self.values[value] = self._convert(f"mov.b{value.type.bits}", self.values[value], value.type)
        return self.values[value]

    def take(self, edge: Edge) -> None:
        target = self.labels[edge.target]
        if edge.target not in self._unrolling or not target.lines:
            super().take(edge)
            return
        count = self._unrolling[edge.target]
        wish = self.node(
            '!{!"llvm.loop.unroll.full"}' if count == FULLY else f'!{{!"llvm.loop.unroll.count", i32 {count}}}'
        )
        if edge.target not in self._loop_nodes:
            self._loop_nodes[edge.target] = self.node(f"distinct !{{!{len(self.metadata)}, {wish}}}")
        self.jump(target, *map(self.operand, edge.arguments), loop=self._loop_nodes[edge.target])

    def leave_kernel(self) -> None:
        self.do("ret void")

    def position(self) -> list[Operand]:
        return [self.special_register(f"{name}.{axis}") for name in ("ctaid", "tid") for axis in "xyz"]

    def shared(self, operation: Operation) -> Operand:
        offset, attributes = self._shared_offsets[operation], operation.attributes
        if self.extra_shared_bytes:
            return self.offset(self._dynamic_base(), offset)
        name, size = f"shared{list(self._shared_offsets).index(operation)}", max(attributes["size"], 1)
        # Wider alignment lets neighbouring accesses merge, and is free when the size is a multiple of it.
        alignment = max(attributes["alignment"], min(size & -size, 16))
        return self.variable(name, "internal global", size, "undef", alignment, types.SHARED)

    def local(self, operation: Operation) -> Operand:
        self._local_bytes += operation.attributes["size"]
        if self._local_bytes > STACK_LIMIT:
            cause = f"the kernel's local arrays take {self._local_bytes} bytes, and a thread can have {STACK_LIMIT}"
            raise CompileError(cause, "pass an array with a row for each thread instead")
        return super().local(operation)

    def table(self, data: bytes, pointer: Type, alignment: int) -> Operand:
        if pointer is types.CONSTANT:
            self._constant_tables.add(data)
            if (total := sum(map(len, self._constant_tables))) > _CONSTANT_LIMIT:
                raise CompileError(f"the kernel needs {total} bytes of constant memory, and has {_CONSTANT_LIMIT}")
        return super().table(data, pointer, alignment)

    def library_math(self, name: str, operands: Sequence[Operand]) -> Operand:
        if name == "erff":
            template = erf.ABSOLUTE_TEMPLATE if self.operation.attributes.get("absolute") else erf.TEMPLATE
            return inline_assembly(self, ops.MATH, template, {"erf": types.F32}, {}, {"x": operands[0]})[0]
        result = self.call(operands[0].type, f"__nv_{name}", *operands)
        return self._longer_side_or(result, *operands) if name in ("hypot", "hypotf") else result

    def _longer_side_or(self, hypotenuse: Operand, *sides: Operand) -> Operand:
        """A side that dwarfs the other is the exact answer, which libdevice can round up to infinity."""
        type = self.operation.result.type
        x, y = (self.call(type, f"llvm.fabs.f{type.bits}", side) for side in sides)
        for long, short in ((x, y), (y, x)):
            negligible = self.binary("fmul", long, self.constant(type, 2.0 ** (-27 if type.bits == 64 else -13)))
            hypotenuse = self.select(self.compare("ole", short, negligible), long, hypotenuse)
        return hypotenuse

    def _convert(self, instruction: str, value: Operand, type: Type) -> Operand:
        return inline_assembly(self, ops.CONVERT, f"{instruction} $to, $from;", {"to": type}, {}, {"from": value})[0]

    def widen(self, bits: Operand, source: Type) -> Operand:
        if source is types.E5M2:
            bits, source = self.binary("shl", self.cast("zext", bits, "i16"), 8), types.F16
        elif source is types.E4M3 and self._converts_fp8:
            pair = self._convert("cvt.rn.f16x2.e4m3x2", bits, types.U32)
            bits, source = self.cast("trunc", pair, "i16"), types.F16
        if source is types.F16:
            return self.cast("fpext", self.cast("bitcast", bits, "half"), "float")
        return super().widen(bits, source)

    def narrow(self, value: Operand, target: Type) -> Operand:
        if target is types.F16 or (target is types.BF16 and self.sm >= 80 and value.type == "float"):
            return self.cast("bitcast", self.cast("fptrunc", value, "half" if target is types.F16 else "bfloat"), "i16")
        return super().narrow(value, target)

    def integer_to_float(self, value: Operand, source: Type, target: Type) -> Operand:
        if target is not types.F64 or source not in (types.U8, types.U16):
            return super().integer_to_float(value, source, target)
        # The low bits of 2^52 count in ones. A subtraction has four times a conversion's rate, which limits pixel code.
        biased = self.binary("or", self.cast("zext", value, "i64"), (1023 + 52) << 52)
        return self.binary("fsub", self.cast("bitcast", biased, target), self.constant(target, 2.0**52))

    def float_to_integer(self, value: Operand, target: Type) -> Operand:
        source = "f32" if value.type == "float" else "f64"
        result = self._convert(f"cvt.rzi.{target.kind[0]}{target.bits}.{source}", value, target)
        if source == "f32" and target.bits == 32:
            return result
        # The instruction saturates, but only that one form is sure to turn NaN into 0.
        return self.select(self.compare("ord", value, value), result, Operand(result.type, "0"))

    def address(self, pointer: Operand, target: Type) -> Operand:
        """Hide where a generic address came from, or LLVM would compare it in the 32 bits of its own address space."""
        if pointer.type != self.type(types.GENERIC):
            return super().address(pointer, target)
        return self.cast("trunc", self._convert("mov.b64", super().address(pointer, types.U64), types.U64), target)

    def _failed_before(self) -> Operand:
        return self.variable("failed_before", "internal global", 4, "zeroinitializer", 4, types.GLOBAL)

    def break_off(self) -> None:
        # If a thread might end with a wgmma in flight, ptxas serialises every wgmma in the kernel.
        # The wait joins the warp, so it is safe only where all lanes leave together, and not after a check.
        if self.operation.attributes.get("in_flight"):
            inline_assembly(self, ops.CALL, "wgmma.wait_group.sync.aligned 0;", {}, {}, {})

    def raise_abort(self) -> None:
        if "waits" in self.program.traits:
            self.store(i32(1), self._failed_before(), 4, volatile=True)

    def poll_abort(self) -> None:
        # The abort flag is across the bus. It is read only once a flag in device memory says that it may be set.
        if "status" in self.context:
            with self.when(self.compare("ne", self.load("i32", self._failed_before(), 4, volatile=True), 0)):
                super().poll_abort()

    def assembly(self, template: str, operation: Operation, operands: Sequence[Operand]) -> Sequence[Operand]:
        outputs = {str(index): value.type for index, value in enumerate(operation.results)}
        inputs = {str(index): value for index, value in enumerate(operands, len(outputs))}
        return inline_assembly(self, operation.opcode, template, outputs, {}, operation.attributes | inputs)

    def locate(self, operation: Operation) -> None:
        if self.lines and self.function is self.program.module.kernel:
            self.suffix = f", !dbg {self.lines.location(operation.location)}"
