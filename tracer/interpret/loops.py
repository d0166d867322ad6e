"""Loops: retraced until the header's types are stable, or unrolled where their bodies need constants."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from bytewarp.errors import PrecisionWarning
from bytewarp.tracer import types
from bytewarp.tracer.context import Demand, LimitExceeded, NeedsConstant
from bytewarp.tracer.decode.program import Loop, Op
from bytewarp.tracer.interpret import cases, iteration, limits
from bytewarp.tracer.interpret.findings import first_error
from bytewarp.tracer.interpret.frame import SHARED, Frame
from bytewarp.tracer.interpret.paths import Path, Pending, connect, join, merge
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Function, Value
from bytewarp.tracer.semantics.rules import KEEPING_CONSTANTS, PYTHON
from bytewarp.tracer.values.abstract import (
    NONE,
    Abstract,
    Entry,
    Generator,
    Heap,
    Iterator,
    Mixed,
    Reference,
    Scalar,
    Static,
    number_type,
)
from bytewarp.tracer.values.flatten import copy, flatten, with_fresh_leaves
from bytewarp.tracer.values.merge import Sides

_OPTIMISTIC_PASSES = 4
"""Early passes forget the previous guess, so that the 0 of `total = 0` can stay a constant. Later ones only widen."""
_ACCUMULATING = frozenset({"add", "iadd", "sub", "isub", "mul", "imul"})


def trace_loop(frame: Frame, loop: Loop, pending: Pending) -> None:
    """Trace a loop from the paths that wait at it, and add those that leave it to `pending`."""
    if loop.yields:  # A resumed generator first finishes the iteration in which it stopped.
        frame.trace_region(loop.header + 1, loop.end, pending)
    if loop.header in pending:
        _Loop(frame, loop).trace(join(frame.tracer, frame.function, pending.pop(loop.header)), pending)


def _absorb(pending: Pending, more: Pending) -> None:
    for index, paths in more.items():
        pending.setdefault(index, []).extend(paths)


def _fresh_pointers(
    blocks: list[Block], functions: Mapping[str, Function], kept_only: bool, callers: tuple[str, ...] = ()
) -> set[Value]:
    """Return the pointers into memory that these blocks or their callees allocate, or only those to kept arrays."""
    fresh: set[Value] = set()
    for operation in (each for block in blocks for each in block.operations):
        opcode = operation.opcode
        is_derived = opcode in (ops.OFFSET, ops.CONVERT, ops.SELECT) and not fresh.isdisjoint(operation.operands)
        is_new = opcode in (ops.LOCAL, ops.SHARED) and ("kept" in operation.attributes or not kept_only)
        if is_derived or is_new:
            fresh.update(operation.results)
        elif opcode is ops.CALL and any(result.type.is_pointer for result in operation.results):
            name = operation.attributes["callee"]
            if name not in callers:
                inner = _fresh_pointers(functions[name].blocks, functions, kept_only, (*callers, name))
                for end in (each for each in functions[name].operations() if each.opcode is ops.RETURN):
                    pairs = zip(operation.results, end.operands, strict=True)
                    fresh.update(result for result, value in pairs if value in inner)
        for edge in operation.edges:
            pairs = zip(edge.target.parameters, edge.arguments, strict=True)
            fresh.update(parameter for parameter, value in pairs if value in fresh)
    return fresh


def _without_generators(heap: Heap) -> Heap:
    return {key: Entry(NONE) if isinstance(entry.content, Generator) else entry for key, entry in heap.items()}


class _Checkpoint:
    """The point to which a failed attempt is undone."""

    def __init__(self, frame: Frame, start: Path) -> None:
        self._findings = frame.tracer.findings
        growing: list[list[Any]] = [self._findings, frame.function.blocks, start.block.operations]
        self._lists = [(items, len(items)) for items in growing]

    def error(self) -> Exception | None:
        return first_error(self._findings[self._lists[0][1] :])

    def restore(self) -> None:
        for items, length in self._lists:
            del items[length:]


class _Loop:
    def __init__(self, frame: Frame, loop: Loop) -> None:
        self._frame, self._loop, self._tracer = frame, loop, frame.tracer
        last = frame.program.blocks[loop.header].instructions[-1]
        self._iterator = last.arguments[0] if last.op is Op.NEXT else None
        self._location = frame.location_of(last)
        self._splits = False
        """Whether the body is traced for each constant that the item may be."""

    def trace(self, start: Path, pending: Pending) -> None:
        if self._iterator and self._loop.appends:
            self._tracer.block = start.block
            iteration.request_lengths(self._tracer, start.registers[self._iterator], start.heap)
        rest = self._unroll(start, pending, self._loop.appends) if self._iterator else start
        if rest is None:
            return
        checkpoint = _Checkpoint(self._frame, rest)
        exits = self._roll(rest, checkpoint)
        if isinstance(checkpoint.error(), NeedsConstant) and self._may_unroll(rest):
            checkpoint.restore()
            exits = {}
            if self._unroll(rest.continued_in(rest.block), exits, True, checkpoint) is not None:
                checkpoint.restore()
                exits = self._roll(rest, checkpoint)
        if isinstance(checkpoint.error(), NeedsConstant) and self._is_over_generator(rest):
            exits = self._roll_for_each_constant(rest, checkpoint)
        _absorb(pending, exits)

    def _is_over_generator(self, path: Path) -> bool:
        keys = flatten([path.registers[self._iterator]], path.heap).keys if self._iterator else []
        states = [path.heap[key].content for key in keys]
        return self._tracer.options.rules is PYTHON and any(isinstance(state, Generator) for state in states)

    def _roll_for_each_constant(self, start: Path, checkpoint: _Checkpoint) -> Pending:
        """Trace the loop again, with a copy of its body for each of the few constants that its generator yields."""
        tracer, blocks = self._tracer, self._frame.function.blocks
        checkpoint.restore()
        options, known = tracer.options, len(blocks)
        tracer.options, self._splits = dataclasses.replace(options, rules=KEEPING_CONSTANTS), True
        try:
            exits = self._roll(start, checkpoint)
        finally:
            tracer.options, self._splits = options, False
        if cases.has_collective(tracer, blocks[known:]):  # Threads in different copies would not meet.
            checkpoint.restore()
            return self._roll(start, checkpoint)
        return exits

    def _schedule(self, path: Path) -> iteration.Schedule:
        if self._iterator is None:
            return iteration.Schedule(None, False, True)
        return iteration.schedule(path.registers[self._iterator], path.heap)

    def _may_unroll(self, path: Path) -> bool:
        schedule = self._schedule(path)
        return schedule.open_ended if schedule.bound is None else schedule.bound <= limits.UNROLL

    def _once(self, path: Path, exits: Pending) -> tuple[list[Path], bool]:
        """Trace one iteration. Return the paths back to the header, and whether its test is made at run time."""
        forked = self._frame.trace_block(self._loop.header, path, exits)
        header = self._frame.program.blocks[self._loop.header]
        if self._splits and (body := header.successors[0]) in exits:
            (first,), item = exits.pop(body), header.instructions[-1].targets[0]
            for copied in cases.split_path(self._tracer, first, item) if item in first.registers else [first]:
                exits[body] = [copied]
                self._frame.trace_region(self._loop.header + 1, self._loop.end, exits)
        else:
            self._frame.trace_region(self._loop.header + 1, self._loop.end, exits)
        return exits.pop(self._loop.header, []), forked

    def _unroll(self, path: Path, exits: Pending, forced: bool, trial: _Checkpoint | None = None) -> Path | None:
        """Trace iterations one by one while that is called for. Return the path to those that remain, if any."""
        for _ in range(limits.UNROLL + 1):
            schedule = self._schedule(path)
            if not (schedule.unrolled or (forced and (schedule.bound is not None or schedule.open_ended))):
                return path
            if (schedule.bound or 0) > limits.UNROLL:
                break
            again, forked = self._once(path, exits)
            if not again or (trial and trial.error()):
                return None
            path = join(self._tracer, self._frame.function, again)
            if forked and schedule.bound is None:
                return path
        if trial:
            return path
        raise LimitExceeded(
            f"this loop would be unrolled more than {limits.UNROLL} times",
            "loop over `range` or a NumPy array instead",
            self._location,
        )

    def _roll(self, start: Path, checkpoint: _Checkpoint) -> Pending:
        tracer, frame = self._tracer, self._frame
        counters = frame.counters.setdefault(self._loop.header, {})
        header, sources = merge(tracer, [start] if self._loop.yields else [start, self._guess(start, counters)])
        for attempt in range(limits.RETRACES):
            exits: Pending = {}
            frame.function.blocks.append(header.block)
            again, _ = self._once(header.continued_in(header.block), exits)
            widened, incoming = merge(tracer, [header, start, *again])
            before, after = header.flat(), widened.flat()
            pairs = list(zip(before.leaves, after.leaves, strict=False))
            if before.shape == after.shape and all(old in sources or old is new for old, new in pairs):
                self._review(start, header, again, counters)
                parameters = {old: incoming[new][1:] for old, new in pairs if old in sources}
                connect(tracer, [start, *again], header.block, parameters)
                self._drop_initial_cases(start, exits, parameters)
                return exits
            checkpoint.restore()
            if any(number_type(widened.registers[name]) != number_type(guess) for name, guess in counters.items()):
                counters.clear()
                others = [self._guess(start, counters)]
            else:
                others = again if attempt < _OPTIMISTIC_PASSES else [header, *again]
            header, sources = merge(tracer, [start, *others])
        raise LimitExceeded(
            "the types of this loop's variables never settle", "give each one type before the loop", self._location
        )

    def _drop_initial_cases(self, start: Path, exits: Pending, parameters: dict[Value, Sides]) -> None:
        """After a loop that runs at least once, `total = 0.0` has the type that every iteration gives it."""
        iterator = start.registers[self._iterator] if self._iterator and not self._loop.yields else None
        state = start.heap[iterator.key].content if isinstance(iterator, Reference) else None
        is_exact = isinstance(state, Iterator) and state.tag in ("range", "sequence")  # A `zip` may end early.
        finished = exits.get(self._frame.program.blocks[self._loop.header].successors[-1]) if is_exact else None
        if not finished or not self._schedule(start).bound:
            return

        def last_case(value: Abstract) -> Abstract:
            if not isinstance(value, Mixed):
                return value
            codes = {side.value if isinstance(side, Static) else None for side in parameters.get(value.code, ())[1:]}
            return value if len(codes) != 1 or (code := codes.pop()) is None else value.cases[code]

        path = finished[0]  # The header's own. Any later one is a `break`.
        keys = {key: key for key in path.heap}
        values, path.heap = copy(path.registers.values(), path.heap, lambda leaf: leaf, keys, last_case)
        path.registers = dict(zip(path.registers, values, strict=True))

    def _guess(self, start: Path, counters: dict[str, Abstract]) -> Path:
        """Imagine the state after an iteration, so that most loops are traced once."""
        guess = start.continued_in(start.block)
        for name, value in start.registers.items():
            if name in counters and isinstance(value, Static) and number_type(value) == number_type(counters[name]):
                guess.registers[name] = counters[name]
            elif name in self._loop.assigned:
                guess.registers[name] = with_fresh_leaves(value)
        for key, (content, ambiguous) in start.heap.items():
            if not isinstance(content, Iterator):
                guess.heap[key] = Entry(with_fresh_leaves(content), ambiguous)
        for key, counter in iteration.counters(start.registers[self._iterator], start.heap) if self._iterator else ():
            guess.heap[key] = Entry(counter.with_item(0, Scalar(Value(types.I64), True)), start.heap[key].ambiguous)
        return guess

    def _review(self, start: Path, header: Path, again: list[Path], counters: dict[str, Abstract]) -> None:
        """Look at what the finished loop does to each variable."""
        tracer = self._tracer
        for name, held in header.registers.items():
            value = held.promoted if isinstance(held, Mixed) else held
            first, number = number_type(start.registers[name]), number_type(value)
            if number is None or first is None or not first.weak or not isinstance(value, Scalar):
                continue
            if number == first and value is held and isinstance(start.registers[name], Static):
                counters[name] = with_fresh_leaves(value)
            elif 1 < number.type.bits < 32 and tracer.options.rules.advises and self._accumulates(name):
                tracer.location = start.origins.get(name, self._location)
                wide = "np.float32" if number.type.is_float else "np.int32"
                initial = getattr(start.registers[name], "value", name)
                advice = (
                    f"start from {wide}({initial})" if self._frame.internal else f"write `{name} = {wide}({initial})`"
                )
                tracer.warn(PrecisionWarning, f"this accumulator becomes {number}, and loses precision; {advice}")
        self._refuse_escaping_arrays(header, again)

    def _accumulates(self, name: str) -> bool:
        copies = {name}
        sums: set[str] = set()
        for block in self._frame.program.blocks[self._loop.header : self._loop.end]:
            for op, targets, arguments, data, _ in block.instructions:
                arithmetic = op is Op.OPERATOR and data in _ACCUMULATING and not (copies | sums).isdisjoint(arguments)
                moved = op in (Op.LOAD, Op.MOVE)
                if arithmetic or (moved and arguments[0] in sums):
                    sums.update(targets)
                elif moved and arguments[0] in copies:
                    copies.update(targets)
                else:
                    sums.difference_update(set(targets) - {name})
                    copies.difference_update(set(targets) - {name})
        return name in sums

    def _live_in_body(self, path: Path) -> Collection[str]:
        """Return the registers whose values at the header may still be read once another iteration has run any code."""
        state = path.registers[self._iterator] if self._iterator else None
        state = path.heap[state.key].content if isinstance(state, Reference) else None
        if not (isinstance(state, Iterator) and state.tag in ("range", "sequence")):
            return path.registers
        blocks = self._frame.program.blocks
        return {SHARED, *blocks[blocks[self._loop.header].successors[0]].live}

    def _refuse_escaping_arrays(self, header: Path, again: list[Path]) -> None:
        """Each iteration's `local`, `shared` or kept array is the same memory, so an older one must not outlive it.

        A cell or a field may hold one that is never read again, so there only kept arrays count.
        """
        blocks = self._frame.function.blocks
        body = blocks[blocks.index(header.block) :]
        for path in again:
            outlasting = self._live_in_body(path)
            for name, value in path.registers.items():
                is_variable = name in self._loop.assigned and not name.startswith("$")
                if name not in outlasting or not (is_variable or value.holds_references):
                    continue
                leaves = flatten([value], path.heap if is_variable else _without_generators(path.heap)).leaves
                spaces = types.POINTERS if is_variable else (types.LOCAL, types.GENERIC)
                carried = {leaf for leaf in leaves if leaf.type in spaces}
                if carried and carried & _fresh_pointers(body, self._tracer.functions, kept_only=not is_variable):
                    error = NeedsConstant(
                        f"{'an object' if name.startswith('$') else f'`{name}`'} keeps an array from one iteration to "
                        "the next, which allocates the same memory again",
                        "update it in place, as in `x[:] = ...`, or allocate two arrays before the loop and swap them",
                        self._location,
                    )
                    self._tracer.findings.append(error)
                    self._tracer.demands.add((Demand.CARRY, None))
