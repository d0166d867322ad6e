"""The LLVM instructions for each core operation of the MIR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from bytewarp.lowering.llvm.builder import FALSE, Operand
from bytewarp.lowering.llvm.target import Target
from bytewarp.lowering.operations import BEGIN_THREAD, POLL
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Opcode, Operation
from bytewarp.tracer.types import BOOL, F32, Type

_COLUMN = {"signed": 0, "unsigned": 1, "bool": 1, "pointer": 1, "float": 2}
_INSTRUCTIONS = {
    ops.ADD: ("add", "add", "fadd"),
    ops.SUBTRACT: ("sub", "sub", "fsub"),
    ops.MULTIPLY: ("mul", "mul", "fmul"),
    ops.DIVIDE: ("sdiv", "udiv", "fdiv"),
    ops.REMAINDER: ("srem", "urem"),
    ops.AND: ("and", "and"),
    ops.OR: ("or", "or"),
    ops.XOR: ("xor", "xor"),
    ops.SHIFT_LEFT: ("shl", "shl"),
    ops.SHIFT_RIGHT: ("ashr", "lshr"),
    ops.EQUAL: ("eq", "eq", "oeq"),
    ops.NOT_EQUAL: ("ne", "ne", "une"),
    ops.LESS: ("slt", "ult", "olt"),
    ops.LESS_EQUAL: ("sle", "ule", "ole"),
    ops.MINIMUM: ("slt", "ult"),
    ops.MAXIMUM: ("sgt", "ugt"),
}
_EXACT_MATH = ("fabs", "sqrt", "floor", "ceil", "trunc", "rint", "copysign")
"""The functions that LLVM has on every target, correctly rounded. Asking it for another can abort the process."""


def _instruction(operation: Operation) -> str:
    return _INSTRUCTIONS[operation.opcode][_COLUMN[operation.operands[0].type.kind]]


def _arithmetic(emitter: Target, operation: Operation, left: Operand, right: Operand) -> Operand:
    instruction, type = _instruction(operation), operation.result.type
    if instruction in ("add", "sub", "mul") and operation.attributes.get("exact"):
        instruction += " nsw" if type.kind == "signed" else " nuw"
    return emitter.binary(instruction, left, right)


def _shift(emitter: Target, operation: Operation, value: Operand, count: Operand) -> Operand:
    # LLVM's oversized shift is poison, which is worse than unspecified. The mask folds away where it is not needed.
    return emitter.binary(_instruction(operation), value, emitter.binary("and", count, operation.result.type.bits - 1))


def _fits(emitter: Target, operation: Operation, left: Operand, right: Operand) -> Operand:
    opcode = ops.OVERFLOWING[operation.attributes["of"]]
    if opcode is ops.SHIFT_LEFT:
        count = emitter.binary("and", right, 63)
        return emitter.compare("eq", emitter.binary("ashr", emitter.binary("shl", left, count), count), left)
    return emitter.fits(_INSTRUCTIONS[opcode][0], left, right)


def _compare(emitter: Target, operation: Operation, left: Operand, right: Operand) -> Operand:
    predicate = _instruction(operation)
    return emitter.compare(predicate, left, right)


def _extreme(emitter: Target, operation: Operation, left: Operand, right: Operand) -> Operand:
    if operation.result.type.is_float:
        name = operation.opcode.name + "num" * operation.attributes.get("skips_nan", False)
        return _generic(name)(emitter, operation, left, right)
    return emitter.select(_compare(emitter, operation, left, right), left, right)


def _generic(name: str, *extra: Operand) -> Callable[..., Operand]:
    """Return the lowering to an LLVM intrinsic that is overloaded on its result's type."""

    def lower(emitter: Target, operation: Operation, *operands: Operand) -> Operand:
        type = operation.result.type
        return emitter.call(type, f"llvm.{name}.{'f' if type.is_float else 'i'}{type.bits}", *operands, *extra)

    return lower


def _math(emitter: Target, operation: Operation, *operands: Operand) -> Operand:
    name = operation.attributes["name"]
    if name in _EXACT_MATH:
        return _generic(name)(emitter, operation, *operands)
    return emitter.library_math(name + "f" * (operation.result.type is F32), operands)


def convert(emitter: Target, value: Operand, source: Type, target: Type) -> Operand:
    """Do what the MIR's `convert` does."""
    if source is target:
        return value
    if source.is_pointer:
        return emitter.cast("addrspacecast", value, target) if target.is_pointer else emitter.address(value, target)
    if target.is_pointer:
        return emitter.cast("inttoptr", value, target)
    if source.is_float and source.bits < 32:
        return convert(emitter, emitter.widen(value, source), F32, target)
    if target.is_float and target.bits < 32:
        return emitter.narrow(value if source.is_float else convert(emitter, value, source, F32), target)
    if source.is_float and not target.is_float:
        return emitter.float_to_integer(value, target)
    if source.is_float:
        return emitter.cast("fpext" if target.bits > source.bits else "fptrunc", value, target)
    if target.is_float:
        return emitter.integer_to_float(value, source, target)
    signed = source.kind == "signed"
    return emitter.cast("trunc" if target.bits < source.bits else "sext" if signed else "zext", value, target)


