"""Writes the copy of a loop that takes over when it is no longer followed, in Python's own syntax and at its speed."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterator
from types import WrapperDescriptorType
from typing import Any, NamedTuple

from bytewarp.acceleration.host.steps import UNBOUND, unbound
from bytewarp.tracer.decode import Instruction, Op
from bytewarp.tracer.decode.program import ARITHMETIC, IN_PLACE

BINARY = ARITHMETIC | {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_SYNTAX: dict[Any, str] = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in BINARY.items()},
    **{"neg": "-{0}", "pos": "+{0}", "invert": "~{0}", "not_": "not {0}", "contains": "{1} in {0}"},
    **{Op.ITEM: "{0}[{1}]", Op.SET_ITEM: "{0}[{1}] = {2}", Op.ATTRIBUTE: "{0}.{name}"},
    Op.SET_ATTRIBUTE: "{0}.{name} = {1}",
}
_ORDERS = {"contains": (1, 0), Op.SET_ITEM: (2, 0, 1), Op.SET_ATTRIBUTE: (1, 0)}
"""The order in which Python evaluates the arguments, where that is not from left to right."""
_EXPRESSIONS = {Op.LOAD, Op.GLOBAL, Op.ATTRIBUTE, Op.ITEM, Op.OPERATOR, Op.CALL, Op.TUPLE, Op.LIST, Op.SLICE}
_STATEMENTS = {Op.SET_ITEM, Op.SET_ATTRIBUTE, Op.APPEND, Op.UNPACK, Op.BRANCH}
"""These two kinds of step evaluate each argument once, so other expressions can be nested in them."""
_MAX_NESTED_LENGTH = 300
_MAX_DEPTH = 40


class _Subexpression(NamedTuple):
    """A temporary's expression, which waits to become a part of the step that uses it."""

    register: str
    text: str
    dying: set[str]
    """The registers that are dead once it has been evaluated."""


def is_literal(value: Any) -> bool:
    return (type(value) is int and value.bit_length() < 64) or (type(value) is float and math.isfinite(value))


def _resumed(iterator: Iterator[Any]) -> Iterator[Any]:
    """A `for` statement calls `__iter__` again, which one that is written in Python may lack, or take as a reset."""
    is_native = type(getattr(type(iterator), "__iter__", None)) is WrapperDescriptorType
    return iterator if is_native else iter(functools.partial(next, iterator), UNBOUND)


