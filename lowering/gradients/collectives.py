"""Barriers and shuffles in the reverse sweep, and the conditions under which threads can meet there again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.lowering.analysis.symbols import Subject
from bytewarp.lowering.analysis.uniformity import Uniformity, is_block_barrier, is_warp_collective, reachable
from bytewarp.lowering.analysis.written import written_parameters
from bytewarp.lowering.gradients.code import Code, device_operation
from bytewarp.lowering.intrinsics.collectives import warp
from bytewarp.lowering.intrinsics.collectives.barriers import sync_threads
from bytewarp.lowering.passes.cursor import Cursor, clone_blocks, rewrite
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Function, Module, Opcode, Operation, Value
from bytewarp.tracer.semantics.formulas import like
from bytewarp.tracer.types import U32, U64

_SHUFFLES = {it.name: it for it in (warp.shuffle, warp.shuffle_up, warp.shuffle_down, warp.shuffle_xor)}
_HALF = 32


def _shuffled(value: Any, selector: Any, mask: Any, kind: str, width: int) -> Any:
    if kind == "warp_shuffle":
        return warp.shuffle(value, selector, mask, width)
    if kind == "warp_shuffle_xor":
        return warp.shuffle_xor(value, selector, mask, width)
    return (warp.shuffle_up if kind == "warp_shuffle_up" else warp.shuffle_down)(value, selector, mask, width)


def _unshuffled(gradient: Any, selector: Any, mask: Any, kind: str, width: int, is_constant: bool) -> Any:
    """Return the sum of the gradients of the lanes that read this one."""
    own, present, nothing = warp.lane(), warp.ballot(True, mask), like(gradient, 0)
    source = _shuffled(like(selector, own), selector, mask, kind, width)
    if is_constant and kind != "warp_shuffle":  # At most one other lane has read it.
        step = int(selector) & 31
        reader = own ^ step if kind == "warp_shuffle_xor" else own + step if kind == "warp_shuffle_up" else own - step
        theirs, read = warp.shuffle((gradient, source), reader & 31, mask)
        is_reader = reader != own and 0 <= reader < 32 and int(present) >> reader & 1 == 1 and read == own
        return (theirs if is_reader else nothing) + (gradient if source == own else nothing)
    total, waiting = nothing, present
    while waiting:  # Once for each lane that was read.
        chosen = warp.shuffle(source, warp.highest(waiting), mask)
        share = warp.sum(gradient if source == chosen else nothing, mask)
        total = share if chosen == own else total
        waiting &= ~warp.ballot(source == chosen, mask)
    return total


SHUFFLED = device_operation(_shuffled, effects=Effect.ORDER, convergent=True, traits={"warp"})
"""A shuffle of one float, which the tracer spells as shuffles of its bits."""
_UNSHUFFLED = device_operation(_unshuffled, effects=Effect.ORDER, convergent=True, traits={"warp"})


def join_shuffles(function: Function) -> None:
    """Replace the shuffles of a float's bits by `SHUFFLED`."""
    joined = set()
    for at in rewrite(function):
        if at.operation.opcode is ops.BITCAST and at.operation.result.type.is_float:
            value, words = _shuffled_float(at)
            if value is not None and not any(len(at.users(it.result)) > 1 for it in words):
                attributes = {"kind": words[0].opcode.name, **words[0].attributes}
                at.replace(at.emit(SHUFFLED, value, *words[0].operands[1:], **attributes))
                joined.update(words)
    for at in rewrite(function):
        if at.operation in joined:
            at.replace(Constant(U32, 0))


def _shuffled_float(at: Cursor) -> tuple[Value | None, list[Operation]]:
    """Match the code of `lanes._shuffle` that ends at the cursor. Return the float, and the shuffles of its words."""

    def before(value: Value | None, opcode: Opcode) -> Value | None:
        made = value and at.definition(value, opcode)
        by_half = made and all(isinstance(it, Constant) and it.value == _HALF for it in made.operands[1:])
        return made.operands[0] if made and by_half else None

    def unconverted(value: Value | None) -> Value | None:
        return before(value, ops.CONVERT) or value

    bits = at.operation.operands[0]
    both = at.definition(bits, ops.OR) if bits.type is U64 else None
    parts = [both.operands[1], before(both.operands[0], ops.SHIFT_LEFT)] if both else [bits]
    made = [(word := unconverted(part)) and at.definition(word) for part in parts]
    words = [it for it in made if it and it.opcode.name in _SHUFFLES]
    if len(words) < len(parts):
        return None, []
    sent = [unconverted(it.operands[0]) for it in words]
    value = before(sent[0], ops.BITCAST)
    is_whole = not both or before(sent[1], ops.SHIFT_RIGHT) is sent[0]
    return value if is_whole and value and value.type is at.operation.result.type else None, words


