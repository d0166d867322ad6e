"""Runs a loop as a kernel. If that fails, everything is put back and Python runs the loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp import runtime
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.arrays.source import PASSES
from bytewarp.acceleration.loops import outputs
from bytewarp.acceleration.loops.dependence import Dependences
from bytewarp.acceleration.loops.iterators import Item, take_apart
from bytewarp.acceleration.loops.nest import Nest, prange
from bytewarp.acceleration.loops.outline import Outline
from bytewarp.acceleration.loops.outputs import Left, OrderMatters
from bytewarp.acceleration.loops.summary import find
from bytewarp.acceleration.loops.terms import LoopInfo
from bytewarp.errors import CompileError, KernelError, LaunchError
from bytewarp.kernels.algorithms.lines import BLOCK, WARP
from bytewarp.kernels.arrays import ceil_divide

_MAX_OUTLINES = 16
_MAX_REDUCTION_THREADS = 1 << 15
_CPU_WORKERS = 256
_ELEMENTS_PER_ITERATION = 8
"""An iteration of a loop in Python takes at least as long as this many elements of an array operation."""
_ITERATION_WEIGHT = 2000
"""What an iteration usually costs Python, in the weight of one element of an array operation."""
_BYTES_PER_ITERATION = 1000
_MAX_WHILE_WORK = 1 << 24
"""After this much, a `while` loop comes back to Python, where a signal or another thread can end it."""


def _run_iterations(
    function: Any, values: Any, reals: Any, integers: Any, count: int, workers: int, lanes: int, share: int
) -> None:
    """Each worker takes `share` iterations in a row or, if that is 0, every `workers`th one."""
    thread = bw.global_id()
    worker, lane = divmod(thread, max(lanes, 1))
    if worker < workers:
        first, last, stride = (
            (worker * share, min(worker * share + share, count), 1) if share else (worker, count, workers)
        )
        left = function(first, last, max(stride, 1), lane, lanes, *values)
        for n in bw.unroll(len(left)):
            (integers[n, 0, thread], integers[n, 1, thread], reals[n, thread]), integers[n, 2, thread] = left[n]


_GRID = bw.kernel(_run_iterations, passes=PASSES)
_NATIVE = _GRID.with_options(backend="cpu")


def _outline(nest: Nest, values: dict[str, Any], item: Item) -> Outline:
    try:
        assume_parallel = bool(nest.counting) and find(("$globals", *nest.counting), values) is prange
    except (AttributeError, LookupError):
        assume_parallel = False
    known: list[Outline] = nest.outlines
    for outline in known:
        if outline.item == item and outline.top.assume_parallel == assume_parallel and outline.holds(values):
            return outline
    if len(nest.outlines) >= _MAX_OUTLINES:
        raise Unsupported("the loop has been compiled for too many kinds of value")
    new = Outline(nest, values, item, assume_parallel)
    nest.outlines.append(new)
    return new


def run_loop(
    engine: Engine, nest: Nest, namespace: dict[str, Any], given: Sequence[Any], must_report_errors: Callable[[], bool]
) -> list[Any]:
    """Return the block at which Python goes on, and the outputs. Raises Unsupported if Python is to run the loop."""
    values: dict[str, Any] = {}
    trips = given[0] if nest.is_while else None
    if trips is not None:
        trips.may_compile = False
    item, count = take_apart(given, 0, values) if trips is None else ((), trips.done)
    values |= dict(zip(nest.inputs[1:], given[1:], strict=True)) | {"$globals": namespace, "$count": count}
    outline = _outline(nest, values, item)
    if outline.fallback_reason is not None:
        raise Unsupported(outline.fallback_reason)
    inputs = [find(path, values) for path in outline.inputs]
    facts = Dependences(outline.accesses, inputs, outline.top, count)
    written = [inputs[source] for source in sorted({access.array for access in outline.accesses if access.writes})]
    work = facts.work(outline.top) if count else 0
    size = sum(array.nbytes for array in written)
    # The limit is the class's: an engine raises its own where NumPy would do the work, but here Python would.
    # A `while` loop that has a kernel need not prove again that it is worth compiling.
    least = 0 if trips is not None and outline.has_run else max(Engine.smallest, 1)
    if work * _ELEMENTS_PER_ITERATION < least or work * _BYTES_PER_ITERATION < size:
        if trips is not None:
            trips.may_compile = True
        raise Unsupported("the loop is short")
    if must_report_errors():
        raise Unsupported("kernels cannot report floating-point errors")
    if not all(array.flags.writeable for array in written):
        raise Unsupported("an array is read-only")
    reason = _dependence(outline, facts)
    if reason is not None:
        parallel = [loop for loop in outline.top.children if facts.is_parallel(loop)]
        each = sum(map(facts.work, parallel)) // max(len(parallel), 1)
        if each >= max(4 * Engine.smallest, 2) and 2 * count * each * len(parallel) >= work:
            raise Unsupported(f"{reason}, and the loops within it are kernels")
    if trips is not None:
        count, trips.wanted = max(max(_MAX_WHILE_WORK, size) * count // work, 1), math.inf
    job = _LoopLaunch(engine, outline, inputs, written, values, count)
    try:
        if reason is None:
            try:
                left = job.on_grid(facts)
            except OrderMatters as error:
                reason = error.reason
                outline.order = reason if error.lasting else None
        if reason is not None:
            left = job.in_order()
    except (CompileError, LaunchError) as error:
        text = f"the loop does not compile: {getattr(error, 'cause', error)}"
        outline.fallback_reason = text if isinstance(error, CompileError) else None
        raise Unsupported(text) from None
    place = engine.report.place
    engine.report.note(
        f"{place}: the iterations are a grid" if reason is None else f"CPU: one native loop, as {reason}"
    )
    engine.report.weigh(Engine.smallest, 8, _ITERATION_WEIGHT * work / max(Engine.smallest, 1))
    outline.has_run = True
    if trips is not None:
        trips.done, trips.wanted, trips.may_compile = trips.done + count, 0, True
    return left


def _dependence(outline: Outline, facts: Dependences) -> str | None:
    """Say why the iterations must run in order."""
    if outline.nest.is_while:
        return "it is a `while` loop"
    if outline.top.ordered:
        return "it can end early"
    for register, ways in outline.reductions.items():
        if register != outline.counter and (None in ways or len(ways) != 1 or register not in outline.started):
            return f"{register} is carried from one iteration to the next"
    source = None if outline.top.assume_parallel else facts.conflict(outline.top)
    return outline.order if source is None else f"iterations may share an element of {outline.inputs[source][-1]}"


class _LoopLaunch:
    """One run of an outlined loop, as a grid or as one native loop."""

    def __init__(
        self,
        engine: Engine,
        outline: Outline,
        inputs: list[Any],
        written: list[Any],
        values: dict[str, Any],
        count: int,
    ) -> None:
        self.engine, self.outline, self.values, self.count = engine, outline, values, count
        self.inputs, self.written = inputs, written

    def _launch(
        self, kernel: bw.Kernel, device: runtime.Device, given: list[Any], written: list[Any], shared: LoopInfo | None,
        numbers: tuple[int, int, int], finish: Callable[[str, Left], Any],
    ) -> list[Any]:  # fmt: skip
        workers, lanes, _ = numbers
        nest, threads = self.outline.nest, workers * lanes
        rows = len(self.outline.left)
        reals = runtime.empty((rows, threads if rows else 0), np.complex128, device=device)
        integers = runtime.empty((rows, 3, threads if rows else 0), np.int64, device=device)
        saved = [array.copy() for array in written]
        block = BLOCK // 2 if self.engine.on_gpu and threads > 1 else 1
        arguments = self.outline.function(shared), tuple(given), reals, integers, self.count, *numbers
        try:
            self.engine.report.launch(kernel, (ceil_divide(threads, block), block), arguments)
            self.engine.report.effect()
            device.synchronize()
            if not rows:
                return [nest.exits[0]]
            whole, real = integers.to_host(), reals.to_host()
            left = [finish(name, Left(real[n], *whole[n])) for n, name in enumerate(nest.outputs)]
            return [nest.exits[whole[-1, 1, 0] if rows > len(left) else 0], *left]
        except (KernelError, OverflowError, OrderMatters) as error:
            self.engine.report.effect()
            for array, before in zip(written, saved, strict=True):
                array[...] = before
            if isinstance(error, OrderMatters):
                raise
            raise Unsupported("Python would raise an exception here, or use an integer that a kernel cannot") from None

    def in_order(self) -> list[Any]:
        values, written = self.values, self.written
        for value in self.inputs:
            if type(value) is np.ndarray:
                self.engine.expose(value, any(value is array for array in written))

        def finish(name: str, left: Left) -> Any:
            return left.last(values[name])

        given = [*self.inputs, *(values[name] for name in self.outline.started)]
        return self._launch(_NATIVE, runtime.cpu_device, given, written, None, (1, 1, self.count), finish)

    def on_grid(self, facts: Dependences) -> list[Any]:
        engine, outline, values, count = self.engine, self.outline, self.values, self.count
        targets = [engine.target(array) for array in self.written]
        loads = [engine.load(value) if type(value) is np.ndarray else None for value in self.inputs]
        for target in targets:
            assert target.buffer is not None
            engine.protect(target.buffer)
        given = [value if load is None else engine.view(load) for value, load in zip(self.inputs, loads, strict=True)]
        ways = {name: next(iter(each), None) for name, each in outline.reductions.items()}
        given += [outputs.start(values[name], ways[name]) for name in outline.started]
        shared, lanes, share = None, 1, 0
        if engine.on_gpu:
            shared = facts.shared(outline.updates)
            if shared is not None:
                lanes = min(1 << (facts.trip_count(shared) - 1).bit_length(), WARP if ways else 2 * BLOCK)
            workers = min(count, _MAX_REDUCTION_THREADS // lanes if ways else (1 << 30) // lanes)
        else:
            share = ceil_divide(count, _CPU_WORKERS)
            workers = ceil_divide(count, share)

        def finish(name: str, left: Left) -> Any:
            if name == outline.counter:
                return values["$part0"] + (count - 1) * values["$step0"]
            return left.combined(name, values[name], ways[name])

        views = [engine.view(target) for target in targets]
        left = self._launch(_GRID, engine.device, given, views, shared, (workers, lanes, share), finish)
        for target in targets:
            engine.wrote(target)
        return left
