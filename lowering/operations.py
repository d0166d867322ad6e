"""Operations that lowering adds to the MIR, and that the tracer never emits."""

from __future__ import annotations

from bytewarp.tracer.mir.ir import Effect, Opcode

POSITIONS = frozenset({"thread_idx", "block_idx", "block_dim", "grid_dim", "global_id", "global_size"})
"""The names of the intrinsics that say where a thread is in its launch."""

POLL = Opcode("poll", Effect.ORDER | Effect.FAIL, doc="Ends the thread if another thread has failed a check.")
BEGIN_THREAD = Opcode(
    "begin_thread",
    Effect.ORDER,
    doc="""Starts the user's thread whose `block_idx` and `thread_idx` along `axis` are the operands, and gives true.
    A branch on the result leads first to its work, which holds all of the kernel's checks. One that fails reports
    this thread, and goes on along the branch's second edge.""",
)
