"""Decides when expressions are computed, and launches their kernels.

An expression reads its arrays as they were when it was built, so whatever still needs one is computed before any of
those arrays is written. The rest wait until something needs their elements, and most die first.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bytewarp import runtime
from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array, Shape, address_of, range_of, region_of, root_of
from bytewarp.acceleration.arrays.fusion import Assignment, Linearizer, kernel_of
from bytewarp.acceleration.arrays.memory import BufferTable
from bytewarp.acceleration.arrays.nodes import COPY, DTYPES, LATE, LOAD, POSITION, TOTAL, Buffer, Node, Unsupported
from bytewarp.acceleration.arrays.orders import Order
from bytewarp.acceleration.report import CallReport
from bytewarp.core.replay import abort_recording, is_set
from bytewarp.kernels.algorithms import strided
from bytewarp.kernels.algorithms.lines import Options
from bytewarp.kernels.arrays import ceil_divide
from bytewarp.runtime import Device
from bytewarp.runtime.devices.driver import OUT_OF_MEMORY, DriverError
from bytewarp.runtime.memory import layout

_MAX_NODES = 96
_MAX_OUTPUTS = 8
_MAX_REMEMBERED = 12
_MIN_VIEWED, _MAX_VIEWED_WEIGHT = 16, 64
"""The size, over `smallest`, from which views of an expression repeat it, and its greatest weight."""
_MAX_SINGLE_READS = 32
_OVERLAP_EFFORT = 1000
_PASSES_PER_COPY = 4
"""How often a threaded BLAS can read an array in the time that it takes to cross the bus."""
_overlaps_itself = functools.lru_cache(maxsize=1024)(layout.overlaps_itself)


class _Fold(NamedTuple):
    """A reduction of `value` along some axes. Its kernel's assignments are of the TOTAL of each piece."""

    value: Node
    axes: Shape
    combine: Any
    team: Any
    piece: int


