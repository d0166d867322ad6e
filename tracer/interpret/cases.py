"""Traces an operation on `Mixed` values once for each case, and branches only on the cases that it can tell apart.

A case needs no code of its own if tracing it gives the same operations as tracing its promoted value. So `total + x`,
where `total` is 0.0 or a float32, is one float32 addition, and nothing reads which of the two it was.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import LimitExceeded, NeedsConstant, Unreachable
from bytewarp.tracer.interpret import limits
from bytewarp.tracer.interpret.findings import Finding, first_error
from bytewarp.tracer.interpret.frame import RESULT, SHARED, Interpreter
from bytewarp.tracer.interpret.paths import Path, join
from bytewarp.tracer.mir import messages
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Value
from bytewarp.tracer.semantics import conversion
from bytewarp.tracer.semantics.rules import PYTHON
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import (
    Abstract,
    Heap,
    Maybe,
    Mixed,
    NumberType,
    Reference,
    Static,
    Tuple,
    number_type,
    with_weakness,
)
from bytewarp.tracer.values.flatten import flatten
from bytewarp.tracer.values.merge import select

Work = Callable[..., Abstract]
Codes = tuple[int, ...]
"""One case of each `Mixed` operand."""
_HAVE_CASES = frozenset({Mixed, Maybe})


def by_cases(tracer: Interpreter, values: Sequence[Abstract], work: Work) -> Abstract:
    """Return `work(*values)`, which is given the case that holds in place of each `Mixed` value, optional or not.

    Objects and closures bring the user's code, or keep what they are given, so beside one nothing is split.
    """
    if _HAVE_CASES.isdisjoint(map(type, values)):
        return work(*values)
    found = [mixed for mixed in map(_mixed_in, values) if mixed is not None]
    if not found or any(map(_is_object, values)):
        return work(*values)
    return _Split(tracer, values, list(dict.fromkeys(found)), work).run()


def by_index_cases(tracer: Interpreter, values: Sequence[Abstract], work: Work) -> Abstract:
    """As `by_cases` for an array, an index and any stored value. Promotion would hide a bool or float in a tuple."""
    array, index, *stored = values
    items = index.items if isinstance(index, Tuple) else ()
    numbers = [number for item in items if isinstance(item, Mixed) for number in item.tag]
    if all(number and number.type.is_integer for number in numbers):
        return by_cases(tracer, values, work)
    count = len(items)
    return by_cases(tracer, [*items, *stored], lambda *parts: work(array, Tuple(parts[:count]), *parts[count:]))


def unify(tracer: Interpreter, value: Abstract) -> Abstract:
    """Give a `Mixed` number one type that keeps its value: the promoted type, or else Python's float or complex."""
    if not isinstance(value, Mixed) or None in value.tag:
        return value
    number = number_type(value.promoted)
    if number is None:
        raise CompileError(f"this needs one type, and none holds {tracer.describe(value)}", "cast it on each path")
    if number.type.is_float and not all(_is_exact(case, number.type) for case in value.cases):
        number = NumberType(types.F64, True, number.complex)
    return by_cases(tracer, [value], lambda case: conversion.convert(tracer, case, number))


def has_collective(tracer: Interpreter, blocks: list[Block]) -> bool:
    """Say whether some blocks, or a function that they call, have a barrier or other collective."""
    blocks, seen = blocks[:], set()
    for block in blocks:
        for operation in block.operations:
            if operation.opcode is not ops.CALL:
                if operation.opcode.convergent:
                    return True
            elif (callee := operation.attributes["callee"]) not in seen:
                seen.add(callee)
                blocks += tracer.functions[callee].blocks
    return False


def split_path(tracer: Interpreter, path: Path, register: str) -> list[Path]:
    """Branch to one path for each combination of the constants that a register's `Mixed` values may be."""
    found = (it for it in abstract.nested(path.registers[register]) if isinstance(it, Mixed))
    mixed = next((it for it in found if all(isinstance(case, Static) for case in it.cases)), None)
    if mixed is None:
        return [path]
    paths, rest = [], path.block
    for code, case in enumerate(mixed.cases):
        tracer.block = taken = rest
        if code < len(mixed.tag) - 1:  # The last case needs no test.
            holds = tracer.compute(ops.EQUAL, mixed.code, Constant(mixed.code.type, code))
            taken, rest = tracer.frame.fork(holds), tracer.block
        branch = path.continued_in(taken)
        branch.registers[register] = _with_case(path.registers[register], mixed, case)
        paths += split_path(tracer, branch, register)
    return paths


