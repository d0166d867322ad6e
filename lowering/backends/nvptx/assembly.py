"""Inline PTX, with named placeholders in place of LLVM's numbered constraints."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.lowering.llvm.builder import Builder, Operand, quote, struct_of
from bytewarp.tracer.mir.ir import Effect, Opcode
from bytewarp.tracer.types import Type

_PLACEHOLDER = re.compile(r"\$(?:\{(\w+)\}|(\d+|\w+)|(\$?))")
_REGISTERS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}
_CARRIERS = {"i8": "i16", "i8 addrspace(3)*": "i32", "i8 addrspace(4)*": "i64", "i8 addrspace(5)*": "i64"}
"""PTX has no 8-bit registers. A shared address is passed in 32 bits, and any other in 64."""


def _constraint(type: str) -> str:
    if type.endswith("*"):
        return "l"
    if type not in _REGISTERS:
        raise CompileError(f"inline PTX cannot take a value of LLVM type {type}")
    return _REGISTERS[type]


def _carry(builder: Builder, value: Operand) -> Operand:
    if value.type not in _CARRIERS:
        return value
    return builder.cast("zext" if value.type == "i8" else "ptrtoint", value, _CARRIERS[value.type])


def inline_assembly(
    builder: Builder,
    opcode: Opcode,
    template: str,
    outputs: Mapping[str, Type | Sequence[Type]],
    tied: Mapping[str, Operand | Sequence[Operand]],
    inputs: Mapping[str, Any],
) -> list[Operand]:
    """Emit one statement of inline assembly. `NvptxEmitter.asm` describes the arguments."""
    texts: dict[str, str] = {}
    constraints: list[str] = []
    result_types: list[str] = []

    def place(name: str, single: bool, letters: Sequence[str]) -> None:
        registers = ", ".join(f"${len(constraints) + index}" for index in range(len(letters)))
        texts[name] = registers if single else f"{{{registers}}}"
        constraints.extend(letters)

    # An output must not share a register with an input that a later instruction still reads. PTX registers are
    # virtual and each is written once, so that holds without LLVM's early-clobber mark.
    for name, wanted in outputs.items():
        types = [builder.type(type) for type in ([wanted] if isinstance(wanted, Type | str) else wanted)]
        place(name, isinstance(wanted, Type | str), ["=" + _constraint(_CARRIERS.get(type, type)) for type in types])
        result_types += types
    first_tied, arguments = len(constraints), []
    for name, given in tied.items():
        values = [given] if isinstance(given, Operand) else list(given)
        carried = [_carry(builder, value) for value in values]
        place(name, isinstance(given, Operand), ["=" + _constraint(value.type) for value in carried])
        result_types += [value.type for value in values]
        arguments += carried
    constraints += map(str, range(first_tied, len(constraints)))
    for name, given in inputs.items():
        values = [given] if isinstance(given, Operand) else list(given) if isinstance(given, list | tuple) else []
        if values and all(isinstance(value, Operand) for value in values):
            carried = [_carry(builder, value) for value in values]
            place(name, isinstance(given, Operand), [_constraint(value.type) for value in carried])
            arguments += carried
        else:
            texts[name] = str(int(given) if isinstance(given, bool) else given).replace("$", "$$")

    def substitute(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name is None:
            return "$$"
        if name not in texts:
            raise CompileError(f"the inline PTX names ${name}, which is not one of its operands", "write $$ for a $")
        # Braces keep LLVM from reading a digit that follows as part of the number.
        return re.sub(r"\$\$|\$(\d+)", lambda number: f"${{{number[1]}}}" if number[1] else "$$", texts[name])

    text = _PLACEHOLDER.sub(substitute, template)
    if not text.isascii() or "\0" in text:
        raise CompileError("inline PTX must be ASCII text")
    touches_memory = bool(opcode.effects & (Effect.READ | Effect.WRITE | Effect.ORDER))
    pure = not (opcode.effects or opcode.convergent) and bool(result_types)
    carriers = [_CARRIERS.get(type, type) for type in result_types]
    constraints += ["~{memory}"] * touches_memory
    returned = builder.invoke(
        struct_of(carriers) if len(carriers) > 1 else carriers[0] if carriers else "void",
        f"asm {'sideeffect ' * (not pure)}{quote(text)}, {quote(','.join(constraints))}"
        f"({', '.join(map(str, arguments))}) nounwind{' convergent' * opcode.convergent}{' readnone' * pure}",
    )
    results = builder.unpack(returned, carriers) if len(carriers) > 1 else [returned][: len(carriers)]
    return [
        builder.cast("trunc" if type == "i8" else "inttoptr", result, type)
        for result, type in zip(results, result_types, strict=True)
    ]
