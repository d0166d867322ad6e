"""Asks the dependence analysis whether a loop's iterations are independent, and remembers the answers."""

from __future__ import annotations

import dataclasses
from types import FunctionType
from typing import Any

from bytewarp.acceleration.loops.outline import AMPLE
from bytewarp.core.arguments.examples import describe_examples
from bytewarp.core.arguments.facts import overlapping
from bytewarp.core.arguments.parameters import Parameters
from bytewarp.core.arguments.reader import Arguments, with_arrays
from bytewarp.core.variants.table import compiler_lock
from bytewarp.lowering.analysis.dependence import Address, find_conflict
from bytewarp.lowering.analysis.written import written_parameters
from bytewarp.lowering.passes import simplify
from bytewarp.lowering.passes.inline import inline
from bytewarp.lowering.passes.overflow import lower_overflow
from bytewarp.tracer.options import TraceOptions
from bytewarp.tracer.trace import trace_kernel

_ITERATION, _LANE, _LANES = range(3)
_MAX_VARIANTS = 16
_FREE_PROOFS = 8
_PROOF_NANOSECONDS = 5e7


def _one_iteration(iteration: int, lane: int, lanes: int, function: Any, values: Any) -> None:
    print(function((iteration,), lane, lanes, values))  # What only feeds a reduction must not look dead.


_PARAMETERS = Parameters(_one_iteration)


class _Traced:
    """One iteration's MIR for some types of argument, and what has been proved of it."""

    def __init__(self, types: Any, values: Any, exclusive: bool) -> None:
        trace = trace_kernel(_one_iteration, types, TraceOptions("cpu", rules=AMPLE), values, exclusive)
        self.module, self.guards = trace.module, trace.reads.guards()
        for prepare in (inline, lower_overflow, simplify):
            prepare(self.module)
        self.written = written_parameters(self.module)
        self.conflicts: dict[Any, int | None] = {}
        self.layouts: set[Any] = set()
        self.credit = 0.0
        """The time that the loop has run since the latest proof."""

    def suits(self, values: Any) -> bool:
        return all(it.holds() for it in self.guards) and all(it.holds(values) for it in self.module.requests.facts)


class Proof:
    """The independence of the iterations of one run of a loop, or else of the lanes that share each iteration."""

    def __init__(self, known: dict[Any, Any], function: FunctionType, inputs: Any, count: int, lanes: int = 1) -> None:
        read = Arguments(_PARAMETERS, (0, 0, lanes, function, inputs), examples=True)
        kinds, ranges, values = describe_examples(read)
        values, exclusive = [None, None, None, *values[3:]], not any(overlapping(ranges))
        types = with_arrays(read.types, (dataclasses.replace(kind, aligned=False) for kind in kinds.values()))
        with compiler_lock:
            variants = known.setdefault((types, exclusive), [])
            traced = next((each for each in variants if each.suits(values)), None)
            if traced is None:
                variants[:] = (traced := _Traced(types, values, exclusive)), *variants[:_MAX_VARIANTS]
        self._traced, parameters = traced, traced.module.parameters
        pointers = [position for position, parameter in enumerate(parameters) if parameter.type.is_pointer]
        self._arrays = dict(zip(pointers, read.arrays.items(), strict=True))
        self.written = [self._arrays[position][1] for position in traced.written]
        self._differing = _LANE if lanes > 1 else _ITERATION
        numbers = {at: (it, it) for at, it in enumerate(values) if type(it) is int and at not in pointers}
        self._layout: dict[int, Any] = {at: it for at, it in numbers.items() if ".s" in parameters[at].name}
        self._layout |= {_LANE: (0, lanes - 1), _LANES: (lanes, lanes)}
        region, start, end = 0, 0, 0
        for (low, high), position in sorted(zip(ranges, pointers, strict=True)):
            region, start, end = (region, start, max(end, high)) if low < end else (region + 1, low, high)
            self._layout[position] = Address(region, values[position] - start)
        # The numbers of the regions must not depend on where the arrays were allocated.
        firsts = {self._layout[position].region: position for position in pointers}
        self._layout |= {at: self._layout[at]._replace(region=firsts[self._layout[at].region]) for at in pointers}
        self._layout = dict(sorted(self._layout.items()))
        self._exact = numbers | self._layout | {_ITERATION: (0, count - 1)}

    def conflict(self, nanoseconds: float) -> str | None:
        """Return the name of an argument that may be shared, or None. The loop is expected to take so long."""
        traced = self._traced
        general, exact = tuple(self._layout.items()), tuple(self._exact.items())
        traced.credit += nanoseconds
        if exact not in traced.conflicts and general in traced.layouts and general not in traced.conflicts:
            # Only numbers have changed, as they do within an outer loop. One proof may hold for them all.
            traced.conflicts[general] = find_conflict(traced.module, self._differing, self._layout)
        if traced.conflicts.get(general, -1) is None:
            return None
        if exact not in traced.conflicts:
            if len(traced.conflicts) >= _FREE_PROOFS and traced.credit < _PROOF_NANOSECONDS:
                return ""
            traced.layouts.add(general)
            traced.conflicts[exact], traced.credit = find_conflict(traced.module, self._differing, self._exact), 0
        position = traced.conflicts[exact]
        return None if position is None else self._arrays[position][0]
