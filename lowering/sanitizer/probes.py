"""Puts calls of the monitor into the MIR.

Most go in after expansion, where a matrix load has become plain loads, and every barrier a suspension. Asynchronous
work goes in before, since its expansion does at once what the hardware does at some later time.
"""

from __future__ import annotations

from collections.abc import Iterator

from bytewarp.lowering.analysis.accesses import Access, Origins, access_of, made_in
from bytewarp.lowering.analysis.uniformity import post_dominators, reachable
from bytewarp.lowering.backends.cpu.records import Reason
from bytewarp.lowering.backends.protocol import Program
from bytewarp.lowering.intrinsics import emulation
from bytewarp.lowering.intrinsics.collectives import grid
from bytewarp.lowering.intrinsics.tensor import async_copy, tma, wgmma
from bytewarp.lowering.intrinsics.tensor import barriers as mbarriers
from bytewarp.lowering.sanitizer import events
from bytewarp.lowering.sanitizer.events import Event, ProductDetails
from bytewarp.lowering.sanitizer.observation import probe
from bytewarp.lowering.sanitizer.problems import AccessProblem, BarrierProblem, MBarrierProblem, ProductProblem, Sites
from bytewarp.lowering.sanitizer.registers import Registers
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Function, Opcode, Operation, Value

_PRIVATE = frozenset({"local", "table", "cpu_record", "cpu_scratch"})
_OBSERVED_WHOLE = frozenset(module.__file__ for module in (grid, mbarriers, async_copy, tma, wgmma))
"""The accesses and barriers in these files' expansions are the emulation's own."""
_ORDERS = {
    "relaxed": 0,
    "acquire": events.ACQUIRES,
    "release": events.RELEASES,
    **dict.fromkeys(("acq_rel", "seq_cst"), events.ACQUIRES | events.RELEASES),
}
_PLAIN_EVENTS: dict[Opcode, Event] = {
    mbarriers.fence_mbarrier_init: Event.MBARRIER_INIT_FENCE,
    async_copy.commit: Event.COPY_COMMIT,
    async_copy.wait: Event.COPY_WAIT,
    tma.fence: Event.PROXY_FENCE,
    tma.commit: Event.TMA_COMMIT,
    tma.wait: Event.TMA_WAIT,
    wgmma.fence: Event.PRODUCT_FENCE,
    wgmma.commit: Event.PRODUCT_COMMIT,
    wgmma.wait: Event.PRODUCT_WAIT,
}
"""Fences, commits and waits, which have no error of their own."""


def probe_intrinsics(program: Program) -> None:
    """Observe asynchronous work, mbarriers, and the waits that expand into loops."""
    for function in program.module.functions.values():
        prober = _IntrinsicProber(program, function)
        prober.registers.probe_uses()
        for block in function.blocks:
            block.operations = [it for old in block.operations for it in (*prober.before(old), old, *prober.after(old))]


def probe_expanded(program: Program) -> None:
    """Observe accesses, fences and barriers, and where each thread starts."""
    prober, module = _AccessProber(program), program.module
    prober.mark_ways_past_barriers()
    for function in module.functions.values():
        for block in function.blocks:
            block.operations = [it for old in block.operations for it in prober.around(old)]
    start = module.kernel.blocks[0].operations
    start.insert(0, probe(start[0], Event.START))


def _flags(operation: Operation) -> int:
    return _ORDERS[operation.attributes["order"]] | events.BLOCK_ONLY * (operation.attributes.get("scope") == "block")


def _is_observed_whole(operation: Operation) -> bool:
    is_ours = operation.location is not None and operation.location.internal
    return is_ours and any(made_in(operation, file) for file in _OBSERVED_WHOLE)


def _suspends(operation: Operation, *reasons: int) -> bool:
    is_one = operation.opcode is emulation.suspend and operation.attributes["reason"] in reasons
    return is_one and not made_in(operation, wgmma.__file__)


def _waits_at_barrier(operation: Operation) -> bool:
    return _suspends(operation, Reason.BARRIER)


class _Prober:
    def __init__(self, program: Program) -> None:
        self._program, self._origins, self._sites = program, Origins(program.module), Sites(program.sites)
        parameters = enumerate(zip(program.module.kernel.parameters, program.module.parameters, strict=True))
        self._constant = {
            value
            for at, (value, facts) in parameters
            if facts.blob_size or facts.exclusive and at not in program.written
        }

    def _can_race(self, pointer: Value) -> bool:
        return not all(it in self._constant or self._origins.kind(it) in _PRIVATE for it in self._origins.of(pointer))

    def _access_site(self, operation: Operation, verb: str) -> int:
        return self._sites.first(AccessProblem, verb, operation.location)