class Engine(BufferTable):
    """The array work of one call."""

    smallest = 1 << 15
    """An operation on fewer elements stays on the host, unless its arrays have left it."""
    simulates_gpu = False
    """Whether the CPU target copies arrays and shapes kernels as a GPU does, which tests those paths."""

    def __init__(self, device: Device, report: CallReport, mirrored: bool = False, options: Options = ()) -> None:
        self.on_gpu = device.target != "cpu" or self.simulates_gpu
        super().__init__(device, mirrored or self.on_gpu, report)
        self.options = options
        self.array_facts: dict[Any, Any] = {}
        """A cache of checks on recent masks and index arrays, such as whether they are in bounds."""
        self.element_accesses = 0
        """The accesses to single elements since the last large kernel. Many in a row are better done on the host."""
        self.weighs_copies = False
        """Whether a step may stay on the host because its arrays are there."""
        self._host_passes: dict[int, float] = {}
        self._deferred: Assignment | None = None

    # Building expressions.

    def load(self, array: Array) -> Node:
        """Return a LOAD of an array, computing its elements if they are pending."""
        return self._load(array, self._buffer(array))

    def node(self, array: Array, shape: Shape | None = None) -> Node:
        """Return the expression for an array's elements, for use in a result of this shape."""
        base = array.base
        buffer = self.buffers.get(id(array if base is None else base)) if self._deferred is None else None
        if buffer is None:
            buffer = self._buffer(array)
        pending = buffer.pending
        if pending is not None and (shape == array.shape or shape is None or pending.weight <= 2):  # Or it repeats.
            if array is buffer.root:
                return pending
            if array.size >= _MIN_VIEWED * self.smallest and (view := _viewed(buffer, array)) is not None:
                return view
        return self._load(array, buffer)

    def _load(self, array: Array, buffer: Buffer) -> Node:
        if buffer.pending is not None:
            self.compute([buffer])
        node = nodes.load(array, buffer)
        if node.dtype not in DTYPES:
            raise Unsupported(f"kernels do not take arrays of {array.dtype}")
        if math.gcd(node.address - buffer.low, 0 if self.mirrored else buffer.low, *node.strides) % array.itemsize:
            raise Unsupported("an array is not aligned")
        return node

    def _buffer(self, array: Array) -> Buffer:
        if self._deferred is not None:
            self.commit()
        base = array.base
        buffer = self.buffers.get(id(array if base is None else base)) or self.find(array)
        if buffer is not None:
            return buffer
        if self.aliases(array):
            self.sync_to_host()
            raise Unsupported("two arrays share memory, and neither is a view of the other")
        return self.register(root_of(array))

    def result(self, node: Node, order: Order = None) -> Array:
        """Return a new array whose elements are an expression."""
        buffer = self.new(node.shape, node.dtype, order)
        root = buffer.root
        self._await(buffer, node)
        return root

    def _await(self, buffer: Buffer, node: Node) -> None:
        if node.buffer is not None or node.shape != buffer.root.shape:
            node = nodes.filled(node, buffer.root.shape)
        buffer.pending, buffer.named, node.buffer = node, self.report.site.named, buffer
        self.waiting[buffer] = None
        self.report.deferred()
        if node.bulk > 2 * _MAX_NODES:
            node.bulk = len(nodes.parts([node]))
            if node.bulk > _MAX_NODES:
                self.compute([buffer])

    def target(self, array: Array) -> Node:
        """Return the LOAD through which an array may be written."""
        if not array.flags.writeable or _overlaps_itself(array.shape, array.strides, array.itemsize):
            raise Unsupported("the target is read-only, or holds one element twice")
        return self.load(array)

    def assign(self, array: Array, value: Node) -> None:
        """Do `array[...] = value`, whose dtype is the array's and whose shape broadcasts to it."""
        buffer = self._buffer(array)
        if buffer.pending is not None and array is buffer.root:
            named = buffer.named
            self.forget_expression(buffer)
            self._await(buffer, value)
            buffer.named = named
        else:
            self.defer(self.target(array), value)

    def defer(self, target: Node, value: Node) -> None:
        """Store at the next step. By then the statement's temporaries have died, and need not be saved first."""
        self._deferred = target, value
        self.report.deferred()

    def remember(self, array: Array, fact: Any, find: Callable[[], Any]) -> Any:
        """Return `find()`, or what it gave lately for an array that had the same elements, or the same expression."""
        facts, key = self.array_facts, (fact, nodes.fingerprint(self.node(array)))
        if key not in facts:
            self.report.effect()
            found = find()
            facts[key] = facts[fact, nodes.fingerprint(self.node(array))] = found  # It may have been computed since.
            while len(facts) > _MAX_REMEMBERED:
                del facts[next(iter(facts))]
        return facts[key]

    # Computing.

    def commit(self) -> None:
        if self._deferred is None:
            return
        (target, value), self._deferred = self._deferred, None
        assert target.buffer is not None
        self.protect(target.buffer)
        clashes = [node for node in _reads([value, *target.arguments], target.buffer) if _clashes(node, target)]
        if clashes and any(node.arguments or 4 * node.size > target.size for node in clashes):
            wholes = (value, *target.arguments)
            clashes = [node for node in wholes if len(wholes) == 1 or not set(clashes).isdisjoint(nodes.parts([node]))]
        for node in clashes:
            self._save(node)
        self.launch([(target, value)], target.shape)

    def _save(self, node: Node) -> None:
        """Put a node's elements in a temporary array, which it then reads."""
        buffer = self.new(node.shape, node.dtype)
        self.launch([(nodes.load(buffer.root, buffer), node)], node.shape)
        node.become_load(buffer)

    def protect(self, buffer: Buffer) -> None:
        """Compute whatever reads a buffer that is about to be written."""
        if self.waiting:
            self.compute([other for other in self.living() if _reads([_pending(other)], buffer)])

    def compute(self, buffers: Iterable[Buffer]) -> None:
        """Compute pending buffers. Those of one shape share kernels."""
        groups: dict[Shape, list[Buffer]] = {}
        for buffer in buffers:
            groups.setdefault(buffer.root.shape, []).append(buffer)
        for shape, group in groups.items():
            for start in range(0, len(group), _MAX_OUTPUTS):
                if some := [each for each in group[start : start + _MAX_OUTPUTS] if each.pending is not None]:
                    self.launch([], shape, some)

    def flush(self) -> None:
        """Compute all that is pending and alive."""
        self.commit()
        if self.waiting:
            self.compute(self.living())

    def launch(
        self, assignments: list[Assignment], shape: Shape, buffers: Sequence[Buffer] = (), fold: _Fold | None = None
    ) -> None:
        """Run one kernel over a shape. It also fills `buffers`, and what would have to repeat a costly part of it."""
        filled = list(buffers)
        if len(self.waiting) > len(filled):
            values = [fold.value] if fold else [value for _, value in assignments]
            filled += self._worth_keeping(values + list(map(_pending, filled)), shape, filled)
        fills = [(nodes.load(buffer.root, buffer), _pending(buffer)) for buffer in filled]
        try:
            self._run(fills, assignments, shape, fold)
        except DriverError as error:
            if error.status != OUT_OF_MEMORY or any(buffer.external for buffer in self.buffers.values()):
                raise
            self._fall_back_to_cpu()
            self._run(fills, assignments, shape, fold)
        for target, _ in fills + assignments:
            self.wrote(target)
        if shape:
            self.element_accesses = 0
        for buffer in filled:
            _pending(buffer).become_load(buffer)
            buffer.pending = None
            del self.waiting[buffer]

    @property
    def _least_kept(self) -> int:
        """The weight from which storing an expression is cheaper than repeating it."""
        return 48 if self.on_gpu else 16

    def will_keep(self, array: Array) -> bool:
        """Say whether a pending array will be stored, even if it is fused into its first use."""
        buffer = self.find(array)
        return bool(buffer and buffer.named and buffer.pending and buffer.pending.weight >= self._least_kept)

    def is_temporary(self, array: Array) -> bool:
        """Say whether an array is a pending expression that no variable holds."""
        buffer = self.buffers.get(id(array))
        return buffer is not None and buffer.pending is not None and not buffer.named

    def _worth_keeping(self, values: list[Node], shape: Shape, chosen: list[Buffer]) -> list[Buffer]:
        least = self._least_kept
        if max(value.weight for value in values) < least:
            return []
        costly = [node for node in nodes.parts(values) if node.weight >= least and node.shape == shape]
        held = [
            it.buffer for it in costly if it.buffer is not None and it.buffer.pending is not None and it.buffer.named
        ]
        kept = [each for each in held if each not in chosen and not each.is_dead() and _pending(each).weight >= least]
        stored, shared = set(map(_pending, chosen + kept)), set(costly)
        computed = shared | stored
        others = [it for it in self.waiting if it.root.shape == shape and _pending(it) not in computed]
        repeating = [it for it in others if not it.is_dead() and _repeats(_pending(it), shared, stored, least)]
        return kept + repeating[: max(_MAX_OUTPUTS - len(stored), 0)]

    def _run(self, fills: list[Assignment], assignments: list[Assignment], shape: Shape, fold: _Fold | None) -> None:
        listed, stores = Linearizer(self), fills + assignments
        weight = sum([value.weight for _, value in stores])
        work: tuple[Any, ...]
        if fold is None:
            listed.store(stores)
            last, layouts = stores[-1][0], listed.layouts
            leader = layouts[last.shape, last.strides, last.dtype.itemsize]
            plan, work = strided.plan_map(shape, tuple(layouts), leader, self.on_gpu), (listed.take(), None, ())
        else:
            state = listed.value(fold.value)
            listed.store(fills)
            steps, inputs = (*listed.take(), (COPY, state)), len(listed.layouts)
            listed.store(assignments)
            total = None if fold.value.dtype.names else fold.value.dtype
            plan = strided.plan_fold(shape, fold.axes, tuple(listed.layouts), inputs, *fold[3:], total, self.on_gpu)
            work, weight = (steps, fold.combine, listed.take()), weight + fold.value.weight
        kernel = kernel_of(len(listed.arguments), plan.pattern, *work, self.options)
        self.report.launch(kernel, plan.shape, (*listed.arguments, *plan.numbers))
        self.report.weigh(math.prod(shape), listed.itemsize, weight)

    def _fall_back_to_cpu(self) -> None:
        """Go on with kernels on the CPU, once the GPU is out of memory."""
        self.report.effect()
        abort_recording("the GPU ran out of memory")
        self.report.note("the GPU ran out of memory, so later kernels run on the CPU")
        for buffer in self.buffers.values():
            self.report.fetched += buffer.fetch()
            buffer.storage, buffer.flats = None, {}
        self.device, self.mirrored, self.on_gpu = runtime.cpu_device, False, False

    def reduce(self, value: Node, axes: Shape, out: Array, combine: Any, ordered: bool = False) -> None:
        """Fold some axes into `out`, a new array that lacks them or has them with extent 1.

        A value with a record dtype is a tuple, of which `out` gets the last item.
        """
        shape, dtype = value.shape, value.dtype
        kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))
        reads = [node for node in nodes.parts([value]) if node.function is LOAD and len(node.shape) <= len(shape)]
        largest = max(
            [(node.shape, node.strides, 1) for node in reads] or [((), (), 1)], key=lambda it: math.prod(it[0])
        )
        team, piece = strided.plan_team(self.device, self.on_gpu, shape, axes, largest, ordered)
        total, pieces = Node(TOTAL, (), dtype, (), 0), ceil_divide(math.prod(shape) // math.prod(kept), piece)
        fields = [nodes.item(total, dtype[n], n) for n in range(len(dtype.names))] if dtype.names else [total]
        if pieces == 1:
            stores = [(self.load(out.reshape(1, *kept)), fields[-1])]
        else:
            stores = [(self.load(self.new((pieces, *kept), field.dtype).root), field) for field in fields]
        self.launch(stores, shape, (), _Fold(value, axes, combine, team, piece))
        if pieces > 1:
            partial = [target for target, _ in stores]
            self.reduce(nodes.apply(_tuple, dtype, *partial) if dtype.names else partial[0], (0,), out, combine)

    # The host's needs.

    def is_away(self, array: Array) -> bool:
        """Say whether an array's elements are not on the host."""
        buffer = self.find(array)
        if buffer is None:
            return False
        deferred = self._deferred is not None and self._deferred[0].buffer is buffer
        return deferred or buffer.pending is not None or bool(buffer.written)

    def _is_late(self, array: Array) -> bool:
        """Say whether the host would have to wait for a kernel or a copy to get a small array."""
        return self.is_away(array) if self.mirrored else getattr(self.find(array), "pending", None) is not None

    def leaves_to_numpy(self, size: int, operands: Iterable[Any], target: Array | None = None) -> bool:
        """Say whether an operation is better left to NumPy, and if so make its arrays ready for that."""
        if size >= self.smallest and size:
            return False
        arrays = [operand for operand in operands if type(operand) is np.ndarray]
        if size and self.buffers:
            if any(array.size >= self.smallest or self._is_late(array) for array in arrays):
                return False
            buffer = self.find(target) if self.mirrored and target is not None else None
            if buffer is not None and (buffer.sent[0] < buffer.sent[1] or self._deferred is not None):
                return False
        elif size and any(array.size >= self.smallest for array in arrays):
            return False
        for array in arrays:
            self.expose(array)
        if target is not None:
            self.expose(target, written=True)
        self.report.small()
        return True

    def is_cheaper_on_host(self, passes: float, *operands: Array) -> bool:
        """Say whether a step that reads its largest operand `passes` times is not worth sending that operand.

        The passes over one array add up, so an array that is used again and again does move.
        """
        array = max(operands, key=lambda operand: operand.nbytes)
        buffer, (low, high) = self.find(array), range_of(array)
        if not self.weighs_copies or self.is_away(array):
            return False
        if buffer is not None and buffer.storage is not None and buffer.sent[0] <= low and high <= buffer.sent[1]:
            return False
        root = root_of(array)
        total = self._host_passes[id(root)] = self._host_passes.get(id(root), 0) + passes * array.nbytes
        return total <= _PASSES_PER_COPY * max(root.nbytes, array.nbytes) and passes <= _PASSES_PER_COPY

    def expose(self, array: Array, written: bool = False) -> None:
        """Make an array ready for code on the host to read, or also to write."""
        self.report.effect()
        if not self.buffers:
            return
        self.commit()
        buffer = self.find(array)
        if buffer is None:
            if self.aliases(array):
                self.sync_to_host()
            return
        if buffer.pending is not None:
            self.compute([buffer])
        if written:
            self.protect(buffer)
        if buffer.written:
            self.report.waits += 1
            self.report.fetched += buffer.fetch()
        if written:
            if buffer.storage is None and not buffer.touched:
                self.charge(buffer)
            buffer.version += 1
            buffer.touched = True
            buffer.sent = buffer.low, buffer.low

    def is_set(self, flag: Array) -> bool:
        """Read a flag that a kernel sets only for unusual data. A replay of the call checks that it is clear again."""
        view = self.view(self.load(flag))
        self.report.effect()
        self.report.waits += self.mirrored
        self.report.fetched += self.mirrored
        return is_set(view)

    def expose_element(self, element: Array) -> None:
        """Make one element, given as a view with no axes, ready to be read."""
        self.report.effect()
        self.commit()
        buffer = self.find(element)
        if buffer is not None and buffer.pending is not None:
            self.compute([buffer])
        if buffer is None or not buffer.written or buffer.reads > _MAX_SINGLE_READS or element.dtype not in DTYPES:
            self.expose(element)
        elif buffer.sent[0] <= address_of(element) < buffer.sent[1]:
            buffer.reads += 1
            self.report.waits += 1
            self.report.fetched += buffer.fetch_region(region_of(element))

    def sync_to_host(self) -> None:
        """Make every array ready for code that may read or write any of them."""
        self.array_facts.clear()
        self.flush()
        self.report.effect()
        self.spare_roots()
        for buffer in list(self.buffers.values()):
            if not buffer.is_dead():
                buffer.escape()
                self.report.fetched += buffer.fetch()
                buffer.sent = buffer.low, buffer.low
        self.forget()


def _pending(buffer: Buffer) -> Node:
    assert buffer.pending is not None
    return buffer.pending


def _repeats(node: Node, shared: set[Node], stored: set[Node], least: int) -> bool:
    """Say whether an expression has one of the `shared` parts, other than within one that is about to be `stored`."""
    found = [node]
    for part in found:
        found += [it for it in part.arguments if it.weight >= least and it not in stored and it not in found]
    return not shared.isdisjoint(found)


def _viewed(buffer: Buffer, view: Array) -> Node | None:
    """Return a view of a pending array as an expression, if that only repeats some additions or the like.

    A mere copy is left to be made, since its source is about to change.
    """
    node, root = _pending(buffer), buffer.root
    if not 1 < node.weight <= min(node.bulk, _MAX_VIEWED_WEIGHT) or view.dtype != root.dtype:
        return None
    if any(it.function in (POSITION, LATE) or (it.function is LOAD and it.arguments) for it in nodes.parts([node])):
        return None
    place = layout.locate(address_of(view) - buffer.low, (view.shape, view.strides), (root.shape, root.strides))
    return place and nodes.viewed(node, view.shape, *place, {})


def _tuple(*items: Any) -> Any:
    return items


def _clashes(node: Node, target: Node) -> bool:
    """Say whether a thread may read, through a LOAD of the target's buffer, an element that another thread writes."""
    first, second = node.array, target.array
    same = node.address == target.address and node.strides == target.strides and node.shape == target.shape
    if same and first.itemsize == second.itemsize and node.arguments == target.arguments:
        return False
    layouts = (first.shape, first.strides, first.itemsize), (second.shape, second.strides, second.itemsize)
    return layout.may_overlap(node.address - target.address, *layouts, _OVERLAP_EFFORT)


def _reads(values: Iterable[Node], buffer: Buffer) -> list[Node]:
    return [node for node in nodes.parts(values) if node.buffer is buffer and node.function is LOAD]
