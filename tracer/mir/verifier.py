"""Checks that a module is well formed:

1. The kernel is among the functions, each is listed under its own name, and the kernel's parameters match the ABI's.
2. Each block ends in a terminator and has no other. No edge leads to the entry block or out of the function.
3. An edge's arguments match its target's parameters in number and type.
4. Each value is defined once, and in reachable code its definition dominates its uses.
5. A constant is a value of its type.
6. Each core operation has the operands, results and attributes that `operations` describes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Function, Module, Opcode, Operation, Value
from bytewarp.tracer.mir.printer import format_operation
from bytewarp.tracer.types import BOOL, F16, F32, F64, GENERIC, I32, I64, U64, Type

_INTEGERS = frozenset(type for type in types.NUMBERS if type.is_integer)
_FLOATS = frozenset({F32, F64})
_REALS = _INTEGERS | _FLOATS
_Rule = Callable[[list[Type], list[Type], dict[str, Any]], object]
"""Says whether operand types, result types and attributes suit an opcode."""


class InvalidModule(CompileError):
    """The MIR breaks one of its invariants."""


def _uniform(count: int, allowed: frozenset[Type], result: Type | None = None) -> _Rule:
    return lambda a, r, _: a and a[0] in allowed and a == a[:1] * count and r == [result or a[0]]


def _aligned(attributes: dict[str, Any]) -> bool:
    alignment = attributes["alignment"]
    return type(alignment) is int and alignment > 0 and not alignment & alignment - 1


def _convertible(source: Type, target: Type) -> bool:
    if source.is_pointer or target.is_pointer:
        return source is target or U64 in (source, target) or GENERIC in (source, target) and source.kind == target.kind
    narrow = any(type.is_float and type.bits < 32 for type in (source, target))
    return target is not BOOL and (not narrow or F32 in (source, target) or (source, target) == (F64, F16))


def _math(a: list[Type], r: list[Type], attributes: dict[str, Any]) -> bool:
    expected = [r[0], I32] if attributes["name"] == "ldexp" else r * ops.MATH_FUNCTIONS[attributes["name"]]
    return len(r) == 1 and r[0] in _FLOATS and a == expected


def _allocation(pointer: Type) -> _Rule:
    return lambda a, r, it: not a and r == [pointer] and it["size"] >= 0 and _aligned(it)


_RULES: dict[Opcode, _Rule] = {
    **dict.fromkeys((ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.DIVIDE, ops.MINIMUM, ops.MAXIMUM), _uniform(2, _REALS)),
    **dict.fromkeys((ops.REMAINDER, ops.SHIFT_LEFT, ops.SHIFT_RIGHT), _uniform(2, _INTEGERS)),
    **dict.fromkeys((ops.AND, ops.OR, ops.XOR), _uniform(2, _INTEGERS | {BOOL})),
    **dict.fromkeys((ops.POPCOUNT, ops.LEADING_ZEROS), _uniform(1, _INTEGERS)),
    **dict.fromkeys((ops.EQUAL, ops.NOT_EQUAL), _uniform(2, _REALS | {BOOL}, BOOL)),
    **dict.fromkeys((ops.LESS, ops.LESS_EQUAL), _uniform(2, _REALS, BOOL)),
    **dict.fromkeys((ops.ASSUME, ops.BRANCH), lambda a, r, _: a == [BOOL] and not r),
    **dict.fromkeys((ops.JUMP, ops.EXIT, ops.BREAKPOINT), lambda a, r, _: not a and not r),
    ops.FITS: lambda a, r, it: a == [I64, I64] and r == [BOOL] and it["of"] in ops.OVERFLOWING,
    ops.NEGATE: _uniform(1, _FLOATS),
    ops.FMA: _uniform(3, _FLOATS),
    ops.MATH: _math,
    ops.SELECT: lambda a, r, _: len(r) == 1 and a == [BOOL, *r, *r],
    ops.CONVERT: lambda a, r, _: len(a) == len(r) == 1 and _convertible(a[0], r[0]),
    ops.BITCAST: lambda a, r, _: len(a) == len(r) == 1 and a[0].bits == r[0].bits and not (a[0].space or r[0].space),
    ops.OFFSET: lambda a, r, it: (
        len(a) == 2 and a[0].space and a[1].kind == "signed" and r == a[:1] and it["scale"] >= 0
    ),
    ops.LOAD: lambda a, r, it: len(a) == 1 and a[0].space and len(set(r)) == 1 and _aligned(it),
    ops.STORE: lambda a, r, it: not r and a[0].space not in ("", "constant") and len(set(a[1:])) == 1 and _aligned(it),
    ops.SHARED: _allocation(types.SHARED),
    ops.LOCAL: _allocation(types.LOCAL),
    ops.TABLE: lambda a, r, it: r in ([types.GLOBAL], [types.CONSTANT]) and type(it["data"]) is bytes and _aligned(it),
    ops.CHECK: lambda a, r, it: a[0] is BOOL and not r and type(it["message"]) is type(it["exception"]) is str,
    ops.PRINT: lambda a, r, it: not r and type(it["message"]) is str,
}
_EDGES = {ops.JUMP: 1, ops.BRANCH: 2}


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def verify(module: Module) -> None:
    """Raise `InvalidModule` at the first broken invariant."""
    if module.functions.get(module.kernel.name) is not module.kernel:
        raise InvalidModule("the kernel is not among the module's functions")
    for name, function in module.functions.items():
        if name != function.name or not (name.isidentifier() and name.isascii()) or not function.blocks:
            raise InvalidModule(f"the function {name!r} has a wrong name or no blocks")
        _verify_function(function, module)
    if module.parameters and [slot.type for slot in module.parameters] != _types(module.kernel.parameters):
        raise InvalidModule("the kernel's parameters differ from the module's")


def _verify_function(function: Function, module: Module) -> None:
    def fail(problem: str, operation: Operation) -> InvalidModule:
        return InvalidModule(f"in {function.name}, `{format_operation(operation)}` {problem}", "", operation.location)

    homes: dict[Value, tuple[Block, int]] = {}
    targets = set(function.blocks[1:])
    for index, block in enumerate(function.blocks):
        if not block.operations or block.terminator.opcode not in ops.TERMINATORS:
            raise InvalidModule(f"in {function.name}, block b{index} has no terminator")
        for position, operation in enumerate(block.operations):
            if operation.opcode in ops.TERMINATORS and position != len(block.operations) - 1:
                raise fail("is a terminator in the middle of a block", operation)
            if len(operation.edges) != _EDGES.get(operation.opcode, 0):
                raise fail("has the wrong number of edges", operation)
            for edge in operation.edges:
                if edge.target not in targets:
                    raise fail("leads to the entry block or out of the function", operation)
                if _types(edge.arguments) != _types(edge.target.parameters):
                    raise fail(f"passes {_types(edge.arguments)} for {_types(edge.target.parameters)}", operation)
            if not _is_well_typed(operation, function, module):
                raise fail(f"is ill formed: its operands are {_types(operation.operands)}", operation)
        for position, values in enumerate([block.parameters, *(operation.results for operation in block.operations)]):
            for value in values:
                if value in homes or isinstance(value, Constant):
                    raise fail(
                        "is in a block that defines a constant, or a value twice", block.operations[position - 1]
                    )
                homes[value] = block, position

    flow = Flow(function)
    for block in flow.blocks:
        for position, operation in enumerate(block.operations):
            for value in (*operation.operands, *(value for edge in operation.edges for value in edge.arguments)):
                if isinstance(value, Constant):
                    if not _is_of_its_type(value):
                        raise fail(f"uses {value!r}, which is not a value of that type", operation)
                    continue
                home, defined = homes.get(value, (None, 0))
                if home not in flow.rank or not flow.dominates(home, block) or (home is block and defined > position):
                    raise fail("uses a value that is not defined on every path to it", operation)


def _is_of_its_type(constant: Constant) -> bool:
    type, value = constant.type, constant.value
    if type.is_float:
        return isinstance(value, float | int)
    return isinstance(value, int) and type.minimum <= value <= (0 if type.is_pointer else type.maximum)


def _is_well_typed(operation: Operation, function: Function, module: Module) -> bool:
    operands, results = _types(operation.operands), _types(operation.results)
    try:
        if operation.opcode is ops.RETURN:
            return operands == function.result_types and not results
        if operation.opcode is ops.CALL:
            callee = module.functions[operation.attributes["callee"]]
            return operands == _types(callee.parameters) and results == callee.result_types
        rule = _RULES.get(operation.opcode)
        return rule is None or bool(rule(operands, results, operation.attributes))
    except (LookupError, TypeError):
        return False
