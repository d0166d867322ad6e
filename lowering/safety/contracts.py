"""A kernel's statement of its arguments' shapes: its notation, and its use by the compiler."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from bytewarp.errors import CompileError
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Module, Opcode, Operation, Value
from bytewarp.tracer.types import I64

_EXTENT = re.compile(r"(?:([1-9]\d{0,8})\*)?([A-Za-z]\w*)([+-]\d{1,9})?|(\d{1,9})|_", re.ASCII)

Shapes = tuple[tuple[str, str], ...]
"""The name of each argument, and its extents."""


class Extent(NamedTuple):
    """It is `factor * name + offset`. With no name it is the offset, and with no factor either it may be anything."""

    text: str
    factor: int
    name: str
    offset: int


def extents_of(text: str) -> list[Extent]:
    found = []
    for word in text.replace(",", " ").split():
        if (match := _EXTENT.fullmatch(word)) is None:
            raise CompileError(f"{word!r} in the shape {text!r} is not an extent", 'write them as in "m 4 n+1 32*k _"')
        factor, name, offset, number = match.groups()
        found.append(Extent(word, int(factor or word != "_"), name or "", int(offset or number or 0)))
    return found


def as_shapes(given: Any) -> Shapes:
    """Check the option `shapes` as a user writes it."""
    if not (isinstance(given, Mapping) and all(type(it) is str for pair in given.items() for it in pair)):
        raise CompileError(
            f"shapes must map arguments' names to strings, not {given!r}", 'write {"a": "m k", "x": "k"}'
        )
    for text in given.values():
        extents_of(text)
    return tuple(given.items())


def apply_shapes(module: Module, shapes: Shapes) -> None:
    """Compute each extent from the first that has its name, so that what guards one array also guards the others."""
    if not shapes:
        return
    from bytewarp.lowering.passes.cursor import substitute  # A launch from the disk cache needs no passes.

    kernel, added = module.kernel, []
    parameters = {parameter.name: value for parameter, value in zip(module.parameters, kernel.parameters, strict=True)}

    def emit(opcode: Opcode, value: Value, number: int) -> Value:
        added.append(Operation(opcode, [value, Constant(I64, number)], [Value(I64)]))
        return added[-1].result

    # The tracer widens each extent once, and uses only that.
    wide = {it.operands[0]: it.result for it in kernel.blocks[0].operations if it.opcode is ops.CONVERT}
    names: dict[str, Value] = {}
    replacements: dict[Value, Value] = {}
    for argument, text in shapes:
        for axis, extent in enumerate(extents_of(text)):
            given = parameters.get(f"{argument}.shape[{axis}]")
            if given is None or not extent.factor:
                continue
            value: Value = Constant(I64, extent.offset)
            if extent.name:
                if extent.name not in names:
                    added.append(Operation(ops.CONVERT, [given], [Value(I64)]))
                    names[extent.name] = emit(
                        ops.DIVIDE, emit(ops.ADD, added[-1].result, -extent.offset), extent.factor
                    )
                value = emit(ops.ADD, emit(ops.MULTIPLY, names[extent.name], extent.factor), extent.offset)
            replacements[given if given.type is I64 else wide.get(given, Value(I64))] = value
    for operation in kernel.operations():
        substitute(operation, replacements)
    kernel.blocks[0].operations[:0] = added