def _with_case(value: Abstract, mixed: Mixed, case: Abstract) -> Abstract:
    if value is mixed or not isinstance(value, abstract.Aggregate):
        return case if value is mixed else value
    return value.with_items(_with_case(item, mixed, case) for item in value.items)


def _is_exact(case: Abstract, type: types.Type) -> bool:
    """Say whether promotion to a float type keeps a number's value. Only Python's numbers are ever narrowed."""
    if isinstance(case, Static):
        parts = case.value.real, case.value.imag
        return type is types.F64 or all(conversion.constant(x, type).value == x or x != x for x in parts)
    number = number_type(case)
    return type is types.F64 or number is None or not number.weak or number.type is types.BOOL


def _mixed_in(value: Abstract) -> Mixed | None:
    if isinstance(value, Maybe):
        return _mixed_in(value.items[1])
    return value if isinstance(value, Mixed) else None


def _is_object(value: Abstract) -> bool:
    if isinstance(value, Maybe):
        return _is_object(value.items[1])
    is_named_tuple = isinstance(value, Tuple) and value.tag is not None
    return value.holds_references or is_named_tuple or isinstance(value, (abstract.Struct, abstract.Closure))


def _replaced(value: Abstract, replacements: dict[Mixed, Abstract]) -> Abstract:
    if isinstance(value, Maybe):
        return value.with_item(1, _replaced(value.items[1], replacements))
    return replacements[value] if isinstance(value, Mixed) else value


