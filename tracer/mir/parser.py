"""Reads the MIR's text form. An intrinsic is known once the module that declares it has been imported."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from bytewarp.errors import CompileError, Location
from bytewarp.tracer import types
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Module, Opcode, Operation, Parameter, Value

_T = TypeVar("_T")
_TOKEN = re.compile(r'x?"(?:[^"\\]|\\.)*"|#.*|->|-?[\d.]+e[-+]\d+|[-%]?[\w.]+|\S')
_WORDS = {"None": None, "True": True, "False": False}


def parse_module(text: str) -> Module:
    """Return the module that the text describes, or raise `CompileError`. It is not verified."""
    parser = _Parser()
    for number, line in enumerate(text.split("\n"), 1):
        try:
            parser.read_line(line)
        except (ValueError, TypeError) as error:
            raise CompileError(f"line {number} of the MIR: {error}\n    {line.strip()}") from None
    try:
        return parser.finish()
    except ValueError as error:
        raise CompileError(f"in the MIR: {error}") from None


def _location(fields: Any) -> Location:
    location = Location(*fields)
    return location._replace(caller=_location(location.caller)) if location.caller else location


class _Parser:
    """Values and blocks may be used before they are defined, so each is created when it is first named."""

    def __init__(self) -> None:
        self._tokens: list[str] = []
        self._functions: dict[str, Function] = {}
        self._module: Module | None = None
        self._function: Function | None = None
        self._values: dict[str, Value] = {}
        self._blocks: dict[str, Block] = {}
        self._defined: set[str] = set()

    def _peek(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _take(self) -> str:
        if not self._tokens:
            raise ValueError("the line ends too early")
        return self._tokens.pop()

    def _accept(self, token: str) -> bool:
        return self._peek() == token and bool(self._take())

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise ValueError(f"expected {token!r}, found {self._peek()!r}")

    def _list(self, item: Callable[[], _T]) -> list[_T]:
        items = [item()]
        while self._accept(","):
            items.append(item())
        return items

    def _enclosed(self, brackets: str, item: Callable[[], _T]) -> list[_T]:
        if not self._accept(brackets[0]) or self._accept(brackets[1]):
            return []
        items = self._list(item)
        self._expect(brackets[1])
        return items

    def _literal(self) -> Any:
        if self._peek() == "(":
            return tuple(self._enclosed("()", self._literal))
        token = self._take()
        if token.endswith('"'):
            return bytes.fromhex(token[2:-1]) if token[0] == "x" else json.loads(token)
        if token in _WORDS:
            return _WORDS[token]
        return int(token) if token.lstrip("-").isdigit() else float(token)

    def _attribute(self) -> tuple[str, Any]:
        name = self._take()
        self._expect("=")
        return name, self._literal()

    def _type(self) -> types.Type:
        name = self._take()
        try:
            return types.named(name)
        except KeyError:
            raise ValueError(f"there is no type {name!r}") from None

    def _define(self, name: str) -> str:
        if name in self._defined:
            raise ValueError(f"{name} is defined twice")
        self._defined.add(name)
        return name

    def _definition(self) -> Value:
        value = self._values.setdefault(self._define(self._take()), Value(types.BOOL))
        self._expect(":")
        value.type = self._type()
        return value

    def _operand(self) -> Value:
        if self._peek().startswith("%"):
            return self._values.setdefault(self._take(), Value(types.BOOL))
        literal = self._literal()
        self._expect(":")
        type = self._type()
        return Constant(type, float(literal) if type.is_float else literal)

    def _edge(self) -> Edge:
        return Edge(self._blocks.setdefault(self._take(), Block()), self._enclosed("()", self._operand))

    def _parameter(self) -> tuple[Value, Parameter]:
        name = self._peek().lstrip("%")
        value = self._definition()
        facts: dict[str, Any] = {"name": name} | dict(self._enclosed("{}", self._attribute))
        return value, Parameter(type=value.type, **facts)

    def read_line(self, line: str) -> None:
        self._tokens = [token for token in reversed(_TOKEN.findall(line)) if not token.startswith("#")]
        if not self._tokens:
            return
        if self._peek() in ("kernel", "function"):
            self._heading()
        elif self._function is None:
            raise ValueError("expected `kernel` or `function`")
        elif self._tokens[0] == ":":
            block = self._blocks.setdefault(self._define(self._take()), Block())
            block.parameters = self._enclosed("()", self._definition)
            self._expect(":")
            self._function.blocks.append(block)
        else:
            self._function.blocks[-1].operations.append(self._operation())
        if self._tokens:
            raise ValueError(f"unexpected {self._peek()!r}")

    def _heading(self) -> None:
        self._finish_function()
        kind, name = self._take(), self._take()
        if name in self._functions or (kind == "kernel" and self._module):
            raise ValueError(f"there is already a {kind} {'' if kind == 'kernel' else name}".rstrip())
        parameters = self._enclosed("()", self._parameter)
        results = self._list(self._type) if self._accept("->") else []
        self._function = self._functions[name] = Function(name, [Block([value for value, _ in parameters])], results)
        if kind == "kernel":
            self._module = Module(self._function, [facts for _, facts in parameters], self._functions)

    def _operation(self) -> Operation:
        results = []
        if self._peek().startswith("%"):
            results = self._list(self._definition)
            self._expect("=")
        if (name := self._take()) not in Opcode.registry:
            raise ValueError(f"there is no operation {name!r}")
        operands = self._list(self._operand) if self._peek() not in ("", "->", "{", "@") else []
        edges = tuple(self._list(self._edge)) if self._accept("->") else ()
        attributes = dict(self._enclosed("{}", self._attribute))
        location = _location(self._literal()) if self._accept("@") else None
        return Operation(Opcode.registry[name], operands, results, attributes, location, edges)

    def _finish_function(self) -> None:
        if self._function and (missing := (self._values.keys() | self._blocks.keys()) - self._defined):
            raise ValueError(f"{self._function.name} uses {min(missing)}, which it does not define")
        self._values, self._blocks, self._defined = {}, {}, set()

    def finish(self) -> Module:
        self._finish_function()
        if self._module is None:
            raise ValueError("there is no kernel")
        return self._module
