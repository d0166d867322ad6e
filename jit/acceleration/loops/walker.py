"""Evaluates a loop's blocks symbolically, to find its array accesses and reductions, and emits its device code."""

from __future__ import annotations

import functools
import hashlib
import inspect
import operator
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.host import reach
from bytewarp.acceleration.loops import calls, exact, outputs
from bytewarp.acceleration.loops.nest import SIMPLE, Nest, destination, prange
from bytewarp.acceleration.loops.summary import SMALL_BITS, LoopSummary, Path
from bytewarp.acceleration.loops.terms import ArrayAccess, LoopInfo, Term, number, opaque
from bytewarp.acceleration.operations.registry import NUMBERS
from bytewarp.tracer import decode
from bytewarp.tracer.decode import Block, Instruction, Op, Position, Program

Registers = dict[str, Term]


_MAX_CALL_DEPTH = 8
_NOT_NUMBERS = ("array", "object", "range", "each")
_REDUCTION_TERMS = ("reduction", "improves", "stale")
_EXTREMES = (min, max, np.minimum, np.maximum)
_IN_PLACE = {
    f"i{name.rstrip('_')}": name for name in "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor".split()
}


class Walker:
    """Walks one function. Each rule is named after its operation, and emits nothing to keep the step as it is."""

    def __init__(self, summary: LoopSummary, program: Program, globals_: Path, loop: LoopInfo, depth: int) -> None:
        self.summary, self.program, self.globals, self.loop, self.depth = summary, program, globals_, loop, depth
        self.namespace: dict[str, Any] = {"__name__": "accelerated loop"}
        self.steps: dict[int, list[Instruction]] = {}
        self.cells: dict[str, Path] = {}
        self.assignments = dict.fromkeys(summary.nest.outputs if not depth else (), 0)
        self.position = Position(program.code.co_firstlineno)
        self._current: list[Instruction] = []
        self._iterators: dict[str, tuple[int, int]] = {}
        self._fresh = self._index = 0

    def begin(self) -> list[Instruction]:
        self._current = []
        return self._current

    def fresh(self) -> str:
        self._fresh += 1
        return f"$new{self._fresh}"

    def emit(self, op: Op, target: str | None, arguments: Sequence[str], data: Any = None) -> None:
        self._current.append(Instruction(op, (target,) if target else (), tuple(arguments), data, self.position))

    def known(self, value: Any) -> str:
        name = next((name for name, other in self.namespace.items() if other is value), f"g{len(self.namespace)}")
        self.namespace[name] = value
        self.emit(Op.GLOBAL, register := self.fresh(), [], name)
        return register

    def call(self, target: str, function: Any, arguments: Sequence[str]) -> None:
        """Emit an operator or a library function, with its meaning on the host."""
        self.emit(Op.CALL, target, [self.known(calls.call), self.known(function), *arguments], ())

    def materialise(self, target: str, term: Term) -> Term:
        """Put a value from the host in a register. An object is only ever looked into or called, so None will do."""
        if term.kind == "tuple":
            names = [self.fresh() for _ in term.parts]
            for name, part in zip(names, term.parts, strict=True):
                self.materialise(name, part)
            self.emit(Op.TUPLE, target, names)
        elif term.kind in ("input", "array"):
            self.emit(Op.MOVE, target, [f"_input{term.parts[0]}"])
        else:
            self.emit(Op.CONSTANT, target, [], term.parts[0] if term.kind == "number" else None)
        return term

    def define(self, parameters: Sequence[str], blocks: list[Block], loops: dict[int, decode.Loop]) -> FunctionType:
        text = repr([(block.instructions, block.successors) for block in blocks])
        scope: dict[str, Any] = {}
        exec(f"def loop({', '.join(parameters)}): return {hashlib.sha256(text.encode()).hexdigest()!r}", scope)
        old = self.program.code
        code = scope["loop"].__code__.replace(co_filename=old.co_filename, co_firstlineno=old.co_firstlineno)
        decode.define(code, blocks, loops)
        return FunctionType(code, dict(self.namespace))

    def walk(self, start: int, end: int, registers: Registers, nest: Nest | None = None) -> None:
        program, summary = self.program, self.summary
        arriving: dict[int, list[Registers]] = {start: [registers]}
        headers: dict[int, tuple[LoopInfo, Registers]] = {}
        if nest is not None:
            headers[nest.header] = summary.top, {name: Term("reduction", (name,)) for name in nest.outputs}
        outermost = self.loop
        min_max_patterns: dict[int, tuple[Term, int]] = {}
        for index in range(start, end):
            block, self._index = program.blocks[index], index
            self.steps[index] = self.begin()
            if block.instructions[-1].op is Op.RAISE or (nest is not None and index not in nest.body):
                self.emit(Op.RAISE, None, [self.known(AssertionError)])
                continue
            within = [header for header in headers if header <= index < program.loops[header].end]
            self.loop = headers[max(within)][0] if within else outermost
            registers = self._merge(arriving.pop(index, []), block.live)
            if index in program.loops and index not in headers:
                headers[index] = self._open(index, registers), dict(registers)
                within.append(index)
            epoch = summary.epoch
            for step in block.instructions:
                self.step(step, registers)
            last = block.instructions[-1]
            if index in min_max_patterns:
                self._match_min_max(min_max_patterns[index], block, registers, epoch)
            if last.op is Op.BRANCH and (test := registers[last.arguments[0]]).kind == "improves":
                taken = block.successors[0]
                ways_in = sum(taken in other.successors for other in program.blocks)
                if ways_in == 1 and index < taken < end and program.blocks[taken].instructions[-1].op is Op.JUMP:
                    min_max_patterns[taken] = test, block.successors[1]
                else:
                    self._mark_unknown(test)
            for successor in block.successors:
                leaves = nest is not None and successor in nest.exits and successor != nest.header
                for header in within:
                    outside = not header <= successor < program.loops[header].end
                    finishes = index == header and last.op is Op.NEXT and successor == block.successors[1]
                    headers[header][0].ordered |= (leaves or outside) and not finishes
                if leaves:
                    live = program.blocks[successor].live.intersection(self.assignments, registers)
                    self._mark_unknown(*(registers[name] for name in live))
                if successor in headers and successor <= index:
                    self._close(*headers[successor], registers, program.blocks[successor].live)
                else:
                    arriving.setdefault(successor, []).append(dict(registers))
        self.loop = outermost

    def _merge(self, paths: list[Registers], live: frozenset[str]) -> Registers:
        merged = {}
        for name in live:
            terms = [path[name] for path in paths if name in path]
            if terms:
                same = len(terms) == len(paths) and all(term == terms[0] for term in terms)
                merged[name] = terms[0] if same else self._mark_unknown(*terms)
        return merged

    def _mark_unknown(self, *terms: Term) -> Term:
        """Mark these values as unknown, so that their variables cannot count as reductions."""
        for term in terms:
            if term.kind in _NOT_NUMBERS:
                raise Unsupported(
                    "the loop works on whole arrays" if term.kind == "array" else "the loop uses an object"
                )
            if term.kind == "tuple":
                self._mark_unknown(*term.parts)
            elif term.kind in _REDUCTION_TERMS:
                self.summary.reductions[term.parts[0]].add(None)
        return opaque()

    def _open(self, header: int, registers: Registers) -> LoopInfo:
        loop = LoopInfo(self.loop)
        self.loop.children.append(loop)
        self.summary.epoch += 1
        self.loop = loop
        for name in self.program.loops[header].assigned & self.program.blocks[header].live:
            if name not in registers or registers[name].kind != "reduction":
                registers[name], loop.ordered = (
                    self._mark_unknown(*[registers[name]] if name in registers else []),
                    True,
                )
        return loop

    def _close(self, loop: LoopInfo, before: Registers, after: Registers, live: frozenset[str]) -> None:
        for name, term in before.items():
            if name in live and after.get(name, term) != term:
                self._mark_unknown(term, after[name])

    def _match_min_max(self, pattern: tuple[Term, int], block: Block, registers: Registers, epoch: int) -> None:
        """Recognise `if x > best: best = x`, given the block that runs when the test holds."""
        (register, extreme, candidate), other = pattern[0].parts, pattern[1]
        ends = [destination(self.program, index) for index in (*block.successors, other)]
        changed = {name for step in block.instructions for name in step.targets} & self.program.blocks[ends[0]].live
        quiet = epoch == self.summary.epoch
        if (
            len(ends) == 2
            and ends[0] == ends[1]
            and changed == {register}
            and quiet
            and registers[register] == candidate
        ):
            registers[register] = self._accumulate(register, extreme)
        else:
            self._mark_unknown(pattern[0])

    def _accumulate(self, register: str, how: Any) -> Term:
        self.summary.reductions[register].add(how)
        self.summary.updates.append(self.loop)
        return Term("reduction", (register,))

    def _note_operand_type(self, register: str, operand: str) -> None:
        """Emit code that records the type of each operand of a reduction."""
        seen = f"$seen {register}"
        self.emit(Op.CALL, seen, [self.known(outputs.note), seen, operand], ())

    def step(self, step: Instruction, registers: Registers) -> None:
        self.position = step.position
        if step.op not in SIMPLE and step.op is not Op.RETURN:
            raise Unsupported(f"{self.program.code.co_name} does more than arithmetic")
        terms = [registers.get(name) or opaque() for name in step.arguments]
        rule: Callable[..., Term | None] = getattr(self, f"_{step.op.name.lower()}", self._plain)
        count = len(self._current)
        result = rule(step, *terms)
        if len(self._current) == count:
            self._current.append(step)
        for target in self.assignments.keys() & step.targets:
            self.assignments[target] += 1
            for name, term in registers.items():
                registers[name] = _outdated(term, target)
        if step.op is Op.UNPACK and result is not None:
            registers.update(zip(step.targets, result.parts, strict=True))
        elif result is not None:
            registers.update(dict.fromkeys(step.targets, result))

    def _plain(self, step: Instruction, *terms: Term) -> Term | None:
        if step.op in (Op.MOVE, Op.LOAD):
            return terms[0]
        if step.op is Op.TUPLE:
            return Term("tuple", terms)
        if step.op is Op.BRANCH:
            self.call(truth := self.fresh(), operator.truth, step.arguments)
            self.emit(Op.BRANCH, None, [truth])
        return None if step.op is Op.BRANCH and terms[0].kind == "improves" else self._mark_unknown(*terms)

    def _constant(self, step: Instruction) -> Term:
        def describe(value: Any) -> Term:
            if type(value) is tuple:
                return Term("tuple", tuple(map(describe, value)))
            return number(value) if type(value) in NUMBERS or value is None else Term("object", ((), value))

        return describe(step.data)

    def _fetch(self, step: Instruction, path: Path) -> Term:
        return self.materialise(step.targets[0], self.summary.term(path, not self.depth))

    def _global(self, step: Instruction) -> Term:
        return self._fetch(step, (*self.globals, step.data))

    def _load_cell(self, step: Instruction, cell: Term) -> Term:
        return self._fetch(step, (*self.cells.get(step.data, step.arguments), "cell_contents"))

    def _attribute(self, step: Instruction, owner: Term) -> Term:
        if owner.kind == "object":
            path, value = owner.parts
            kind = type(value)
            plain = reach.descriptor(kind, step.data) is None and type(kind.__getattribute__) is not FunctionType
            if not path or kind is dict or not plain or (hasattr(kind, "__getattr__") and kind is not ModuleType):
                raise Unsupported(f"the attribute {step.data} runs code of its own")
            return self._fetch(step, (*path, step.data))
        if owner.kind == "array" and step.data in ("shape", "size", "ndim"):
            extents = self._extents(owner)
            if step.data == "size":
                return functools.reduce(lambda *pair: Term("mul", pair), extents.parts)  # type: ignore[no-any-return]
            return extents if step.data == "shape" else number(len(extents.parts))
        if step.data not in ("real", "imag"):
            raise Unsupported(f"the loop uses the attribute {step.data}")
        self._mark_unknown(owner)
        self.call(step.targets[0], getattr(np, step.data), step.arguments)
        return Term(step.data, (owner,))

    def _extents(self, array: Term) -> Term:
        source, *indices = array.parts
        axes = range(len(indices), self.summary.examples[source].ndim)
        return Term("tuple", tuple(Term("extent", (source, axis)) for axis in axes))

    def _access(self, array: Term, index: Term, writes: bool) -> Term:
        if array.kind != "array":
            raise Unsupported("the loop indexes something other than an array")
        source, *indices = array.parts
        indices += index.parts if index.kind == "tuple" else [index]
        self._mark_unknown(*indices)
        if number(None) in indices or any(term.kind == "number" and type(term.parts[0]) is bool for term in indices):
            raise Unsupported("the loop works on whole arrays")
        if len(indices) < self.summary.examples[source].ndim:
            return Term("array", (source, *indices))
        self.summary.accesses.append(ArrayAccess(source, tuple(indices), writes, self.loop))
        self.summary.epoch += writes
        return Term("element", (self.summary.epoch, source, *indices))

    def _item(self, step: Instruction, owner: Term, index: Term) -> Term:
        if owner.kind != "tuple":
            self.call(step.targets[0], operator.getitem, step.arguments)
            return self._access(owner, index, False)
        if index.kind == "number" and index.parts[0] in range(-len(owner.parts), len(owner.parts)):
            return owner.parts[int(index.parts[0])]  # type: ignore[no-any-return]
        self.call(step.targets[0], operator.getitem, step.arguments)
        return self._mark_unknown(owner, index)

    def _set_item(self, step: Instruction, owner: Term, index: Term, value: Term) -> None:
        self._mark_unknown(self._access(owner, index, True), value)
        self.call(self.fresh(), operator.setitem, step.arguments)

    def _unpack(self, step: Instruction, source: Term) -> Term:
        if source.kind == "tuple" and step.data is None and len(source.parts) == len(step.targets):
            return source
        if source.kind == "array" and step.data is None:
            return Term("tuple", tuple(self._access(source, number(n), False) for n in range(len(step.targets))))
        return Term("tuple", tuple(self._mark_unknown(source) for _ in step.targets))

    def _operator(self, step: Instruction, *terms: Term) -> Term:
        name = _IN_PLACE.get(step.data, step.data)
        result, is_reduction = Term(name, terms), [term.kind == "reduction" for term in terms]
        if is_reduction.count(True) == 1 and (name in ("add", "lt", "gt") or (name == "sub" and is_reduction[0])):
            (register,), other = terms[is_reduction.index(True)].parts, terms[is_reduction.index(False)]
            self._mark_unknown(other)
            self._note_operand_type(register, step.arguments[is_reduction.index(False)])
            if name in ("lt", "gt"):
                result = Term("improves", (register, max if (name == "lt") == is_reduction[0] else min, other))
            else:
                result = self._accumulate(register, operator.add)
        else:
            self._mark_unknown(*terms)
        if self._bits(result) > 63:
            self.call(step.targets[0], getattr(operator, name), step.arguments)
        return result

    def _bits(self, term: Term) -> int:
        """Bound an integer that is made of counters and small numbers. Anything else counts as too large."""
        if term.kind in ("add", "sub", "mul"):
            left, right = map(self._bits, term.parts)
            return left + right if term.kind == "mul" else max(left, right) + 1
        if term.kind == "counter":
            if term.parts[0] is self.summary.top:
                return SMALL_BITS - 1 if self.summary.is_short else 64
            return max(SMALL_BITS - 1, *map(self._bits, term.parts[0].bounds[:2]))
        if term.kind == "extent":
            return SMALL_BITS - 1 if max(self.summary.examples[term.parts[0]].shape).bit_length() < SMALL_BITS else 64
        value = self.summary.examples[term.parts[0]] if term.kind == "input" else term.parts[0] if term.parts else None
        if term.kind in ("input", "number") and type(value) is int and value.bit_length() < SMALL_BITS:
            return value.bit_length() if term.kind == "number" else SMALL_BITS - 1
        return 64

    def _iterate(self, step: Instruction, source: Term) -> Term:
        self._iterators[step.targets[0]] = self._index, len(self._current)
        return source if source.kind == "range" else Term("each", (source,))

    def _next(self, step: Instruction, iterator: Term) -> Term:
        if iterator.kind == "range":
            self.loop.bounds, self.loop.assume_parallel = iterator.parts[:3], iterator.parts[3]
            self.loop.iterate = None if self.depth else self._iterators.get(step.arguments[0])
            return Term("counter", (self.loop,))
        return self._any_item(iterator.parts[0])

    def _any_item(self, source: Term) -> Term:
        if source.kind == "each":
            return Term("tuple", tuple(map(self._any_item, source.parts)))
        if source.kind == "array":
            return self._access(source, opaque(), False)
        return opaque() if source.kind == "range" else self._mark_unknown(source)

    def _call(self, step: Instruction, callee: Term, *terms: Term) -> Term:
        if callee.kind != "object" or step.data:
            raise Unsupported("the loop calls a method, or passes a keyword")
        path, function = callee.parts
        arguments, result = list(step.arguments[1:]), None
        if function is range or function is prange:
            self._mark_unknown(*terms)
            bounds = (number(0), *terms, number(1)) if len(terms) == 1 else (*terms, number(1))
            function, result = range, Term("range", (*bounds[:3], function is prange))
        elif function is enumerate or function is zip:
            self._mark_unknown(*terms[1:] if function is enumerate else ())
            result = Term("each", (Term("range"), *terms[:1]) if function is enumerate else terms)
        elif function is len and len(terms) == 1 and terms[0].kind == "array":
            result = self._extents(terms[0]).parts[0]
        elif type(function) is FunctionType and reach.is_followed(function, ""):
            function, result = self._helper(function, path, terms), opaque()
        elif not (type(function) is np.ufunc and reach.is_numpy(function) and len(terms) == function.nin):
            if not isinstance(function, (type, type(len), type(np.sum))) or function not in exact.FUNCTIONS:
                raise Unsupported(f"the loop calls {getattr(function, '__name__', type(function).__name__)}")
        if result is None and function in _EXTREMES and len(terms) == 2 and terms[0].kind == "reduction":
            self._mark_unknown(terms[1])
            self._note_operand_type(terms[0].parts[0], arguments[1])
            result = self._accumulate(terms[0].parts[0], function)
        if result is None:
            self._mark_unknown(*terms)
            result = Term("call", (function, *terms))
            if function is divmod or getattr(function, "nout", 1) == 2:
                result = Term("tuple", (opaque(), opaque()))
        if type(function) is FunctionType or function in (enumerate, zip, len):
            self.emit(Op.CALL, step.targets[0], [self.known(function), *arguments], ())
        else:
            self.call(step.targets[0], function, arguments)
        return result

    def _helper(self, function: FunctionType, path: Path, terms: Sequence[Term]) -> FunctionType:
        code, defaults = function.__code__, function.__defaults__ or ()
        missing = code.co_argcount - len(terms)
        if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or code.co_kwonlyargcount:
            raise Unsupported(f"{code.co_name} takes keywords or any number of arguments")
        if (
            self.depth >= _MAX_CALL_DEPTH
            or not 0 <= missing <= len(defaults)
            or not NUMBERS.issuperset(map(type, defaults))
        ):
            raise Unsupported(f"{code.co_name} is recursive, or has defaults that are not numbers")
        self._mark_unknown(*(term for term in terms if term.kind not in ("array", "object")))
        program = decode.decode(code)
        walker = Walker(self.summary, program, (*path, "__globals__"), self.loop, self.depth + 1)
        walker.cells = {name: (*path, "__closure__", n) for n, name in enumerate(code.co_freevars)}
        for register in self.assignments:
            terms = [_outdated(term, register) for term in terms]
        given = [*terms, *map(number, defaults[len(defaults) - missing :])]
        walker.walk(0, len(program.blocks), dict(zip(code.co_varnames, given, strict=False)))
        blocks = [Block(walker.steps[index], block.successors) for index, block in enumerate(program.blocks)]
        loops = {
            start: decode.Loop(start, loop.end, frozenset(), False, False) for start, loop in program.loops.items()
        }
        helper = walker.define(code.co_varnames[: code.co_argcount], blocks, loops)
        helper.__defaults__ = function.__defaults__
        return helper


def _outdated(term: Term, register: str) -> Term:
    if term.kind == "tuple":
        return Term("tuple", tuple(_outdated(part, register) for part in term.parts))
    return Term("stale", (register,)) if term.kind in _REDUCTION_TERMS and term.parts[0] == register else term
