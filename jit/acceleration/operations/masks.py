"""Boolean masks. What one selects is counted at once, but listed only if the elements must lie side by side.

They need not in `a[m] = f(b[m])` or `b[m].sum()`, which become expressions over the whole arrays.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, INDEX, LATE, LOAD, POSITION, Node
from bytewarp.acceleration.operations.launching import queue_for, run_algorithm
from bytewarp.acceleration.operations.registry import do
from bytewarp.kernels.algorithms.selection import Selection
from bytewarp.kernels.arrays import merge_axes

_SPARSE = 24
_OPERATIONS = 6
"""Following a mask and its uses takes the host as long as this many further operations."""
_COUNTING_OPERATIONS = 10
"""The same, for the launches that count it on a GPU."""
_SELECTION_WEIGHT, _RUN_WEIGHT = 3, 50
"""NumPy's work with each element of a mask, and with each run of equal ones, whose end it fails to predict."""
_LISTING_WEIGHT = 48
"""The work of listing, gathering and scattering one element, in additions on whole arrays."""
_LAUNCH_WEIGHT = 2000
"""What a GPU does, for each of `smallest` elements, while the host makes the launch that lists them."""


class Mask:
    """One state of a mask's elements."""

    def __init__(self, engine: Engine, array: Array) -> None:
        self._engine, self.array, self._load = engine, array, engine.load(array)
        self._state = nodes.fingerprint(self._load)
        self._places: Array | None = None
        self._selection: Selection | None = None
        self.weight: float = _SELECTION_WEIGHT
        engine.report.operations += _OPERATIONS
        if not engine.on_gpu or engine.leaves_to_numpy(array.size, [array]):
            engine.expose(array)
            self.count, sample = int(np.count_nonzero(array)), array.flat[array.size // 2 : array.size // 2 + 512]
            self.weight += _RUN_WEIGHT * int(np.count_nonzero(sample[1:] != sample[:-1])) / 512
        else:
            engine.report.effect()
            self._flat: Array = do(engine, np.ravel, array)  # The selection reads it again.
            view = engine.view(engine.load(self._flat))
            self._selection = Selection(queue_for(view, engine.options), operator.getitem, view)
            self.count = self._selection.count
            engine.report.operations += _COUNTING_OPERATIONS
            engine.report.waits += 1

    @classmethod
    def of(cls, engine: Engine, array: Array) -> Mask:
        """Return a mask's state. In `a[a > 0] = f(a[a > 0])` both have one, and only the first is computed."""
        mask: Mask = engine.remember(array, cls, lambda: cls(engine, array))
        return mask if mask._state == nodes.fingerprint(mask._load) else cls(engine, array)

    def places(self) -> Array:
        """Return where the true elements lie, in C's order."""
        engine, selection = self._engine, self._selection
        if self._places is None and self.count and selection is not None and engine.on_gpu:
            self._places = engine.new((self.count,), INDEX).root
            run_algorithm(engine, lambda _, out: selection.write(out, places=True), [], [self._places])
        elif self._places is None:
            self._places = np.flatnonzero(self.array) if self.count else np.empty(0, INDEX)
        return self._places

    def is_for_numpy(self) -> bool:
        """NumPy skips a sparse mask's gaps at once, and copies the runs of a full one, if they are to be stored."""
        rarer = min(self.count, self.array.size - self.count) if self._engine.report.site.named else self.count
        return not self._engine.mirrored and rarer * _SPARSE < self.array.size

    def select(self, array: Array) -> Node:
        """Return `array[mask]`, where the mask has the shape of the array's first axes."""
        shape = self.count, *array.shape[self.array.ndim :]
        node = Node(LATE, (self._load, self._engine.load(array)), array.dtype, shape, 4)
        node.value = self
        return node

    def __call__(self, _: Node, whole: Node) -> Node:
        """Gather what `select` has promised."""
        rank, indices = self.array.ndim, list[Node]()
        place = self._engine.load(self.places().reshape(-1, *[1] * (len(whole.shape) - rank)))
        extents, strides = merge_axes(whole.shape[:rank], whole.strides[:rank])
        for extent in extents[:0:-1]:
            index, place = (nodes.apply(part, INDEX, place, extent) for part in (np.remainder, np.floor_divide))
            indices.insert(0, index)
        pairs = zip((place, *indices), strides, strict=True)
        moves = [nodes.apply(np.multiply, INDEX, index, stride // whole.dtype.itemsize) for index, stride in pairs]
        node = nodes.shifted(whole, nodes.joined(np.add, moves))
        node.shape, node.strides = (self.count, *whole.shape[rank:]), (0, *whole.strides[rank:])
        return node

    def condition(self, rank: int) -> Node:
        """Return the mask's elements, on the first axes of an array of this rank."""
        extra = rank - self.array.ndim
        return self._engine.load(self.array[(..., *[None] * extra)]) if extra else self._load


def _widened(node: Node, rank: int, masks: list[Mask], done: dict[Node, Any]) -> Node | None:
    """Return an expression with whole arrays for the selections that span its first axis, and list their masks."""
    if len(node.shape) < rank:
        return node
    if node.function is LATE:
        masks.append(node.value)
        return node.arguments[1]
    # A power of integers checks its exponents, and those that the mask leaves out may be negative.
    if node.function in (LOAD, POSITION) or (node.function is np.power and node.dtype.kind == "i"):
        return None
    if node not in done:
        arguments: list[Any] = [_widened(each, rank, masks, done) for each in node.arguments]
        if masks and None not in arguments:
            cost = node.weight - sum([each.weight for each in node.arguments])
            done[node] = Node(node.function, (*arguments,), node.dtype, masks[0].array.shape + node.shape[1:], cost)
    return done.setdefault(node, None)  # type: ignore[no-any-return]


def unmasked(engine: Engine, node: Node) -> tuple[Mask, Node] | None:
    """Return `m` and `f(a, b)` for an expression `f(a[m], b[m])`, unless computing all its elements would cost more."""
    masks: list[Mask] = []
    whole = _widened(node, len(node.shape), masks, {}) if engine.array_facts else None
    if whole is None or len({*masks}) != 1 or node.shape[0] != (mask := masks[0]).count:
        return None
    listing = mask.count * (2 * whole.weight + _LISTING_WEIGHT) + engine.on_gpu * _LAUNCH_WEIGHT * engine.smallest
    if mask.array.size * whole.weight > listing:
        return None
    engine.report.weigh(mask.array.size, 8, (len(masks) + 1) * mask.weight)
    return mask, whole


def is_mask_of(array: Array, index: Any) -> bool:
    """Say whether a subscript is one mask, for some of an array's first axes."""
    return type(index) is np.ndarray and index.dtype == BOOL and index.shape == array.shape[: index.ndim or None]
