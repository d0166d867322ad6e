"""Outlines a loop: makes a device function of its blocks."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

from bytewarp.acceleration.host import reach
from bytewarp.acceleration.loops import lanes, lists, masked, outputs, terms
from bytewarp.acceleration.loops.inputs import Item
from bytewarp.acceleration.loops.nest import Nest, prange
from bytewarp.acceleration.loops.reductions import Reduction
from bytewarp.errors import CompileError
from bytewarp.tracer import decode
from bytewarp.tracer.decode import Block, Instruction, Op
from bytewarp.tracer.decode.program import IN_PLACE
from bytewarp.tracer.exact import carried
from bytewarp.tracer.exact.arrays import ends_update
from bytewarp.tracer.exact.dialect import ExactRules
from bytewarp.tracer.intrinsic import Primitive

_OWN_MODULES = __name__, lanes.__name__, masked.__name__, outputs.__name__, lists.__name__, carried.__name__


class LoopRules(ExactRules):
    """The dialect of an outlined loop, which calls the helpers that `accelerate` would follow."""

    def helper(self, callee: Any) -> Any:
        if callee is prange or getattr(callee, "__module__", None) in _OWN_MODULES:
            return range if callee is prange else callee
        is_followed = type(callee) is FunctionType and reach.is_followed(callee := reach.undecorated(callee), "")
        return callee if is_followed else None


class ColumnRules(LoopRules):
    """That of a loop whose lanes share the columns."""

    def kept_part(self, context: Any, array: Any, site: Any) -> Any:
        return lanes.own_element(context, array, site)


class TermRules(LoopRules):
    """That of a loop whose lanes share the terms of its reductions."""

    def reduction(self, context: Any, function: Any, values: Any, keywords: Any) -> Any:
        return terms.reduction(context, function, values, keywords)

    def execute(self, context: Any, step: Instruction, arguments: Any) -> Any:
        return terms.execute(context, step, arguments) or super().execute(context, step, arguments)


AMPLE = LoopRules(1 << 18)
"""For the CPU, where a thread's temporaries can be as large as the steps that are left to it."""


@Primitive
def _refuse_tables(context: Any) -> None:
    """A helper's global array would be compiled in, though its elements may be late, or written by the loop."""
    if any(guard.kind in ("layout", "capture") for guard in context.reads.guards()):
        raise CompileError("a function that it calls reads a global array")


