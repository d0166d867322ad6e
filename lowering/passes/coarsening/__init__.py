"""Thread coarsening: one hardware thread does the work of several of the user's threads, its *lanes*.

The lanes run in lockstep where they can, with wide accesses and their loads in flight together (`lockstep`). Where they
cannot, as at a ragged end or when a check would fail, they run the original code one after another (`serial`).
"""

from __future__ import annotations

from bytewarp.lowering.analysis.accesses import is_ours
from bytewarp.lowering.analysis.written import written_parameters
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.operations import POSITIONS
from bytewarp.lowering.requests import request_may_hold
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Effect, Module, Operation

_MIN_THREADS = 1 << 19
"""A smaller launch fills a large GPU about twice, and is bound by latency."""
_MAX_OPERATIONS = 200
_PRIVATE_EFFECTS = frozenset({ops.LOAD, ops.STORE, ops.CHECK, ops.ASSUME, *ops.TERMINATORS})


def coarsen_threads(module: Module) -> None:
    """In large launches of a light kernel whose threads are independent, let each GPU thread do the work of several."""
    if _has_independent_threads(module) and _loops_unroll(module):  # The request would cost any other a variant.
        if any(request_may_hold(module, position, _MIN_THREADS) for position in written_parameters(module)):
            _coarsen(module, _MIN_THREADS)


def force_coarsening(module: Module) -> None:
    """Do what `coarsen_threads` does, but for launches of any size, and on the CPU too. This is for tests."""
    if _has_independent_threads(module):
        _coarsen(module, 0)


def _coarsen(module: Module, min_threads: int) -> None:
    from bytewarp.lowering.passes.coarsening.rewriting import coarsen  # Slow to import.

    coarsen(module, min_threads, _MAX_OPERATIONS)


def _has_independent_threads(module: Module) -> bool:
    """Say whether the kernel is short, and has no operation by which a thread could tell where or when it runs."""
    operations = list(module.kernel.operations())
    return len(operations) <= _MAX_OPERATIONS and all(map(_is_private, operations))


def _loops_unroll(module: Module) -> bool:
    if not Flow(module.kernel).loops():
        return True
    from bytewarp.lowering.passes.coarsening.paths import Unprofitable
    from bytewarp.lowering.passes.coarsening.unrolling import unrolled

    try:
        return bool(unrolled(module.kernel, _MAX_OPERATIONS))
    except Unprofitable:
        return False


def _is_private(operation: Operation) -> bool:
    opcode = operation.opcode
    if not isinstance(opcode, Intrinsic):
        return opcode.effects is Effect.NONE or opcode in _PRIVATE_EFFECTS
    if opcode.effects or opcode.convergent or "inline_ptx" in opcode.traits or not is_ours(operation):
        return False
    # With no operands, it reads a register such as the lane's number.
    return bool(operation.operands) or opcode.name in POSITIONS
