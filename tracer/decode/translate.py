"""Turns the graph of stack steps into blocks of register instructions."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from bytewarp.tracer.decode.frame import Constant, Draft, Frame, Marker, Refusal, Slot
from bytewarp.tracer.decode.graph import postorder
from bytewarp.tracer.decode.opcodes import interpret
from bytewarp.tracer.decode.program import Op
from bytewarp.tracer.decode.steps import Step


class _Edge(NamedTuple):
    """A way out of a finished block, and the stack that it carries."""

    source: Draft
    number: int
    stack: list[Slot]


def translate(entry: Step) -> Draft:
    """Return the entry block. Only what can be reached from it is translated."""
    steps = postorder(entry)
    uses = Counter(successor for step in steps for successor in step.successors)
    leaders = {step for step in steps if uses[step] > 1 or step.is_jump_target or step.name in ("FOR_ITER", "SEND")}
    leaders |= {after for step in steps for after in step.successors if after.handler != step.handler}
    frame = Frame(entry.position)
    drafts: dict[Step, Draft] = {}
    waiting: defaultdict[Step, list[_Edge]] = defaultdict(list)
    waiting[entry] = []
    # In this order every edge into a block is known before the block, unless the edge closes a loop.
    for first in reversed(steps):
        if first not in waiting:
            continue
        edges = waiting.pop(first)
        draft = drafts[first] = Draft(first.offset, _joined_stack(frame, edges), handler=first.handler)
        for edge in edges:
            _connect(frame, edge, draft)
        follows_next = uses[first] == 1 and edges[0].source.instructions[-1].op is Op.NEXT
        frame.enter(draft, edges[0].source if follows_next else None)
        last, exits = _run(frame, first, leaders)
        draft.successors = [draft] * len(exits)
        for number, (index, stack) in enumerate(exits):
            target, edge = last.successors[index], _Edge(draft, number, stack)
            if target in drafts:
                _connect(frame, edge, drafts[target])
            else:
                waiting[target].append(edge)
    return drafts[entry]


def _run(frame: Frame, step: Step, leaders: set[Step]) -> tuple[Step, list[tuple[int, list[Slot]]]]:
    """Interpret steps until the block ends. Return the last of them, and the ways out."""
    while True:
        frame.position = step.position
        try:
            interpret(frame, step)
        except Refusal as refusal:
            frame.finish(Op.UNSUPPORTED, data=refusal.args)
        if frame.exits is None and step.successors[0] in leaders:
            frame.finish(Op.JUMP, ways_out=[0])
        if frame.exits is not None:
            return step, frame.exits
        step = step.successors[0]


def _same(first: Slot, second: Slot) -> bool:
    if isinstance(first, Constant) and isinstance(second, Constant):
        return first.value is second.value
    return first is second


def _joined_stack(frame: Frame, edges: list[_Edge]) -> tuple[Slot, ...]:
    """Keep the slots on which all edges agree, and give the others a new register.

    Stacks are aligned at the top: depths differ only before a shared exit, which ignores what lies deeper.
    """
    joined: list[Slot] = []
    for slots in zip(*(reversed(edge.stack) for edge in edges), strict=False):
        if all(_same(slot, slots[0]) for slot in slots):
            joined.append(slots[0])
        else:
            joined.append(next((slot for slot in slots if isinstance(slot, Marker)), None) or frame.temporary())
    return tuple(reversed(joined))


def _connect(frame: Frame, edge: _Edge, target: Draft) -> None:
    """Point an edge at its target, and move the slots that the target keeps in other registers."""
    source = edge.source
    source.successors[edge.number] = target
    moves = [
        (wanted, depth)
        for depth, wanted in enumerate(target.entry_stack, len(edge.stack) - len(target.entry_stack))
        if not isinstance(wanted, Marker) and not _same(wanted, edge.stack[depth])
    ]
    if not moves:
        return
    frame.position = source.instructions[-1].position
    if source.instructions[-1].op is Op.JUMP:
        source.instructions.pop()
    else:
        source = Draft(source.offset, tuple(edge.stack), successors=[target], handler=source.handler)
        edge.source.successors[edge.number] = source
    frame.enter(source)
    frame.stack = list(edge.stack)
    for wanted, depth in reversed(moves):
        if not isinstance(wanted, str) or target.entry_stack.count(wanted) > 1:
            raise TypeError("a loop changes a stack slot that has no register of its own")
        frame.assign(wanted, frame.stack.pop(depth))
    frame.emit(Op.JUMP, ())