def unshuffle(code: Code, operation: Operation, gradient: Value, primal: Callable[[Value], Value]) -> Value:
    _, selector, mask = operation.operands
    attributes: dict[str, Any] = operation.attributes | {"is_constant": isinstance(selector, Constant)}
    return code.emit(_UNSHUFFLED, gradient, primal(selector), primal(mask), **attributes)


def is_mirrored(operation: Operation) -> bool:
    """Say whether an operation is a barrier that the reverse sweep repeats."""
    return is_block_barrier(operation) or operation.opcode is warp.sync


def mirror(code: Code, barrier: Operation, primal: Callable[[Value], Value]) -> None:
    code.append(warp.sync if barrier.opcode is warp.sync else sync_threads, [primal(barrier.operands[0])])


def check_convergence(module: Module, block: tuple[int, int, int], sharing: Collection[Operation]) -> bool:
    """Refuse a collective that some threads may skip after they have met or have shared memory with the others.

    A thread that has returned counts as arrived. In the backward kernel it is still running, in its reverse sweep.
    `sharing` has the accesses through which a gradient may pass from one thread to another. Return whether all
    threads of a block can meet once more at the end.
    """
    function = module.kernel
    met = reachable(it for it in function.blocks if any(op.opcode.convergent or op in sharing for op in it.operations))
    # A thread that returns before that does no harm. The analysis ignores it, as it does one that fails.
    early = [it.terminator for it in function.blocks if it not in met and it.terminator.opcode is ops.RETURN]
    for last in early:
        last.opcode = ops.EXIT
    for is_collective, shape in ((is_block_barrier, None), (is_warp_collective, block)):
        if any(map(is_collective, function.operations())):
            written = [function.parameters[position] for position in written_parameters(module)]
            _check_forks(met, Uniformity(Subject(module), written, shape), is_collective)
    for last in early:
        last.opcode = ops.RETURN
    return not (early and any(it.opcode.convergent for it in function.operations()))


def end_early_threads_apart(function: Function) -> None:
    """Give the threads that returned before the first barrier their own copy of the backward kernel's last blocks.

    They count as arrived only once they have ended, so they must not wait where the others will join them.
    """
    waiting = {it for it in function.blocks if any(map(is_block_barrier, it.operations))}
    met = reachable(it for it in function.blocks if it in waiting)
    entries = [edge for it in function.blocks if it not in met for edge in it.terminator.edges if edge.target in met]
    early = [edge for edge in entries if waiting.isdisjoint(reachable([edge.target]))]
    shared = reachable(edge.target for edge in early)
    blocks = [it for it in function.blocks if it in shared]
    copies = dict(zip(blocks, clone_blocks(blocks, {}), strict=True))
    for edge in early:
        edge.target = copies[edge.target]
    function.blocks = reverse_postorder(function)


def _check_forks(blocks: Iterable[Block], uniformity: Uniformity, is_collective: Callable[[Operation], bool]) -> None:
    for fork in blocks:
        last = fork.terminator
        if last.opcode is not ops.BRANCH or last.operands[0] not in uniformity.divergent:
            continue
        if last.location and last.location.file == warp.__file__:  # Its scans keep the lanes of each mask together.
            continue
        common = uniformity.after.get(fork, set()) - {fork}
        apart = [it for it in reachable(fork.successors, common.__contains__) if it not in common]
        for operation in (op for it in apart if it in uniformity.parted for op in it.operations):
            if is_collective(operation):
                raise CompileError(
                    "a barrier or a warp operation that only some threads may reach has no derivative",
                    "let every thread reach it, or return before the first barrier, shuffle or shared access",
                    operation.location,
                    [("threads may part here", last.location)] if last.location else [],
                )