class PlainCopy:
    """A block with one way in is written where that way starts. Any other waits for `_bw_at` to hold its number."""

    def __init__(self, writer: Any) -> None:
        self._writer, self._blocks, self._loops = writer, writer.program.blocks, writer.program.loops
        self._ways_in = collections.Counter(way for block in self._blocks for way in block.successors)
        self._handlers = {block.handler for block in self._blocks} - {None}
        self._written: set[int] = set()

    def loop(self, header: int, offer: Callable[[], None] = lambda: None) -> None:
        writer, end, first = self._writer, self._loops[header].end, self._blocks[header].instructions[-1]
        # An exception that is caught within the loop enters it again in the middle, which `for` cannot do.
        is_for = first.op is Op.NEXT and self._handlers.isdisjoint(range(header, end))
        writer.locate(first)
        with writer.nested(f"if {header} <= _bw_at < {end}:"):
            items = f"{writer.constant(_resumed)}({writer.name(first.arguments[0])})" if is_for else ""
            with writer.nested(f"for {writer.name(first.targets[0])} in {items}:" if is_for else "while True:"):
                offer()
                if is_for:
                    self._written.add(header)
                    self._go(header, self._blocks[header].successors[0], set(), not self._handlers)
                for index in range(header, end):
                    if index in self._loops and index != header and index not in self._written:
                        self.loop(index)
                    elif index not in self._written:
                        with writer.nested(f"if _bw_at == {index}:"):
                            self._block(index, header, is_for and not self._handlers)
                writer.emit(f"if _bw_at != {header}: break")
            if is_for:
                writer.emit(
                    f"else: _bw_at, {writer.name(first.arguments[0])} = {self._blocks[header].successors[1]}, None"
                )

    def _go(self, header: int, target: int, held: set[str], is_quiet: bool) -> None:
        """Write an edge. If `is_quiet`, neither a handler nor the loop's header needs to be told where control is."""
        writer = self._writer
        writer.release(held - self._blocks[target].live)
        is_own = (
            header < target < self._loops[header].end and target not in self._loops and target not in self._handlers
        )
        is_inlined = is_own and self._ways_in[target] == 1 and writer.depth < _MAX_DEPTH
        if not ((is_inlined and not self._handlers) or (target == header and is_quiet)):
            writer.emit(f"_bw_at = {target}")
        if target == header:
            writer.emit("continue")
        elif is_inlined:
            self._block(target, header, is_quiet)

    def _block(self, index: int, header: int, is_quiet: bool) -> None:
        writer, successors = self._writer, self._blocks[index].successors
        self._written.add(index)
        steps, held = writer.steps_of(index)
        last, (arguments, dead) = steps[-1][0], self._steps(steps)
        held = (held - steps[-1][1]) | dead
        if last.op is Op.NEXT:
            writer.emit(f"_bw_item = {writer.constant(next)}({arguments[0]}, _bw_unbound)")
            arguments = ["_bw_item is not _bw_unbound"]
        if last.op in (Op.BRANCH, Op.NEXT):
            for test, successor in zip((f"if {arguments[0]}:", "else:"), successors, strict=True):
                with writer.nested(test):
                    if last.op is Op.NEXT and test != "else:":
                        writer.emit(f"{writer.name(last.targets[0])}, _bw_item = _bw_item, None")
                    self._go(header, successor, held, is_quiet)
        elif successors:
            self._go(header, successors[0], held, is_quiet)
        else:
            writer.leave(last, arguments)

    def _steps(self, steps: list[tuple[Instruction, set[str]]]) -> tuple[list[str], set[str]]:
        """Write all but the last step. Return its arguments, and the registers that it leaves dead."""
        writer, waiting = self._writer, list[_Subexpression]()

        def flush(count: int) -> None:
            for register, text, dead in waiting[:count]:
                writer.emit(f"{writer.name(register)} = {text}")
                writer.release(dead)
            del waiting[:count]

        for step, dead in steps:
            kind, is_last = step.data if step.op is Op.OPERATOR else step.op, step is steps[-1][0]
            registers = [each.register for each in waiting]
            ordered = [step.arguments[at] for at in _ORDERS.get(kind, range(len(step.arguments)))]
            used = [argument for argument in ordered if argument in registers]
            may_be_super = step.op is Op.CALL and len(step.arguments) == 1 and "__class__" in writer.code.co_freevars
            is_expression, rest = step.op in _EXPRESSIONS and not may_be_super, len(waiting) - len(used)
            nests = (is_expression or step.op in _STATEMENTS) and step.position.line == writer.line
            if not nests or registers[rest:] != used or not dead.issuperset(used):
                flush(len(waiting))
                rest = 0
            writer.locate(step)
            parts, waiting[rest:] = {each.register: each for each in waiting[rest:]}, []
            arguments = [f"({parts[name].text})" if name in parts else writer.name(name) for name in step.arguments]
            dead = dead.difference(parts).union(*(part.dying for part in parts.values()))
            target = step.targets[0] if step.targets else ""
            if (
                is_expression
                and kind not in IN_PLACE
                and target[0] == "$"
                and target not in dead
                and len(text := self._text(step, kind, arguments)) < _MAX_NESTED_LENGTH
            ):
                waiting.append(_Subexpression(target, text, dead))
                continue
            flush(rest)
            if is_last:
                break
            if kind in IN_PLACE:
                name, update = writer.name(target), f"{IN_PLACE[kind]} {arguments[1]}"
                general = f"_bw_item = {arguments[0]}; _bw_item {update}; {name} = _bw_item; _bw_item = None"
                writer.emit(f"{name} {update}" if arguments[0] == f"({name})" else general)
            elif kind is Op.LOAD_CELL:
                writer.emit(f"try: {writer.name(target)} = {arguments[0]}.cell_contents")
                writer.emit(f"except {writer.constant(ValueError)}: {writer.constant(unbound)}({step.data!r})")
            else:
                writer.assign(step, self._text(step, kind, arguments))
            writer.release(dead)
        return arguments, dead

    def _text(self, step: Instruction, kind: Any, arguments: list[str]) -> str:
        syntax = _SYNTAX.get(kind)
        return syntax.format(*arguments, name=step.data) if syntax else str(self._writer.expression(step, arguments))
