"""Operations that lowering adds to the MIR, and that the tracer never emits."""

from __future__ import annotations

from bytewarp.tracer.mir.ir import Effect, Opcode

POLL = Opcode("poll", Effect.ORDER | Effect.FAIL, doc="Ends the thread if another thread has failed a check.")