def _offset(emitter: Target, operation: Operation, pointer: Operand, index: Operand) -> Operand:
    scale = operation.attributes["scale"]
    element = f"i{8 * scale}" if scale in (1, 2, 4, 8) else f"[{scale} x i8]"
    base = emitter.pointer_to(element, pointer)
    # It is not `inbounds`: an empty view, or a pointer that is computed before its guard, may lie outside the array.
    return emitter.cast("bitcast", emitter.let(base.type, f"getelementptr {element}, {base}, {index}"), pointer.type)


def _pieces(emitter: Target, count: int, size: int, alignment: int) -> list[tuple[int, int, int]]:
    """Split an access into runs that one instruction can move. Each is its first element, length and alignment."""
    pieces, first = [], 0
    while first < count:
        aligned = min(alignment, first * size & -(first * size) or alignment)
        length = 1 << min(count - first, max(min(aligned, emitter.widest_access) // size, 1)).bit_length() - 1
        pieces.append((first, length, aligned))
        first += length
    return pieces


def _load(emitter: Target, operation: Operation, pointer: Operand) -> list[Operand]:
    type = operation.results[0].type
    element = "i8" if type is BOOL else emitter.type(type)
    results = []
    pieces = _pieces(emitter, len(operation.results), type.size, operation.attributes["alignment"])
    for first, length, alignment in pieces:
        source = emitter.offset(pointer, first * type.size) if first else pointer
        loaded = emitter.load(element if length == 1 else f"<{length} x {element}>", source, alignment)
        results += [loaded] if length == 1 else emitter.unpack(loaded, [element] * length)
    return [emitter.compare("ne", byte, 0) for byte in results] if type is BOOL else results


def _store(emitter: Target, operation: Operation, pointer: Operand, *operands: Operand) -> None:
    type = operation.operands[1].type
    values: Sequence[Operand] = [emitter.cast("zext", bit, "i8") for bit in operands] if type is BOOL else operands
    for first, length, alignment in _pieces(emitter, len(values), type.size, operation.attributes["alignment"]):
        value = values[first] if length == 1 else emitter.pack(values[first : first + length], vector=True)
        emitter.store(value, emitter.offset(pointer, first * type.size) if first else pointer, alignment)


def _table(emitter: Target, operation: Operation) -> Operand:
    return emitter.table(operation.attributes["data"], operation.result.type, operation.attributes["alignment"])


CORE: dict[Opcode, Callable[..., Any]] = {
    **dict.fromkeys((ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.DIVIDE, ops.REMAINDER), _arithmetic),
    **dict.fromkeys((ops.AND, ops.OR, ops.XOR), _arithmetic),
    **dict.fromkeys((ops.SHIFT_LEFT, ops.SHIFT_RIGHT), _shift),
    **dict.fromkeys((ops.MINIMUM, ops.MAXIMUM), _extreme),
    **dict.fromkeys(ops.COMPARISONS, _compare),
    ops.FITS: _fits,
    ops.NEGATE: lambda emitter, _, value: emitter.let(value.type, f"fneg {value}"),
    ops.FMA: _generic("fma"),
    ops.POPCOUNT: _generic("ctpop"),
    ops.LEADING_ZEROS: _generic("ctlz", FALSE),
    ops.MATH: _math,
    ops.SELECT: lambda emitter, _, *operands: emitter.select(*operands),
    ops.CONVERT: lambda emitter, it, value: convert(emitter, value, it.operands[0].type, it.result.type),
    ops.BITCAST: lambda emitter, it, value: emitter.cast("bitcast", value, it.result.type),
    ops.OFFSET: _offset,
    ops.LOAD: _load,
    ops.STORE: _store,
    ops.SHARED: lambda emitter, it: emitter.shared(it),
    ops.LOCAL: lambda emitter, it: emitter.local(it),
    ops.TABLE: _table,
    ops.CALL: lambda emitter, it, *operands: emitter.call_function(it, *operands),
    ops.CHECK: lambda emitter, it, *operands: emitter.check(it, *operands),
    ops.PRINT: lambda emitter, it, *operands: emitter.print(it, *operands),
    ops.BREAKPOINT: lambda emitter, _: emitter.stop_in_debugger(),
    ops.ASSUME: lambda emitter, _, condition: emitter.call("void", "llvm.assume", condition),
    BEGIN_THREAD: lambda emitter, it, *place: emitter.begin_thread(it, *place),
    POLL: lambda emitter, _: emitter.poll_abort(),
}
