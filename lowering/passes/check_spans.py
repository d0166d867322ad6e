"""Replaces the tests of `i < n`, `i + 1 < n` and so on by those of the least index and the greatest."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from bytewarp.lowering.analysis.integers import within
from bytewarp.lowering.analysis.ranges import Ranges
from bytewarp.lowering.passes.code import Code
from bytewarp.lowering.passes.cursor import conjunction
from bytewarp.lowering.passes.folding import wrapped
from bytewarp.lowering.passes.forms import LinearForms
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Function, Module, Operation, Value
from bytewarp.tracer.types import I32, U32

_MIN_CHECKS = 4
"""A span takes up to three tests."""


class _Bound(NamedTuple):
    """A check that holds if an index lies from 0 up to a limit below 2**31. Only low 32 bits are described."""

    comparison: Operation
    family: Hashable
    """Is the same for checks with the same limit, whose indices differ by constants."""
    offset: int


class Span(NamedTuple):
    """One condition that holds exactly if all of some checks do. Its code belongs just before the first."""

    checks: list[Operation]
    code: list[Operation]


class Spans:
    """The checks of one function that may share a test. Its blocks are in reverse postorder."""

    def __init__(self, function: Function, module: Module) -> None:
        self._bounds = _comparisons_in_families(function)
        if self._bounds:
            intervals = Ranges(function, module).intervals

            def is_small(value: Value) -> bool:
                interval = (value.value, value.value) if isinstance(value, Constant) else intervals.get(value)
                return interval is not None and within(interval, (0, I32.maximum))

            for check, bound in list(self._bounds.items()):
                index, limit = bound.comparison.operands
                if not is_small(limit) or not (index.type.kind == "unsigned" or is_small(index)):
                    del self._bounds[check]

    def among(self, checks: Mapping[Operation, Hashable]) -> Iterator[Span]:
        """Yield the spans of checks that are given in order. Those with equal keys are reached together."""
        groups: dict[Hashable, list[Operation]] = {}
        for check, key in checks.items():
            if bound := self._bounds.get(check):
                group = groups.setdefault((bound.family, key), [])
                # Once the first holds, its index is its low bits. A later one must compare no more than those.
                if not group or bound.comparison.operands[0].type.bits == 32:
                    group.append(check)
        return (Span(group, self._test(group)) for group in groups.values() if len(group) >= _MIN_CHECKS)

    def _test(self, checks: list[Operation]) -> list[Operation]:
        """Start from the first check's own numbers: a later index may mean nothing unless earlier checks hold."""
        first, code = self._bounds[checks[0]], Code(Block(), checks[0].location)
        index, limit = (code.convert(it, U32) for it in first.comparison.operands)
        steps = [wrapped(I32, self._bounds[check].offset - first.offset).value for check in checks]
        ends = [code.emit(ops.ADD, index, wrapped(U32, step)) for step in (min(steps), max(steps)) if step]
        tests = [code.emit(ops.LESS, end, limit) for end in ends or [index]]
        conjunction([first.comparison.result, *tests], code.block.operations, code.location)
        return code.block.operations


def _comparisons_in_families(function: Function) -> dict[Operation, _Bound]:
    """Describe the checks of one integer being less than another, where enough of them are alike."""
    definitions = {value: operation for operation in function.operations() for value in operation.results}
    comparisons = {
        check: made
        for check in function.operations()
        if check.opcode is ops.CHECK and (made := definitions.get(check.operands[0]))
        if made.opcode is ops.LESS and made.operands[0].type.is_integer
    }
    if len(comparisons) < _MIN_CHECKS:
        return {}
    forms, bounds = LinearForms(definitions), {}
    for value in definitions:  # In order, so that none recurses deeply.
        if value.type.is_integer:
            forms.form(value, 32)
    for check, comparison in comparisons.items():
        (terms, offset), limit = (forms.form(operand, 32) for operand in comparison.operands)
        bounds[check] = _Bound(comparison, (terms, limit), offset)
    sizes = collections.Counter(bound.family for bound in bounds.values())
    return {check: bound for check, bound in bounds.items() if sizes[bound.family] >= _MIN_CHECKS}
