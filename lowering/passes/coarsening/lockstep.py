"""Writes the code in which a hardware thread's lanes run together.

Branches become predicates, and every store waits until the end. So until then the lanes can give up, and start again
in the serial loop. They do so if a guard or a check fails in any of them: this code never reports an error itself.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Iterator

from bytewarp.lowering.passes.coarsening.addresses import Access
from bytewarp.lowering.passes.coarsening.paths import ALWAYS, Way
from bytewarp.lowering.passes.coarsening.positions import Lane, Positions, position_along
from bytewarp.lowering.passes.coarsening.traffic import Traffic
from bytewarp.lowering.passes.code import TRUE, Code
from bytewarp.lowering.passes.cursor import is_speculable
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Operation, Value
from bytewarp.tracer.types import I32

Writer = tuple[Access, int, int]
"""A store, a lane, and the number of one of the store's elements."""


class Lockstep:
    """A value is computed for a lane when it is first needed there, and only once if it is the same in all lanes."""

    def __init__(self, traffic: Traffic, positions: Positions) -> None:
        self._addresses, self._paths, self._traffic = traffic.addresses, traffic.paths, traffic
        self._layout, self._positions = positions.layout, positions
        self._lanes = range(self._layout.factor)
        self._values: dict[tuple[Value, int], Value] = {}
        self._predicates: dict[tuple[Block, int], Value] = {}
        self._places: dict[int, Lane] = {}
        self._loaded: dict[tuple[object, ...], list[Value]] = {}
        self._joins = {value: (it, n) for it in self._paths.blocks[1:] for n, value in enumerate(it.parameters)}
        self._late = set(self._joins)
        """The values that cannot be computed before the first guard."""
        for result, operation in self._addresses.definitions.items():
            if not (is_speculable(operation) and self._late.isdisjoint(operation.operands)):
                self._late.add(result)

    def write(self, head: Code, serial: Block) -> None:
        """Go on from `head`, which gets all the guards that need no load, so that no branch parts the loads."""
        self._head, self._code, self._serial = head, Code(start := Block(), head.location), serial
        head.leave_unless(self._positions.is_coarsened, Edge(serial))
        self._early_guards = [self._positions.exists(head, self._place(self._lanes[-1]))]
        self._late_guards: list[Value] = []
        for block in self._paths.blocks:
            for operation in block.operations:
                self._code.location = operation.location
                if operation.opcode is ops.CHECK:
                    self._require(block, operation.operands[0], True)
                elif operation.results and not is_speculable(operation):
                    self._test_guards()
                    if operation.opcode is ops.LOAD:
                        self._load(self._traffic.accesses[operation], block)
            if block in self._paths.guards:
                self._require(block, *self._paths.guards[block])
        self._test_guards()
        for batch in self._traffic.stores:
            self._store(batch)
        self._code.end(ops.RETURN)
        head.end(ops.BRANCH, Edge(start), Edge(serial), condition=head.all(self._early_guards))

    # Guards and predicates.

    def _require(self, block: Block, condition: Value, holds: bool) -> None:
        code = self._code
        if self._paths.tables[block] != ALWAYS:
            for lane in self._lanes:
                skips = code.negate(self._predicate(block, lane))
                self._late_guards.append(code.any([skips, self._outcome(code, condition, holds, lane)]))
            return
        for part, wanted in self._paths.parts(condition, holds):
            guards, where = (self._late_guards, code) if part in self._late else (self._early_guards, self._head)
            lanes = (0, self._lanes[-1]) if self._addresses.is_monotonic(part) else self._lanes
            guards += [self._outcome(where, part, wanted, lane) for lane in lanes]

    def _test_guards(self) -> None:
        if self._late_guards:
            self._code.leave_unless(self._code.all(self._late_guards), Edge(self._serial))
            self._late_guards = []

    def _outcome(self, code: Code, condition: Value, holds: bool, lane: int) -> Value:
        value = self._value(condition, lane)
        return value if holds else code.negate(value)

    def _predicate(self, block: Block, lane: int) -> Value:
        """Return whether a lane runs a block."""
        if self._paths.tables[block] == ALWAYS:
            return TRUE
        if (block, lane) not in self._predicates:
            self._predicates[block, lane] = self._code.any([self._takes(way, lane) for way in self._paths.ways[block]])
        return self._predicates[block, lane]

    def _takes(self, way: Way, lane: int) -> Value:
        turns = self._outcome(self._code, *way.outcome, lane) if way.outcome else TRUE
        return self._code.all([self._predicate(way.source, lane), turns])

    # Values.

    def _place(self, lane: int) -> Lane:
        if lane not in self._places:
            self._places[lane] = self._positions.lane(self._head, Constant(I32, lane))
        return self._places[lane]

    def _value(self, value: Value, lane: int) -> Value:
        lane = lane if value in self._addresses.varying else 0
        if (value, lane) not in self._values:
            if value in self._joins:
                self._values[value, lane] = self._join(*self._joins[value], lane)
            elif value in self._addresses.definitions:
                self._compute(self._addresses.definitions[value], lane)
        return self._values.get((value, lane), value)

    def _join(self, block: Block, position: int, lane: int) -> Value:
        *others, last = self._paths.ways[block]
        value = self._value(last.edge.arguments[position], lane)
        for way in others:
            value = self._code.select(self._takes(way, lane), self._value(way.edge.arguments[position], lane), value)
        return value

    def _compute(self, operation: Operation, lane: int) -> None:
        code = self._code if operation.results[0] in self._late else self._head
        operands = [self._value(operand, lane) for operand in operation.operands]
        code.location = operation.location
        if name := position_along(self._layout.axis, operation):
            results = [self._positions.read(code, name, operation.result.type, self._place(lane))]
        else:
            if not is_speculable(operation):  # A lane that would not have divided divides by 1.
                lanes = [lane] if operation.result in self._addresses.varying else self._lanes
                runs = code.any([self._predicate(self._traffic.block_of[operation], each) for each in lanes])
                operands[1] = code.select(runs, operands[1], Constant(operands[1].type, 1))
            # The promise not to wrap may rest on a guard that is tested later, or on a predicate.
            attributes = {key: item for key, item in operation.attributes.items() if key != "exact"}
            results = code.append(operation.opcode, operands, [it.type for it in operation.results], **attributes)
        self._values.update(((old, lane), new) for old, new in zip(operation.results, results, strict=True))

    # Memory.

    def _runs(self, access: Access) -> Iterator[tuple[range, int]]:
        """Yield each range of lanes whose addresses lie at known distances, and its stream's alignment."""
        step = self._addresses.step(access.stream)
        width = 1 if step is None else self._layout.width if step else self._layout.factor
        alignment = self._addresses.alignment(access.stream, width)
        for first in self._lanes[::width]:
            yield range(first, first + width), alignment

    def _address(self, access: Access, lanes: range, offset: int) -> Value:
        pointer = self._value(access.operation.operands[0], lanes.start)
        return self._code.emit(ops.OFFSET, pointer, Constant(I32, offset - access.offset), scale=1)

    def _load(self, load: Access, block: Block) -> None:
        """A vector is loaded whole if any lane needs an element of it. Being aligned, it lies within one page."""
        code, traffic, stream = self._code, self._traffic, load.stream
        for lanes, alignment in self._runs(load):
            needed = list(traffic.elements([load], lanes))
            for vector in traffic.vectors(traffic.loads[stream], len(lanes)):
                if readers := [(offset, lane, number) for offset, _, lane, number in needed if offset in vector]:
                    predicates = tuple(self._predicate(block, lane) for _, lane, _ in readers)
                    values = self._load_vector(load, lanes, vector, alignment, predicates)
                    for offset, lane, number in readers:
                        self._values[load.operation.results[number], lane] = values[vector.index(offset)]
        for store in traffic.forwarded[load.operation]:
            for result, offset in zip(load.operation.results, load.offsets, strict=True):
                for lane in self._lanes if offset in store.offsets else ():
                    stored = self._stored((store, lane, store.offsets.index(offset)))
                    self._values[result, lane] = code.select(*stored, self._values[result, lane])

    def _load_vector(
        self, load: Access, lanes: range, vector: range, alignment: int, predicates: tuple[Value, ...]
    ) -> list[Value]:
        code, key = self._code, (load.stream, lanes, vector)
        if known := self._loaded.get((*key, TRUE)) or self._loaded.get((*key, *dict.fromkeys(predicates))):
            return known
        address = self._address(load, lanes, vector.start)
        with code.when(code.any(predicates)) as values:
            types = [load.stream.type] * len(vector)
            values += code.append(ops.LOAD, [address], types, alignment=_alignment(load, vector, alignment))
        self._loaded[*key, *dict.fromkeys(predicates)] = values
        return values

    def _stored(self, writer: Writer) -> tuple[Value, Value]:
        """Return whether a lane stores an element, and what."""
        store, lane, number = writer
        runs = self._predicate(self._traffic.block_of[store.operation], lane)
        return runs, self._value(store.operation.operands[1 + number], lane)

    def _last_stored(self, writers: list[Writer]) -> tuple[Value, Value]:
        """Return whether any of the writers of one element stores it, and what the last of those stores."""
        stored = list(map(self._stored, writers))
        value = stored[0][1]
        for runs, later in stored[1:]:
            value = self._code.select(runs, later, value)
        lane = writers[0][1]
        tables = [self._paths.tables[self._traffic.block_of[it.operation]] for it, own, _ in writers if own == lane]
        always = functools.reduce(operator.or_, tables) == ALWAYS
        return TRUE if always else self._code.any(runs for runs, _ in stored), value

    def _store(self, batch: list[Access]) -> None:
        code, first = self._code, batch[0]

        def store(runs: Value, lanes: range, vector: range, alignment: int, *values: Value) -> None:
            address = self._address(first, lanes, vector.start)
            code.location = first.operation.location
            with code.when(runs):
                code.append(ops.STORE, [address, *values], [], alignment=_alignment(first, vector, alignment))

        for lanes, alignment in self._runs(first):
            writers: dict[int, list[Writer]] = collections.defaultdict(list)
            for offset, access, lane, number in self._traffic.elements(batch, lanes):
                writers[offset].append((access, lane, number))
            for vector in self._traffic.vectors(batch, len(lanes)):
                predicates, values = zip(*(self._last_stored(writers[offset]) for offset in vector), strict=True)
                store(whole := code.all(predicates), lanes, vector, alignment, *values)
                if len(set(predicates)) > 1:
                    with code.when(code.negate(whole)):
                        for number, (runs, value) in enumerate(zip(predicates, values, strict=True)):
                            store(runs, lanes, vector[number : number + 1], alignment, value)


def _alignment(access: Access, vector: range, stream_alignment: int) -> int:
    """Return a vector's alignment: its stream's, or if that is unknown, what the original access promises."""
    promised = math.gcd(access.operation.attributes["alignment"], access.stream.type.size)
    return max(math.gcd(stream_alignment, vector.start), promised if len(vector) == 1 else 1)
