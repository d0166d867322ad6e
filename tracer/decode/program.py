"""The decoder's result: a register-based control-flow graph that is the same on every CPython version.

A register is a string. A local variable's register is its name, and the register of a cell or free variable holds
the cell. Every other register starts with `$`. On entry the parameters are set, and so is each free variable's cell.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@",
    "and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip
"""The symbol of each arithmetic operator, by its name in `operator`."""
IN_PLACE = {f"i{name.rstrip('_')}": f"{symbol}=" for name, symbol in ARITHMETIC.items()}


class Position(NamedTuple):
    """A span within one line. The columns are None where CPython has none, or the span runs past the line."""

    line: int
    column: int | None = None
    end_column: int | None = None


class Op(enum.Enum):
    """What an instruction does. Each value reads `targets = name(arguments; data)`."""

    CONSTANT = "x = constant(; value)"
    MOVE = "x = move(source)"  # Copies the register even when it is unbound.
    LOAD = "x = load(variable; name)"  # A read of a local variable, which must be bound.
    CLEAR = "x = clear()"  # Makes the register unbound.
    GLOBAL = "x = global(; name)"
    NEW_CELL = "x = new_cell(initial)"  # The initial value may be unbound.
    LOAD_CELL = "x = load_cell(cell; name)"
    STORE_CELL = "store_cell(cell, value; name)"  # An unbound value empties the cell.
    ATTRIBUTE = "x = attribute(owner; name)"
    SPECIAL = "x = special(owner; name)"  # A bound method, looked up on the type: `__enter__` and `__exit__`.
    SET_ATTRIBUTE = "set_attribute(owner, value; name)"
    ITEM = "x = item(owner, index)"
    SET_ITEM = "set_item(owner, index, value)"
    DELETE_ITEM = "delete_item(owner, index)"
    OPERATOR = "x = operator(*operands; name)"  # A name in `operator`: add, iadd, neg, lt, is_, not_, truth, contains.
    CALL = "x = call(callee, *positional, *keyword; keyword_names)"
    CALL_UNPACKED = "x = call_unpacked(callee, iterable[, mapping])"
    TUPLE = "x = tuple(*items)"
    LIST = "x = list(*items)"
    SET = "x = set(*items)"
    DICT = "x = dict(key, value, key, value, ...)"
    SLICE = "x = slice(start, stop, step)"
    APPEND = "append(list, item)"
    EXTEND = "extend(list, iterable)"
    UPDATE = "update(dict, mapping; refuse_duplicates)"
    TO_TUPLE = "x = to_tuple(list)"
    UNPACK = "a, b, ... = unpack(iterable; index_of_starred_target_or_None)"  # Targets are in source order.
    FUNCTION = "x = function(defaults, keyword_defaults, cells; code)"  # Each argument may hold None.
    FORMAT = "x = format(value, spec; conversion)"  # The conversion is "", "s", "r" or "a".
    CONCATENATE = "x = concatenate(*strings)"
    ITERATE = "x = iterate(iterable)"
    LENGTH = "x = length(subject)"
    IS_SEQUENCE = "x = is_sequence(subject)"
    IS_MAPPING = "x = is_mapping(subject)"
    MATCH_KEYS = "x = match_keys(subject, keys)"  # A tuple of the values, or None.
    MATCH_CLASS = "x = match_class(subject, class, keyword_names; positional_count)"  # A tuple, or None.
    IMPORT = "x = import(level, from_list; name)"

    # Exceptions. Only `decode_for_host` gives these, and TRY.
    CAUGHT = "x = caught(; handler)"  # Begins a handler's first block.
    HANDLE = "previous = handle(exception)"  # Sets the exception that is being handled, which may be None.
    CATCHES = "x = catches(exception, classes)"
    CHAIN = "x = chain(exception, cause)"  # The instance that `raise exception from cause` raises.

    # Terminators. Each block ends in exactly one.
    JUMP = "jump() -> target"
    BRANCH = "branch(condition) -> if_true, if_false"  # Tests the truth of any value.
    NEXT = "x = next(iterator) -> body, exhausted"  # Alone in its block, a loop's header. Sets x on the first edge.
    TRY = "try() -> body, handler"  # Always goes to the body, whose blocks name the handler.
    RETURN = "return(value)"
    YIELD = "yield(value) -> resume"  # The value of the `yield` expression is a constant None.
    RAISE = "raise(exception)"  # A class or an instance. A failed `assert` raises AssertionError.
    RERAISE = "reraise([exception])"  # Keeps its context. By default it is the one that is being handled.
    UNSUPPORTED = "unsupported(; (construct, way_out))"

    __hash__ = object.__hash__  # Enum's own is written in Python, and the tracer looks up each instruction.


class Instruction(NamedTuple):
    """One operation on registers."""

    op: Op
    targets: tuple[str, ...]
    arguments: tuple[str, ...]
    data: Any
    position: Position


@dataclass(eq=False)
class Block:
    """Straight-line instructions, the last of which is a terminator."""

    instructions: list[Instruction]
    successors: tuple[int, ...] = ()
    live: frozenset[str] = frozenset()
    """The registers that may be read, from the start of this block, before they are written."""
    handler: int | None = None
    """The block at which control goes on if this one raises. What is live there is live throughout this one."""


@dataclass(eq=False)
class Loop:
    """The blocks `header <= index < end`. Only the header is entered from outside, or by a backward edge.

    A `for` loop also holds the blocks of its body that leave by `break`, `return` or `raise`.
    """

    header: int
    end: int
    assigned: frozenset[str]
    """The registers that the loop writes."""
    yields: bool
    appends: bool
    """The loop is a list or dict comprehension's."""


@dataclass(eq=False)
class Program:
    """A function's blocks. Block 0 is the entry, and every edge goes forward unless it goes to a loop's header."""

    code: CodeType
    blocks: list[Block]
    loops: dict[int, Loop] = field(default_factory=dict)
    """Each loop, by its header."""
    is_generator: bool = False
