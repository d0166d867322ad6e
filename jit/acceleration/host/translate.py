"""Rewrites a function so that a `Run` sees each step first.

The new function has the old one's parameters, variables, globals, file and lines. Each step `f(a, b)`, be it a call, an
operator or a subscript, becomes `run.step(site, f, a, b)(a, b)`: the run answers with `f` itself, once the arrays are
ready for it, or with a stand-in. So what the host does is still done from the user's own line.

Each loop is followed by a plain copy of itself, with no hooks, which takes over if following the loop does not pay.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from bytewarp.acceleration.host import steps
from bytewarp.acceleration.host.operands import LateNumber, operands_among
from bytewarp.acceleration.host.plain import PlainCopy, is_literal
from bytewarp.acceleration.host.steps import UNBOUND
from bytewarp.acceleration.loops.nest import Nest, TripCounter, ignores_item
from bytewarp.acceleration.report import CallSite
from bytewarp.core.cpython import run_compiler
from bytewarp.errors import Location
from bytewarp.tracer.decode import Block, Instruction, Op, Program, decode_for_host
from bytewarp.tracer.decode.lines import with_lines

_FRAME_READERS = frozenset("locals vars dir eval exec evaluate query _getframe currentframe breakpoint".split())
_PATTERNS = (Op.LENGTH, Op.IS_SEQUENCE, Op.IS_MAPPING, Op.MATCH_KEYS, Op.MATCH_CLASS)
_FUNCTIONS = {Op.ITEM: operator.getitem, Op.SET_ITEM: operator.setitem, Op.DELETE_ITEM: operator.delitem}
_MAY_RUN_ON_HOST = (Op.CALL, Op.CALL_UNPACKED, Op.ITEM, Op.OPERATOR, Op.ATTRIBUTE)
_HOOKS = {Op.ITEM: "item", Op.SET_ITEM: "set_item", Op.DELETE_ITEM: "step"}
_SYNTAX = {
    Op.MOVE: "{0}",
    Op.LOAD: "{0}",
    Op.CLEAR: "_bw_unbound",
    Op.GLOBAL: "{data}",
    Op.CAUGHT: "_bw_caught; _bw_caught = None",
    Op.TUPLE: "({listed})",
    Op.LIST: "[{listed}]",
    Op.SET: "{{*({listed})}}",
    Op.APPEND: "{0}.append({1})",
    Op.TO_TUPLE: "(*{0},)",
    Op.CONCATENATE: "''.join(({listed}))",
}


_COUNTED = type(iter(range(0))), type(iter(()))
_MAX_FUSED_ITERATIONS = 4


def has_few_iterations(iterator: Any) -> bool:
    """Say whether a loop's iterations are few enough to fuse with each other, as if they were written out."""
    return type(iterator) in _COUNTED and operator.length_hint(iterator) <= _MAX_FUSED_ITERATIONS


