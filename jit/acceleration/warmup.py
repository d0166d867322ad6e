"""Puts off the rewriting of long functions while their calls are too short to pay for it.

A call that starts as plain Python cannot be followed later, so it is judged from the numbers that it can reach, and any
doubt goes to rewriting.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from bytewarp.acceleration.call_keys import CallKey, attributes_of
from bytewarp.acceleration.cost_model import numpy_seconds
from bytewarp.acceleration.host import reach
from bytewarp.tracer.decode.survey import survey

_ALLOWANCE, _SHARE = 0.015, 0.2
"""Rewriting may take this many seconds, and this share of the plain function's time."""
_REWRITE_SECONDS = 5e-5
"""To rewrite one instruction, and to follow it a few times."""
_INSTRUCTION_SECONDS = 2e-8
_WEIGHT = 0.6
"""What an instruction adds to an expression's weight, on average."""
_MAX_VALUES, _MAX_COUNT, _MAX_DEPTH = 1000, 1 << 32, 8
_UNKNOWN = object()
_SIZED = reach.CONTAINERS | {str, bytes}
_HIDE_SIZES = frozenset(
    "int round ceil floor arange mgrid ogrid open read load loadtxt genfromtxt fromfile memmap imread loadmat".split()
)
"""The names through which a float or a file can decide how much work there is."""


class Warmup:
    """The calls of one function before the first that is followed."""

    def __init__(self, function: FunctionType, package: str) -> None:
        self._function, self._package = function, package
        self._due: dict[CallKey, float] | None = {}
        """The plain seconds after which calls of each kind are followed."""
        self.seconds = 0.0

    def runs_plain(self, key: CallKey, values: Sequence[Any]) -> bool:
        if self._due is None:
            return False
        if key not in self._due:
            rewrite, work = _forecast(list(self._reachable(values)))
            self._due[key] = (rewrite - _ALLOWANCE) / _SHARE - work
        if self.seconds >= self._due[key]:
            self._due = None
        return self._due is not None

    def _reachable(self, values: Sequence[Any]) -> Iterator[Any]:
        """Yield what a call can reach: values, and the code of the user's functions and classes."""
        reached = {id(value): value for value in (self._function, *values)}
        pending = list(reached.values())
        for value in pending:
            kind = type(value)
            inside: Any = ()
            if kind is FunctionType:
                if reach.is_users(value := reach.undecorated(value), self._package):
                    inside = value.__code__, value.__defaults__, value.__kwdefaults__, *reach.captured_by(value)
            elif kind is CodeType:
                inside = value.co_consts
            elif kind in reach.CONTAINERS:
                inside = [*value.values()] if kind is dict else value
            elif kind is MethodType or kind in (property, staticmethod, classmethod):
                inside = [getattr(value, name, None) for name in ("__func__", "__self__", "fget")]
            elif issubclass(kind, (type, ModuleType)):
                if reach.is_users(value, self._package):
                    members = [it for name, it in vars(value).items() if name[:2] != "__" or type(it) is FunctionType]
                    inside = [*members, *(value.__bases__ if issubclass(kind, type) else ())]
            elif kind not in reach.ATOMS and kind is not np.ndarray and not reach.is_numpy(value):
                inside = [kind, *attributes_of(value)]
                if len(inside) == 1 and not callable(value) or hasattr(kind, "__next__"):
                    yield _UNKNOWN  # There is no telling how much it holds.
            yield value
            if len(pending) + len(inside) > _MAX_VALUES:
                yield _UNKNOWN
                return
            pending += [reached.setdefault(id(item), item) for item in inside if id(item) not in reached]


def _forecast(reached: list[Any]) -> tuple[float, float]:
    """Return the seconds that rewriting takes, and about the most that the plain call could.

    A loop goes over the largest array's extents, with a part of it in each iteration, or else repeats all the work.
    Any other integer or length may count those repeats, and be the side of a square array.
    """
    codes = [value for value in reached if type(value) is CodeType]
    surveys, arrays = list(map(survey, codes)), [value for value in reached if type(value) is np.ndarray]
    instructions = sum(each.instructions for each in surveys)
    if any(each.depth is None for each in surveys) or any(value is _UNKNOWN for value in reached):
        return 0, math.inf
    if any(not _HIDE_SIZES.isdisjoint(code.co_names) for code in codes):
        return 0, math.inf
    shape = max((array.shape for array in arrays), key=math.prod, default=())
    literals = {id(constant) for code in codes for constant in code.co_consts}
    counts = {extent for array in arrays for extent in array.shape}
    counts |= {len(value) for value in reached if type(value) in _SIZED and id(value) not in literals}
    counts |= {abs(int(value)) for value in reached if issubclass(type(value), (int, np.integer))}
    counts |= {abs(value.stop - value.start) for value in reached if type(value) is range}
    repeats = sorted((min(count, _MAX_COUNT) for count in counts - {0, *shape} | {1}), reverse=True)
    depth = min(sum(each.depth or 0 for each in surveys), _MAX_DEPTH)
    on_numbers = _INSTRUCTION_SECONDS * max([repeats[0], *shape]) ** depth
    on_arrays = _WEIGHT * numpy_seconds(max(math.prod(shape), repeats[0] ** 2)) * math.prod(repeats[:depth])
    return _REWRITE_SECONDS * instructions, instructions * (on_numbers + on_arrays)
