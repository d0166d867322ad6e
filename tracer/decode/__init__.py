"""The decoder: the only code that knows an opcode or a CPython version."""