class Translation:
    """The rewritten code of one function. `fallback_reason` says why there is none."""

    def __init__(self, code: CodeType, internal: bool, checks_results: bool) -> None:
        program = decode_for_host(code)
        self.fallback_reason = next(_fallback_reasons(program), None)
        self.instructions = sum(len(block.instructions) for block in program.blocks)
        self.globals = {step.data for block in program.blocks for step in block.instructions if step.op is Op.GLOBAL}
        if self.fallback_reason is None:
            writer = _Translator(program, internal, checks_results)
            try:
                self._code = writer.compile()
            except (SyntaxError, RecursionError):
                self.fallback_reason = "blocks that are nested too deeply"
            self._constants = CellType(tuple(writer.constants))

    def bind(self, function: FunctionType, run: CellType) -> FunctionType:
        cells = {"_bw_run": run, "_bw": self._constants, "_bw_cells": CellType(function.__closure__)}
        cells.update(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        closure = tuple([cells[name] for name in self._code.co_freevars])
        bound = FunctionType(self._code, function.__globals__, function.__name__, function.__defaults__, closure)
        bound.__kwdefaults__, bound.__qualname__ = function.__kwdefaults__, function.__qualname__
        return bound


_translations: dict[tuple[int, bool], Translation] = {}
_lock = threading.RLock()


def translation_of(code: CodeType, checks_results: bool, internal: bool = False) -> Translation:
    """Return a function's translation. The steps of an `internal` one count as its caller's.

    Only `strict` and `explain` need the one that `checks_results` of steps on the host, which is a third longer.
    """
    found = _translations.get(key := (id(code), checks_results))
    if found is None:
        with _lock:
            found = _translations[key] = run_compiler(Translation, code, internal, checks_results)
        weakref.finalize(code, _translations.pop, key, None).atexit = False
    return found


def _fallback_reasons(program: Program) -> Iterator[str]:
    code = program.code
    if program.is_generator and code.co_name != "<genexpr>":
        yield "a generator"
    yield from (f"`{name}`, which may read the frame" for name in sorted(_FRAME_READERS.intersection(code.co_names)))
    for block in program.blocks:
        for step in block.instructions:
            if step.op is Op.UNSUPPORTED:
                yield step.data[0].replace(" inside a kernel", "")
            elif step.op in _PATTERNS:
                yield "a `match` statement"
            elif step.op is Op.GLOBAL and step.data in (*code.co_varnames, *code.co_cellvars):
                yield f"a global and a local that are both called {step.data}"


class _Translator:
    def __init__(self, program: Program, internal: bool, checks_results: bool) -> None:
        self.program, self.code, self.internal = program, program.code, internal
        self._checks_results = checks_results
        self.constants: list[Any] = []
        self._numbers: dict[int, int] = {}
        shadowed = {*self.code.co_varnames, *self.code.co_cellvars}
        self.free = [name for name in self.code.co_freevars if name.isidentifier() and name not in shadowed]
        """The closure variables that the new function has too. The registers that hold their cells take other names."""
        self._names = {name: f"_bw_cell_{name}" for name in self.free}
        self._folded: dict[str, Any] = {}
        """The temporaries of the current block that hold constants."""
        self._lines: list[tuple[str, int]] = []
        self.depth, self.line = 2, self.code.co_firstlineno
        self._aliases: dict[str, str] = {}
        """The temporaries of the current block for which a variable stands."""
        self._operands: set[str] = set()
        """The temporaries of the current block that may hold a `LateNumber`."""
        self._located: tuple[Instruction, bool]
        self.follows = True
        """False within the plain copy of a loop."""
        self._may_give_up = not internal and not program.is_generator
        cleared = (step.targets[0] for block in program.blocks for step in block.instructions if step.op is Op.CLEAR)
        self._maybe_unbound = {*cleared, *program.blocks[0].live.difference(self._signature()[0])}
        ends = (block.instructions[-1] for block in program.blocks)
        self._returned = {end.arguments[0] for end in ends if end.op is Op.RETURN}

    def compile(self) -> CodeType:
        handlers = tuple(block.handler for block in self.program.blocks)
        guarded = any(handler is not None for handler in handlers)
        self.depth += 2 * guarded
        self._blocks(0, len(self.program.blocks))
        body, self._lines, self.depth, self.line = self._lines, [], 0, self.code.co_firstlineno
        parameters, signature = self._signature()
        self.emit(f"def _bw_outer(_bw_run, _bw, _bw_cells, {', '.join(self.free)}):")
        self.emit(f" def _bw_function({signature}):")
        self.depth = 2
        self.emit(
            " = ".join(
                [
                    *(self._names[key] for key in self._names if key not in parameters),
                    "_bw_unbound",
                    self.constant(UNBOUND),
                ]
            )
        )
        for number, name in enumerate(self.code.co_freevars):
            self.emit(f"{self.name(name)} = _bw_cells[{number}]")
        self.emit("_bw_at = 0" + "".join(f"; _bw_account{header} = None" for header in self.program.loops))
        if guarded:
            self.emit("while True:")
            self.emit(" try:")
        self._lines += body
        if guarded:
            self.emit(f" except {self.constant(BaseException)} as _bw_error:")
            self.emit(f"  _bw_at = {self.constant(handlers)}[_bw_at]")
            self.emit("  if _bw_at is None: raise")
            self.emit("  _bw_caught = _bw_error")
        code = compile("\n".join(text for text, _ in self._lines), self.code.co_filename, "exec", dont_inherit=True)
        for _ in range(2):
            code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
        code = with_lines(code, [line for _, line in self._lines])
        return code.replace(co_name=self.code.co_name, co_qualname=self.code.co_qualname)

    def _signature(self) -> tuple[Sequence[str], str]:
        code = self.code
        count = code.co_argcount + code.co_kwonlyargcount
        variadic, keywords = (bool(code.co_flags & flag) for flag in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS))
        parameters = code.co_varnames[: count + variadic + keywords]
        names = [self.name(name) for name in parameters]
        listed = names[: code.co_argcount]
        if code.co_posonlyargcount:
            listed.insert(code.co_posonlyargcount, "/")
        listed += [f"*{names[count]}"] if variadic else ["*"] * bool(code.co_kwonlyargcount)
        return parameters, ", ".join(
            listed + names[code.co_argcount : count] + [f"**{n}" for n in names[-1:]] * keywords
        )

    def emit(self, text: str) -> int:
        self._lines.append((" " * self.depth + text, self.line))
        return len(self._lines) - 1

    def erase(self, numbers: Sequence[int]) -> None:
        """Take back statements, given what `emit` returned for them."""
        for number in numbers:
            text, line = self._lines[number]
            self._lines[number] = text.removesuffix(text.lstrip()) + "pass", line

    @contextlib.contextmanager
    def nested(self, heading: str) -> Iterator[None]:
        self.emit(heading)
        self.depth += 1
        yield
        self.depth -= 1

    def name(self, register: str) -> str:
        if register in self._folded:
            return self._literal(self._folded[register])
        if (name := self._names.get(register := self._aliases.get(register, register))) is None:
            name = self._names[register] = register if register.isidentifier() else f"_bw_{len(self._names)}"
        return name

    def _literal(self, value: Any) -> str:
        return f"({value!r})" if not self.follows and is_literal(value) else self.constant(value)

    def constant(self, value: Any) -> str:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.constants)
            self.constants.append(value)
        return f"_bw[{self._numbers[id(value)]}]"

    def _blocks(self, index: int, end: int, header: int | None = None) -> None:
        while index < end:
            loop = self.program.loops.get(index)
            if loop is not None and index != header:
                self._loop(index)
                index = loop.end
                continue
            with self.nested(f"if _bw_at == {index}:"):
                self._block(index, self.program.blocks[index])
            index += 1

    def _loop(self, header: int) -> None:
        """The run is offered a `for` loop before it starts, and a `while` loop at the back edge of either copy."""
        end, nest = self.program.loops[header].end, Nest.of(self.program, header) if self._may_give_up else None
        if nest is not None and nest.is_while:
            self.emit(f"if _bw_at == {header}: {self.name(nest.iterator)} = {self.constant(TripCounter)}()")
        elif nest is not None:
            self._offer_loop(nest)
        first = self.program.blocks[header].instructions[-1]
        iterator = self.name(first.arguments[0]) if first.op is Op.NEXT else "None"
        self.emit(f"_bw_history{header}, _bw_fused{header} = None, {self.constant(has_few_iterations)}({iterator})")
        if self._may_give_up:
            account = f"_bw_run.account({self._own_instructions(header)})"
            self.emit(f"if _bw_at == {header} or _bw_account{header} is None: _bw_account{header} = {account}")
        offer = functools.partial(self._offer_loop, nest) if nest is not None and nest.is_while else None
        with self.nested("while True:"):  # CPython 3.11 specialises a running loop only if its back edge has no test.
            self.emit(f"if not {header} <= _bw_at < {end}: break")
            if self._may_give_up:
                self.locate(self.program.blocks[header].instructions[-1])
                self.emit(f"if _bw_account{header}.is_losing() and _bw_run.gives_up({self._site}): break")
            if offer is not None:
                offer()
            self._blocks(header, end, header)
        if self._may_give_up:
            self.follows = False
            PlainCopy(self).loop(header, offer)
            self.follows = True

    def _own_instructions(self, header: int) -> int:
        """Count the instructions of a loop, less those of the loops within it."""
        loops, own = self.program.loops, {*range(header, self.program.loops[header].end)}
        own = own.difference(*(range(inner, loops[inner].end) for inner in own & loops.keys() - {header}))
        return sum(len(self.program.blocks[index].instructions) for index in own)

    def _offer_loop(self, nest: Nest) -> None:
        """Let the run do a whole loop. It then gives the next block, and the variables left behind."""
        self.locate(self.program.blocks[nest.header].instructions[-1])
        given = "".join(f"{self.name(register)}, " for register in nest.inputs)
        iterator = self.name(nest.iterator)
        is_due = f"{iterator} and _bw_at == {nest.header} and {iterator}.is_due()"
        self.emit(f"if {is_due}:" if nest.is_while else f"if _bw_at == {nest.header}:")
        self.emit(
            f" _bw_left = _bw_run.loop({self._site}, {self.constant(nest)}, {self.constant(globals)}(), ({given}))"
        )
        self.emit(" if _bw_left is not None:")
        self.emit(f"  [_bw_at, {', '.join(map(self.name, nest.outputs))}] = _bw_left")
        self.emit(f" if {iterator}.is_refused: {iterator} = None" if nest.is_while else f"  {iterator} = None")

    def locate(self, step: Instruction, is_returned: bool = False) -> None:
        self.line, self._located = step.position.line or self.line, (step, is_returned)

    @property
    def _site(self) -> str:
        step, is_returned = self._located
        named = any(not target.startswith("$") or target in self._returned for target in step.targets)
        location = Location(self.code.co_filename, self.line, self.code.co_name)
        site = CallSite(
            location, named, id(self.code) if is_returned else None, not self._operands.isdisjoint(step.targets)
        )
        return "None" if self.internal else self.constant(site)

    def _without_constants(self, block: Block) -> list[Instruction]:
        """Fold constants, and subscripts such as `1:-1, :`, into their uses. They are half of a stencil's steps."""
        crossing = frozenset().union(*(self.program.blocks[successor].live for successor in block.successors))
        crossing |= {step.arguments[1] for step in block.instructions if step.op is Op.CALL_UNPACKED}
        kept, self._folded = [], {}
        for step in block.instructions:
            parts = tuple(self._folded[name] for name in step.arguments if name in self._folded)
            is_subscript = step.op is Op.SLICE or (step.op is Op.TUPLE and slice in map(type, parts))
            is_known = step.op is Op.CONSTANT or (is_subscript and len(parts) == len(step.arguments))
            if is_known and step.targets[0][0] == "$" and step.targets[0] not in crossing:
                value = step.data if step.op is Op.CONSTANT else slice(*parts) if step.op is Op.SLICE else parts
                self._folded[step.targets[0]] = value
            else:
                kept.append(step)
        return kept

    def steps_of(self, index: int) -> tuple[list[tuple[Instruction, set[str]]], set[str]]:
        """Begin a block. Return its steps, each with the registers that die in it, and what its last step holds."""
        block = self.program.blocks[index]
        *body, last = self._without_constants(block)
        later = set[str]().union(*(self.program.blocks[successor].live for successor in block.successors))
        handled = frozenset() if block.handler is None else self.program.blocks[block.handler].live
        live = later.union(last.arguments)
        held, body_steps = live | handled, [(last, live - later - handled - self._folded.keys())]
        if block.instructions[0].op is Op.CAUGHT:  # Drop what the statement that raised had on the stack.
            guarded = [each for each in self.program.blocks if each.handler == index]
            used = {name for each in guarded for step in each.instructions for name in (*step.targets, *step.arguments)}
            stack = used.union(*(each.live for each in guarded)) - block.live
            self.release({register for register in stack if register.startswith("$")})
        for step in reversed(body):
            body_steps.append((step, {*step.arguments, *step.targets} - live - handled))
            live = live.difference(step.targets).union(step.arguments)
        body_steps.reverse()
        self._aliases = aliases = self._needless_loads(body_steps[:-1], held)
        unnamed = {*self._folded, *aliases}
        kept = [(step, dead - unnamed) for step, dead in body_steps if aliases.keys().isdisjoint(step.targets)]
        return kept, held - unnamed

    def _block(self, index: int, block: Block) -> None:
        (*body, (last, _)), held = self.steps_of(index)
        self._operands = set() if self.internal else operands_among(block.instructions, held)
        for step, dead in body:
            self.locate(step, step is body[-1][0] and last.op is Op.RETURN and [*step.targets] == [*last.arguments])
            self._step(step, [self.name(argument) for argument in step.arguments])
            self.release(dead)
        self.locate(last)
        arguments = [self.name(argument) for argument in last.arguments]
        tests = ["if True:"]
        if last.op is Op.BRANCH:
            truth = self._hooked("step", operator.truth, arguments)
            tests = [f"if {arguments[0]} is True or {arguments[0]} is not False and {truth}:", "else:"]
        elif last.op is Op.NEXT:
            self.emit(f"_bw_item = {self._hooked('advance', next, [arguments[0], '_bw_unbound'])}")
            tests = ["if _bw_item is not _bw_unbound:", "else:"]
        elif last.op not in (Op.JUMP, Op.TRY):
            self.leave(last, arguments)
        for test, successor in zip(tests, block.successors, strict=False):
            with self.nested(test):
                if last.op is Op.NEXT and test != "else:":
                    self.emit(f"{self.name(last.targets[0])}, _bw_item = _bw_item, None")
                self.emit(f"_bw_at = {successor}")
                self.release(held - self.program.blocks[successor].live)
                if successor <= index and self._may_give_up and not self.program.loops[successor].appends:
                    self._back_edge(successor)
        self._folded, self._aliases, self._operands = {}, {}, set()

    def _needless_loads(self, body: list[tuple[Instruction, set[str]]], held: set[str]) -> dict[str, str]:
        """Return the temporaries that copy a variable which stays as it is for as long as they live."""
        aliases: dict[str, str] = {}
        living: dict[str, str] = {}
        for step, dead in body:
            if step.op is Op.LOAD and step.targets[0][0] == "$" and step.arguments[0] not in self._maybe_unbound:
                living[step.targets[0]] = step.arguments[0]
            for temporary, variable in list(living.items()):
                if variable in dead or variable in step.targets or step.op is Op.CALL_UNPACKED or temporary in held:
                    del living[temporary]
                elif temporary in dead:
                    aliases[temporary] = living.pop(temporary)
        return aliases

    def assign(self, step: Instruction, expression: str) -> None:
        targets = [self.name(target) for target in step.targets]
        if step.op is Op.UNPACK:
            targets = ["[" + ", ".join("*" * (n == step.data) + name for n, name in enumerate(targets)) + "]"]
        self.emit(" = ".join([*targets, expression]))

    def release(self, registers: set[str]) -> None:
        """Drop dead temporaries, as CPython does. The run may drop a dead variable's array too."""
        dead = sorted(it for it in registers if it not in self._folded and it not in self._aliases)
        if temporaries := [self.name(register) for register in dead if register[0] == "$"]:
            self.emit(" = ".join([*temporaries, "None"]))
        for name in [self.name(register) for register in dead if register[0] != "$" and self.follows]:
            is_array = f"{self.constant(type)}({name}) is {self.constant(np.ndarray)}"
            self.emit(f"if {is_array}: {name} = _bw_run.release({name})")

    def leave(self, last: Instruction, arguments: list[str]) -> None:
        """Write a step that returns, yields or raises."""
        errors = arguments if last.op is Op.RERAISE else ()
        guard = "".join(f"with {self.constant(steps.Reraising)}({error}): " for error in errors)
        self.emit(f"{guard}{'raise' if last.op is Op.RERAISE else last.op.name.lower()} {''.join(arguments)}")

    def _back_edge(self, header: int) -> None:
        blocks, loop = self.program.blocks, self.program.loops[header]
        first = blocks[header].instructions[-1]
        inside = range(header, loop.end)
        stays = all(block.successors and set(block.successors) <= {*inside} for block in blocks[header + 1 : loop.end])
        if not (stays and ignores_item(self.program, header)):
            self.emit(f"if not _bw_fused{header}: _bw_run.next_iteration()")
            return
        variables = "".join(f"{self.name(name)}, " for name in sorted(loop.assigned & blocks[header].live))
        state = f"_bw_history{header}"
        iterator = self.name(first.arguments[0])
        self.emit(f"if not _bw_fused{header}: {state} = _bw_run.repeat({state}, {iterator}, ({variables}))")

    def _hooked(self, hook: str, function: Any, arguments: Sequence[str]) -> str:
        callee, listed = function if isinstance(function, str) else self.constant(function), ", ".join(arguments)
        return f"_bw_run.{hook}({self._site}, {callee}, {listed})({listed})" if self.follows else f"{callee}({listed})"

    def _step(self, step: Instruction, arguments: list[str]) -> None:
        if step.op is Op.STORE_CELL:
            self.emit("_bw_run.report.effect()")
        if step.op is Op.SET or step.op is Op.DICT:
            keys = arguments if step.op is Op.SET else arguments[::2]
            self.emit(f"_bw_run.hash_keys({self._site}, ({''.join(f'{key}, ' for key in keys)}))")
        if step.op is Op.UPDATE or (step.op is Op.CALL_UNPACKED and len(arguments) > 2):
            self.emit(f"_bw_run.unpack_mapping({self._site}, {arguments[-1]})")
        if step.op is Op.IMPORT:
            self.emit(f"_bw_run.import_module({self._site}, {step.data!r}, {', '.join(arguments)})")
        for place, (register, name) in enumerate(zip(step.arguments, arguments, strict=True)):
            if register in self._operands:
                others = ", ".join(arguments[:place] + arguments[place + 1 :])
                settled = f"{name}.{'into' if step.op is Op.SET_ITEM else 'beside'}({others})"
                self.emit(f"if {self.constant(type)}({name}) is {self.constant(LateNumber)}: {name} = {settled}")
        self.assign(step, self.expression(step, arguments))
        if self._checks_results and step.op in _MAY_RUN_ON_HOST:
            self.emit(f"if _bw_run.unlisted: _bw_run.check_result([{self.name(step.targets[0])}])")

    def expression(self, step: Instruction, arguments: list[str]) -> str:
        op, data, listed = step.op, step.data, "".join(f"{argument}, " for argument in arguments)
        if op in _FUNCTIONS:
            return self._hooked(_HOOKS[op], _FUNCTIONS[op], arguments)
        if op in steps.PLAIN:
            extra = {Op.FUNCTION: f"{self.constant(globals)}()", Op.IMPORT: f"{self.constant(globals)}()"}.get(op, "")
            return f"{self.constant(steps.PLAIN[op])}({listed}{self.constant(data)}, {extra})"
        if op is Op.OPERATOR:
            if data in ("is_", "is_not"):
                return f" {data.replace('_', ' ')} ".join(arguments)
            return self._hooked("operate", getattr(operator, data), arguments)
        if op is Op.CALL:
            callee, *values = arguments
            if not values and "__class__" in self.code.co_freevars and self.code.co_argcount:
                first = self.code.co_varnames[0]
                instance = self.name(first) + ".cell_contents" * (first in self.code.co_cellvars)
                implicit = f"{callee}({self.name('__class__')}.cell_contents, {instance})"
                return f"{implicit} if {callee} is {self.constant(super)} else {self._hooked('step', callee, [])}"
            count = len(values) - len(data)
            named = [f"{name}={value}" for name, value in zip(data, values[count:], strict=True)]
            return self._hooked("step", callee, values[:count] + named)
        if op is Op.CALL_UNPACKED:
            self.emit(f"{arguments[1]} = (*{self._iterable(arguments[1])},)")
            return self._hooked("step", arguments[0], [f"*{arguments[1]}", *(f"**{name}" for name in arguments[2:])])
        if op in (Op.ATTRIBUTE, Op.SET_ATTRIBUTE):
            hook, function = ("attribute", getattr) if op is Op.ATTRIBUTE else ("set_attribute", setattr)
            return self._hooked(hook, function, [arguments[0], repr(data), *arguments[1:]])
        if op is Op.LOAD and step.arguments[0] in self._maybe_unbound:
            return f"{arguments[0]} if {arguments[0]} is not _bw_unbound else {self.constant(steps.unbound)}({data!r})"
        if op is Op.FORMAT:
            return self._hooked("step", steps.formatted, [*arguments, repr(data)])
        if op is Op.ITERATE:
            return self._hooked("step", iter, arguments)
        if op is Op.UNPACK:
            return self._iterable(arguments[0])
        if op is Op.EXTEND:
            return f"{arguments[0]}.extend({self._iterable(arguments[1])})"
        if op is Op.DICT:
            return f"{{{', '.join(map('{}: {}'.format, arguments[::2], arguments[1::2]))}}}"
        if op in (Op.CONSTANT, Op.SLICE):
            return self._literal(data) if op is Op.CONSTANT else f"{self.constant(slice)}({listed})"
        return _SYNTAX[op].format(*arguments, listed=listed, data=data)

    def _iterable(self, name: str) -> str:
        return f"_bw_run.iterable({self._site}, {name})" if self.follows else name
