"""Writes the copy of a loop that takes over when it is no longer followed, in Python's own syntax and at its speed."""

from __future__ import annotations

import collections
import contextlib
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
_COMMON_ITERATORS = frozenset(type(iter(example)) for example in (range(0), [0], (0,), enumerate(""), zip()))
_ANYWHERE = -1
"""Where control is bound after a loop has been offered to the run."""
_Edges = dict[int, list[int]]
"""For each block at which edges end, the lines that assign its number to `_bw_at`, and that no test has read yet."""


class _Subexpression(NamedTuple):
    """A temporary's expression, which waits to become a part of the step that uses it."""

    register: str
    text: str
    dying: set[str]
    """The registers that are dead once it has been evaluated."""
    subscript: str
    """How a slice or a tuple is written between brackets, where a slice needs no call. It is empty for the rest."""


def _subscript(step: Instruction, arguments: list[str], parts: dict[str, _Subexpression]) -> str:
    if step.op is Op.SLICE:
        return ":".join(arguments)
    if step.op is not Op.TUPLE:
        return ""
    # A tuple within the tuple keeps its parentheses.
    slices = {name: part.subscript for name, part in parts.items() if not part.subscript.endswith(",")}
    return "".join(f"{slices.get(name) or text}," for name, text in zip(step.arguments, arguments, strict=True))


def is_literal(value: Any) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) is bool or (type(value) is int and value.bit_length() < 64)


def _resumed(iterator: Iterator[Any]) -> Iterator[Any]:
    """A `for` statement calls `__iter__` again, which one that is written in Python may lack, or take as a reset."""
    is_native = type(getattr(type(iterator), "__iter__", None)) is WrapperDescriptorType
    return iterator if is_native else iter(functools.partial(next, iterator), UNBOUND)


class PlainCopy:
    """A block with one way in is written where that way starts. Any other waits for `_bw_at` to hold its number.

    Where control can be bound for no other block, that test is left out, and so are the assignments for it.
    """

    def __init__(self, writer: Any) -> None:
        self._writer, self._blocks, self._loops = writer, writer.program.blocks, writer.program.loops
        self._ways_in = collections.Counter(way for block in self._blocks for way in block.successors)
        self._handlers = {block.handler for block in self._blocks} - {None}
        self._written: set[int] = set()
        self._falling: _Edges = {}
        """The edges that reach the next statement of the current loop's body."""
        self._breaking: _Edges = {}
        """Those that have left that loop."""

    def loop(self, header: int, offer: Callable[[], None] | None = None) -> None:
        writer, end, first = self._writer, self._loops[header].end, self._blocks[header].instructions[-1]
        # An exception that is caught within the loop enters it again in the middle, which `for` cannot do.
        is_for = first.op is Op.NEXT and self._handlers.isdisjoint(range(header, end))
        is_quiet = not self._handlers and offer is None
        writer.locate(first)
        with self._reached(header, f"{header} <= _bw_at < {end}"):
            outer, self._falling, self._breaking = (self._falling, self._breaking), {}, {}
            with writer.nested(self._for(first) if is_for else "while True:"):
                if offer is not None:
                    offer()
                    self._falling[_ANYWHERE] = []
                if is_for:
                    self._written.add(header)
                    self._go(header, self._blocks[header].successors[0], set(), is_quiet)
                else:
                    self._falling[header] = []
                for index in range(header, end):
                    if index in self._loops and index != header and index not in self._written:
                        self.loop(index)
                    elif index not in self._written:
                        with self._reached(index, f"_bw_at == {index}"):
                            self._block(index, header, is_quiet)
                if self._handlers or self._falling.keys() - {header}:
                    writer.emit(f"if _bw_at != {header}: break")
            leaving: _Edges = {target: [] for target in self._falling.keys() - {header}} | self._breaking
            if is_for:
                with writer.nested("else:"):
                    writer.emit(f"{writer.name(first.arguments[0])} = None")
                    self._set(leaving, self._blocks[header].successors[1])
            self._falling, self._breaking = outer
            for target, lines in leaving.items():
                self._falling.setdefault(target, []).extend(lines)

    def _for(self, step: Instruction) -> str:
        writer, iterator = self._writer, self._writer.name(step.arguments[0])
        is_common = f"{writer.constant(type)}({iterator}) in {writer.constant(_COMMON_ITERATORS)}"
        items = f"{iterator} if {is_common} else {writer.constant(_resumed)}({iterator})"
        return f"for {writer.name(step.targets[0])} in {items}:"

    @contextlib.contextmanager
    def _reached(self, index: int, test: str) -> Iterator[None]:
        """Write what follows so that it runs only if control is bound for a block."""
        lines = self._falling.pop(index, None)
        if lines is None or self._falling or self._handlers:
            self._falling = {target: [] for target in self._falling}  # The test reads what they assign.
            with self._writer.nested(f"if {test}:"):
                yield
        else:
            self._writer.erase(lines)
            yield

    def _set(self, edges: _Edges, target: int) -> None:
        edges.setdefault(target, []).append(self._writer.emit(f"_bw_at = {target}"))

    def _go(self, header: int, target: int, held: set[str], is_quiet: bool) -> None:
        """Write an edge. If `is_quiet`, neither a handler nor the loop's header needs to be told where control is."""
        writer, is_inside = self._writer, header <= target < self._loops[header].end
        writer.release(held - self._blocks[target].live)
        is_own = is_inside and target not in self._loops and target not in self._handlers
        if target == header or is_own and self._ways_in[target] == 1 and writer.depth < _MAX_DEPTH:
            if self._handlers or target == header and not is_quiet:
                writer.emit(f"_bw_at = {target}")
            if target == header:
                writer.emit("continue")
            else:
                self._block(target, header, is_quiet)
        elif is_inside:
            self._set(self._falling, target)
        else:
            self._set(self._breaking, target)
            writer.emit("break")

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
            for register, text, dead, _ in waiting[:count]:
                writer.emit(f"{writer.name(register)} = {text}")
                writer.release(dead)
            del waiting[:count]

        for step, dead in steps:
            if step.op is Op.LOAD_CELL and step.arguments[0] in writer.free:  # Its name is enough, as for a global.
                step = step._replace(op=Op.GLOBAL, arguments=(), data=step.arguments[0])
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
            if step.op in (Op.ITEM, Op.SET_ITEM) and step.arguments[1] in parts:
                arguments[1] = parts[step.arguments[1]].subscript or arguments[1]
            dead = dead.difference(parts).union(*(part.dying for part in parts.values()))
            target = step.targets[0] if step.targets else ""
            if (
                is_expression
                and kind not in IN_PLACE
                and target[0] == "$"
                and target not in dead
                and len(text := self._text(step, kind, arguments)) < _MAX_NESTED_LENGTH
            ):
                waiting.append(_Subexpression(target, text, dead, _subscript(step, arguments, parts)))
                continue
            flush(rest)
            if is_last:
                break
            if kind in IN_PLACE:
                name, update = writer.name(target), f"{IN_PLACE[kind]} {arguments[1]}"
                general = f"_bw_item = {arguments[0]}; _bw_item {update}; {name} = _bw_item; _bw_item = None"
                if target[0] == "$" and target not in step.arguments:
                    general = f"{name} = {arguments[0]}; {name} {update}"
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