class _Writer:
    def __init__(self, nest: Nest, registers: Sequence[str], left: Sequence[str]) -> None:
        self.nest, self.registers, self.left = nest, registers, left
        self.arrays = [register for register in left if f"$homes {register}" in registers]
        self.namespace: dict[str, Any] = {"__name__": "accelerated loop"}
        self.steps: list[Instruction] = []
        self._position = nest.program.blocks[nest.header].instructions[-1].position

    def emit(self, op: Op, target: str | None, *arguments: str, data: Any = None) -> None:
        self.steps.append(Instruction(op, (target,) if target else (), arguments, data, self._position))

    def load(self, target: str, function: Any) -> None:
        self.namespace[function.__name__] = function
        self.emit(Op.GLOBAL, target, data=function.__name__)

    def call(self, target: str, function: Any, *arguments: str) -> None:
        self.load("$function", function)
        self.emit(Op.CALL, target, "$function", *arguments, data=())

    def unpack(self, targets: Sequence[str], source: str) -> None:
        self.steps.append(Instruction(Op.UNPACK, tuple(targets), (source,), None, self._position))

    def block(self, *successors: int) -> Block:
        steps, self.steps = self.steps, []
        return Block(steps, successors)

    def entry(self) -> Block:
        for register in self.left:
            self.emit(Op.CLEAR, register)
            self.emit(Op.CONSTANT, f"$seen {register}", data=0)
        self.unpack(self.registers, "_inputs")
        self.emit(Op.ITERATE, self.nest.iterator, "_iterations")
        self.emit(Op.JUMP, None)
        return self.block(1)

    def item(self, target: str, item: Item) -> None:
        """Compute what the iterator yields in iteration `$iteration`."""
        if item[0] == "tuple":
            names = [f"${target} {n}" for n in range(len(item) - 1)]
            for name, part in zip(names, item[1:], strict=True):
                self.item(name, part)
            self.emit(Op.TUPLE, target, *names)
        elif item[0] == "element":
            self.emit(Op.ITEM, target, f"$part{item[1]}", "$iteration")
        elif item[0] == "flat":
            self.emit(Op.ATTRIBUTE, "$flat", f"$part{item[1]}", data="flat")
            self.emit(Op.ITEM, target, "$flat", "$iteration")
        elif item[0] in ("stride", "digit"):
            position = "$iteration"
            if item[0] == "digit":
                self.emit(Op.OPERATOR, "$quotient", position, f"$weight{item[1]}", data="floordiv")
                self.emit(Op.OPERATOR, position := "$digit", "$quotient", f"$length{item[1]}", data="mod")
            self.emit(Op.OPERATOR, "$offset", position, f"$step{item[1]}", data="mul")
            self.emit(Op.OPERATOR, target, f"$part{item[1]}", "$offset", data="add")
        else:
            self.emit(Op.OPERATOR, target, f"$part{item[1]}", "$iteration", data="add")

    def copy(self, block: Block, reductions: Mapping[str, Reduction], shared: Nest | str | None) -> None:
        updates = {key: (name, operand) for name, it in reductions.items() for key, operand in it.updates}
        stores = [step for step in block.instructions if step.op is Op.SET_ITEM and shared is lanes.COLUMNS]
        statements = {id(step): masked.statement_of(self.nest, block, step) for step in stores}
        selections = {id(step) for it in statements.values() for step in it.selections}
        for step in block.instructions:
            if id(step) in updates:
                name, operand = updates[id(step)]
                self.call(f"$seen {name}", outputs.note, f"$seen {name}", operand)
            if step.op is Op.GLOBAL:
                step = step._replace(op=Op.LOAD, arguments=(f"$global {step.data}",))
            elif step.op is Op.APPEND:
                self.call("$appended", lists.Appender.append, *step.arguments)
                continue
            elif step.op is Op.LOAD_CELL:
                step = step._replace(op=Op.LOAD)
            elif isinstance(shared, Nest) and step.op is Op.ITERATE and step.targets == (shared.iterator,):
                self.call("$share", lanes.share, *step.arguments, "_lane", "_lanes")
                step = step._replace(arguments=("$share",))
            elif id(step) in selections:
                self.call(step.targets[0], masked.select, *step.arguments)
                continue
            elif id(step) in statements:
                self._require_elementwise(step.arguments[1], statements[id(step)])
                self.emit(Op.CONSTANT, "$is_update", data=ends_update(step, self.nest.made))
                self.call("$stored", lanes.set_item, *step.arguments, "$is_update", "_lane", "_lanes")
                continue
            elif shared is lanes.COLUMNS and step.op is Op.OPERATOR and step.data in IN_PLACE:
                self.load("$operator", getattr(operator, step.data))
                self.call(step.targets[0], lanes.update, "$operator", *step.arguments, "_lane", "_lanes")
                continue
            self.steps.append(step)

    def _require_elementwise(self, index: str, statement: masked.Statement) -> None:
        for number, step in enumerate(statement.calls):
            self.emit(Op.TUPLE, f"$call{number}", *step.arguments)
        self.emit(Op.TUPLE, "$calls", *[f"$call{number}" for number in range(len(statement.calls))])
        self.emit(Op.TUPLE, "$others", *statement.others)
        self.call("$checked", masked.require_elementwise, index, "$others", "$calls")

    def settle(self) -> None:
        if self.arrays:
            self.emit(Op.TUPLE, "$values", *self.arrays)
            self.emit(Op.TUPLE, "$homes", *[f"$homes {name}" for name in self.arrays])
            self.call("$settled", carried.settle, "$values", "$homes")
            self.unpack([*self.arrays, *[f"$seen {name}" for name in self.arrays]], "$settled")

    def exit(self, number: int) -> Block:
        live = self.nest.program.blocks[self.nest.exits[number]].live
        if number:
            self.settle()
        for register in self.left:
            if register not in live or register in self.arrays:
                self.emit(Op.CLEAR, register)
        self.emit(Op.CONSTANT, "$exit", data=number)
        if number:
            self.emit(Op.CONSTANT, "$exits", data=len(self.nest.exits))
            self.emit(Op.OPERATOR, "$earlier", "$iteration", "$exits", data="mul")
            self.emit(Op.OPERATOR, "$exit", "$earlier", "$exit", data="add")
        self.call("$checked", _refuse_tables)
        for n, register in enumerate(self.left):
            self.call("$encoded", outputs.encode, register)
            self.emit(Op.TUPLE, f"$left{n}", "$encoded", f"$seen {register}")
        self.emit(Op.TUPLE, "$left", *[f"$left{n}" for n in range(len(self.left))])
        self.emit(Op.RETURN, None, "$left")
        return self.block()


