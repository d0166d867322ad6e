"""Reads a compiled kernel's MIR for tests."""

from collections import Counter

from bytewarp.extend import parse_module


def opcodes(compiled):
    """Counts the operations by name. A search of the text would also find words in the source files' paths."""
    functions = parse_module(compiled.mir).functions.values()
    return Counter(each.opcode.name for function in functions for block in function.blocks for each in block.operations)
