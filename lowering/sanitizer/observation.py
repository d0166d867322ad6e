"""The MIR operation that calls the monitor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bytewarp.lowering.intrinsic import Effect, Intrinsic
from bytewarp.lowering.llvm.builder import Operand, i64
from bytewarp.lowering.sanitizer import events
from bytewarp.lowering.sanitizer.events import Event
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.types import I64

_WORD = 8


def _call_monitor(emitter: Any, operation: Operation, *operands: Operand) -> None:
    casts = {"pointer": "ptrtoint", "signed": "sext"}
    first, *rest = (
        emitter.cast(casts.get(value.type.kind, "zext"), operand, "i64")
        for value, operand in zip(operation.operands, operands, strict=True)
    )
    if len(rest) > 1:
        details = emitter.allocate(_WORD * (1 + len(rest)), _WORD)
        for index, word in enumerate([i64(len(rest)), *rest]):
            emitter.store(word, emitter.offset(details, _WORD * index), _WORD)
        rest = [emitter.cast("ptrtoint", details, "i64")]
    event, site = operation.attributes["event"], operation.attributes["site"]
    if event == Event.START:
        first = emitter.cast("ptrtoint", emitter.context["block"], "i64")
    thread = emitter.cast("ptrtoint", emitter.context["thread"], "i64")
    emitter.call("void", events.OBSERVER, i64(event), i64(site), thread, first, *rest)


_OBSERVE = Intrinsic(_call_monitor, name="cpu_observe", effects=Effect.ORDER, traits={"scheduled"}, cpu=_call_monitor)


def probe(
    at: Operation,
    event: Event,
    site: int = 0,
    first: Value | int = 0,
    number: Value | int = 0,
    details: Sequence[Value | int] = (),
) -> Operation:
    """Return an operation that tells the monitor of an event, with a number or with several details."""
    operands = [it if isinstance(it, Value) else Constant(I64, int(it)) for it in (first, *(details or [number]))]
    # A spin loop that only looks at the monitor is still one.
    return Operation(_OBSERVE, operands, [], {"event": int(event), "site": site, "steady": True}, at.location)
