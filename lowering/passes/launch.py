"""Puts what the options promise about every launch into the MIR, where the passes can use it."""

from __future__ import annotations

from bytewarp.lowering.options import CompileOptions
from bytewarp.lowering.passes.cursor import Cursor, rewrite
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Module, Opcode, Operation, Value
from bytewarp.tracer.types import I32, I64


def apply_launch_facts(module: Module, options: CompileOptions) -> None:
    """Bound the position registers, through the attribute `bounds`, which overrides their declared ones."""
    names = set()
    for function in module.functions.values():
        for operation in function.operations():
            if (name := operation.opcode.name) in ("thread_idx", "block_dim", "block_idx", "grid_dim"):
                names.add(name)
                _bound(operation, name, options)
    if options.trace.small_grid and "block_dim" in names:
        _name_global_positions(module)


def _bound(operation: Operation, name: str, options: CompileOptions) -> None:
    axis = operation.attributes["axis"]
    if name in ("thread_idx", "block_dim") and (most := options.block[axis] if options.block else options.max_threads):
        operation.attributes["bounds"] = (0, most - 1) if name == "thread_idx" else (most if options.block else 1, most)
    elif options.block and options.trace.small_grid and axis == 0:
        most = I32.maximum // options.block[0]
        operation.attributes["bounds"] = (0, most - 1) if name == "block_idx" else (1, most)


def _name_global_positions(module: Module) -> None:
    """`block_idx * block_dim + thread_idx` fits 32 bits in a small grid, which the factors' own bounds do not show."""
    for at in rewrite(module):
        opcode, terms = at.operation.opcode, at.operation.operands
        if (opcode is not ops.ADD and opcode is not ops.MULTIPLY) or terms[0].type is not I64:
            continue
        name, parts = "global_size", ["block_dim", "grid_dim"]
        if opcode is ops.ADD:
            name, parts = "global_id", ["block_dim", "block_idx", "thread_idx"]
            products = [at.definition(term, ops.MULTIPLY) for term in terms]
            if (products[0] is None) == (products[1] is None):
                continue
            terms = [
                it
                for term, product in zip(terms, products, strict=True)
                for it in (product.operands if product else [term])
            ]
            if _register(at, terms[-1 if products[0] else 0])[0] != "thread_idx":
                continue
        found = sorted(_register(at, term) for term in terms)
        if found == [(part, found[0][1]) for part in parts]:
            whole = at.emit(Opcode.registry[name], type=I32, axis=found[0][1])
            at.replace(at.emit(ops.CONVERT, whole, type=I64))


def _register(at: Cursor, value: Value) -> tuple[str, int]:
    """Return the name and axis of what gives a value, behind any conversions that keep a position."""
    while (
        (read := at.definition(value))
        and read.opcode is ops.CONVERT
        and value.type.is_integer
        and value.type.bits >= 32
    ):
        value = read.operands[0]
    return (read.opcode.name, read.attributes.get("axis", 0)) if read else ("", 0)
