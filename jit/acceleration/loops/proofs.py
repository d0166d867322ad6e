"""Asks the dependence analysis whether a loop's iterations are independent, and remembers the answers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any, cast

import numpy as np

from bytewarp.acceleration.arrays.buffers import Array, Shape, range_of
from bytewarp.acceleration.loops.inputs import CONSTANTS
from bytewarp.acceleration.loops.outline import AMPLE, ColumnRules
from bytewarp.acceleration.operations.registry import NUMBERS
from bytewarp.core.arguments.examples import describe_examples
from bytewarp.core.arguments.facts import overlapping
from bytewarp.core.arguments.parameters import Parameters
from bytewarp.core.arguments.reader import Arguments, with_arrays
from bytewarp.core.cache.keys import Uncacheable, digest
from bytewarp.core.cache.store import Entry, Store
from bytewarp.core.cpython import run_compiler
from bytewarp.core.variants.request import Inputs, Request, load_entry, save_entry
from bytewarp.core.variants.table import compiler_lock
from bytewarp.lowering.analysis.dependence import Gap, addresses_of, find_conflict
from bytewarp.lowering.analysis.written import written_parameters
from bytewarp.lowering.options import CompileOptions
from bytewarp.lowering.passes import simplify
from bytewarp.lowering.passes.inline import inline
from bytewarp.lowering.passes.overflow import lower_overflow
from bytewarp.tracer.options import TraceOptions
from bytewarp.tracer.requests import Requests
from bytewarp.tracer.trace import Trace, trace_kernel

_ITERATION, _COUNT, _LANE = range(3)
"""The first parameters. The lane's coordinates are followed by as many extents."""
_MAX_VARIANTS = 16
_FREE_PROOFS = 16
_PROOF_NANOSECONDS = 5e7


def _one_iteration(iteration: int, count: int, lane: Any, lanes: Any, function: Any, values: Any) -> None:
    print(function((iteration,), lane, lanes, values))  # What only feeds a reduction must not look dead.


def _every_iteration(iteration: int, count: int, lane: Any, lanes: Any, function: Any, values: Any) -> None:
    print(function(range(count), lane, lanes, values))


_PARAMETERS = Parameters(cast(FunctionType, _one_iteration))
_EACH = _one_iteration, CompileOptions(TraceOptions("cpu", rules=AMPLE))
_WHOLE = _every_iteration, CompileOptions(TraceOptions("cpu", rules=ColumnRules()))
"""With ample room, each lane would compute the whole of a costly expression, and so read the others' columns."""


class _Traced:
    """One iteration or all, for some types of argument, and what has been proved of that.

    The disk cache keeps the answers, so that a later process needs the MIR only for a new question.
    """

    def __init__(self, request: Request) -> None:
        self._request, self._store = request, Store.default()
        self._key: str | None = None
        found = None
        with contextlib.suppress(Uncacheable):
            found = load_entry(request, self._store)
        inputs, entry = found or self._summary()
        with contextlib.suppress(Uncacheable):
            if found is None:
                save_entry(request, inputs, entry, self._store)
            self._key = inputs.key(request)
        self.guards, self._facts = inputs.reads.guards(), Requests(request.values, inputs.questions).facts
        self.pointers, self.dimensions, self.written = entry.record
        """The positions of some parameters: the arrays, their extents and strides, and the arrays that are written."""
        self.conflicts: dict[Any, int | None] = {}
        self.credit = 0.0
        """The time that the loop has run since the latest proof."""

    @functools.cached_property
    def _trace(self) -> Trace:
        return run_compiler(_simplified, self._request)

    def _summary(self) -> tuple[Inputs, Entry]:
        module = self._trace.module
        pointers = [at for at, it in enumerate(module.parameters) if it.type.is_pointer]
        # Only the names of extents and strides end in an index after a dot.
        dimensions = [at for at, it in enumerate(module.parameters) if it.name.endswith("]") and "." in it.name]
        written = [*written_parameters(module)]
        return Inputs(self._trace.reads, module.requests.questions), Entry([pointers, dimensions, written])

    def suits(self, values: Any) -> bool:
        return all(it.holds() for it in self.guards) and all(it.holds(values) for it in self._facts)

    def find_conflict(self, differing: Sequence[int], known: Any, gaps: Sequence[Gap]) -> int | None:
        key = self._key and digest(self._key, differing, known, gaps)
        if not key or (entry := self._store.load(key)) is None:
            with compiler_lock:
                entry = Entry([find_conflict(self._trace.module, differing, dict(known), gaps)])
            if key:
                self._store.save(key, entry)
        return cast("int | None", entry.record[0])


def _simplified(request: Request) -> Trace:
    trace = trace_kernel(request.function, request.types, request.options.trace, request.values, request.exclusive)
    for prepare in (inline, lower_overflow, simplify):
        prepare(trace.module)
    return trace


