"""Makes a loop that waits on a plain load, such as `while flag[0] == 0: pass`, read the memory afresh each time.

LLVM would load the flag once and never end. As an atomic load, it makes the loop a spin wait like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from bytewarp.lowering.analysis.accesses import Origins, access_of
from bytewarp.lowering.analysis.variance import varying_values
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Module, Operation, Value
from bytewarp.tracer.types import BOOL, GLOBAL, I64, SHARED, U8


def make_polling_atomic(module: Module) -> bool:
    """Rewrite the loads of each loop that only another thread's write can end. Return whether there was any."""
    origins: Origins | None = None
    polled: set[Operation] = set()
    for function in module.functions.values():
        flow = Flow(function)
        for body in flow.loops().values():
            # Most loops count, which shows without a look at memory.
            if _may_wait(flow, body, _is_plain_load):
                origins = origins or Origins(module)
                polled.update(_polled_loads(flow, body, origins))
        for block in flow.blocks if polled else ():
            block.operations = [it for old in block.operations for it in (_atomic(old) if old in polled else [old])]
    return bool(polled)


def _is_plain_load(operation: Operation) -> bool:
    access = access_of(operation)
    return access is not None and not (access.atomic or access.writes)


def _may_wait(flow: Flow, body: list[Block], is_steady: Callable[[Operation], bool]) -> bool:
    varying = varying_values(flow, body, is_steady)
    return not any(block.terminator.operands[0] in varying for block in body if block.terminator.opcode is ops.BRANCH)


def _polled_loads(flow: Flow, body: list[Block], origins: Origins) -> list[Operation]:
    operations = [operation for block in body for operation in block.operations]
    if any(operation.opcode.name == "cpu_suspend" for operation in operations):
        return []  # On the CPU, a thread that is resumed loads everything again.
    writers = (it for it in operations if Effect.WRITE in it.opcode.effects)
    written = {root for it in writers for value in it.operands if value.type.is_pointer for root in origins.of(value)}
    loads = [it for it in operations if _is_plain_load(it) and written.isdisjoint(origins.of(it.operands[0]))]
    if not _may_wait(flow, body, set(loads).__contains__):
        return []
    return [
        it
        for it in loads
        if it.operands[0].type in (GLOBAL, SHARED) and it.attributes["alignment"] >= it.results[0].type.size
    ]


def _atomic(load: Operation) -> Iterator[Operation]:
    from bytewarp.lowering.intrinsics.memory import atomic  # Slow to import.

    pointer, location = load.operands[0], load.location
    attributes = {"order": "acquire", "scope": "block" if pointer.type is SHARED else "system", "steady": True}
    for index, result in enumerate(load.results):
        place, loaded = Value(pointer.type), Value(U8) if result.type is BOOL else result
        yield Operation(ops.OFFSET, [pointer, Constant(I64, index)], [place], {"scale": result.type.size}, location)
        yield Operation(atomic.load, [place], [loaded], dict(attributes), location)
        if loaded is not result:
            yield Operation(ops.NOT_EQUAL, [loaded, Constant(U8, 0)], [result], {}, location)
