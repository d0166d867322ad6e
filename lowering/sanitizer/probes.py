"""Puts calls of the monitor into the MIR.

Most go in after expansion, where a TMA copy or a matrix load has become plain loads and stores, and every barrier a
suspension. What is plainer before that goes in first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from bytewarp.errors import Location
from bytewarp.lowering.backends.cpu.records import Reason
from bytewarp.lowering.backends.protocol import Program
from bytewarp.lowering.intrinsic import Effect, Intrinsic
from bytewarp.lowering.intrinsics import emulation
from bytewarp.lowering.intrinsics.collectives import grid
from bytewarp.lowering.intrinsics.tensor import barriers as mbarriers
from bytewarp.lowering.llvm.builder import Operand, i64
from bytewarp.lowering.safety.accesses import Access, Origins, access_of, made_in
from bytewarp.lowering.safety.uniformity import post_dominators, reachable
from bytewarp.lowering.sanitizer import events
from bytewarp.lowering.sanitizer.events import Event
from bytewarp.lowering.status import RELATED, Site
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.types import GENERIC, I64

_OTHER = "thread ({}, {}, {}) of block ({}, {}, {})"
_PRIVATE = frozenset({"local", "table", "cpu_record", "cpu_scratch"})
_ORDERS = {
    "relaxed": 0,
    "acquire": events.ACQUIRES,
    "release": events.RELEASES,
    **dict.fromkeys(("acq_rel", "seq_cst"), events.ACQUIRES | events.RELEASES),
}


def _call_monitor(emitter: Any, operation: Operation, address: Operand, number: Operand) -> None:
    event, site = (i64(operation.attributes[name]) for name in ("event", "site"))
    pointers = emitter.context["thread"], emitter.context["block"] if event == i64(Event.START) else address
    words = [emitter.cast("ptrtoint", pointer, "i64") for pointer in pointers]
    emitter.call("void", events.OBSERVER, event, site, *words, emitter.cast("zext", number, "i64"))


_OBSERVE = Intrinsic(_call_monitor, name="cpu_observe", effects=Effect.ORDER, traits={"scheduled"}, cpu=_call_monitor)


def _probe(
    at: Operation, event: Event, site: int = 0, address: Value | None = None, number: Value | int = 0
) -> Operation:
    operands = [address or Constant(GENERIC, 0), Constant(I64, number) if isinstance(number, int) else number]
    # A spin loop that only looks at the monitor is still one.
    return Operation(_OBSERVE, operands, [], {"event": int(event), "site": site, "steady": True}, at.location)


def _flags(operation: Operation) -> int:
    return _ORDERS[operation.attributes["order"]] | events.BLOCK_ONLY * (operation.attributes.get("scope") == "block")


def probe_intrinsics(program: Program) -> None:
    """Observe the waits that expand into loops."""
    for block in program.module.kernel.blocks:
        operations, block.operations = block.operations, []
        for operation in operations:
            name = operation.opcode.name
            wide = events.GRID | events.RELEASES if name == "grid_sync" else 0
            if wide or name == "cluster_arrive":
                block.operations.append(_probe(operation, Event.WIDE_ARRIVE, number=wide or _flags(operation)))
            block.operations.append(operation)
            if wide or name == "cluster_wait":
                block.operations.append(_probe(operation, Event.WIDE_WAIT, number=wide))
            elif name == "mbarrier_test":
                block.operations.append(
                    _probe(operation, Event.MBARRIER_TEST, 0, operation.operands[0], operation.result)
                )


def probe_expanded(program: Program) -> None:
    """Observe accesses, fences and barriers, and where each thread starts."""
    prober, module = _Prober(program), program.module
    prober.mark_ways_past_barriers()
    for function in module.functions.values():
        for block in function.blocks:
            block.operations = [it for old in block.operations for it in prober.around(old)]
    start = module.kernel.blocks[0].operations
    start.insert(0, _probe(start[0], Event.START))


def _waits_at_barrier(operation: Operation) -> bool:
    return operation.opcode is emulation.suspend and operation.attributes["reason"] == Reason.BARRIER


class _Prober:
    def __init__(self, program: Program) -> None:
        self._program, self._origins = program, Origins(program.module)
        self._sites: dict[tuple[str, Location | None], int] = {}
        parameters = enumerate(zip(program.module.kernel.parameters, program.module.parameters, strict=True))
        self._constant = {
            value
            for at, (value, facts) in parameters
            if facts.blob_size or facts.exclusive and at not in program.written
        }

    def _site(self, operation: Operation, verb: str, exception: str, conflict: str, alone: tuple[str, str]) -> int:
        sites, location, thread = self._program.sites, operation.location, ("i64",) * 6
        if (verb, location) not in self._sites:
            self._sites[verb, location] = len(sites)
            sites.append(Site(conflict, thread, exception, location))
            sites.append(Site(f"{_OTHER} {verb} here", thread, RELATED, location))
            sites.append(Site(alone[1], thread, alone[0], location))
        return self._sites[verb, location]

    def _access_site(self, access: Access) -> int:
        race = f"this thread {access.verb} memory that {_OTHER} also uses, and nothing orders the two"
        unwritten = "unwritten shared memory", "this thread reads an element that no thread has written"
        return self._site(access.operation, access.verb, "data race", race, unwritten)

    def _barrier_site(self, operation: Operation, verb: str = "waits") -> int:
        name, cause = "divergent barrier", f"this thread waits here, and {_OTHER}"
        return self._site(operation, verb, name, f"{cause} at another barrier", (name, f"{cause} has gone past"))

    def mark_ways_past_barriers(self) -> None:
        """A thread may return instead of waiting at a barrier, but not go round it to the writes beyond."""
        flow = Flow(self._program.module.kernel)
        after = post_dominators(flow)
        for block in flow.blocks:
            for barrier in filter(_waits_at_barrier, block.operations.copy()):
                for later in sorted(after.get(block, ()), key=lambda it: -len(after[it])):
                    if flow.dominates(block, later) or block in (onward := reachable([later])):
                        continue
                    accesses = (access_of(it) for each in flow.blocks if each in onward for it in each.operations)
                    if write := next((it for it in accesses if it and it.writes and self._is_visible(it)), None):
                        site = self._barrier_site(write.operation, "goes on")
                        later.operations.insert(
                            0, _probe(barrier, Event.PASS, site, number=self._barrier_site(barrier))
                        )
                    break

    def _is_visible(self, access: Access) -> bool:
        """Say whether an access is the kernel's, and not the emulation's, to memory that threads can race on."""
        operation, origins = access.operation, self._origins
        if made_in(operation, grid.__file__) or made_in(operation, mbarriers.__file__):
            return False
        return not all(it in self._constant or origins.kind(it) in _PRIVATE for it in origins.of(operation.operands[0]))

    def around(self, operation: Operation) -> Iterator[Operation]:
        """Yield an operation with its probes."""
        opcode, access, after = operation.opcode, access_of(operation), []
        if access is not None and self._is_visible(access):
            event, number = Event.WRITE if access.writes else Event.READ, access.size
            if access.atomic:
                loads = bool(operation.results)
                event, number = (
                    Event.ATOMIC,
                    number | _flags(operation) | events.LOADS * loads | events.STORES * access.writes,
                )
            yield _probe(operation, event, self._access_site(access), operation.operands[0], number)
        elif opcode is ops.STORE and made_in(operation, mbarriers.__file__, "account"):
            after = [_probe(operation, Event.MBARRIER_UPDATE, 0, operation.operands[0])]
        elif opcode.name == "fence":
            yield _probe(operation, Event.FENCE, number=_flags(operation))
        elif opcode is emulation.suspend and operation.attributes["reason"] in (Reason.BARRIER, Reason.ARRIVAL):
            waits = _waits_at_barrier(operation)
            yield _probe(operation, Event.ARRIVE, self._barrier_site(operation), number=int(waits))
            after = [_probe(operation, Event.RESUME)] * waits
        elif opcode is emulation.suspend and made_in(operation, emulation.__file__, "sync_warp"):
            # Shuffles and votes meet too, but order no memory.
            yield _probe(operation, Event.WARP_SYNC)
            after = [_probe(operation, Event.WARP_SYNC, number=1)]
        yield operation
        yield from after
