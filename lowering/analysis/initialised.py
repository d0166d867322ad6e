"""Finds the shared and local arrays that a function may read before it has written them.

It is a definite-assignment analysis over the dominator tree. A set of an array's bytes is an int, with a bit for each.
An access has such a set if its address is affine in the thread's index and in loop counters with constant bounds.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

from bytewarp.lowering.analysis.loops import find_counter
from bytewarp.lowering.safety.accesses import Access, Origins, access_of
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Function, Operation, Value
from bytewarp.tracer.types import LOCAL

_MAX_TERMS = 8
_MAX_THREADS = 1024

Affine = Mapping[Hashable, int]
"""The coefficient of each term. The term None is 1, an int is that axis of `thread_idx`, and a value is itself."""


class Array(NamedTuple):
    """Memory that is followed. Several operations may name one array."""

    name: Hashable
    size: int


class _Loop(NamedTuple):
    body: frozenset[Block]
    """The blocks after the header."""
    latches: list[Block]
    exit: Block | None
    """Where the loop goes on, if only its counter can lead there."""
    first: Value
    step: Value
    stop: int


class _Written(NamedTuple):
    pending: int = 0
    """The bytes that some thread has stored to."""
    visible: int = 0
    """Those of them that this thread is sure to see."""


class Initialisation:
    """The result is in `unwritten`, `relies_on_block` and `block`."""

    def __init__(
        self,
        function: Function,
        origins: Origins,
        arrays: Mapping[Value, Array],
        block: tuple[int, ...] | None = None,
        is_full_barrier: Callable[[Block, Operation], bool] = lambda *_: False,
    ) -> None:
        """`arrays` are by their first byte's pointer. Without a stated `block`, the stores suggest its extents."""
        self.unwritten: set[Array] = set()
        """The arrays that may be read before they are written."""
        self.relies_on_block: set[Array] = set()
        """The arrays that are written first only if blocks have the extents in `block`."""
        self.block = dict(enumerate(block or ()))
        self._stated, self._origins, self._arrays = block is not None, origins, arrays
        self._flow = flow = Flow(function)
        self._values: dict[Value, Affine] = {}
        self._loops = dict(self._counted_loops())
        self._stores: dict[Hashable, list[Block]] = collections.defaultdict(list)
        """The blocks that have stored to each address."""
        self._after_loops: dict[Block, list[tuple[Array, int, bool]]] = collections.defaultdict(list)
        states: dict[Block, dict[Array, _Written]] = {}
        for current in flow.preorder:
            states[current] = state = dict(states.get(flow.parent[current], {}))
            for stored in self._after_loops.pop(current, ()):
                _add(state, *stored)
            for operation in current.operations:
                if is_full_barrier(current, operation):
                    state.update({array: _Written(it.pending, it.pending) for array, it in state.items()})
                else:
                    self._visit(current, operation, state)

    def _counted_loops(self) -> Iterator[tuple[Value, _Loop]]:
        flow = self._flow
        for header, blocks in flow.loops().items():
            counter = find_counter(flow, blocks, self._origins.definitions)
            if counter is not None and isinstance(counter.stop, Constant):
                body, exit = frozenset(blocks[1:]), header.successors[1]
                latches = [source for source, _ in flow.back_edges(header)]
                only = exit if len(flow.incoming[exit]) == 1 else None
                yield counter.value, _Loop(body, latches, only, counter.first, counter.step, counter.stop.value)

    def _visit(self, block: Block, operation: Operation, state: dict[Array, _Written]) -> None:
        if (value := self._evaluate(operation)) is not None and len(value) <= _MAX_TERMS:
            self._values[operation.result] = value
        if operation.opcode in (ops.OFFSET, ops.SELECT, ops.JUMP, ops.BRANCH):
            return
        access = access_of(operation)
        for pointer in (value for value in operation.operands if value.type.is_pointer):
            for root in (root for root in self._origins.of(pointer) if root in self._arrays):
                array, address = self._arrays[root], dict(self._affine(pointer))
                known = access if address.pop(root, 0) == 1 and pointer is operation.operands[0] else None
                if operation.opcode.name == "cluster_map":  # Another block may take another path.
                    self.unwritten.add(array)
                elif known is not None and not operation.results:
                    self._store(block, known, array, address, state)
                elif access is None or operation.results:
                    self._read(block, known, array, address, state.get(array, _Written()).visible)

    def _store(self, block: Block, access: Access, array: Array, address: Affine, state: dict[Array, _Written]) -> None:
        self._stores[array, access.size, frozenset(address.items())].append(block)
        shared = access.operation.operands[0].type is not LOCAL
        loops = [self._loops[term] for term in address if isinstance(term, Value) and term in self._loops]
        if not shared and any(isinstance(term, int) for term in address):
            return
        # The bytes count once the outermost of the loops has ended, if each iteration has passed the next one in.
        for loop in sorted(loops, key=lambda loop: len(loop.body)):
            always = block in loop.body and all(self._flow.dominates(block, latch) for latch in loop.latches)
            if loop.exit is None or not always:
                return
            block = loop.exit
        if (bytes := self._bytes(access, array, address, None, shared)) is None:
            return
        if loops:
            self._after_loops[block].append((array, bytes, shared))
        else:
            _add(state, array, bytes, shared)

    def _read(self, block: Block, access: Access | None, array: Array, address: Affine, visible: int) -> None:
        """Without an `access`, the address is not known or the pointer escapes, so any byte may be read."""
        whole = (1 << array.size) - 1
        if visible & whole == whole or array in self.unwritten:
            return
        if access is not None:
            own = self._stores[array, access.size, frozenset(address.items())]
            if any(self._flow.dominates(above, block) for above in reversed(own)):
                return
            if (
                bytes := self._bytes(access, array, address, block, False)
            ) is not None and not bytes & whole & ~visible:
                return
        self.unwritten.add(array)

    def _bytes(self, access: Access, array: Array, address: Affine, inside: Block | None, shared: bool) -> int | None:
        """Return what an access touches in all threads and iterations. A store to `shared` memory may guess `block`."""
        start, progressions = address.get(None, 0), []
        for term, stride in address.items():
            if isinstance(term, int):
                if shared and term not in self.block and stride > 0:
                    # Threads along an axis probably fill a row, apart from one element of padding.
                    row = min((it for key, it in address.items() if key is not None and it > stride), default=0)
                    extent = (row or array.size) // stride
                    if extent <= _MAX_THREADS + 1:
                        self.block[term] = extent - extent % 2 or 1
                values = range(self._extent(array, term))
            elif isinstance(term, Value) and (loop := self._loops.get(term)) and (not inside or inside in loop.body):
                values = self._iterations(loop, array, shared or inside is not None)
            elif term is None:
                continue
            else:
                return None
            if not values or abs(stride) * (values[-1] - values[0]) > 2 * array.size:
                return None
            start += min(stride * values[0], stride * values[-1])
            progressions.append((abs(stride) * values.step, len(values)))
        axes = self._axes(address)
        if not 0 <= start <= array.size or len(set(axes)) < len(axes):
            return None
        bytes = (1 << access.size) - 1 << start
        for stride, count in progressions:
            done = 1
            while done < count:
                more = min(done, count - done)
                bytes, done = bytes | bytes << stride * more, done + more
        return bytes

    def _axes(self, address: Affine) -> list[Hashable]:
        """Return the axes of `thread_idx` that an address depends on, once for each term that does."""
        starts = (self._affine(self._loops[it].first) for it in address if isinstance(it, Value) and it in self._loops)
        return [term for terms in (address, *starts) for term in terms if isinstance(term, int)]

    def _extent(self, array: Array, axis: int) -> int:
        """Return the threads along an axis, or 0 if that is not known."""
        if not self._stated and axis in self.block:
            self.relies_on_block.add(array)
        return self.block.get(axis, 0)

    def _iterations(self, loop: _Loop, array: Array, across_threads: bool) -> range:
        """Return the values that a loop's counter takes, or none if they are not known."""
        first, step = self._affine(loop.first), self._affine(loop.step)
        stride = step.get(None, 0) if step.keys() <= {None} else 0
        if first.keys() <= {None} and stride > 0:
            return range(first.get(None, 0), loop.stop, stride)
        for axis in range(3) if across_threads else ():
            if first == {axis: 1}:
                if stride > 0:
                    self.block.setdefault(axis, stride)
                if step == {("block_dim", axis): 1} or 0 < stride == self._extent(array, axis):
                    return range(loop.stop)
        return range(0)

    def _affine(self, value: Value) -> Affine:
        if isinstance(value, Constant):
            return {None: value.value} if value.value else {}
        return self._values.get(value, {value: 1})

    def _evaluate(self, operation: Operation) -> Affine | None:
        opcode, attributes = operation.opcode, operation.attributes
        if opcode.name in ("thread_idx", "block_dim"):
            return {attributes["axis"] if opcode.name == "thread_idx" else ("block_dim", attributes["axis"]): 1}
        if opcode not in (ops.OFFSET, ops.CONVERT, ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.SHIFT_LEFT):
            return None
        # An index that is in bounds is far too small to wrap in 32 bits.
        numbers = operation.operands[1:] if opcode is ops.OFFSET else (*operation.operands, operation.result)
        if not all(value.type.is_integer and value.type.bits >= 32 for value in numbers):
            return None
        left, right = self._affine(operation.operands[0]), self._affine(operation.operands[-1])
        if opcode is ops.CONVERT:
            return left
        if opcode in (ops.OFFSET, ops.ADD, ops.SUBTRACT):
            return _sum(left, right, attributes["scale"] if opcode is ops.OFFSET else 1 if opcode is ops.ADD else -1)
        if opcode is ops.MULTIPLY and left.keys() <= {None}:
            left, right = right, left
        if not right.keys() <= {None}:
            return None
        factor = right.get(None, 0)
        return _sum({}, left, factor if opcode is ops.MULTIPLY else 1 << factor % operation.result.type.bits)


def _sum(left: Affine, right: Affine, factor: int) -> Affine:
    terms = {term: left.get(term, 0) + factor * right.get(term, 0) for term in (*left, *right)}
    return {term: coefficient for term, coefficient in terms.items() if coefficient}


def _add(state: dict[Array, _Written], array: Array, bytes: int, shared: bool) -> None:
    pending, visible = state.get(array, _Written())
    state[array] = _Written(pending | bytes, visible if shared else visible | bytes)
