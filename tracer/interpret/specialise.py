"""Traces a function once for each shape of its arguments, and calls the result.

Mutable objects are passed by value and result: their leaves go in as parameters, and what the callee made of them
comes back with its result. Which arguments are the same object is part of the shape, so aliasing is exact.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Demand, LimitExceeded, Unreachable
from bytewarp.tracer.interpret import generators, limits
from bytewarp.tracer.interpret.blocks import BlockTracer
from bytewarp.tracer.interpret.findings import Finding, called_from, condensed
from bytewarp.tracer.interpret.frame import RESULT, SHARED, Interpreter
from bytewarp.tracer.interpret.paths import Path, Pending, connect, join, merge
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Function, Operation, Value
from bytewarp.tracer.semantics.array_values import kept
from bytewarp.tracer.semantics.conversion import to_parts
from bytewarp.tracer.values import twins
from bytewarp.tracer.values.abstract import (
    Abstract,
    Aggregate,
    Array,
    Body,
    Complex,
    Entry,
    Expression,
    Generator,
    Heap,
    Reference,
    Scalar,
    Static,
    Tuple,
    constant_key,
    number_type,
)
from bytewarp.tracer.values.flatten import copy, flatten, private_to_generators


@dataclass(eq=False)
class _Summary:
    """A traced function, as its callers see it."""

    function: Function
    exit: Path | None = None
    """The result and the shared objects as the function leaves them, or None if it never returns."""
    results: list[Value] = field(default_factory=list)
    """The leaves of `exit` that are returned. Each of the others is a parameter."""
    findings: list[Finding] = field(default_factory=list)
    finished: bool = False
    recursive: bool = False


class _Runaway(Exception):
    """Recursion went too deep, perhaps because a constant argument changes at each level."""

    def __init__(self, body: Body) -> None:
        self.body = body


class Specialiser:
    def __init__(self, tracer: Interpreter) -> None:
        self.functions: dict[str, Function] = {}
        self._tracer = tracer
        self._summaries: dict[Hashable, _Summary] = {}
        self._active: list[tuple[Body, Path]] = []
        self._runaways: set[Body] = set()

    def new_function(self, body: Body) -> Function:
        stem = re.sub(r"[^A-Za-z0-9_]+", "_", body.code.co_qualname.rpartition("<locals>.")[2]).strip("_")
        stem = stem if stem[:1].isalpha() else f"function{stem}"
        name = f"{stem}_{len(self.functions)}" if self.functions else stem
        function = self.functions[name] = Function(name, [Block()])
        return function

    def call(self, body: Body, registers: Mapping[str, Abstract], resume: bool = False) -> Abstract:
        """Call a function whose parameters and cells are `registers`, or resume the generator that is the only one."""
        outer = [entry for active, entry in self._active if active == body]
        if resume and len(outer) >= limits.GENERATOR_DEPTH:
            raise LimitExceeded(
                f"the generator {body.code.co_name} recurses more than {limits.GENERATOR_DEPTH} deep",
                "use a recursive function that calls back, or a loop with a stack in a `bw.local` array",
            )
        if outer and body in self._runaways:
            before, heap = outer[-1].registers, outer[-1].heap
            registers = {name: self._generalised(value, before[name], heap, set()) for name, value in registers.items()}
        if len(self._active) >= limits.CALL_DEPTH:
            for recursive, count in Counter(active for active, _ in self._active).most_common():
                if count > 1 and recursive not in self._runaways:
                    raise _Runaway(recursive)
            raise LimitExceeded(
                f"calls are nested more than {limits.CALL_DEPTH} deep at compile time",
                "recurse on a run-time value, or write a loop",
            )
        try:
            return self._call(body, registers, resume)
        except _Runaway as runaway:
            if outer or runaway.body != body:
                raise
            self._runaways.add(body)
            return self._call(body, registers, resume)

    def _generalised(self, value: Abstract, previous: Abstract, heap: Heap, seen: set[int]) -> Abstract:
        """Turn each constant number that differs from the previous activation's into a run-time value."""
        tracer = self._tracer
        if isinstance(value, Array) and isinstance(value.source, Expression):  # It may grow at each level.
            tracer.demands.add((Demand.KEEP, value.source.tag))
            return kept(tracer, value)
        if isinstance(value, Reference) and isinstance(previous, Reference) and value.key not in seen:
            seen.add(value.key)
            content, ambiguous = tracer.heap[value.key]
            tracer.heap[value.key] = Entry(
                self._generalised(content, heap[previous.key].content, heap, seen), ambiguous
            )
        if isinstance(value, Aggregate) and isinstance(previous, Aggregate) and len(value.items) == len(previous.items):
            pairs = zip(value.items, previous.items, strict=True)
            return value.with_items([self._generalised(item, before, heap, seen) for item, before in pairs])
        number = number_type(value)
        if not isinstance(value, Static) or number is None:
            return value
        if isinstance(previous, Static) and constant_key(previous.value) == constant_key(value.value):
            return value
        parts = [Scalar(part, number.weak) for part in to_parts(tracer, value, number)]
        return Complex(parts) if number.complex else parts[0]

    def _call(self, body: Body, registers: Mapping[str, Abstract], resume: bool) -> Abstract:
        tracer = self._tracer
        flat = flatten(registers.values(), tracer.heap)
        tracer.steps += len(flat.shape) // 32
        shared = flat.keys
        if any(isinstance(tracer.heap[key].content, Generator) for key in shared):
            private = private_to_generators([*registers.values(), *tracer.frame.registers.values()], tracer.heap)
            shared = [key for key in shared if key not in private]
        visible = len(shared) < len(flat.keys) and tuple(map(flat.keys.index, shared))
        key = body, resume, flat.shape, visible, tracer.options
        summary = self._summaries.get(key) or self._specialise(key, body, registers, shared, resume)
        summary.recursive |= not summary.finished
        tracer.findings += [called_from(finding, tracer.location) for finding in summary.findings]
        function, results = summary.function, []
        if not summary.finished or summary.results or len(function.blocks) > 1 or function.blocks[0].operations[1:]:
            results = tracer.emit(ops.CALL, flat.leaves, function.result_types, callee=function.name)
        if summary.exit is None:
            tracer.emit(ops.EXIT)
            raise Unreachable
        leaves = dict(zip(function.parameters, flat.leaves, strict=True))
        leaves.update(zip(summary.results, results, strict=True))
        returned = summary.exit.registers[SHARED]
        assert isinstance(returned, Tuple)
        keys = {item.key: key for item, key in zip(returned.items, shared, strict=True) if isinstance(item, Reference)}
        values, heap = copy((returned, summary.exit.registers[RESULT]), summary.exit.heap, leaves.__getitem__, keys)
        twins.update_after_call(tracer.heap, heap, tracer.location)
        return values[1]

    def _specialise(
        self, key: Hashable, body: Body, registers: Mapping[str, Abstract], shared: list[int], resume: bool
    ) -> _Summary:
        tracer = self._tracer
        saved = tracer.frame, tracer.block, tracer.heap, tracer.location, tracer.findings
        known = len(self._summaries)
        summary = self._summaries[key] = _Summary(self.new_function(body))
        parameters: list[Value] = []

        def parameter(leaf: Value) -> Value:
            parameters.append(Value(leaf.type))
            return parameters[-1]

        values, heap = copy([*registers.values(), Tuple(map(Reference, shared))], tracer.heap, parameter)
        entry = Path(Block(), dict(zip((*registers, SHARED), values, strict=True)), twins.unwritten(heap))
        self._active.append((body, entry))
        try:
            for _ in range(limits.RETRACES):
                summary.function.blocks = [Block(parameters)]
                tracer.findings = []
                exits = run(tracer, body, summary.function, entry.continued_in(summary.function.blocks[0]), resume)
                if self._conclude(summary, exits):
                    summary.findings, summary.finished = condensed(tracer.findings), True
                    return summary
                self._forget(known + 1)  # What was traced meanwhile relied on the wrong result type.
            raise LimitExceeded(f"the result type of the recursive function {body.code.co_name} never settles")
        except BaseException:
            self._forget(known)
            raise
        finally:
            self._active.pop()
            tracer.frame, tracer.block, tracer.heap, tracer.location, tracer.findings = saved

    def _forget(self, count: int) -> None:
        while len(self._summaries) > count:
            self._summaries.popitem()

    def _conclude(self, summary: _Summary, exits: list[Path]) -> bool:
        """Emit the return. For a recursive function, say whether the result is as its own calls assumed."""
        tracer, function = self._tracer, summary.function
        if not exits:
            if summary.recursive and not tracer.findings:
                tracer.findings.append(CompileError("this recursion never ends", "give it a case that returns"))
            return True
        if not summary.recursive:
            summary.exit = join(tracer, function, exits)
            parameters = set(function.parameters)
            summary.results = [leaf for leaf in dict.fromkeys(summary.exit.flat().leaves) if leaf not in parameters]
            function.result_types = [leaf.type for leaf in summary.results]
            summary.exit.block.operations.append(Operation(ops.RETURN, summary.results[:], [], {}, exits[0].location))
            return True
        assumed = [summary.exit] if summary.exit else []
        merged, sources = merge(tracer, [*assumed, *exits])
        flat = merged.flat()
        if assumed and assumed[0].flat().shape == flat.shape:
            function.blocks.append(merged.block)
            connect(tracer, exits, merged.block, {value: sides[1:] for value, sides in sources.items()})
            merged.block.operations.append(Operation(ops.RETURN, flat.leaves, [], {}, merged.location))
            return True
        values, heap = copy(merged.registers.values(), merged.heap, lambda leaf: Value(leaf.type))
        summary.exit = Path(Block(), dict(zip(merged.registers, values, strict=True)), heap)
        summary.results = summary.exit.flat().leaves
        function.result_types = [leaf.type for leaf in summary.results]
        return False


def run(tracer: Interpreter, body: Body, function: Function, entry: Path, resume: bool = False) -> list[Path]:
    """Trace a body from the path `entry`, and return the paths that leave it."""
    frame = tracer.frame = BlockTracer(tracer, body, function)
    tracer.block, tracer.heap, frame.registers = entry.block, entry.heap, entry.registers
    tracer.location = frame.location_of(frame.program.blocks[0].instructions[0])
    pending: Pending = {}
    if resume:
        generator = next(iter(entry.registers.values()))
        assert isinstance(generator, Reference)
        generators.dispatch(frame, generator, pending)
    else:
        frame.go_to(0, pending)
    return frame.run(pending)
