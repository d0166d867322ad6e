"""What the compiler proved about a kernel that fills an array, and the test that completes the proof at a launch.

A host array that a launch overwrites whole need not be copied to the device first.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bytewarp.tracer import types

FUNCTIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "convert": int,
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "minimum": min,
    "maximum": max,
}
"""The operations that a step may be, by their names in the MIR."""


class Step(NamedTuple):
    """One of `FUNCTIONS` of earlier steps, a "constant", the "parameter" at a position or an axis of "global_id"."""

    name: str
    type: str
    operands: tuple[int, ...]


class Overwrite(NamedTuple):
    """The kernel never reads through the pointer `parameter`, and stores `size` bytes at the offset `steps[address]`.

    Each thread does so in which the steps `true` hold, those in `false` do not, and no step wraps. Every step is affine
    in `global_id`, or compares two that are.
    """

    parameter: int
    size: int
    steps: tuple[Step, ...]
    address: int
    true: tuple[int, ...]
    false: tuple[int, ...]
    strided_axis: int | None
    """Along this axis, a grid-stride loop stands in for as many threads as are needed."""

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> Overwrite:
        parameter, size, steps, address, true, false, strided_axis = data
        steps = tuple(Step(name, type, tuple(operands)) for name, type, operands in steps)
        return cls(parameter, size, steps, address, tuple(true), tuple(false), strided_axis)

    def covers(self, nbytes: int, values: Sequence[Any], threads: Sequence[int]) -> bool:
        """Say whether a launch with these parameters, and threads along each axis, writes the first `nbytes`."""
        extents = self._extents(nbytes, values)
        if extents is None or any(
            available < (1 if axis == self.strided_axis else needed)
            for axis, (needed, available) in enumerate(zip(extents, threads, strict=True))
        ):
            return False
        # What is affine takes its extremes at the corners.
        for corner in itertools.product(*({0, extent - 1} for extent in extents)):
            results = self._evaluate(values, corner)
            if not all(results[step] for step in self.true) or any(results[step] for step in self.false):
                return False
            for step, result in zip(self.steps, results, strict=True):
                if not types.named(step.type).minimum <= result <= types.named(step.type).maximum:
                    return False
        return True

    def _extents(self, nbytes: int, values: Sequence[Any]) -> list[int] | None:
        """Return how many threads along each axis fill the bytes with no gap."""
        units = (0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)
        origin, *strides = (self._evaluate(values, unit)[self.address] for unit in units)
        used = sorted((stride, axis) for axis, stride in enumerate(strides) if stride)
        if origin or not used or used[0][0] != self.size:
            return None
        extents = [1, 1, 1]
        for (stride, axis), (span, _) in itertools.pairwise([*used, (nbytes, 0)]):
            extents[axis], gap = divmod(span, stride)
            if gap:
                return None
        return extents

    def _evaluate(self, values: Sequence[Any], thread: Sequence[int]) -> list[int]:
        results: list[int] = []
        for name, _, operands in self.steps:
            if name in FUNCTIONS:
                results.append(FUNCTIONS[name](*(results[operand] for operand in operands)))
            else:
                (number,) = operands
                results.append(number if name == "constant" else (values if name == "parameter" else thread)[number])
        return results
