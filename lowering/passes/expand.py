"""Replaces each intrinsic whose lowering is device Python by the MIR of that Python."""

from __future__ import annotations

from collections.abc import Hashable

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Expansion, Intrinsic
from bytewarp.lowering.passes.cleanup import simplify
from bytewarp.lowering.passes.inline import inline
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Function, Module, Operation, Value
from bytewarp.tracer.options import TraceOptions
from bytewarp.tracer.types import BOOL
from bytewarp.tracer.values.abstract import Abstract, Scalar, lift

_MAX_ROUNDS = 32
_MAX_REMEMBERED = 512
_remembered: dict[Hashable, Module] = {}
"""Expansions that later kernels can reuse. Each is one function, which inlining copies and never changes."""


def expand(module: Module, dialect: str, options: TraceOptions) -> bool:
    """Expand and inline until no expansion is left. Return whether there was any."""
    # Only a user's own code is checked against its bounds, as it is when the lowering is an instruction.
    options = TraceOptions(options.target, options.arch, False, options.small_grid)
    for round in range(_MAX_ROUNDS):
        traced: dict[Hashable, Function] = {}
        for operation in [operation for function in module.functions.values() for operation in function.operations()]:
            opcode = operation.opcode
            if not (
                isinstance(opcode, Intrinsic) and isinstance(expansion := opcode.lowerings.get(dialect), Expansion)
            ):
                continue
            types = tuple(tuple(value.type for value in values) for values in (operation.operands, operation.results))
            key = opcode, dialect, types, repr(operation.attributes)
            if key not in traced:
                expanded = _remembered.get((key, options)) or _trace(expansion, operation, options)
                if _is_reusable(expansion, expanded) and len(_remembered) < _MAX_REMEMBERED:
                    _remembered[key, options] = expanded
                traced[key] = _adopt(module, expanded, f"_{round}_{len(traced)}")
            operation.opcode, operation.attributes = ops.CALL, {"callee": traced[key].name}
        if not traced:
            return round > 0
        inline(module)
    raise CompileError(f"the lowering of {opcode.name} never ends: an expansion uses itself", "", operation.location)


def _is_reusable(expansion: Expansion, module: Module) -> bool:
    """A user's function may read a global that changes, and a call is renamed each time."""
    ours = str(getattr(expansion.function, "__module__", "")).startswith("bytewarp.")
    return ours and all(operation.opcode is not ops.CALL for operation in module.kernel.operations())


def _trace(expansion: Expansion, operation: Operation, options: TraceOptions) -> Module:
    from bytewarp.tracer.trace import trace_function

    operands = [Value(value.type) for value in operation.operands]
    arguments: list[Abstract] = [Scalar(value) for value in operands]
    keywords = {name: lift(value) for name, value in operation.attributes.items()}
    if expansion.arguments is not None:
        copy = Operation(operation.opcode, operands, operation.results, operation.attributes)
        arguments, keywords = list(map(lift, expansion.arguments(copy, arguments))), {}
    try:
        module = trace_function(expansion.function, arguments, options, keywords)
    except CompileError as error:
        error.location = error.location.called_from(operation.location) if error.location else operation.location
        raise
    _match(module.kernel, operation)
    inline(module)
    simplify(module)
    return module


def _match(function: Function, operation: Operation) -> None:
    """Make an expansion take the operation's operands and return its results."""
    given, wanted = function.result_types, [value.type for value in operation.results]
    takes, operands = [value.type for value in function.parameters], [value.type for value in operation.operands]
    if (
        takes != operands
        or len(given) != len(wanted)
        or any(g is not w is BOOL for g, w in zip(given, wanted, strict=True))
    ):
        cause = f"the expansion of {operation.opcode.name} maps {takes} to {given}, and not {operands} to {wanted}"
        raise CompileError(cause, "", operation.location)
    function.result_types = wanted
    for block in function.blocks:
        if (last := block.terminator).opcode is ops.RETURN:
            for position, (value, type) in enumerate(zip(last.operands, wanted, strict=True)):
                if value.type is not type:
                    last.operands[position] = Value(type)
                    block.operations.insert(-1, Operation(ops.CONVERT, [value], [last.operands[position]]))


def _adopt(module: Module, other: Module, suffix: str) -> Function:
    """Move another module's functions into this one, under new names."""
    while any(name + suffix in module.functions for name in other.functions):
        suffix += "_"
    for name, function in other.functions.items():
        module.functions[name + suffix] = Function(name + suffix, function.blocks, function.result_types)
        for operation in function.operations():
            if operation.opcode is ops.CALL:
                operation.attributes["callee"] += suffix
    return module.functions[other.kernel.name + suffix]
