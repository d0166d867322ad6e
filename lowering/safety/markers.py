"""Operations that carry what the checker must know. They compute nothing, and are gone before the passes run."""

from __future__ import annotations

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


def remove_markers(module: Module) -> None:
    for at in rewrite(module):
        if at.operation.opcode in MARKERS:
            at.replace(*at.operation.operands[:1])


def vouched_for(function: Function) -> set[Operation]:
    """Return the operations that every path reaches within a `with unsafe()` of their own function or of a caller.

    So a generator that yields inside one does not vouch for the loop that it feeds.
    """
    flow, found = Flow(function), set()
    leaving: dict[Block, tuple[Location | None, ...]] = {}
    changed = True
    while changed:
        changed, found = False, set()
        for block in flow.blocks:
            stacks = [leaving[source] for source, _ in flow.incoming[block] if source in leaving] or [()]
            levels = enumerate(zip(*stacks, strict=False))
            stack = stacks[0][: next((n for n, level in levels if len(set(level)) > 1), min(map(len, stacks)))]
            for operation in block.operations:
                if operation.opcode is ENTER:
                    stack += (_frame(operation.location and operation.location.visible()[0]),)
                elif operation.opcode is LEAVE:
                    stack = stack[:-1]
                elif stack and operation.location and any(_frame(it) in stack for it in operation.location.chain()):
                    found.add(operation)
            changed |= leaving.get(block) != stack
            leaving[block] = stack
    return found


def _frame(location: Location | None) -> Location | None:
    return location and Location(location.file, 0, location.function, caller=location.caller)