def outline(
    nest: Nest, item: Item, registers: Sequence[str], left: Sequence[str], reductions: Mapping[str, Reduction],
    shared: Nest | str | None,
) -> FunctionType:  # fmt: skip
    """Return `function(iterations, lane, lanes, inputs)`, which runs the iterations with those numbers.

    `inputs` has a value for each of `registers`. Lanes share the inner loop `shared`, or else `lanes.COLUMNS`.
    For each register in `left` it returns the value, encoded, and the types that have met it. The register "$exit"
    numbers the exit that was taken, and for an early one adds the number of exits for each iteration before.
    A variable `x` that carries an array has the input "$homes x", and leaves its place among those.
    A list `x` that the loop builds has the input "$slots x".
    """
    program, writer = nest.program, _Writer(nest, registers, left)
    # The blocks are the entry, a new header, the iterator's item, the loop's own, the back edge, and the exits.
    first = nest.header if nest.is_while else nest.header + 1
    end = nest.end - first + 4

    def place(index: int) -> int:
        if index == nest.header:
            return end - 1
        return end + nest.exits.index(index) if index in nest.exits else index - first + 3

    blocks = [writer.entry()]
    writer.emit(Op.NEXT, "$iteration", nest.iterator)
    blocks.append(writer.block(2, end))
    for name in nest.appended:
        if f"$slots {name}" in registers:
            writer.call(name, lists.Appender, f"$slots {name}", "$iteration")
    if not nest.is_while:
        writer.item(program.blocks[nest.header].instructions[-1].targets[0], item)
    writer.emit(Op.JUMP, None)
    blocks.append(writer.block(3))
    for index in range(first, nest.end):
        if index in nest.body:
            writer.copy(program.blocks[index], reductions, shared)
            blocks.append(writer.block(*map(place, program.blocks[index].successors)))
        else:
            writer.call("$error", AssertionError)
            writer.emit(Op.RAISE, None, "$error")
            blocks.append(writer.block())
    writer.settle()
    writer.emit(Op.JUMP, None)
    blocks.append(writer.block(1))
    blocks += map(writer.exit, range(len(nest.exits)))
    spans = {
        place(start): it.end - first + 3 for start, it in program.loops.items() if start in nest.body - {nest.header}
    } | {1: end}
    # The caches tell code objects apart by their constants.
    digest = hashlib.sha256(repr([(block.instructions, block.successors) for block in blocks]).encode()).hexdigest()
    scope: dict[str, Any] = {}
    exec(f"def loop(_iterations, _lane, _lanes, _inputs): return {digest!r}", scope)
    code = scope["loop"].__code__.replace(
        co_filename=program.code.co_filename, co_firstlineno=program.code.co_firstlineno
    )
    decode.define(code, blocks, {at: decode.Loop(at, stop, frozenset(), False, False) for at, stop in spans.items()})
    return FunctionType(code, writer.namespace)
