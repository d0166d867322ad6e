"""Runs a loop as a kernel. If that fails, everything is put back and Python runs the loop."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, NoneType
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp import runtime
from bytewarp.acceleration.arrays.buffers import Shape
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.fusion import PASSES
from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.loops import lists, outputs
from bytewarp.acceleration.loops.estimate import estimate_of
from bytewarp.acceleration.loops.inputs import PRODUCTS, Inputs, Item, take_apart
from bytewarp.acceleration.loops.lanes import COLUMNS, TOO_WIDE
from bytewarp.acceleration.loops.nest import Nest, ignores_item, prange
from bytewarp.acceleration.loops.outline import AMPLE, ColumnRules, LoopRules, TermRules, outline
from bytewarp.acceleration.loops.outputs import Left, OrderMatters
from bytewarp.acceleration.loops.reductions import Reduction, find_reduction
from bytewarp.acceleration.operations.registry import NUMBERS
from bytewarp.core.configuration import parse_subscript
from bytewarp.errors import CompileError, KernelError, LaunchError
from bytewarp.kernels.algorithms.lines import BLOCK, WARP
from bytewarp.kernels.arrays import ceil_divide
from bytewarp.lowering.passes.scratch import move_locals_to_scratch
from bytewarp.tracer.semantics.array_values import SHORT_AXIS

_MAX_COMPILES = 32
_MAX_REDUCTION_THREADS = 1 << 15
_MAX_LANES = 2 * BLOCK
_MAX_SHARED_AXES = 3
_GPU_BLOCK = BLOCK // 2
_CPU_WORKERS, _WORKERS_PER_CORE = 256, 8
_GPU_THREADS_PER_CORE = 100
"""How many of a GPU's threads, each going along a row, are taken to match a core."""
_GPU_THREADS = 1 << 16
"""About how many run at once."""
_STORE_NANOSECONDS = 500
"""Until a GPU's thread can read what it has written."""
_STEP_NANOSECONDS = 30_000
"""For Python to follow a step on whole arrays, and launch its kernel."""
_MIN_STEPS_FOLLOWED = 1000
"""From so many on, following large steps takes about as long as finding out whether one kernel can do them all."""
_STEPS_IN_A_MASK = 10
"""It is counted, and the host waits for that."""
_WHOLE_ARRAYS = "the loop works on whole arrays"
_MAX_WHILE_NANOSECONDS = 1 << 26
"""After this long, a `while` loop comes back to Python, where a signal or another thread can end it."""
_COPY_NANOSECONDS = 0.3
"""For each byte that is saved in case the kernel fails."""
_ITEM_NANOSECONDS = 50
"""For each item of a list that is copied to an array."""
_SLOT_NANOSECONDS = 150
"""For each number that may be appended to a list. Python appends in less, so only the work before that can gain."""
_MAX_ITEMS_AT_RISK = 1 << 16
_MAX_SLOTS = 1 << 23
"""For the numbers that a loop may append to lists, at 24 bytes each."""

# These are in nanoseconds for each of `Engine.smallest` elements, so that they scale with it.
_WORTH_COMPILING = 50
"""Python's time for the whole loop. It counts once more for every eight steps on arrays, which are slow to compile."""
_WORTH_A_GRID = 1
"""The native time for the whole loop."""
_WORTH_A_LAUNCH = {False: 60, True: 8}
"""The native time for one run of an inner loop, on the CPU and on a GPU."""


class ShortLoop(Unsupported):
    """Python is expected to finish a loop within a few milliseconds."""


class UnfitLoop(Unsupported):
    """A loop does not compile for values of these kinds, however long it is."""


def _run_iterations(
    function: Any, values: Any, reals: Any, integers: Any, count: int, workers: int, lanes: Shape, share: int
) -> None:
    """Each worker takes `share` iterations in a row or, if that is 0, every `workers`th one."""
    thread = bw.global_id()
    worker, lane = thread, lanes[:0]
    for extent in lanes[::-1]:
        worker, place = divmod(worker, max(extent, 1))
        lane = place, *lane
    if worker < workers:
        first, last, stride = (
            (worker * share, min(worker * share + share, count), 1) if share else (worker, count, workers)
        )
        left = function(range(first, last, max(stride, 1)), lane, lanes, values)
        for n in bw.unroll(len(left)):
            (integers[n, 0, thread], integers[n, 1, thread], reals[n, thread]), integers[n, 2, thread] = left[n]


