"""The limits past which a kernel is refused, so that a runaway trace ends within seconds."""

UNROLL = 4096
"""Iterations of one unrolled loop."""
CALL_DEPTH = 64
"""Nested calls at compile time. Run-time recursion counts once."""
STEPS = 400_000
"""Decoded instructions traced for one kernel, counting each unrolled iteration."""
RETRACES = 48
"""Passes over a loop or a recursive function before its types settle."""
