"""Finds the shared and local arrays that a function may read before it has written them.

It is a definite-assignment analysis over the dominator tree. A set of an array's bytes is an int, with a bit for each.
An access has such a set if its address is affine in the thread's index and in loop counters with constant bounds.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Literal, NamedTuple

from bytewarp.lowering.analysis.accesses import Access, Origins, access_of
from bytewarp.lowering.analysis.loops import find_counter
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Function, Operation, Value
from bytewarp.tracer.types import LOCAL

_MAX_TERMS = 8
_MAX_THREADS = 1024

_Role = Literal["read", "shared store", "local store"]
Affine = Mapping[Hashable, int]
"""The coefficient of each term. The term None is 1, an int is that axis of `thread_idx`, and a value is itself."""


class Allocation(NamedTuple):
    """Memory that is followed. Several operations may name one array."""

    name: Hashable
    size: int


class _Loop(NamedTuple):
    body: frozenset[Block]
    """The blocks after the header."""
    latches: list[Block]
    after: Block | None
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
    """Analyses one function. The result is in `unwritten`, `relies_on_block` and `block`."""

    def __init__(
        self,
        function: Function,
        origins: Origins,
        arrays: Mapping[Value, Allocation],
        block: tuple[int, ...] | None = None,
        is_full_barrier: Callable[[Block, Operation], bool] = lambda *_: False,
    ) -> None:
        """`arrays` are by their first byte's pointer. Without a stated `block`, the stores suggest its extents."""
        self.unwritten: set[Allocation] = set()
        """The arrays that may be read before they are written."""
        self.relies_on_block: set[Allocation] = set()
        """The arrays that are written first only if blocks have the extents in `block`."""
        self.block = dict(enumerate(block or ()))
        self._stated, self._origins, self._arrays = block is not None, origins, arrays
        self._flow = flow = Flow(function)
        self._users: dict[Value, list[Operation]] = collections.defaultdict(list)
        for operation in function.operations():
            for value in (*operation.operands, *(it for edge in operation.edges for it in edge.arguments)):
                self._users[value].append(operation)
        self._values: dict[Value, Affine] = {}
        self._loops = dict(self._counted_loops())
        self._stores: dict[Hashable, list[Block]] = collections.defaultdict(list)
        """The blocks that have stored to each address."""
        self._after_loops: dict[Block, list[tuple[Allocation, int, bool]]] = collections.defaultdict(list)
        states: dict[Block, dict[Allocation, _Written]] = {}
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
                body, after = frozenset(blocks[1:]), header.successors[1]
                latches = [source for source, _ in flow.back_edges(header)]
                only = after if len(flow.incoming[after]) == 1 else None
                yield counter.value, _Loop(body, latches, only, counter.first, counter.step, counter.stop.value)

    def _visit(self, block: Block, operation: Operation, state: dict[Allocation, _Written]) -> None:
        if (value := self._evaluate(operation)) is not None and len(value) <= _MAX_TERMS:
            self._values[operation.result] = value
        if operation.opcode in (ops.OFFSET, ops.SELECT, ops.JUMP, ops.BRANCH):
            return
        if operation.opcode is ops.CONVERT and operation.operands[0].type.is_pointer and self._is_masked(operation):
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

    def _is_masked(self, conversion: Operation) -> bool:
        """Say whether only the low bits of an address are used, as in a check of its alignment."""
        return all(
            self._is_masked(user)
            if user.opcode is ops.CONVERT
            else user.opcode is ops.AND and isinstance(mask := user.operands[1], Constant) and 0 <= mask.value < 1024
            for user in self._users[conversion.result]
        )

    def _store(
        self, block: Block, access: Access, array: Allocation, address: Affine, state: dict[Allocation, _Written]
    ) -> None:
        self._stores[array, access.size, frozenset(address.items())].append(block)
        shared = access.operation.operands[0].type is not LOCAL
        loops = [self._loops[term] for term in address if isinstance(term, Value) and term in self._loops]
        covered = self._bytes(access, array, address, block, "shared store" if shared else "local store")
        if covered is None:
            return
        # The bytes count once the outermost of the loops has ended, if each iteration has passed the next one in.
        for loop in sorted(loops, key=lambda loop: len(loop.body)):
            always = block in loop.body and all(self._flow.dominates(block, latch) for latch in loop.latches)
            if loop.after is None or not always:
                return
            block = loop.after
        if loops:
            self._after_loops[block].append((array, covered, shared))
        else:
            _add(state, array, covered, shared)

    def _read(self, block: Block, access: Access | None, array: Allocation, address: Affine, visible: int) -> None:
        """Without an `access`, the address is not known or the pointer escapes, so any byte may be read."""
        whole = (1 << array.size) - 1
        if visible & whole == whole or array in self.unwritten:
            return
        if access is not None:
            own = self._stores[array, access.size, frozenset(address.items())]
            if any(self._flow.dominates(above, block) for above in reversed(own)):
                return
            covered = self._bytes(access, array, address, block, "read")
            if covered is not None and not covered & whole & ~visible:
                return
        self.unwritten.add(array)

    def _bytes(self, access: Access, array: Allocation, address: Affine, block: Block, role: _Role) -> int | None:
        """Return what an access touches in all threads and iterations. A shared store may guess the block's extents."""
        start, progressions = address.get(None, 0), []
        for term, stride in address.items():
            if isinstance(term, int):
                if role == "shared store" and term not in self.block and stride > 0:
                    # Threads along an axis probably fill a row, apart from one element of padding.
                    row = min((it for key, it in address.items() if key is not None and it > stride), default=0)
                    extent = (row or array.size) // stride
                    if extent <= _MAX_THREADS + 1:
                        self.block[term] = extent - extent % 2 or 1
                values = range(0 if role == "local store" else self._extent(array, term))
            elif isinstance(term, Value) and (loop := self._loops.get(term)) and block in loop.body:
                values = self._iterations(loop, array, role)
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
        covered = (1 << access.size) - 1 << start
        for stride, count in progressions:
            done = 1
            while done < count:
                more = min(done, count - done)
                covered, done = covered | covered << stride * more, done + more
        return covered

    def _axes(self, address: Affine) -> list[Hashable]:
        """Return the axes of `thread_idx` that an address depends on, once for each term that does."""
        starts = (self._affine(self._loops[it].first) for it in address if isinstance(it, Value) and it in self._loops)
        return [term for terms in (address, *starts) for term in terms if isinstance(term, int)]

    def _extent(self, array: Allocation, axis: int) -> int:
        """Return the threads along an axis, or 0 if that is not known."""
        if not self._stated and axis in self.block:
            self.relies_on_block.add(array)
        return self.block.get(axis, 0)

    def _iterations(self, loop: _Loop, array: Allocation, role: _Role) -> range:
        """Return the values that a loop's counter takes, or none if they are not known."""
        first, step = self._affine(loop.first), self._affine(loop.step)
        stride = step.get(None, 0) if step.keys() <= {None} else 0
        if first.keys() <= {None} and stride > 0:
            return range(first.get(None, 0), loop.stop, stride)
        axis = next((axis for axis in range(3) if first == {axis: 1}), None)
        if axis is None or role == "local store":
            return range(0)
        # The threads along an axis take the values in turn.
        if step == {("block_dim", axis): 1} or stride > 0 and role == "read":
            return range(loop.stop)
        if stride > 0:
            self.block.setdefault(axis, stride)
        return range(loop.stop if 0 < stride == self._extent(array, axis) else 0)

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


def _add(state: dict[Allocation, _Written], array: Allocation, covered: int, shared: bool) -> None:
    pending, visible = state.get(array, _Written())
    state[array] = _Written(pending | covered, visible if shared else visible | covered)