_ON_GPU = bw.kernel(_run_iterations, passes=PASSES, rules=LoopRules())
_BY_COLUMNS = _ON_GPU.with_options(rules=ColumnRules())
_BY_TERMS = _ON_GPU.with_options(rules=TermRules())
_ON_CPU = _ON_GPU.with_options(backend="cpu", rules=AMPLE, transforms=[move_locals_to_scratch])


def run_loop(
    engine: Engine, nest: Nest, namespace: dict[str, Any], given: Sequence[Any], must_report_errors: Callable[[], bool],
    latest_product: Sequence[range],
) -> list[Any]:  # fmt: skip
    """Return the block at which Python goes on, and the outputs. Raises Unsupported if Python is to run the loop.

    `latest_product` has the ranges of the latest call of one of `PRODUCTS`.
    """
    ranges = latest_product if type(given[0]) in PRODUCTS and nest.maker(namespace) is type(given[0]) else ()
    parts: dict[str, Any] = {}
    trips = given[0] if nest.is_while else None
    if trips is not None:
        trips.is_refused = True
    try:
        item, count = take_apart(given, 0, parts, nest.iterator_owners, ranges) if trips is None else ((), trips.done)
        inputs = Inputs(nest, given, namespace, parts)
        if (refusal := nest.refusals.get(kinds := tuple(inputs.kinds))) is not None or nest.compiles >= _MAX_COMPILES:
            raise Unsupported(refusal or "the loop has been compiled for too many kinds of value")
        job = _LoopLaunch(engine, nest, namespace, item, count, inputs)
    except Unsupported as error:
        raise UnfitLoop(*error.args) from None
    estimate = job.estimate
    followed = estimate.stores + _STEPS_IN_A_MASK * estimate.masks
    may_be_shared = followed >= _MIN_STEPS_FOLLOWED and job.has_large_steps and job.gainful_lanes(count)
    if job.has_large_steps and not (may_be_shared or job.beats_following() or job.gainful_teams()):
        raise Unsupported(_WHOLE_ARRAYS)
    if estimate.python < 2 * _SLOT_NANOSECONDS * count * job.appended:
        raise Unsupported("the loop does little but append")
    # The limit is the class's: an engine raises its own where NumPy would do the work, but here Python would.
    # A `while` loop that has a kernel need not prove again that it is worth compiling.
    least = 0 if trips is not None and nest.outlines else Engine.smallest * _WORTH_COMPILING
    saving = 0 if job.gainful_lanes(1) else job.saving  # A GPU copies its own memory in next to no time.
    is_away = engine.mirrored and any(map(engine.is_away, inputs.arrays.values()))
    python = estimate.python + _STEP_NANOSECONDS * estimate.stores * is_away  # Each store would be a launch.
    if not count or python < max(least * (1 + estimate.array_steps / 8), 2 * saving):
        if trips is not None:
            trips.is_refused = False
        raise ShortLoop("the loop is short")
    if must_report_errors():
        raise Unsupported("kernels cannot report floating-point errors")
    if trips is not None:
        job.count = max(int(max(_MAX_WHILE_NANOSECONDS, 4 * job.saving) * count / max(estimate.native, count)), 1)
        if job.appended:
            job.count = min(job.count, max(_MAX_ITEMS_AT_RISK // job.appended, 1))
    if nest.ends_early and trips is None and inputs.copied + count * job.appended > _MAX_ITEMS_AT_RISK:
        raise Unsupported("the loop may end before it has paid for a copy of its long list or string")
    if job.count * job.appended > _MAX_SLOTS:
        raise Unsupported("there is no room for all that the loop may append")
    for name, appends in estimate.appends.items():
        inputs.add_slots(name, lists.new_slots(job.count, appends.room, appends.shape))
    inputs.fill()
    try:
        left = job.run()
    except (CompileError, LaunchError) as error:
        text = f"the loop does not compile: {getattr(error, 'cause', error)}"
        nest.refusals |= {kinds: text} if isinstance(error, CompileError) else {}
        raise Unsupported(text) from None
    for name, array in inputs.slots.items():
        engine.expose(array)
        inputs.lists[name] += lists.items_in(array[: job.count])
    saved = estimate.python * job.count / count - job.saving  # It may have ended early.
    engine.report.weigh(Engine.smallest, 8, 6 * saved / max(Engine.smallest, 1))
    if trips is not None:
        trips.done, trips.wanted, trips.is_refused = trips.done + job.count, 0, False
    return left


def _has_large_steps(engine: Engine, elements: Counter[int]) -> bool:
    """On the CPU, one core beats following each step until the steps are several times as large as a kernel needs."""
    limit = Engine.smallest * (1 if engine.mirrored else 8)
    large = sum(count for size, count in elements.items() if size >= limit)
    return 2 * large > elements.total() or max(elements, default=0) > AMPLE.capacity


class _LoopLaunch:
    """One run of a loop, as a grid or as one native loop."""

    def __init__(self, engine: Engine, nest: Nest, namespace: Any, item: Item, count: int, inputs: Inputs) -> None:
        self.engine, self.nest, self.namespace = engine, nest, namespace
        self.item, self.count, self.inputs = item, count, inputs
        self.changed = []
        """The outputs, less those that hold the same array throughout."""
        for name in nest.outputs:
            is_array = type(inputs.values.get(name)) is np.ndarray
            if not is_array or any(nest.renews(step) for step in nest.steps if name in step.targets):
                self.changed.append(name)
        self.estimate = estimate_of(nest, inputs, item, count, engine.is_away)
        self.has_large_steps = _has_large_steps(engine, self.estimate.elements)
        self.appended = sum(it.room * math.prod(it.shape) for it in self.estimate.appends.values())
        """How many numbers an iteration may append to lists."""
        self.saving = _COPY_NANOSECONDS * sum(self.estimate.written.values())
        self.saving += _ITEM_NANOSECONDS * inputs.copied + _SLOT_NANOSECONDS * count * self.appended
        self._add_homes()
        self.reductions: dict[str, Reduction] = {}
        self.counter: str | None = None
        """The output, if any, that is just the loop's variable."""

    def _add_homes(self) -> None:
        """Make room for the variables that carry one array after another. See `tracer.exact.carried`."""
        nest, values, ends = self.nest, self.inputs.values, self.estimate.shapes
        alike: dict[Any, list[str]] = {}
        for name in self.changed:
            if type(first := values.get(name)) is np.ndarray:
                is_left = any(name in nest.program.blocks[it].live for it in nest.exits if it != nest.header)
                fits = ends.get(name) == first.shape and not (is_left and first.ndim > 1 and self.estimate.reorders)
                alike.setdefault((first.shape, first.dtype), []).append(name)
            else:
                fits = type(first) in {*NUMBERS, NoneType} and name not in ends
            if not fits:
                raise Unsupported(f"the loop leaves an array or an object in {name}")
        for layout, names in alike.items():
            homes = *[values[name] for name in names], *[np.empty(*layout) for _ in names]
            values |= {f"$homes {name}": homes for name in names}

    def run(self) -> list[Any]:
        engine, nest, estimate = self.engine, self.nest, self.estimate
        reason = self._carried()
        is_short = not engine.on_gpu and estimate.native < _WORTH_A_GRID * Engine.smallest
        if reason is None and (is_short or not (self._pays(self._speedup()) or self.gainful_teams())):
            reason = "it is too short to share out"
        if reason is None:
            shared, written = self._prove(None)
            if shared is not None:
                reason = f"iterations may share an element of {self.inputs.name_of(shared)}"
        inner = self._shared_loop() if reason is None and engine.on_gpu else None
        if (left := self._by_columns(reason, inner)) is not None:
            return left
        if reason is None and inner is None and (left := self._by_teams(written)) is not None:
            return left
        if self.has_large_steps:
            if not (self.beats_following() and self._pays(1)):
                raise Unsupported(_WHOLE_ARRAYS)
            return self._in_order(reason or "its steps are too small for kernels")
        if reason is None and inner is None and engine.on_gpu and self._starves_gpu():
            reason = "its iterations are too few for a GPU"
        if reason is None:
            try:
                return self._as_grid(written, inner)
            except OrderMatters as error:
                reason = error.reason
                nest.refusals |= {(*self.inputs.kinds, "order"): reason} if error.lasting else {}
        least = _WORTH_A_LAUNCH[engine.on_gpu] * Engine.smallest
        large = {header for header, (_, time) in estimate.loops.items() if time >= least}
        within = sum(estimate.loops[inner.header][1] for inner in self._inner_loops(large))
        if within and 2 * within * estimate.count >= estimate.native:
            raise Unsupported(f"{reason}, and the loops within it are kernels")
        if not self._pays(1):
            raise Unsupported("NumPy's own routines do most of the loop's work")
        return self._in_order(reason)

    def beats_following(self) -> bool:
        """Say whether one core does a loop's large steps in less time than Python takes to hand them to a GPU."""
        nest, elements, arrays = self.nest, self.estimate.elements, self.inputs.arrays.values()
        is_followed = nest.is_while or ignores_item(nest.program, nest.header)  # The latter is replayed.
        if is_followed or not (self.engine.mirrored and self.engine.weighs_copies) or max(elements) > AMPLE.capacity:
            return False
        return self.estimate.native < _STEP_NANOSECONDS * self._large_steps and not any(
            map(self.engine.is_away, arrays)
        )

    @property
    def _large_steps(self) -> float:
        return sum(count / size for size, count in self.estimate.elements.items() if size >= Engine.smallest)

    def gainful_teams(self) -> list[int]:
        """Return how many of a GPU's threads might take each iteration, best first. Several share its reductions.

        The other way is to follow large steps, or else a thread for each iteration.
        """
        estimate = self.estimate
        if not self.engine.on_gpu or self.nest.is_while or self.appended or not estimate.array_steps:
            return []

        # The expression for a longer slice is computed by the one thread that writes it.
        repeated = estimate.repeated if math.prod(estimate.columns) <= SHORT_AXIS else estimate.native

        def time(team: int) -> float:
            thread = repeated + (estimate.native - repeated) / team
            return _GPU_THREADS_PER_CORE * thread / max(min(self.count, _GPU_THREADS / team), 1)

        if not self.has_large_steps:
            return [_GPU_BLOCK] if 2 * time(_GPU_BLOCK) < min(time(1), estimate.native) else []
        following = _STEP_NANOSECONDS * self._large_steps if self._large_steps >= _MIN_STEPS_FOLLOWED else 0
        return sorted((team for team in (1, _GPU_BLOCK) if time(team) < following), key=time)

    def _by_teams(self, written: list[Any]) -> list[Any] | None:
        """Run independent iterations that are mostly reductions, if a thread needs to keep none of their arrays."""
        for team in self.gainful_teams():
            if (key := (*self.inputs.kinds, "team", team)) not in self.nest.refusals:
                try:
                    left = self._on_device(_BY_TERMS if team > 1 else _ON_GPU, written, None, self.count, (team,))
                except (CompileError, OrderMatters) as error:
                    self.nest.refusals[key] = str(error)
                    continue
                how = ", with a block for the reductions of each" * (team > 1)
                self.engine.report.note(f"{self.engine.report.place}: the iterations are a grid{how}")
                return left
        return None

    def _starves_gpu(self) -> bool:
        """Say whether one core, after any copies, is done before a GPU with a thread for each iteration."""
        away = sum(array.nbytes for array in self.inputs.arrays.values() if self.engine.is_away(array))
        excess = self.estimate.native * (WARP / self.count - 1) - _COPY_NANOSECONDS * away
        return excess > _STEP_NANOSECONDS * self.count

    def _speedup(self) -> float:
        """Return how much faster a grid is than one native loop."""
        if not self.engine.on_gpu:
            return max(min(self.engine.device.multiprocessors, self.count) / 1.5, 1)
        trips = max((trips for trips, _ in self.estimate.loops.values()), default=1)
        lanes = max([min(trips, _MAX_LANES), *self.estimate.columns[-1:]])
        return self.count * lanes / _GPU_THREADS_PER_CORE if self.estimate.array_steps else math.inf

    def gainful_lanes(self, workers: int, rivals: int = 1) -> list[Shape]:
        """Return the shapes of lanes that are worth a try, best first. They share more axes until the GPU is full."""
        most, found = self.estimate.most_columns, list[Shape]()
        for rank in range(1, min(len(most), _MAX_SHARED_AXES) + 1) if self.engine.on_gpu else ():
            lanes = tuple(most[-rank:]) if rank > 1 else (ceil_divide(most[-1], WARP) * WARP,)
            if lanes[0] > 1 and self._gains_by_columns(lanes, workers, rivals):
                found.insert(0, lanes)
                if workers * math.prod(lanes) >= _GPU_THREADS:
                    break
        return found

    def _gains_by_columns(self, shape: Shape, workers: int, rivals: int) -> bool:
        """Say whether lanes of a shape should each take a column, if so many workers share the iterations.

        The other way is to follow large steps, or one native loop, or a grid with `rivals` threads.
        """
        estimate, lanes, columns = self.estimate, math.prod(shape), math.prod(self.estimate.columns[-len(shape) :])
        if columns < WARP // 2 or lanes > 4 * max(columns, WARP):
            return False
        serial = _GPU_THREADS_PER_CORE * estimate.native
        lane = _GPU_THREADS_PER_CORE * estimate.unshared + serial / columns
        time = (lane + _STORE_NANOSECONDS * estimate.stores) / max(min(workers, _GPU_THREADS / lanes), 1)
        if self.has_large_steps:
            return time < _STEP_NANOSECONDS * estimate.stores
        return 2 * time < serial / min(rivals, _GPU_THREADS) if workers > 1 else time < estimate.native

    def _by_columns(self, reason: str | None, inner: Nest | None) -> list[Any] | None:
        """Give each column a lane, if that pays and is proved right. With a `reason`, lanes keep the loop's order."""
        nest, estimate = self.nest, self.estimate
        rivals = self.count * (min(estimate.loops[inner.header][0], _MAX_LANES) if inner else 1)
        workers = self.count if reason is None else 1
        if nest.is_while or self.appended or (self.reductions and reason is None):
            return None
        for lanes in self.gainful_lanes(workers, rivals):
            key = *self.inputs.kinds, COLUMNS, len(lanes)
            try:
                if key in nest.refusals or (found := self._prove(COLUMNS, lanes))[0] is not None:
                    continue
                left = self._on_device(_BY_COLUMNS, found[1], COLUMNS, workers, lanes, is_ordered=reason is not None)
            except (CompileError, OrderMatters) as error:
                nest.refusals[key] = str(error)
                continue
            how = "the iterations are a grid, with" if reason is None else "the iterations keep their order, with"
            self.engine.report.note(f"{self.engine.report.place}: {how} a thread for each column")
            return left
        return None

    def _pays(self, speedup: float) -> bool:
        return self.estimate.python >= 1.25 * (self.estimate.native / speedup + self.saving)

    def _carried(self) -> str | None:
        """Find the reductions, or say why the variables or the control flow impose an order."""
        nest, header = self.nest, self.nest.program.blocks[self.nest.header].instructions[-1]
        if nest.is_while or nest.ends_early:
            return "it is a `while` loop" if nest.is_while else "it can end early"
        for name in self.changed:
            if [step for step in nest.steps if name in step.targets] == [header] and self.item[0] in (
                "count",
                "stride",
            ):
                self.counter = name
            elif type(self.inputs.values.get(name)) in NUMBERS and (
                found := find_reduction(nest, name, self.namespace)
            ):
                self.reductions[name] = found
            else:
                self.reductions.clear()
                return f"{name} is carried from one iteration to the next"
        if self.estimate.written and self.count > 1 and ignores_item(nest.program, nest.header):
            return "every iteration writes the same elements"
        return nest.refusals.get((*self.inputs.kinds, "order"))

    def _function(self, shared: Nest | str | None) -> FunctionType:
        nest = self.nest
        left = (*self.changed, "$exit") if len(nest.exits) > 1 else tuple(self.changed)
        reductions = {} if shared is COLUMNS else self.reductions
        key = self.item, tuple(self.inputs.values), left, tuple(reductions.items()), getattr(shared, "header", shared)
        if key not in nest.outlines:
            nest.outlines[key] = outline(nest, self.item, key[1], left, reductions, shared)
        function: FunctionType = nest.outlines[key]
        return function

    def _starts(self, shared: Nest | str | None) -> dict[str, Any]:
        """Return the first values of a grid's totals. Lanes that take columns each find the whole of one."""
        reductions = {} if shared is COLUMNS else self.reductions
        return {name: outputs.start(self.inputs.first[name], it.way) for name, it in reductions.items()}

    def _prove(self, shared: Nest | str | None, lanes: Shape = (1,)) -> tuple[str | None, list[Any]]:
        """Return the name of an argument that threads may share, or None, and the arrays that they write."""
        from bytewarp.acceleration.loops.proofs import prove  # It loads the whole compiler.

        values = tuple((self.inputs.values | self._starts(shared)).values())
        proof, written = prove(self.nest.proofs, self._function(shared), values, self.count, lanes, shared is COLUMNS)
        is_promised = shared is None and self.nest.maker(self.namespace) is prange
        return None if is_promised else proof.conflict(self.estimate.native), written

    def _inner_loops(self, headers: Iterable[int]) -> Iterator[Nest]:
        """Yield those of some loops that go over the whole of a range."""
        for inner in filter(None, map(self.nest.inner.get, headers)):
            if (
                not inner.is_while
                and not inner.ends_early
                and id(inner.maker(self.namespace)) in (id(range), id(prange))
            ):
                yield inner

    def _shared_loop(self) -> Nest | None:
        """Return the innermost loop that lanes can share, while each of them repeats all that lies outside it."""
        updates = {key for reduction in self.reductions.values() for key, _ in reduction.updates}
        for inner in self._inner_loops(self.estimate.loops):
            key, refusals = (*self.inputs.kinds, inner.header), self.nest.refusals
            if (
                self.reductions.keys() >= {*inner.outputs}
                and updates <= {*map(id, inner.steps)}
                and key not in refusals
            ):
                try:
                    if self._prove(inner, (_MAX_LANES,))[0] is None:
                        return inner
                except CompileError as error:
                    refusals[key] = error.cause
        return None

    def _launch(
        self, kernel: bw.Kernel, function: FunctionType, values: Any, written: Any, numbers: tuple[int, Shape, int],
        finish: Callable[[str, Left], Any],
    ) -> list[Any]:  # fmt: skip
        nest, threads = self.nest, numbers[0] * math.prod(numbers[1])
        device = self.engine.device if (on_gpu := kernel is not _ON_CPU) else runtime.cpu_device
        rows, block = len(self.changed) + (len(nest.exits) > 1), _GPU_BLOCK if on_gpu else 1
        reals = runtime.empty((rows, threads if rows else 0), np.complex128, device=device)
        integers = runtime.empty((rows, 3, threads if rows else 0), np.int64, device=device)
        shape = ceil_divide(threads, block), block
        arguments = function, values, reals, integers, self.count, *numbers
        compiles, prepared = kernel.cache_info().compiles, None
        if written is None:  # Only compiling tells.
            (prepared,) = kernel._candidates((parse_subscript, shape), *arguments)
            written = [prepared.given[name] for name in prepared.written if name.startswith("values")]
            for array in written:
                self.engine.target(array)
                self.engine.expose(array, written=True)
            written = [array for array in written if not self.inputs.is_slots(array)]
        saved = [array.copy() for array in written]
        try:
            self.engine.report.launch(kernel, shape, arguments, prepared)
            self.engine.report.effect()
            device.synchronize()
            left, way = dict(self.inputs.first), 0
            if rows:
                whole, real = integers.to_host(), reals.to_host()
                left |= {name: finish(name, Left(real[n], *whole[n])) for n, name in enumerate(self.changed)}
                before, way = divmod(int(whole[-1, 1, 0]) if rows > len(self.changed) else 0, len(nest.exits))
                self.count = before + 1 if way else self.count
            return [nest.exits[way], *[left[name] for name in nest.outputs]]
        except (KernelError, OverflowError, OrderMatters) as error:
            self.engine.report.effect()
            for array, before in zip(written, saved, strict=True):
                array[...] = before
            if isinstance(error, OrderMatters):
                raise
            if TOO_WIDE in str(error):
                raise OrderMatters(TOO_WIDE, True) from None
            if "must be kept" in str(error):
                reason = "a temporary array is too large for one thread"
                raise (OrderMatters(reason, True) if on_gpu else Unsupported(reason)) from None
            raise Unsupported("Python would raise an exception here, or use an integer that a kernel cannot") from None
        finally:
            nest.compiles += kernel.cache_info().compiles - compiles

    def _in_order(self, reason: str) -> list[Any]:
        values = self.inputs.values
        for array in self.inputs.arrays.values():
            self.engine.load(array)  # It refuses arrays that share memory in a way that their addresses hide.
            self.engine.expose(array)

        def finish(name: str, left: Left) -> Any:
            homes = values.get(f"$homes {name}")
            return homes[left.seen[0]] if homes else left.last(self.inputs.first[name])

        left = self._launch(_ON_CPU, self._function(None), tuple(values.values()), None, (1, (1,), self.count), finish)
        self.engine.report.note(f"CPU: one native loop, as {reason}")
        return left

    def _as_grid(self, written: list[Any], inner: Nest | None) -> list[Any]:
        engine, count = self.engine, self.count
        workers, lanes, share = count, 1, 0
        if inner is not None:
            lanes = 1 << (self.estimate.loops[inner.header][0] - 1).bit_length()
            lanes = min(lanes, WARP if self.reductions else _MAX_LANES)
        elif not engine.on_gpu:  # Each worker has its own room for temporaries.
            workers = _WORKERS_PER_CORE * engine.device.multiprocessors if self.estimate.array_steps else _CPU_WORKERS
            share = ceil_divide(count, workers)
            workers = ceil_divide(count, share)
        left = self._on_device(_ON_GPU if engine.on_gpu else _ON_CPU, written, inner, workers, (lanes,), share)
        engine.report.note(f"{engine.report.place}: the iterations are a grid")
        return left

    def _on_device(
        self, kernel: bw.Kernel, written: list[Any], shared: Nest | str | None, workers: int, lanes: Shape,
        share: int = 0, is_ordered: bool = False,
    ) -> list[Any]:  # fmt: skip
        engine, count, parts = self.engine, self.count, self.inputs.values
        if engine.on_gpu:
            workers = min(workers, max((_MAX_REDUCTION_THREADS if self.changed else 1 << 30) // math.prod(lanes), 1))
        targets = [engine.target(array) for array in written]
        loads = {key: engine.load(array) for key, array in self.inputs.arrays.items()}
        for target in targets:
            assert target.buffer is not None
            engine.protect(target.buffer)
        values = self.inputs.placed(lambda array: engine.view(loads[id(array)]), self._starts(shared))

        def finish(name: str, left: Left) -> Any:
            if is_ordered:
                return left.last(self.inputs.first[name])
            if name == self.counter:
                return parts["$part0"] + (count - 1) * parts["$step0"]
            if kernel is _BY_TERMS:  # A block's threads have found the same.
                left = Left(*[field[:: lanes[0]] for field in left])
            return left.combined(name, self.inputs.first[name], self.reductions[name].way)

        views = [engine.view(it) for it, array in zip(targets, written, strict=True) if not self.inputs.is_slots(array)]
        left = self._launch(kernel, self._function(shared), values, views, (workers, lanes, share), finish)
        for target in targets:
            engine.wrote(target)
        return left
