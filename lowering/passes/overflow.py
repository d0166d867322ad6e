"""Spells out the attribute `overflow`, which the tracer puts on the arithmetic of Python's ints.

It runs whatever the list of passes, and after inlining, so that it sees a mask in one helper and a product in another.
A result is checked unless only its low bits are demanded, since those are right even when it wraps.
"""

from __future__ import annotations

import functools

from bytewarp.lowering.passes.cursor import Cursor, rewrite
from bytewarp.lowering.passes.dead import sweep
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import incoming_edges, reverse_postorder
from bytewarp.tracer.mir.ir import Constant, Function, Module, Operation, Value, zero
from bytewarp.tracer.types import BOOL, I64, U64

_INTS = (I64, U64)
_WHOLE = I64.bits + 1
"""The demand on an int whose value is used, and not only some of its low bits."""
_SYMBOLS = {ops.ADD: "+", ops.SUBTRACT: "-", ops.MULTIPLY: "*", ops.SHIFT_LEFT: "<<"}
_WAY_OUT = "to wrap, compute in np.int64 or np.uint64, or mask the result, as in `& 0xFFFFFFFF`"
_TRUE = Constant(BOOL, True)


def lower_overflow(module: Module) -> None:
    """Check each int that may outgrow 64 bits where that could change a result, and saturate the steps of ranges."""
    for function in module.functions.values():
        if any("overflow" in operation.attributes for operation in function.operations()):
            sweep(function)
            _Lowering(function).run()


def _demanded_bits(function: Function) -> dict[Value, int]:
    """Return how many low bits of each 64-bit integer can affect the kernel."""
    blocks = reverse_postorder(function)
    arguments: dict[Value, list[Value]] = {}
    for block, edges in incoming_edges(blocks).items():
        for position, parameter in enumerate(block.parameters):
            arguments[parameter] = [edge.arguments[position] for _, edge in edges]
    definitions: dict[Value, Operation] = {}
    stack: list[tuple[Value, int]] = []
    for operation in (operation for block in blocks for operation in block.operations):
        if _keeps_low_bits(operation):
            definitions[operation.result] = operation
        else:
            stack += [(operand, _WHOLE) for operand in operation.operands]
    demands: dict[Value, int] = {}
    while stack:
        value, bits = stack.pop()
        if value.type in _INTS and bits > demands.get(value, 0):
            demands[value] = bits
            if value in definitions:
                stack += zip(definitions[value].operands, _operand_demands(definitions[value], bits), strict=True)
            else:
                stack += [(argument, bits) for argument in arguments.get(value, ())]
    return demands


def _keeps_low_bits(operation: Operation) -> bool:
    """Say whether the low bits of a result follow from the low bits of the operands."""
    if operation.opcode in (ops.AND, ops.OR, ops.XOR, ops.SELECT, ops.SHIFT_RIGHT):
        return operation.result.type in _INTS
    return operation.attributes.get("overflow") == "fail"


def _operand_demands(operation: Operation, bits: int) -> list[int]:
    opcode, operands = operation.opcode, operation.operands
    constants = [operand.value for operand in operands if isinstance(operand, Constant)]
    if opcode is ops.SHIFT_LEFT:
        return [bits, _WHOLE]
    if opcode is ops.SHIFT_RIGHT:
        return [min(bits + operands[1].value, _WHOLE) if isinstance(operands[1], Constant) else _WHOLE, _WHOLE]
    if opcode is ops.AND and not constants:
        bits = min(bits, I64.bits)
    elif opcode is ops.AND and max(constants) >= 0:
        bits = min(bits, max(constants).bit_length())
    return [bits] * len(operands)


