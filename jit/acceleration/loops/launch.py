"""Runs a loop as a kernel. If that fails, everything is put back and Python runs the loop."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp import runtime
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.arrays.source import BLOCK, PASSES, WARP
from bytewarp.acceleration.loops import exact
from bytewarp.acceleration.loops.dependence import Dependences
from bytewarp.acceleration.loops.nest import Nest, prange
from bytewarp.acceleration.loops.outline import Outline, find
from bytewarp.acceleration.loops.terms import Loop
from bytewarp.errors import CompileError, KernelError, LaunchError
from bytewarp.kernels.arrays import ceil_divide

_MOST_OUTLINES = 16
_MOST_TOTALS = 1 << 15
_CPU_WORKERS = 256
_ELEMENTS_FOR_A_ROUND = 8
"""A round of a loop in Python takes at least as long as this many elements of an array operation."""
_BYTES_FOR_A_ROUND = 1000
_RANGE_ITERATOR, _ARRAY_ITERATOR = type(iter(range(0))), type(iter(np.empty(1)))


def _rounds(
    function: Any, values: Any, reals: Any, integers: Any, count: int, workers: int, lanes: int, share: int
) -> None:
    """Each worker takes `share` rounds in a row or, if that is 0, every `workers`th round."""
    thread = bw.global_id()
    worker, lane = divmod(thread, max(lanes, 1))
    if worker < workers:
        first, last, stride = (
            (worker * share, min(worker * share + share, count), 1) if share else (worker, count, workers)
        )
        left = function(first, last, max(stride, 1), lane, lanes, *values)
        for n in bw.unroll(len(left)):
            value, integers[n, 0, thread] = left[n]
            if isinstance(value, (int, np.integer, np.bool_)):
                integers[n, 1, thread] = np.int64(value)
            reals[n, thread] = value


_GRID = bw.kernel(_rounds, passes=PASSES, rules=exact.RULES)
_NATIVE = _GRID.with_options(backend="cpu")


def _take_apart(iterator: Any, values: dict[str, Any]) -> tuple[tuple[Any, ...], int]:
    """Describe what a fresh iterator yields, put its parts in `values`, and count its items."""
    kind, number = type(iterator), len(values)
    if kind not in (_RANGE_ITERATOR, _ARRAY_ITERATOR, enumerate, zip):
        raise Unsupported("the loop is not over a range or an array")
    _, parts, *state = iterator.__reduce__()
    if any(state):
        raise Unsupported("the iterator is strict, or has been used")
    if kind is _RANGE_ITERATOR:
        values[f"$part{number}"], values[f"$step{number}"] = parts[0].start, parts[0].step
        return ("count" if parts[0].step == 1 else "stride", number), len(parts[0])
    if kind is _ARRAY_ITERATOR:
        if type(parts[0]) is not np.ndarray:
            raise Unsupported("the loop is not over a range or an array")
        values[f"$part{number}"] = parts[0]
        return ("element", number), len(parts[0])
    if kind is enumerate:
        parts = iter(range(parts[1], parts[1] + 2**31 - 1)), parts[0]
    items = [_take_apart(part, values) for part in parts]
    return ("tuple", *(item for item, _ in items)), min((count for _, count in items), default=0)


def _outline(nest: Nest, values: dict[str, Any], item: tuple[Any, ...]) -> Outline:
    try:
        vouched = bool(nest.counting) and find(("$globals", *nest.counting), values) is prange
    except (AttributeError, LookupError):
        vouched = False
    known: list[Outline] = nest.outlines
    for outline in known:
        if outline.item == item and outline.top.vouched == vouched and outline.holds(values):
            return outline
    if len(nest.outlines) >= _MOST_OUTLINES:
        raise Unsupported("the loop has been compiled for too many kinds of value")
    new = Outline(nest, values, item, vouched)
    nest.outlines.append(new)
    return new


def run_loop(
    engine: Engine, nest: Nest, namespace: dict[str, Any], given: Sequence[Any], careful: Callable[[], bool]
) -> list[Any]:
    """Run a whole loop, and return its outputs. Raises Unsupported if Python is to run it."""
    iterator, *others = given
    values: dict[str, Any] = {}
    item, count = _take_apart(iterator, values)
    values |= dict(zip(nest.inputs[1:], others, strict=True)) | {"$globals": namespace}
    outline = _outline(nest, values, item)
    if outline.obstacle is not None:
        raise Unsupported(outline.obstacle)
    inputs = [find(path, values) for path in outline.inputs]
    facts = Dependences(outline.accesses, inputs, outline.top, count)
    written = [inputs[source] for source in sorted({access.array for access in outline.accesses if access.writes})]
    work = facts.work(outline.top) if count else 0
    if work * _ELEMENTS_FOR_A_ROUND < max(engine.smallest, 1) or work * _BYTES_FOR_A_ROUND < sum(
        a.nbytes for a in written
    ):
        raise Unsupported("the loop is short")
    if careful():
        raise Unsupported("kernels cannot report floating-point errors")
    if not all(array.flags.writeable for array in written):
        raise Unsupported("an array is read-only")
    reason = _dependence(outline, facts)
    if reason is not None:
        parallel = [loop for loop in outline.top.children if facts.is_parallel(loop)]
        each = sum(map(facts.work, parallel)) // max(len(parallel), 1)
        if each >= max(4 * engine.smallest, 2) and 2 * count * each * len(parallel) >= work:
            raise Unsupported(f"{reason}, and the loops within it are kernels")
    job = _Job(engine, outline, inputs, [values[register] for register in nest.outputs], count)
    try:
        left = job.on_grid(facts, written) if reason is None else job.in_order(written)
    except (CompileError, LaunchError) as error:
        text = f"the loop does not compile: {getattr(error, 'cause', error)}"
        outline.obstacle = text if isinstance(error, CompileError) else None
        raise Unsupported(text) from None
    place = engine.report.place
    engine.report.note(
        f"{place}: the iterations are a grid" if reason is None else f"CPU: one native loop, as {reason}"
    )
    if outline.counter is not None:
        left[nest.outputs.index(outline.counter)] = values["$part0"] + count - 1
    return left


def _dependence(outline: Outline, facts: Dependences) -> str | None:
    """Say why the iterations must run in order."""
    if outline.top.ordered:
        return "it can end early"
    for register, ways in outline.totals.items():
        if register != outline.counter and (None in ways or len(ways) != 1):
            return f"{register} is carried from one iteration to the next"
    source = None if outline.top.vouched else facts.conflict(outline.top)
    return None if source is None else f"iterations may share an element of {outline.inputs[source][-1]}"


class _Job:
    def __init__(self, engine: Engine, outline: Outline, inputs: list[Any], initial: list[Any], count: int) -> None:
        self.engine, self.outline, self.inputs, self.initial, self.count = engine, outline, inputs, initial, count
        self.starts = [
            value if register in outline.read else False
            for register, value in zip(outline.nest.outputs, initial, strict=True)
        ]

    def _launch(
        self, kernel: bw.Kernel, device: runtime.Device, arrays: list[Any], written: list[Any], shared: Loop | None,
        numbers: tuple[int, int, int], finish: Callable[[Any, Any], list[Any]],
    ) -> list[Any]:  # fmt: skip
        workers, lanes, _ = numbers
        outputs = len(self.starts)
        threads = workers * lanes
        reals = runtime.empty((outputs, threads if outputs else 0), np.complex128, device=device)
        integers = runtime.empty((outputs, 2, threads if outputs else 0), np.int64, device=device)
        saved = [array.copy() for array in written]
        block = BLOCK // 2 if self.engine.on_gpu and threads > 1 else 1
        arguments = self.outline.function(shared), (*arrays, *self.starts), reals, integers, self.count, *numbers
        try:
            self.engine.report.launch(kernel, (ceil_divide(threads, block), block), arguments)
            self.engine.report.effect()
            device.synchronize()
            return finish(reals.to_host(), integers.to_host()) if outputs else []
        except (KernelError, OverflowError):
            self.engine.report.effect()
            for array, before in zip(written, saved, strict=True):
                array[...] = before
            raise Unsupported("Python would raise an exception here, or use an integer that a kernel cannot") from None

    def in_order(self, written: list[Any]) -> list[Any]:
        for value in self.inputs:
            if type(value) is np.ndarray:
                self.engine.expose(value, any(value is array for array in written))

        def finish(reals: Any, integers: Any) -> list[Any]:
            left = []
            for n, (first, ways) in enumerate(zip(self.initial, self.outline.totals.values(), strict=True)):
                found = _numbers(reals[n], integers[n])
                value = next((kind(some[0]) for kind, some in found), first)
                left.append(first if {min, max} & ways and value == first else value)
            return left

        return self._launch(_NATIVE, runtime.cpu_device, self.inputs, written, None, (1, 1, self.count), finish)

    def on_grid(self, facts: Dependences, written: list[Any]) -> list[Any]:
        engine, outline, count = self.engine, self.outline, self.count
        targets = [engine.target(array) for array in written]
        loads = [engine.load(value) if type(value) is np.ndarray else None for value in self.inputs]
        for target in targets:
            assert target.buffer is not None
            engine.protect(target.buffer)
        arrays = [value if load is None else engine.view(load) for value, load in zip(self.inputs, loads, strict=True)]
        ways = [next(iter(each), None) for each in outline.totals.values()]
        self.starts = [
            type(value)(0) if way is operator.add else value for value, way in zip(self.starts, ways, strict=True)
        ]
        shared, lanes, share = None, 1, 0
        if engine.on_gpu:
            shared = facts.shared(outline.updates)
            if shared is not None:
                lanes = min(1 << (facts.rounds(shared) - 1).bit_length(), WARP if ways else 2 * BLOCK)
            workers = min(count, _MOST_TOTALS // lanes if ways else (1 << 30) // lanes)
        else:
            share = ceil_divide(count, _CPU_WORKERS)
            workers = ceil_divide(count, share)

        def finish(reals: Any, integers: Any) -> list[Any]:
            return [
                functools.reduce(way, (_combined(way, *found) for found in _numbers(reals[n], integers[n])), first)
                if way
                else first
                for n, (first, way) in enumerate(zip(self.initial, ways, strict=True))
            ]

        views = [engine.view(target) for target in targets]
        left = self._launch(_GRID, engine.device, arrays, views, shared, (workers, lanes, share), finish)
        for target in targets:
            engine.wrote(target)
        return left


def _numbers(reals: Any, integers: Any) -> list[tuple[Any, Any]]:
    """Return, for each kind of number that the threads left in one output, that kind and those numbers."""
    found = []
    for code in np.flatnonzero(np.bincount(integers[0] + 1)[1:]):
        kind, chosen = exact.KINDS[code], integers[0] == code
        category = np.dtype(kind).kind
        some = reals[chosen] if category == "c" else reals[chosen].real
        if category in "iu":  # The variable may be a float where paths join, and then only `reals` has it.
            wide = integers[1][chosen].astype(kind if category == "u" else np.int64)
            some = np.where(wide == some, wide, some.astype(wide.dtype))
        found.append((kind, some))
    return found


def _combined(way: Any, kind: Any, numbers: Any) -> Any:
    if way is not operator.add:
        return kind(numbers.min() if way in (min, np.minimum) else numbers.max())
    return kind(sum(numbers.tolist()) if numbers.dtype.kind in "iu" else numbers.sum())