@dataclass
class _Trial:
    """Traced code that is not yet part of the function."""

    heap: Heap
    entry: Block = field(default_factory=Block)
    blocks: list[Block] = field(default_factory=list)
    """Those after the entry."""
    last: Block | None = None
    result: Abstract | None = None
    """None if every path has ended."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def error(self) -> CompileError | None:
        return first_error(self.findings)

    def is_speculable(self, cheap: bool = False) -> bool:
        """Say whether it may run where its case does not hold. Integer arithmetic may be checked for overflow."""
        if self.blocks or self.findings or self.result is None or number_type(self.result) is None:
            return False
        return all(
            operation.opcode.effects is Effect.NONE
            and not any(result.type.is_integer for result in operation.results)
            and not (cheap and operation.opcode in (ops.DIVIDE, ops.MATH))
            for operation in self.entry.operations
        )


class _Outcome(NamedTuple):
    """The result of a case that needs no branch."""

    result: Abstract
    is_promoted: bool
    """The result of the promoted code is this one, converted."""


class _Split:
    """One operation on `Mixed` operands. The `shared` trial is that of their promoted values."""

    def __init__(self, tracer: Interpreter, values: Sequence[Abstract], mixed: list[Mixed], work: Work) -> None:
        self._tracer, self._values, self._mixed, self._work = tracer, values, mixed, work
        self._of_numbers = not any(None in each.tag for each in mixed)
        self._value_numbers: dict[Hashable, int] = {}

    def run(self) -> Abstract:
        promoted = [each.promoted for each in self._mixed]
        shared = self._trial(lambda: self._apply(promoted)) if all(map(number_type, promoted)) else None
        if shared and self._has_collective(shared):
            return self._unified()
        if math.prod(len(each.tag) for each in self._mixed) > limits.CASES:
            raise CompileError("these values may have too many combinations of types", "cast each to one type")
        branches: dict[Codes, _Trial] = {}
        outcomes: dict[Codes, _Outcome] = {}
        for codes in itertools.product(*(range(len(each.tag)) for each in self._mixed)):
            cases = [each.cases[code] for each, code in zip(self._mixed, codes, strict=True)]
            if shared and flatten(cases, {}) == flatten(promoted, {}):
                trial = shared
            else:
                trial = self._trial(functools.partial(self._apply, cases))
                if self._has_collective(trial):
                    return self._unified()
            if isinstance(trial.error, NeedsConstant) or (trial.error and not self._of_numbers):
                return self._apply(cases)  # Reports the error.
            if shared and (outcome := self._outcome(shared, trial, cases)):
                outcomes[codes] = outcome
            elif shared and trial.result and shared.is_speculable() and trial.is_speculable(cheap=True):
                self._adopt(trial)
                outcomes[codes] = _Outcome(trial.result, False)
            else:
                branches[codes] = trial
        if not outcomes and all(trial.error for trial in branches.values()):
            return self._apply(cases)
        return self._emit(branches, shared, outcomes)

    def _emit(self, branches: dict[Codes, _Trial], shared: _Trial | None, outcomes: dict[Codes, _Outcome]) -> Abstract:
        """Branch to each case that has code of its own, leave the rest to the shared code, and join the results."""
        tracer, heap = self._tracer, self._tracer.heap
        objects, ends = Tuple(map(Reference, heap)), []

        def end(trial: _Trial, result: Abstract) -> None:
            ends.append(Path(tracer.block, {SHARED: objects, RESULT: result}, trial.heap, {}, tracer.location))

        for place, (codes, trial) in enumerate(branches.items(), 1):
            otherwise = tracer.block
            if outcomes or place < len(branches):
                tracer.block, otherwise = tracer.frame.fork(self._holds(codes)), tracer.block
            if trial.error:  # Python, too, raises only where this case holds.
                tracer.check(conversion.NEVER, TypeError, messages.escaped(trial.error.cause))
                tracer.emit(ops.EXIT)
            else:
                self._adopt(trial)
                if trial.result:
                    end(trial, trial.result)
            tracer.block = otherwise
        if shared and shared.result and outcomes:
            self._adopt(shared)
            end(shared, self._selected(shared.result, outcomes))
        if not ends:
            raise Unreachable
        joined = join(tracer, tracer.frame.function, ends, PYTHON)  # Cases stay apart even under rules that unify.
        heap.update(joined.heap)
        tracer.block, tracer.heap = joined.block, heap
        return joined.registers[RESULT]

    def _apply(self, cases: Iterable[Abstract]) -> Abstract:
        replacements = dict(zip(self._mixed, cases, strict=True))
        return self._work(*[_replaced(value, replacements) for value in self._values])

    def _unified(self) -> Abstract:
        """Threads that hold different cases must still meet at the same collective, so it gets one type."""
        if not self._of_numbers:
            raise NeedsConstant(
                "a function that is chosen at run time cannot hold a barrier or other collective",
                "call each function inside its own branch",
            )
        return self._apply([unify(self._tracer, each) for each in self._mixed])

    def _trial(self, run: Callable[[], Abstract]) -> _Trial:
        tracer, blocks = self._tracer, self._tracer.frame.function.blocks
        saved, known = (tracer.block, tracer.heap, tracer.findings, tracer.location), len(blocks)
        trial = _Trial(dict(tracer.heap))
        tracer.block, tracer.heap, tracer.findings = trial.entry, trial.heap, trial.findings
        try:
            trial.result = run()
        except Unreachable:
            pass
        except LimitExceeded:
            raise
        except CompileError as error:
            trial.findings.append(error)
        finally:
            trial.last, trial.heap, trial.blocks, blocks[known:] = tracer.block, tracer.heap, blocks[known:], []
            tracer.block, tracer.heap, tracer.findings, tracer.location = saved
        return trial

    def _adopt(self, trial: _Trial) -> None:
        """Continue the current block with a trial's code."""
        tracer = self._tracer
        tracer.block.operations += trial.entry.operations
        tracer.frame.function.blocks += trial.blocks
        tracer.findings += trial.findings
        if trial.last and trial.last is not trial.entry:
            tracer.block = trial.last

    def _holds(self, codes: Codes) -> Value:
        tracer = self._tracer
        tests = [
            tracer.compute(ops.EQUAL, each.code, Constant(each.code.type, code))
            for each, code in zip(self._mixed, codes, strict=True)
        ]
        return functools.reduce(functools.partial(conversion.conjunction, tracer), tests)

    def _has_collective(self, trial: _Trial) -> bool:
        return has_collective(self._tracer, [trial.entry, *trial.blocks])

    def _outcome(self, shared: _Trial, trial: _Trial, cases: list[Abstract]) -> _Outcome | None:
        """Return a case's result if the shared code can serve it."""
        if shared.result is None or shared.error or trial.result is None or trial.error:
            return None
        if trial is shared:
            return _Outcome(shared.result, True)
        pairs = list(zip(self._mixed, cases, strict=True))
        promoted = self._trial(lambda: self._apply([self._cast(case, each.promoted) for each, case in pairs]))
        if promoted.result is None or promoted.error or promoted.blocks or trial.blocks:
            return None
        effects, result = self._fingerprint(trial, trial.result)
        promoted_effects, promoted_result = self._fingerprint(promoted, promoted.result)
        number, promoted_number = number_type(trial.result), number_type(promoted.result)
        if effects != promoted_effects or promoted_number != number_type(shared.result):
            return None
        if result == promoted_result:
            return _Outcome(shared.result, True)
        if number is None or promoted_number is None or number.complex != promoted_number.complex:
            return None
        if isinstance(trial.result, Static):
            converted = self._cast(trial.result, shared.result)
            return _Outcome(trial.result, self._fingerprint(trial, converted)[1] == promoted_result)
        if self._fingerprint(trial, with_weakness(trial.result, promoted_number.weak))[1] == promoted_result:
            return _Outcome(with_weakness(shared.result, number.weak), True)
        return None

    def _cast(self, value: Abstract, model: Abstract) -> Abstract:
        """Convert a number to the type of another, with no check."""
        number, tracer = number_type(model), self._tracer
        assert number is not None
        parts = [
            conversion.constant(part.value, number.type)
            if isinstance(part, Static)
            else tracer.cast(tracer.scalar(part), number.type)
            for part in abstract.parts(value)[: 1 + number.complex]
        ]
        return conversion.from_parts(parts, number.weak)

    def _fingerprint(self, trial: _Trial, result: Abstract) -> tuple[list[Hashable], Hashable]:
        """Return the value numbers of the effects of a trial of one block, and of a result."""
        numbers: dict[Value, Hashable] = {}
        effects: list[Hashable] = []

        def number(value: Value) -> Hashable:
            return repr(value) if isinstance(value, Constant) else numbers.get(value, value)

        for operation in trial.entry.operations:
            is_pure = operation.opcode.effects is Effect.NONE
            key = operation.opcode, repr(operation.attributes), is_pure or len(effects) + 1
            known = self._value_numbers.setdefault((*key, *map(number, operation.operands)), len(self._value_numbers))
            numbers.update((value, (known, place, value.type)) for place, value in enumerate(operation.results))
            if not is_pure:
                effects.append(known)
        flat = flatten([result], trial.heap)
        return effects, (flat.shape, *map(number, flat.leaves))

    def _selected(self, computed: Abstract, outcomes: dict[Codes, _Outcome]) -> Abstract:
        """Return the result of the case that holds, given the one that the shared code has computed."""
        others = {codes: outcome.result for codes, outcome in outcomes.items() if outcome.result is not computed}
        if not others:
            return computed
        last = computed if len(others) < len(outcomes) else others.popitem()[1]
        result = select(self._tracer, list(map(self._holds, others)), [*others.values(), last], PYTHON)
        promoted = result.promoted if isinstance(result, Mixed) else result
        wanted, given = number_type(promoted), number_type(computed)
        if isinstance(promoted, Static) or isinstance(computed, Static) or not (wanted and given):
            return result
        if wanted.dtype != given.dtype or not all(outcome.is_promoted for outcome in outcomes.values()):
            return result
        promoted = with_weakness(computed, wanted.weak)  # It needs no selection, so the codes may go unused.
        return result.with_item(1, promoted) if isinstance(result, Mixed) else promoted