def prove(
    known: dict[Any, Any], function: FunctionType, inputs: tuple[Any, ...], count: int, lanes: Shape, is_whole: bool
) -> tuple[Proof, list[Array]]:
    """Return the proof for one run of a loop, and the arrays that the run may write."""
    recent, key = known.setdefault(Proof, {}), (function, count, lanes, *map(_described, inputs))
    is_plain = None not in key and not any(overlapping([range_of(it) for it in inputs if type(it) is np.ndarray]))
    if is_plain and (found := recent.get(key)) is not None and found[0].is_current():
        return found[0], [inputs[at] for at in found[1]]
    read = Arguments(_PARAMETERS, (0, count, (0,) * len(lanes), lanes, function, inputs), examples=True)
    proof = Proof(known, read, count, lanes, is_whole)
    written = [read.arrays[name] for name in proof.written]
    if is_plain:
        if len(recent) >= _MAX_VARIANTS:
            recent.clear()
        recent[key] = proof, [at for at, it in enumerate(inputs) if any(it is array for array in written)]
    return proof, written


def _described(value: Any) -> Any:
    """Return all that a proof can know of a value, or None for one that has parts which only `Arguments` can read."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype, value.shape, value.strides
    if kind in NUMBERS:
        return kind, value if issubclass(kind, (int, np.integer, np.bool_)) else None
    if kind is FunctionType and not (value.__closure__ or value.__defaults__ or value.__kwdefaults__):
        return value, value.__code__
    return (kind, value) if kind in CONSTANTS or kind is ModuleType else None


class Proof:
    """The independence of the iterations of one run of a loop, or else of its lanes.

    Those are compared within one iteration, or with `is_whole` throughout the loop.
    """

    def __init__(self, known: dict[Any, Any], read: Arguments, count: int, lanes: Shape, is_whole: bool) -> None:
        kinds, ranges, values = describe_examples(read)
        coordinates, extents = (range(_LANE + n * len(lanes), _LANE + (n + 1) * len(lanes)) for n in (0, 1))
        values = [None if at == _ITERATION or at in coordinates else it for at, it in enumerate(values)]
        exclusive = not any(overlapping(ranges))
        types = with_arrays(read.types, (dataclasses.replace(kind, aligned=False) for kind in kinds.values()))
        with compiler_lock:
            variants = known.setdefault((types, exclusive), [])
            if (traced := next((each for each in variants if each.suits(values)), None)) is None:
                body, options = _WHOLE if is_whole else _EACH
                traced = _Traced(Request(cast(FunctionType, body), types, options, exclusive, values))
                variants[:] = traced, *variants[:_MAX_VARIANTS]
        self._traced, pointers = traced, traced.pointers
        self._differing = [*coordinates] if max(lanes) > 1 else [_ITERATION]
        self._names = dict(zip(pointers, read.arrays, strict=True))
        self.written = [self._names[position] for position in traced.written]
        numbers = {at: it for at, it in enumerate(values) if type(it) is int and at not in pointers}
        fixed = [at for at in numbers if at in extents or at in traced.dimensions]
        layout = addresses_of({at: (values[at], *span) for at, span in zip(pointers, ranges, strict=True)})
        layout |= {at: (0, extent - 1) for at, extent in zip(coordinates, lanes, strict=True)}
        layout |= {at: (numbers[at], numbers[at]) for at in fixed}
        exact = layout | {at: (it, it) for at, it in numbers.items()} | {_ITERATION: (0, count - 1)}
        ascending = sorted(numbers.keys() - fixed, key=lambda at: (numbers[at], at))
        gaps = [Gap.between(a, b, numbers[b] - numbers[a]) for a, b in itertools.pairwise(ascending)]
        self._questions = (
            (tuple(layout.items()), (*gaps, Gap(_ITERATION, _COUNT, 1, False))),
            (tuple(exact.items()), ()),
        )

    def is_current(self) -> bool:
        return all(guard.holds() for guard in self._traced.guards)

    def conflict(self, nanoseconds: float) -> str | None:
        """Return the name of an argument that may be shared, or None. The loop is expected to take so long.

        An outer loop changes the numbers each time. One proof that knows only their order may then hold for them all.
        """
        traced = self._traced
        traced.credit += nanoseconds
        is_first = not traced.conflicts
        if any(traced.conflicts.get(question, -1) is None for question in self._questions):
            return None
        for known, gaps in self._questions[is_first or self._questions[1] in traced.conflicts :]:
            if (known, gaps) not in traced.conflicts:
                if len(traced.conflicts) >= _FREE_PROOFS and traced.credit < _PROOF_NANOSECONDS:
                    break
                traced.conflicts[known, gaps] = traced.find_conflict(self._differing, known, gaps)
                traced.credit = 0
            if traced.conflicts[known, gaps] is None:
                return None
        return self._names.get(traced.conflicts.get(self._questions[1]) or -1, "")