class _IntrinsicProber(_Prober):
    def __init__(self, program: Program, function: Function) -> None:
        super().__init__(program)
        self.registers = Registers(function, self._sites)

    def _mbarrier_site(self, operation: Operation, verb: str) -> int:
        return self._sites.first(MBarrierProblem, verb, operation.location, "the mbarrier")

    def _copy_site(self, operation: Operation, verb: str) -> int:
        return self._access_site(operation, f"starts a copy that {verb}")

    def before(self, operation: Operation) -> Iterator[Operation]:
        opcode, operands, attributes = operation.opcode, operation.operands, operation.attributes
        details: list[Value | int]
        if opcode is grid.sync:
            yield probe(operation, Event.WIDE_ARRIVE, number=events.GRID | events.RELEASES)
        elif opcode.name == "cluster_arrive":
            yield probe(operation, Event.WIDE_ARRIVE, number=_flags(operation))
        elif opcode is mbarriers.init:
            yield probe(operation, Event.MBARRIER_INIT, self._mbarrier_site(operation, "initialises"), operands[0])
        elif opcode is mbarriers.arrive:
            rank = operands[2] if attributes["remote"] else events.OWN_BLOCK
            yield probe(
                operation, Event.MBARRIER_ARRIVE, self._mbarrier_site(operation, "arrives at"), operands[0], rank
            )
        elif opcode is async_copy.arrive:
            yield probe(operation, Event.COPY_ARRIVE, self._mbarrier_site(operation, "arrives at"), operands[0])
        elif opcode is async_copy.start:
            if self._can_race(operands[1]):
                yield probe(operation, Event.COPY_READ, self._copy_site(operation, "reads"), operands[1], operands[2])
            yield probe(
                operation, Event.COPY_WRITE, self._copy_site(operation, "writes"), operands[0], attributes["size"]
            )
        elif opcode is tma.load:
            barrier_site = self._mbarrier_site(operation, "starts a copy that counts on")
            details = [barrier_site, *operands[-2:], *self._box(operation, "reads")]
            yield probe(operation, Event.TMA_LOAD, self._copy_site(operation, "writes"), operands[0], details=details)
        elif opcode in (tma.store, tma.reduce):
            details = [opcode is tma.reduce, *self._box(operation, "writes")]
            yield probe(operation, Event.TMA_STORE, self._copy_site(operation, "reads"), operands[0], details=details)
        elif opcode is wgmma.multiply:
            yield self._product(operation)

    def _box(self, operation: Operation, verb: str) -> list[Value | int]:
        axes = [it for pair in zip(operation.operands[2:], operation.attributes["box"], strict=False) for it in pair]
        size = types.named(operation.attributes["element"]).size
        return [self._copy_site(operation, verb), operation.operands[1], size, *axes]

    def _product(self, operation: Operation) -> Operation:
        count, attributes = len(operation.results), operation.attributes
        (sums, fragment), (b, a) = self.registers.of_product[operation], operation.operands[count + 1 : count + 3]
        (a_transposed, b_transposed), size = attributes["transposed"], types.named(attributes["a"]).size
        details = ProductDetails(
            sums, fragment, a if fragment < 0 else 0, b, a_transposed, b_transposed, 2 * count, size
        )
        site = self._sites.first(ProductProblem, "starts a product", operation.location)
        reads = self._access_site(operation, "starts a product that reads")
        return probe(operation, Event.PRODUCT, site, reads, details=details)

    def after(self, operation: Operation) -> Iterator[Operation]:
        opcode, attributes = operation.opcode, operation.attributes
        if opcode in _PLAIN_EVENTS:
            until_written = attributes.get("until") == ""
            yield probe(operation, _PLAIN_EVENTS[opcode], 0, until_written, attributes.get("pending", 0))
        elif opcode is grid.sync:
            yield probe(operation, Event.WIDE_WAIT, number=events.GRID)
        elif opcode.name == "cluster_wait":
            yield probe(operation, Event.WIDE_WAIT)
        elif opcode is mbarriers.test:
            event = Event.MBARRIER_WAIT if attributes["patient"] else Event.MBARRIER_TEST
            yield probe(
                operation, event, self._mbarrier_site(operation, "waits at"), operation.operands[0], operation.result
            )


class _AccessProber(_Prober):
    def _barrier_site(self, operation: Operation, verb: str = "waits") -> int:
        return self._sites.first(BarrierProblem, verb, operation.location)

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
                        later.operations.insert(0, probe(barrier, Event.PASS, site, number=self._barrier_site(barrier)))
                    break

    def _is_visible(self, access: Access) -> bool:
        """Say whether an access is the kernel's, and not the emulation's, to memory that threads can race on."""
        return not _is_observed_whole(access.operation) and self._can_race(access.operation.operands[0])

    def around(self, operation: Operation) -> Iterator[Operation]:
        """Yield an operation with its probes."""
        opcode, access, after = operation.opcode, access_of(operation), []
        if access is not None and self._is_visible(access):
            event = Event.WRITE if access.writes else Event.READ
            flags = (
                max(operation.attributes.get(name, 1) for name in ("alignment", "gpu_alignment")) - 1
                << events.SIZE_BITS
            )
            if access.atomic:
                event, loads = Event.ATOMIC, bool(operation.results)
                flags = _flags(operation) | events.LOADS * loads | events.STORES * access.writes
            site = self._access_site(operation, access.verb)
            yield probe(operation, event, site, operation.operands[0], access.size | flags)
        elif opcode is ops.STORE and made_in(operation, mbarriers.__file__, "account"):
            after = [probe(operation, Event.MBARRIER_UPDATE, 0, operation.operands[0])]
        elif opcode.name == "fence":
            yield probe(operation, Event.FENCE, number=_flags(operation))
        elif _suspends(operation, Reason.BARRIER, Reason.ARRIVAL):
            waits = _waits_at_barrier(operation)
            yield probe(
                operation, Event.ARRIVE, self._barrier_site(operation, "waits" if waits else "arrives"), number=waits
            )
            after = [probe(operation, Event.RESUME)] * waits
        elif _suspends(operation, Reason.WARP) and made_in(operation, emulation.__file__, "sync_warp"):
            # Shuffles and votes meet too, but order no memory.
            yield probe(operation, Event.WARP_SYNC)
            after = [probe(operation, Event.WARP_SYNC, number=1)]
        yield operation
        yield from after
