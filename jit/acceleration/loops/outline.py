"""Makes a device function of a loop, and notes on the way what it reads, writes and accumulates."""

from __future__ import annotations

import builtins
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.nodes import DTYPES, Unsupported
from bytewarp.acceleration.loops import exact
from bytewarp.acceleration.loops.nest import Nest
from bytewarp.acceleration.loops.terms import Access, Loop, Term, number
from bytewarp.acceleration.loops.walker import SMALL_BITS, Path, Walker
from bytewarp.acceleration.operations.registry import NUMBERS
from bytewarp.tracer import decode
from bytewarp.tracer.decode import Block, Instruction, Op
from bytewarp.variants.table import compiler_lock


def find(path: Path, values: dict[str, Any]) -> Any:
    root, *names = path
    value = values[root] if type(root) is str else root
    for name in names:
        if type(value) is dict:
            value = value[name] if name in value else getattr(builtins, name)
        else:
            value = value[name] if type(name) is int else getattr(value, name)
    return value


def _is_passed(value: Any) -> bool:
    return type(value) in NUMBERS or (type(value) is np.ndarray and value.dtype in DTYPES and value.ndim > 0)


def sort_of(value: Any, passed: bool) -> Any:
    """Return all that an outline assumes about a value from the host."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype, value.ndim
    if kind in NUMBERS:
        return (kind, kind is int and value.bit_length() < SMALL_BITS) if passed else (kind, repr(value))
    if kind is FunctionType:
        return value.__code__, id(value.__globals__), value.__closure__ and id(value), repr(value.__defaults__)
    if kind is tuple:
        return kind, len(value)
    return value if isinstance(value, (ModuleType, type, np.ufunc, type(len), type(np.sum))) else kind


class Outline:
    """`function(first, last, stride, lane, lanes, *inputs, *outputs)` runs some iterations. It returns each output's
    value and kind; the kind is -1 if the output was not assigned."""

    def __init__(self, nest: Nest, values: dict[str, Any], item: Any, vouched: bool) -> None:
        self.nest, self.item = nest, item
        self.assumed: list[tuple[Path, bool, Any]] = []
        self.inputs: list[Path] = []
        self.examples: list[Any] = []
        self.accesses: list[Access] = []
        self.totals: dict[str, set[Any]] = {register: set() for register in nest.outputs}
        """How each output is accumulated. None stands for any other use."""
        self.updates: list[Loop] = []
        self.top = Loop(None, vouched=vouched)
        self.counter: str | None = None
        """The output, if any, that is just the loop's variable."""
        self.obstacle: str | None = None
        self._values = values
        self._functions: dict[Loop | None, FunctionType] = {}
        try:
            self._walker = Walker(self, nest.program, ("$globals",), self.top, 0)
            self._walk()
        except Unsupported as error:
            self.obstacle = str(error)
        self._values, self.examples = {}, []

    def holds(self, values: dict[str, Any]) -> bool:
        try:
            return all(sort_of(find(path, values), passed) == sort for path, passed, sort in self.assumed)
        except (AttributeError, LookupError, ValueError, TypeError):
            return False

    def term(self, path: Path, passed: bool) -> Term:
        """Return a value from the host: as an input if it is `passed`, and otherwise as a constant."""
        try:
            value = find(path, self._values)
        except (AttributeError, LookupError, ValueError):
            self.assumed.append((path, passed, None))
            raise Unsupported(f"{path[-1]} has no value") from None
        self.assumed.append((path, passed, sort_of(value, passed)))
        if type(value) is tuple and len(value) <= 16:
            return Term("tuple", tuple(self.term((*path, n), passed) for n in range(len(value))))
        if not passed or not _is_passed(value):
            return number(value) if type(value) in NUMBERS else Term("object", (value, path))
        if path not in self.inputs:
            self.inputs.append(path)
            self.examples.append(value)
        return Term("array" if type(value) is np.ndarray else "input", (self.inputs.index(path),))

    def _walk(self) -> None:
        nest, walker = self.nest, self._walker
        (target,) = nest.program.blocks[nest.header].instructions[-1].targets
        body = nest.program.blocks[nest.program.blocks[nest.header].successors[0]]
        self.read = [register for register in nest.outputs if register in body.live and register != target]
        """The outputs whose first values matter."""
        for register in self.read:
            if self.term((register,), True).kind != "input":
                raise Unsupported(f"the loop carries {register}, which is not a number")
        registers = {register: Term("total", (register,)) for register in nest.outputs}
        cells = (*nest.program.code.co_cellvars, *nest.program.code.co_freevars)
        self._prologue = walker.begin()
        for register in nest.inputs[1:]:
            if register not in registers and register not in cells:
                registers[register] = walker.materialise(register, self.term((register,), True))
        self._item_steps = walker.begin()
        registers[target] = self._item(target, self.item)
        walker.walk(nest.header + 1, nest.end, registers, nest)
        if target in nest.outputs and walker.assignments[target] == 0 and self.item == ("count", 0):
            self.counter = target

    def _item(self, target: str, item: tuple[Any, ...]) -> Term:
        """Build what the iterator yields in round `$round`. Its parts are the registers "$part0" and so on."""
        walker, counter = self._walker, Term("counter", (self.top,))
        if item[0] == "tuple":
            names = [walker.fresh() for _ in item[1:]]
            parts = tuple(self._item(name, part) for name, part in zip(names, item[1:], strict=True))
            walker.emit(Op.TUPLE, target, names)
            return Term("tuple", parts)
        registers = {"$round": counter}
        for name in (f"$part{item[1]}", f"$step{item[1]}")[: 1 + (item[0] == "stride")]:
            registers[name] = walker.materialise(name, self.term((name,), True))
        here = walker.position
        if item[0] == "element":
            walker.step(Instruction(Op.ITEM, (target,), (f"$part{item[1]}", "$round"), None, here), registers)
            return registers[target]
        rounds = "$round"
        if item[0] == "stride":
            rounds = walker.fresh()
            walker.step(Instruction(Op.OPERATOR, (rounds,), ("$round", f"$step{item[1]}"), "mul", here), registers)
        walker.step(Instruction(Op.OPERATOR, (target,), (f"$part{item[1]}", rounds), "add", here), registers)
        return registers[target]

    def function(self, shared: Loop | None) -> FunctionType:
        """Return the device function. Lanes share the iterations of the loop `shared`."""
        with compiler_lock:
            if shared not in self._functions:
                self._functions[shared] = self._assemble(shared)
        return self._functions[shared]

    def _assemble(self, shared: Loop | None) -> FunctionType:
        nest, walker = self.nest, self._walker
        last = nest.end - nest.header + 1

        def place(index: int) -> int:
            return index - nest.header + 1 if nest.header <= index < nest.end else last

        entry = walker.begin()
        walker.emit(Op.CALL, "$rounds", [walker.known(range), "_first", "_last", "_stride"], ())
        walker.emit(Op.ITERATE, nest.iterator, ["$rounds"])
        for n, register in enumerate(nest.outputs):
            walker.emit(Op.MOVE, register, [f"_output{n}"])
            walker.emit(Op.CONSTANT, f"$kind {register}", [], -1)
        entry += self._prologue
        walker.emit(Op.JUMP, None, [])
        header = walker.begin()
        walker.emit(Op.NEXT, "$round", [nest.iterator])
        successors = nest.program.blocks[nest.header].successors
        blocks = [Block(entry, (1,)), Block(header, tuple(map(place, successors)))]
        for index in range(nest.header + 1, nest.end):
            steps = walker.begin()
            steps += self._item_steps * (index == successors[0])
            for at, step in enumerate(walker.steps[index]):
                if shared is not None and shared.iterate == (index, at):
                    walker.emit(Op.CALL, "$share", [walker.known(exact.share), *step.arguments, "_lane", "_lanes"], ())
                    step = step._replace(arguments=("$share",))
                steps.append(step)
            blocks.append(Block(steps, tuple(map(place, nest.program.blocks[index].successors))))
        blocks.append(Block(walker.begin()))
        for n, register in enumerate(nest.outputs):
            walker.emit(Op.TUPLE, f"$left{n}", [register, f"$kind {register}"])
        walker.emit(Op.TUPLE, "$left", [f"$left{n}" for n in range(len(nest.outputs))])
        walker.emit(Op.RETURN, None, ["$left"])
        loops = {
            place(start): decode.Loop(place(start), loop.end - nest.header + 1, frozenset(), False, False)
            for start, loop in nest.program.loops.items()
            if nest.header <= start < nest.end
        }
        names = ["_first", "_last", "_stride", "_lane", "_lanes", *(f"_input{n}" for n in range(len(self.inputs)))]
        return walker.define([*names, *(f"_output{n}" for n in range(len(nest.outputs)))], blocks, loops)
