"""Operations that carry what the checker must know. They compute nothing, and are gone before the passes run."""

from __future__ import annotations

import itertools

from bytewarp.errors import Location
from bytewarp.lowering.passes.cursor import rewrite
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Effect, Function, Module, Opcode, Operation

DISJOINT = Opcode("disjoint", doc="The operand: a parameter that is the pointer of a `DisjointSlice`.")
CLAIM = Opcode("claim", doc="The operand, which is coordinate `axis` of a `ThreadIndex` with `axes` coordinates.")
STRIDE = Opcode("stride", doc="The operand, which leads from one index of a grid-stride loop to the thread's next.")
OWN = Opcode(
    "own",
    doc="""The first operand, through which a `DisjointSlice` is about to be indexed by the others. With a `tile`, they
    count from the corner of the part with that shape that each `owner` has.""",
)
ENTER = Opcode("unsafe_enter", Effect.ORDER, doc="Begins the body of `with unsafe()`.")
LEAVE = Opcode("unsafe_leave", Effect.ORDER, doc="Ends it.")

MARKERS = frozenset({DISJOINT, CLAIM, STRIDE, OWN, ENTER, LEAVE})
_Stack = tuple[Location, ...]
"""The frames that are inside a `with unsafe()`, outermost first."""


def remove_markers(module: Module) -> None:
    for at in rewrite(module):
        if at.operation.opcode in MARKERS:
            at.replace(*at.operation.operands[:1])


def vouched_for(function: Function) -> set[Operation]:
    """Return the operations that every path reaches within a `with unsafe()` of their own function or of a caller.

    So a generator that yields inside one does not vouch for the loop that it feeds.
    """
    if not any(operation.opcode is ENTER for operation in function.operations()):
        return set()
    flow, found = Flow(function), set[Operation]()
    entering: dict[Block, _Stack] = {flow.blocks[0]: ()}
    changed = True
    while changed:
        changed, found = False, set()
        for block in flow.blocks:
            stack = entering[block]
            for operation in block.operations:
                frames = [_frame(link) for link in operation.location.visible()] if operation.location else []
                if operation.opcode is ENTER:
                    stack += tuple(frames[:1])
                elif operation.opcode is LEAVE:
                    # A generator that was abandoned inside a `with` has left its entry above this one.
                    stack = stack[: max((n for n, frame in enumerate(stack) if frame in frames[:1]), default=None)]
                elif any(frame in stack for frame in frames):
                    found.add(operation)
            for successor in block.successors:
                common = _common_start(stack, entering.get(successor, stack))
                changed |= common != entering.get(successor, common)
                entering[successor] = common
    return found


def _common_start(one: _Stack, other: _Stack) -> _Stack:
    return tuple(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def _frame(location: Location) -> Location:
    return Location(location.file, 0, location.function, caller=location.caller)