class _Lowering:
    """A mask that is not a constant drops the high bits only if it is not negative, which shows at run time.

    So each value of which exactly 64 bits are demanded gets a flag that says whether it fits, which the `and` tests.
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        self._demands = _demanded_bits(function)
        self._flags: dict[Value, Value] = {}

    def run(self) -> None:
        for block in self._function.blocks[1:]:
            for parameter in list(block.parameters):
                if self._demands.get(parameter) == I64.bits:
                    block.parameters.append(self._flags.setdefault(parameter, Value(BOOL)))
        for at in rewrite(self._function):
            operation = at.operation
            demand = self._demands.get(operation.result, 0) if _keeps_low_bits(operation) else 0
            overflow = operation.attributes.pop("overflow", None)
            if overflow == "saturate":
                _saturate(at)
            elif overflow and demand == _WHOLE:
                _check_result(at)
            elif demand >= I64.bits and (flag := self._flag(at, bool(overflow))) is not _TRUE:
                if demand == _WHOLE:
                    _check(at, flag, f"an operand of `&` does not fit a 64-bit int: {_WAY_OUT}")
                else:
                    self._flags[operation.result] = flag
            for edge in operation.edges:
                pairs = zip(edge.target.parameters, list(edge.arguments), strict=False)
                edge.arguments += [self._flags.get(sent, _TRUE) for taken, sent in pairs if taken in self._flags]
        if self._flags:
            sweep(self._function)

    def _flag(self, at: Cursor, can_overflow: bool) -> Value:
        """Return a bool that is true only if the operation's result fits."""
        opcode, operands = at.operation.opcode, at.operation.operands
        flags = [self._flags.get(operand, _TRUE) for operand in operands]
        if not can_overflow and all(flag is _TRUE for flag in flags):
            return _TRUE
        if opcode is ops.SELECT:
            return at.emit(ops.SELECT, operands[0], *flags[1:])
        both = functools.reduce(functools.partial(at.emit, ops.AND), flags)
        if opcode is ops.AND:
            for flag, mask in zip(flags, operands, strict=True):
                both = at.emit(ops.OR, both, at.emit(ops.AND, flag, at.emit(ops.LESS_EQUAL, zero(mask.type), mask)))
        return at.emit(ops.AND, both, _fits(at)) if can_overflow else both


def _fits(at: Cursor) -> Value:
    opcode, operands = at.operation.opcode, at.operation.operands
    if opcode is not ops.CONVERT:
        return at.emit(ops.FITS, *operands, type=BOOL, of=opcode.name)
    if operands[0].type is I64:
        return at.emit(ops.LESS_EQUAL, zero(I64), operands[0])
    return at.emit(ops.LESS_EQUAL, operands[0], Constant(U64, I64.maximum))


def _check_result(at: Cursor) -> None:
    operation = at.operation
    if operation.opcode is ops.CONVERT:
        message = f"{{}} does not fit {operation.result.type.dtype_name}, in which this is computed: {_WAY_OUT}"
    else:
        message = f"{{}} {_SYMBOLS[operation.opcode]} {{}} does not fit a 64-bit int: {_WAY_OUT}"
        operation.attributes["exact"] = True
    _check(at, _fits(at), message, *operation.operands)


def _check(at: Cursor, condition: Value, message: str, *shown: Value) -> None:
    attributes = {"kind": "fit", "exception": "OverflowError", "message": message}
    at.insert(Operation(ops.CHECK, [condition, *shown], [], attributes, at.operation.location))


def _saturate(at: Cursor) -> None:
    """Clamp the counter and not the sum: the limits then do not change in the loop, and ranges often decide them."""
    counter, step = at.operation.operands
    for limit, clamp, towards in ((I64.maximum, ops.MINIMUM, ops.MAXIMUM), (I64.minimum, ops.MAXIMUM, ops.MINIMUM)):
        if not isinstance(step, Constant):
            room = at.emit(ops.SUBTRACT, Constant(I64, limit), at.emit(towards, step, zero(I64)))
            counter = at.emit(clamp, counter, room, saturates=True)
        elif step.value * limit > 0:
            counter = at.emit(clamp, counter, Constant(I64, limit - step.value), saturates=True)
    at.operation.operands = [counter, step]
    at.operation.attributes["exact"] = True
