"""Type state: refuses uses of mbarriers, tensor memory and accumulators at a time when they are not valid.

Both checks follow the control flow of the inlined kernel. One thread usually sets an mbarrier up for all, under a
condition, so a use is refused only if *no* path to it has done so. Accumulators belong to each thread, so a use is
refused if a product is in flight on *any* path.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from bytewarp.errors import CompileError
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import incoming_edges, reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Module, Operation, Value

_State = TypeVar("_State")


def check_states(module: Module) -> None:
    for function in module.functions.values():
        _check_accumulators(function)
    if len(module.functions) == 1:  # A recursive callee may set up or end anything.
        _check_lives(module.kernel)


def _solve(
    function: Function,
    initial: _State,
    step: Callable[[_State, Operation, bool], _State],
    cross: Callable[[_State, Edge], _State],
    join: Callable[[_State, _State], _State],
) -> None:
    """Find each block's entry state, then take every step once more with its last argument true, to report."""
    blocks = reverse_postorder(function)
    states, stale = {blocks[0]: initial}, {blocks[0]}

    def through(block: Block, final: bool) -> _State:
        state = states[block]
        for operation in block.operations:
            state = step(state, operation, final)
        return state

    while stale:
        for block in blocks:
            if block in stale:
                stale.remove(block)
                state = through(block, False)
                for edge in block.terminator.edges:
                    arriving, known = cross(state, edge), states.get(edge.target)
                    states[edge.target] = arriving if known is None else join(known, arriving)
                    if states[edge.target] != known:
                        stale.add(edge.target)
    for block in blocks:
        through(block, True)


# Accumulators.

_OLDEST = 8
_Flights = dict[Value, tuple[int, Operation]]
"""For each sum in flight, the fewest commits that have followed its product, and that product."""


def _fly(flights: _Flights, operation: Operation, final: bool) -> _Flights:
    name, operands = operation.opcode.name, operation.operands
    if name == "wgmma_multiply":
        return flights | dict.fromkeys(operation.results, (0, operation))
    if not flights:
        return flights
    if name == "wgmma_commit":
        return {value: (min(age + 1, _OLDEST), source) for value, (age, source) in flights.items()}
    if name in ("wgmma_fence", "wgmma_wait"):
        pending, flights = operation.attributes.get("pending", _OLDEST), dict(flights)
        for before, after in zip(operands, operation.results, strict=True):
            if before in flights and flights[before][0] <= pending:
                flights[after] = flights[before]
            else:
                flights.pop(after, None)
    elif final and (used := next((flights[value] for value in operands if value in flights), None)):
        age, source = used
        hint = (
            "call wgmma.wait(0, accumulator) first" if age else "call wgmma.commit(), then wgmma.wait(0, accumulator)"
        )
        related = [("the product starts here", source.location)] if source.location else []
        raise CompileError("this uses an accumulator that is still in flight", hint, operation.location, related)
    return flights


def _carry(flights: _Flights, edge: Edge) -> _Flights:
    if not flights or not edge.arguments:
        return flights
    parameters = set(edge.target.parameters)
    pairs = zip(edge.target.parameters, edge.arguments, strict=True)
    kept = {value: flight for value, flight in flights.items() if value not in parameters}
    return kept | {parameter: flights[argument] for parameter, argument in pairs if argument in flights}


def _youngest(first: _Flights, second: _Flights) -> _Flights:
    return first | {value: it for value, it in second.items() if value not in first or it[0] < first[value][0]}


def _check_accumulators(function: Function) -> None:
    if any(operation.opcode.name == "wgmma_multiply" for operation in function.operations()):
        _solve(function, _Flights(), _fly, _carry, _youngest)


# mbarriers and tensor memory.


class _Kind(NamedTuple):
    noun: str
    begun: str
    ended: str
    hint: str


