"""Outlines a loop: makes a device function of its blocks."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.host.steps import UNBOUND
from bytewarp.acceleration.loops import exact, outputs
from bytewarp.acceleration.loops.nest import Nest
from bytewarp.acceleration.loops.summary import LoopSummary, specialisation_key
from bytewarp.acceleration.loops.terms import LoopInfo, Term
from bytewarp.acceleration.loops.walker import Walker
from bytewarp.acceleration.operations.registry import NUMBERS
from bytewarp.core.variants.table import compiler_lock
from bytewarp.tracer import decode
from bytewarp.tracer.decode import Block, Instruction, Op


class Outline(LoopSummary):
    """A loop as a device function.

    `function(first, last, stride, lane, lanes, *inputs, *starts)` runs some iterations. For each register in `left` it
    returns the value, encoded, and the types of its operands.
    """

    def __init__(self, nest: Nest, values: dict[str, Any], item: Any, assume_parallel: bool) -> None:
        super().__init__(nest, values, assume_parallel)
        self.item = item
        self.left = (*nest.outputs, "$exit") if len(nest.exits) > 1 else nest.outputs
        """The outputs and, if there is a choice, the number of the exit that was taken."""
        self.started: list[str] = []
        """The outputs whose first values are arguments."""
        self.has_run = False
        self.order: str | None = None
        """Why an earlier run found that the iterations must be in order."""
        self.counter: str | None = None
        """The output, if any, that is just the loop's variable."""
        self.fallback_reason: str | None = None
        self._functions: dict[LoopInfo | None, FunctionType] = {}
        try:
            self._walker = Walker(self, nest.program, ("$globals",), self.top, 0)
            self._walk()
        except Unsupported as error:
            self.fallback_reason = str(error)
        self._values, self.examples = {}, []

    def _walk(self) -> None:
        nest, walker = self.nest, self._walker
        self._prologue = walker.begin()
        for register in nest.outputs:
            value = self._values[register]
            if register in nest.carried:
                self.assumed.append(((register,), True, specialisation_key(value, True)))
            if register not in nest.carried or value is UNBOUND:
                walker.emit(Op.CLEAR, register, [])
            elif value is None:
                walker.emit(Op.CONSTANT, register, [], None)
            elif type(value) in NUMBERS:
                walker.emit(Op.MOVE, register, [f"_start{len(self.started)}"])
                self.started.append(register)
            else:
                raise Unsupported(f"the loop carries {register}, which is not a number")
            walker.emit(Op.CONSTANT, f"$seen {register}", [], 0)
        registers = {register: Term("reduction", (register,)) for register in nest.outputs}
        cells = (*nest.program.code.co_cellvars, *nest.program.code.co_freevars)
        for register in nest.inputs[1:]:
            if register not in registers and register not in cells:
                registers[register] = walker.materialise(register, self.term((register,), True))
        self._item_steps = walker.begin()
        if nest.is_while:
            walker.walk(nest.header, nest.end, registers, nest)
            return
        (target,) = nest.program.blocks[nest.header].instructions[-1].targets
        registers[target] = self._item(target, self.item)
        before = walker.assignments.get(target)
        walker.walk(nest.header + 1, nest.end, registers, nest)
        if target in nest.outputs and walker.assignments[target] == before and self.item[0] in ("count", "stride"):
            self.counter = target

    def _item(self, target: str, item: tuple[Any, ...]) -> Term:
        """Build what the iterator yields in iteration `$iteration`. Its parts are the registers "$part0" and so on."""
        walker, counter = self._walker, Term("counter", (self.top,))
        if item[0] == "tuple":
            names = [walker.fresh() for _ in item[1:]]
            parts = tuple(self._item(name, part) for name, part in zip(names, item[1:], strict=True))
            walker.emit(Op.TUPLE, target, names)
            return Term("tuple", parts)
        registers = {"$iteration": counter}
        for name in (f"$part{item[1]}", f"$step{item[1]}")[: 1 + (item[0] == "stride")]:
            registers[name] = walker.materialise(name, self.term((name,), True))
        here = walker.position
        if item[0] == "element":
            walker.step(Instruction(Op.ITEM, (target,), (f"$part{item[1]}", "$iteration"), None, here), registers)
            return registers[target]
        offset = "$iteration"
        if item[0] == "stride":
            offset = walker.fresh()
            walker.step(Instruction(Op.OPERATOR, (offset,), ("$iteration", f"$step{item[1]}"), "mul", here), registers)
        walker.step(Instruction(Op.OPERATOR, (target,), (f"$part{item[1]}", offset), "add", here), registers)
        return registers[target]

    def function(self, shared: LoopInfo | None) -> FunctionType:
        """Return the device function. Lanes share the iterations of the loop `shared`."""
        with compiler_lock:
            if shared not in self._functions:
                self._functions[shared] = self._assemble(shared)
        return self._functions[shared]

    def _assemble(self, shared: LoopInfo | None) -> FunctionType:
        nest, walker = self.nest, self._walker
        # The blocks are the entry, a new header, what the iterator yields, the loop's own, and one for each exit.
        first = nest.header if nest.is_while else nest.header + 1
        end = nest.end - first + 3

        def place(index: int) -> int:
            if index == nest.header:
                return 1
            return end + nest.exits.index(index) if index in nest.exits else index - first + 3

        entry = walker.begin()
        walker.emit(Op.CALL, "$iterations", [walker.known(range), "_first", "_last", "_stride"], ())
        walker.emit(Op.ITERATE, nest.iterator, ["$iterations"])
        entry += self._prologue
        walker.emit(Op.JUMP, None, [])
        header = walker.begin()
        walker.emit(Op.NEXT, "$iteration", [nest.iterator])
        item = walker.begin()
        item += self._item_steps
        walker.emit(Op.JUMP, None, [])
        blocks = [Block(entry, (1,)), Block(header, (2, end)), Block(item, (3,))]
        for index in range(first, nest.end):
            steps = walker.begin()
            for at, step in enumerate(walker.steps[index]):
                if shared is not None and shared.iterate == (index, at):
                    walker.emit(Op.CALL, "$share", [walker.known(exact.share), *step.arguments, "_lane", "_lanes"], ())
                    step = step._replace(arguments=("$share",))
                steps.append(step)
            successors = nest.program.blocks[index].successors if index in nest.body else ()
            blocks.append(Block(steps, tuple(map(place, successors))))
        blocks += [self._exit(n) for n in range(len(nest.exits))]
        loops = {1: decode.Loop(1, end, frozenset(), False, False)}
        for start, loop in nest.program.loops.items():
            if start in nest.body and start != nest.header:
                loops[place(start)] = decode.Loop(place(start), loop.end - first + 3, frozenset(), False, False)
        names = ["_first", "_last", "_stride", "_lane", "_lanes", *(f"_input{n}" for n in range(len(self.inputs)))]
        return walker.define([*names, *(f"_start{n}" for n in range(len(self.started)))], blocks, loops)

    def _exit(self, number: int) -> Block:
        nest, walker = self.nest, self._walker
        steps = walker.begin()
        for register in nest.outputs:
            if register not in nest.program.blocks[nest.exits[number]].live:
                walker.emit(Op.CLEAR, register, [])
        walker.emit(Op.CONSTANT, "$exit", [], number)
        walker.emit(Op.CONSTANT, "$seen $exit", [], 0)
        for n, register in enumerate(self.left):
            walker.emit(Op.CALL, "$encoded", [walker.known(outputs.encode), register], ())
            walker.emit(Op.TUPLE, f"$left{n}", ["$encoded", f"$seen {register}"])
        walker.emit(Op.TUPLE, "$left", [f"$left{n}" for n in range(len(self.left))])
        walker.emit(Op.RETURN, None, ["$left"])
        return Block(steps)
