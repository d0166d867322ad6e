"""The limits past which a kernel is refused, so that a runaway trace ends within seconds."""

UNROLL = 4096
"""Iterations of one unrolled loop."""
CALL_DEPTH = 64
"""Nested calls at compile time. Run-time recursion counts once."""
GENERATOR_DEPTH = 8
"""Activations of one generator function within each other. Each level's frame is held in registers."""
STEPS = 250_000
"""Decoded instructions traced for one kernel, counting each unrolled iteration."""
CASES = 256
"""Combinations of types that the operands of one operation may have."""
RETRACES = 48
"""Passes over a loop or a recursive function before its types settle."""
