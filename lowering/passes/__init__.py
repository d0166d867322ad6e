"""MIR-to-MIR passes, and the API for writing one."""

from bytewarp.lowering.options import Pass

DEFAULT_PASSES: tuple[Pass, ...] = ()
