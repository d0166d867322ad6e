"""The MIR's text form, which `parser` reads back."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bytewarp.tracer.mir.ir import Block, Constant, Function, Module, Operation, Parameter, Value

_quoted = functools.lru_cache(maxsize=256)(json.dumps)


def format_module(module: Module, locations: bool = False, lines: bool = False) -> str:
    """Return the text. `locations` includes each operation's whole location, and `lines` a comment with its line."""
    functions = [module.kernel, *(function for function in module.functions.values() if function is not module.kernel)]
    return "\n".join(_Printer(locations, lines).function(function, module) for function in functions)


def format_operation(operation: Operation) -> str:
    """Return one operation's text, with its values numbered from 0."""
    return _Printer(False, False).operation(operation)


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, bytes):
        return f'x"{value.hex()}"'
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))})"
    return repr(value)


def _attributes(attributes: Mapping[str, Any]) -> str:
    return f" {{{', '.join([f'{k}={_literal(v)}' for k, v in attributes.items()])}}}" if attributes else ""


def _facts(parameter: Parameter) -> str:
    fields = (field for field in dataclasses.fields(parameter) if field.name != "type")
    return _attributes({f.name: value for f in fields if (value := getattr(parameter, f.name)) != f.default})


class _Printer:
    def __init__(self, locations: bool, lines: bool) -> None:
        self._locations = locations
        self._lines = lines
        self._values: dict[Value, str] = {}
        self._blocks: dict[Block, str] = {}

    def _use(self, value: Value) -> str:
        if value in self._values:
            return self._values[value]
        if isinstance(value, Constant):
            return f"{value.value}:{value.type.name}"
        return self._values.setdefault(value, f"%{len(self._values)}")

    def _declare(self, values: Iterable[Value]) -> list[str]:
        return [f"{self._use(value)}:{value.type.name}" for value in values]

    def _target(self, block: Block, items: Iterable[str]) -> str:
        inside = ", ".join(items)
        return self._blocks.setdefault(block, f"b{len(self._blocks)}") + (f"({inside})" if inside else "")

    def function(self, function: Function, module: Module) -> str:
        self._blocks = {block: f"b{index}" for index, block in enumerate(function.blocks)}
        for block in function.blocks:
            for value in itertools.chain(block.parameters, *(operation.results for operation in block.operations)):
                self._use(value)
        parameters = self._declare(function.parameters)
        if function is module.kernel and len(module.parameters) == len(parameters):
            parameters = [text + _facts(facts) for text, facts in zip(parameters, module.parameters, strict=True)]
        heading = f"{'kernel' if function is module.kernel else 'function'} {function.name}({', '.join(parameters)})"
        if function.result_types:
            heading += f" -> {', '.join(map(str, function.result_types))}"
        return "\n".join((heading, *self._body(function), ""))

    def _body(self, function: Function) -> Iterator[str]:
        for block in function.blocks:
            if block is not function.blocks[0]:
                yield self._target(block, self._declare(block.parameters)) + ":"
            for operation in block.operations:
                yield "  " + self.operation(operation)

    def operation(self, operation: Operation) -> str:
        text = f"{', '.join(self._declare(operation.results))} = " if operation.results else ""
        text += f"{operation.opcode.name} {', '.join(map(self._use, operation.operands))}".rstrip()
        if operation.edges:
            text += " -> " + ", ".join(self._target(e.target, map(self._use, e.arguments)) for e in operation.edges)
        if operation.attributes:
            text += _attributes(operation.attributes)
        if operation.location and self._locations:
            text += f" @{_literal(operation.location)}"
        if operation.location and self._lines:
            shown = operation.location.shown
            text += f"  # {_quoted(shown.file)[1:-1]}:{shown.line}"
        return text