_BARRIER = _Kind("an mbarrier", "initialised", "invalidated", "have one thread call init(arrivals), then sync")
_MEMORY = _Kind("tensor memory", "allocated", "freed", "have one warp call allocate(), then sync")
_EVENTS = {
    "mbarrier_init": (_BARRIER, "begin", 0),
    "mbarrier_invalidate": (_BARRIER, "end", 0),
    "mbarrier_arrive": (_BARRIER, "use", 0),
    "mbarrier_test": (_BARRIER, "use", 0),
    "async_copy_arrive": (_BARRIER, "use", 0),
    "tma_load": (_BARRIER, "use", -2),
    "tcgen05_commit": (_BARRIER, "use", 0),
    "tcgen05_allocate": (_MEMORY, "begin", 0),
    "tcgen05_free": (_MEMORY, "end", 0),
    "tcgen05_load": (_MEMORY, "use", 0),
    "tcgen05_store": (_MEMORY, "use", 0),
    "tcgen05_multiply": (_MEMORY, "use", 0),
}
"""What each operation does to which of its operands."""


class _Place(NamedTuple):
    """An allocation of shared memory and an offset in it. Either is None if it is known only at run time."""

    allocation: Operation | None
    offset: int | None

    def may_be(self, other: _Place) -> bool:
        if self.allocation is None or other.allocation is None:
            return True
        return self.allocation is other.allocation and (None in (self.offset, other.offset) or self == other)


_ANYWHERE = _Place(None, None)
_History = frozenset[tuple[Operation, bool]]
"""The operations that began or ended a life on some path. An end is also there with True if a beginning followed."""


def _find_places(function: Function) -> dict[Value, _Place]:
    blocks = reverse_postorder(function)
    incoming = incoming_edges(blocks)
    places: dict[Value, _Place] = {}
    known = None
    while places != known:
        known = dict(places)
        for block in blocks:
            for position, parameter in enumerate(block.parameters):
                if parameter.type.is_pointer:
                    given = (edge.arguments[position] for _, edge in incoming[block])
                    found = {places[value] for value in given if value in places}
                    allocations = {place.allocation for place in found}
                    same = _Place(allocations.pop(), None) if len(allocations) == 1 else _ANYWHERE
                    places[parameter] = found.pop() if len(found) == 1 else same
            for operation in block.operations:
                if operation.opcode is ops.SHARED:
                    places[operation.result] = _Place(operation, 0)
                elif operation.opcode is ops.OFFSET:
                    (allocation, start), index = places.get(operation.operands[0], _ANYWHERE), operation.operands[1]
                    offset = None
                    if start is not None and isinstance(index, Constant):
                        offset = start + index.value * operation.attributes["scale"]
                    places[operation.result] = _Place(allocation, offset)
                else:
                    places.update((result, _ANYWHERE) for result in operation.results if result.type.is_pointer)
    return places


def _check_lives(function: Function) -> None:
    places = _find_places(function)
    events = {
        operation: (*event[:2], places.get(operation.operands[event[2]], _ANYWHERE))
        for operation in function.operations()
        if (event := _EVENTS.get(operation.opcode.name))
    }

    def step(history: _History, operation: Operation, final: bool) -> _History:
        if operation not in events:
            return history
        kind, action, place = events[operation]
        related = {it for it in history if events[it[0]][0] is kind and events[it[0]][2].may_be(place)}
        ends = {end for end, _ in related if events[end][1] == "end"}
        if action == "begin":
            return history | {(operation, False)} | {(end, True) for end in ends}
        if final and all(it in ends for it, _ in related):
            raise CompileError(f"{kind.noun} is used before it is {kind.begun}", kind.hint, operation.location)
        for end in filter(ends.__contains__, events) if final and place.offset is not None else ():
            if events[end][2] == place and (end, True) not in history:
                notes = [(f"it is {kind.ended} here", end.location)] if end.location else []
                raise CompileError(f"{kind.noun} is used after it is {kind.ended}", "", operation.location, notes)
        return history - {(operation, True)} | {(operation, False)} if action == "end" else history

    _solve(function, _History(), step, lambda history, _: history, frozenset.union)
    for operation, (kind, action, place) in events.items():
        freed = any(event[:2] == (kind, "end") and event[2].may_be(place) for event in events.values())
        if (kind, action) == (_MEMORY, "begin") and not freed:
            raise CompileError("this tensor memory is never freed", "call free() before the end", operation.location)
