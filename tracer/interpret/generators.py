"""Generators. A suspended one is an object in the heap, and resuming it is a call."""

from __future__ import annotations

from collections.abc import Mapping

from bytewarp.tracer.context import Context
from bytewarp.tracer.interpret.frame import Frame
from bytewarp.tracer.interpret.paths import Pending
from bytewarp.tracer.mir.ir import Constant
from bytewarp.tracer.values.abstract import EXHAUSTED, Abstract, Body, Dict, Generator, Reference, Static

_FINISHED = Static(-1)


def _stopped_at(body: Body, block: int, registers: Mapping[str, Abstract]) -> Generator:
    return Generator((Static(block), Dict(registers.values(), tuple(registers))), (body, (block,)))


def start(context: Context, body: Body, registers: Mapping[str, Abstract]) -> Reference:
    return context.allocate(_stopped_at(body, 0, registers))


def suspend(context: Context, generator: Abstract, body: Body, block: int, registers: Mapping[str, Abstract]) -> None:
    assert isinstance(generator, Reference)
    context.mutate(generator, _stopped_at(body, block, registers))


def dispatch(frame: Frame, generator: Reference, pending: Pending) -> None:
    """Send a path to each block at which the generator may have stopped."""
    tracer, outer = frame.tracer, frame.registers
    state = tracer.content(generator)
    assert isinstance(state, Generator)
    tracer.mutate(generator, Generator([_FINISHED], (frame.body, ())))
    for block, saved in zip(state.tag[1], state.items[1:], strict=True):
        assert isinstance(saved, Dict)
        frame.registers = {**outer, **dict(zip(saved.tag, saved.items, strict=True))}
        here = tracer.truth(tracer.operate("eq", state.items[0], block))
        if not isinstance(here, Constant):
            tracer.block, elsewhere = frame.fork(here), tracer.block
            frame.go_to(block, pending)
            tracer.block = elsewhere
        elif here.value:
            frame.go_to(block, pending)
            return
    frame.leave(EXHAUSTED, pending)
