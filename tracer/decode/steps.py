"""Reads bytecode into a graph of steps: stack operations with jumps, fusions and argument encodings removed."""

from __future__ import annotations

import dis
import itertools
import opcode
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from bytecode import ConcreteBytecode, ConcreteInstr
from bytecode.instr import UNSET

from bytewarp.tracer.decode.program import Position

Span = tuple[int, int | None, int | None, int | None]
"""A line, an end line, a column and an end column."""


@dataclass(eq=False, slots=True)
class Step:
    """One stack operation, named after its opcode.

    BRANCH leads to its true and then its false successor. FOR_ITER and SEND lead to the body and then the exit, and
    their argument is the change in the stack's depth on the way to the exit.
    """

    name: str
    argument: Any
    span: Span
    offset: int
    effect: int = 0
    """The change in the stack's depth on the way to the first successor."""
    successors: list[Step] = field(default_factory=list)
    is_jump_target: bool = False
    handler: int | None = None
    """The offset of the handler of this step's exceptions, if handlers are read."""

    @property
    def position(self) -> Position:
        line, end_line, column, end_column = self.span
        return Position(line, column, end_column) if end_line == line else Position(line)


_VERSION = sys.version_info[:2]
_SKIPPED = frozenset({"CACHE", "COPY_FREE_VARS", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "RESUME"})
_JUMPS = frozenset({"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})
_FINAL = frozenset({"RAISE_AGAIN", "RAISE_FROM", "RAISE_VARARGS", "RERAISE", "RETURN_VALUE", "TRY"})
_EFFECTS = {
    **dict.fromkeys(("COPY", "LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "PUSH_NULL", "RETURN_GENERATOR"), 1),
    **dict.fromkeys(("IS_NONE", "LOAD_ATTR", "SEND", "TO_BOOL", "TRY"), 0),
    **dict.fromkeys(("BRANCH", "COMPARE_OP", "POP_TOP", "RETURN_VALUE", "STORE_FAST"), -1),
    "FOR_ITER": 1,
    "LOAD_SUPER_ATTR": -2,
}
_CALL_SLOTS = {"CALL": 1, "CALL_KW": 2}
"""How many slots a call removes beside its arguments. In 3.11 `dis` shares them out between two opcodes."""
_COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")
_COMPARISON_SHIFT = {(3, 11): 0, (3, 12): 4}.get(_VERSION, 5)
_NAMED = frozenset(dis.opname[code] for code in dis.hasname)
_VARIABLE = frozenset(dis.opname[code] for code in (*dis.haslocal, *dis.hasfree))
_NULL = ("PUSH_NULL", None)

_Operations = list[tuple[str, Any]]


class _Tables:
    """What the integer arguments of one code object index."""

    def __init__(self, code: CodeType) -> None:
        self.constants = code.co_consts
        self.names = code.co_names
        cells = (name for name in code.co_cellvars if name not in code.co_varnames)
        self.variables = (*code.co_varnames, *cells, *code.co_freevars)


def _global(tables: _Tables, argument: int) -> _Operations:
    load = ("LOAD_GLOBAL", tables.names[argument >> 1])
    if not argument & 1:
        return [load]
    return [load, _NULL] if _VERSION >= (3, 13) else [_NULL, load]


def _attribute(name: str, shift: int) -> Callable[[_Tables, int], _Operations]:
    """A method load is the bound method and a NULL: a call drops the NULL, whichever side it is on."""
    return lambda tables, argument: [(name, tables.names[argument >> shift])] + [_NULL] * (shift > 0 and argument & 1)


def _pair(first: str, second: str) -> Callable[[_Tables, int], _Operations]:
    return lambda tables, argument: [
        (first, tables.variables[argument >> 4]),
        (second, tables.variables[argument & 15]),
    ]


def _comparison(tables: _Tables, argument: int) -> _Operations:
    to_bool = _VERSION >= (3, 13) and bool(argument & 16)
    return [("COMPARE_OP", _COMPARISONS[argument >> _COMPARISON_SHIFT]), *[("TO_BOOL", None)] * to_bool]


def _described(table: str, argument: int) -> Any:
    """Look an argument up in one of the running interpreter's own tables."""
    return getattr(opcode, table)[argument]


def _common_constant(tables: _Tables, argument: int) -> _Operations:
    value = _described("_common_constants", argument)
    is_shortcut = any(value is builtin for builtin in (all, any, tuple, list, set, frozenset))
    return [("LOAD_SHORTCUT" if is_shortcut else "LOAD_CONST", value)]


_EXPANSIONS: dict[str, Callable[[_Tables, int], _Operations]] = {
    "BINARY_OP": lambda tables, argument: [("BINARY_OP", _described("_nb_ops", argument)[1])],
    "CALL_INTRINSIC_1": lambda tables, argument: [(_described("_intrinsic_1_descs", argument), None)],
    "CALL_INTRINSIC_2": lambda tables, argument: [(_described("_intrinsic_2_descs", argument), None)],
    "COMPARE_OP": _comparison,
    "IMPORT_NAME": lambda tables, argument: [("IMPORT_NAME", tables.names[argument >> 2 * (_VERSION >= (3, 15))])],
    "KW_NAMES": lambda tables, argument: [("LOAD_CONST", tables.constants[argument])],
    "LOAD_ASSERTION_ERROR": lambda tables, argument: [("LOAD_CONST", AssertionError)],
    "LOAD_ATTR": _attribute("LOAD_ATTR", int(_VERSION >= (3, 12))),
    "LOAD_COMMON_CONSTANT": _common_constant,
    "LOAD_CONST": lambda tables, argument: [("LOAD_CONST", tables.constants[argument])],
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": _pair("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_LOAD_FAST": _pair("LOAD_FAST", "LOAD_FAST"),
    "LOAD_GLOBAL": _global,
    "LOAD_METHOD": lambda tables, argument: [("LOAD_ATTR", tables.names[argument]), _NULL],
    "LOAD_SMALL_INT": lambda tables, argument: [("LOAD_CONST", argument)],
    "LOAD_SPECIAL": lambda tables, argument: [("LOAD_SPECIAL", _described("_special_method_names", argument))],
    "LOAD_SUPER_ATTR": _attribute("LOAD_SUPER_ATTR", 2),
    "RETURN_CONST": lambda tables, argument: [("LOAD_CONST", tables.constants[argument]), ("RETURN_VALUE", None)],
    "RETURN_VALUE": lambda tables, argument: [("RETURN_VALUE", None)],
    "STORE_FAST_LOAD_FAST": _pair("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": _pair("STORE_FAST", "STORE_FAST"),
    "TO_BOOL": lambda tables, argument: [("TO_BOOL", None)],
    "YIELD_VALUE": lambda tables, argument: [("YIELD_VALUE", None)],
    **dict.fromkeys(
        ("LOAD_CLOSURE", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK"),
        lambda tables, argument: [("LOAD_FAST", tables.variables[argument])],
    ),
}

_BRANCH = ("BRANCH", None)
_CONDITIONAL_JUMPS: dict[str, tuple[_Operations, bool]] = {
    "JUMP_IF_TRUE_OR_POP": ([("COPY", 1), _BRANCH, ("POP_TOP", None)], True),
    "JUMP_IF_FALSE_OR_POP": ([("COPY", 1), _BRANCH, ("POP_TOP", None)], False),
    **{
        f"POP_JUMP_{direction}IF_{condition}": row
        for direction in ("", "FORWARD_", "BACKWARD_")
        for condition, row in {
            "TRUE": ([_BRANCH], True),
            "FALSE": ([_BRANCH], False),
            "NONE": ([("IS_NONE", None), _BRANCH], True),
            "NOT_NONE": ([("IS_NONE", None), _BRANCH], False),
        }.items()
    },
}
"""Each conditional jump's operations, and the outcome of their BRANCH on which it jumps."""


_JUMPS_ON_BOOLS = _VERSION >= (3, 13)
"""A conditional jump then cannot raise. CPython leaves some out of their `try`, which a loop seems to enter anew."""


def has_handlers(code: CodeType) -> bool:
    """Say whether some code holds a `try` or a `with` statement."""
    return dis.opmap["PUSH_EXC_INFO"] in code.co_code[::2]


def read_steps(code: CodeType, for_host: bool = False) -> Step:
    """Return the entry of a code object's graph. Only the host's has exception handlers, and the causes of `raise`."""
    return _Reader(code, for_host).read()


class _Reader:
    def __init__(self, code: CodeType, for_host: bool) -> None:
        self.for_host, self.reads_handlers = for_host, for_host and has_handlers(code)
        self.first_line = code.co_firstlineno
        self.tables = _Tables(code)
        self.bytecode = ConcreteBytecode.from_code(code)
        self.instructions: dict[int, ConcreteInstr] = {}
        offset = 0
        for instruction in self.bytecode:
            assert isinstance(instruction, ConcreteInstr)
            if instruction.name != "CACHE":
                self.instructions[offset] = instruction
            offset += instruction.size // 2
        offsets = list(self.instructions)
        self.following = dict(zip(offsets, [*offsets[1:], offset], strict=True))

    def read(self) -> Step:
        entry = Step("NOP", None, (self.first_line, None, None, None), -1)
        guarded = set() if self.reads_handlers else self._guarded_offsets()
        first: dict[int, Step] = {}
        edges = [(entry, [0])]
        span, previous = entry.span, "NOP"
        for offset, instruction in self.instructions.items():
            name, previous_span = instruction.name, span
            location = instruction.location
            if location is not None and location.lineno:
                span = (location.lineno, location.end_lineno, location.col_offset, location.end_col_offset)
            if offset in guarded:
                # CPython marks the `try:` line with a NOP, just before the code that it guards.
                first[offset] = Step("TRY", None, previous_span if previous == "NOP" else span, offset)
            elif name not in _SKIPPED and name not in _JUMPS:
                steps = self._expand(instruction, offset, span, with_keywords=previous == "KW_NAMES")
                first[offset] = steps[0]
                edges.extend(self._link(steps, instruction, offset))
            if name != "PRECALL":
                previous = name
        for step, targets in edges:
            resolved = [self._resolve(target, first, step.span) for target in targets]
            jumps_on_true = step.name == "BRANCH" and _CONDITIONAL_JUMPS[self.instructions[step.offset].name][1]
            step.successors += resolved
            if jumps_on_true:
                step.successors.reverse()
        if self.reads_handlers:
            self._add_handlers(entry, first)
        return entry

    def _add_handlers(self, entry: Step, first: dict[int, Step]) -> None:
        """Put an ENTER_TRY on each edge into a guarded range. Its second successor is the handler's CATCH."""
        catches: dict[int, Step] = {}
        handlers: dict[int, int] = {}
        for row in self.bytecode.exception_table:
            handlers |= dict.fromkeys(range(row.start_offset, row.stop_offset + 1), row.target)
            start = self._resolve(row.target, first, entry.span)
            stack = row.stack_depth, row.push_lasti, row.target
            catches.setdefault(row.target, Step("CATCH", stack, start.span, row.target, 1 + row.push_lasti, [start]))
        for before, offset in itertools.pairwise(self.instructions) if _JUMPS_ON_BOOLS else ():
            if self.instructions[offset].name in _CONDITIONAL_JUMPS and before in handlers:
                handlers.setdefault(offset, handlers[before])
        steps = [entry, *catches.values()]
        seen = set(steps)
        for step in steps:
            steps += [successor for successor in dict.fromkeys(step.successors) if successor not in seen]
            seen.update(step.successors)
            # PUSH_EXC_INFO cannot fail, and makes a slot that its own handler needs.
            step.handler = None if step.name in ("CATCH", "PUSH_EXC_INFO") else handlers.get(step.offset)
        for step in steps:
            for number, target in enumerate(step.successors):
                if target.handler is not None and target.handler != step.handler:
                    ways = [target, catches[target.handler]]
                    step.successors[number] = Step("ENTER_TRY", None, target.span, target.offset, 0, ways)
                    step.successors[number].handler = step.handler

    def _guarded_offsets(self) -> set[int]:
        """Return the offsets inside a `try`. Other handlers only clean up after `with`, comprehensions, generators."""
        guarded: set[int] = set()
        for entry in self.bytecode.exception_table:
            if (
                self.instructions[entry.target].name == "PUSH_EXC_INFO"
                and self.instructions[self.following[entry.target]].name != "WITH_EXCEPT_START"
            ):
                guarded.update(range(entry.start_offset, entry.stop_offset + 1))
        return guarded

    def _expand(self, instruction: ConcreteInstr, offset: int, span: Span, with_keywords: bool) -> list[Step]:
        name = instruction.name
        argument: Any = None if instruction.arg is UNSET else instruction.arg
        if name in _EXPANSIONS:
            operations = _EXPANSIONS[name](self.tables, argument)
        elif name in _CONDITIONAL_JUMPS:
            operations = _CONDITIONAL_JUMPS[name][0]
        elif name in _VARIABLE:
            operations = [(name, self.tables.variables[argument])]
        elif name in _NAMED:
            operations = [(name, self.tables.names[argument])]
        elif name in ("FOR_ITER", "SEND"):
            operations = [(name, dis.stack_effect(instruction.opcode, argument, jump=True))]
        else:
            operations = [("CALL_KW" if with_keywords else name, argument)]
        steps = []
        for step_name, step_argument in operations:
            effect = _EFFECTS.get(step_name)
            if step_name in _CALL_SLOTS:
                effect = -argument - _CALL_SLOTS[step_name]
            elif effect is None:
                effect = dis.stack_effect(instruction.opcode, argument)
            if step_name == "RAISE_VARARGS" and self.for_host:
                step_name = ("RAISE_AGAIN", step_name, "RAISE_FROM")[argument]
            steps.append(Step(step_name, step_argument, span, offset, effect))
        return steps

    def _link(self, steps: list[Step], instruction: ConcreteInstr, offset: int) -> list[tuple[Step, list[int]]]:
        """Chain one instruction's steps, and return the offsets that each still has to be linked to."""
        edges = []
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            targets = []
            if following is not None:
                step.successors.append(following)
            elif step.name not in _FINAL:
                targets.append(self.following[offset])
            if step.name in ("BRANCH", "FOR_ITER", "SEND"):
                targets.append(_jump_target(instruction, offset))
            if targets:
                edges.append((step, targets))
        return edges

    def _resolve(self, offset: int, first: dict[int, Step], span: Span) -> Step:
        """Return the first step that control reaches from an offset."""
        jumps: set[int] = set()
        while offset not in first:
            instruction = self.instructions[offset]
            if offset in jumps:  # `while True: pass`
                first[offset] = spin = Step("NOP", None, span, offset)
                spin.successors.append(spin)
            elif instruction.name in _JUMPS:
                jumps.add(offset)
                offset = _jump_target(instruction, offset)
            else:
                offset = self.following[offset]
        first[offset].is_jump_target |= bool(jumps)
        return first[offset]


def _jump_target(instruction: ConcreteInstr, offset: int) -> int:
    target = instruction.get_jump_target(offset)
    assert target is not None
    return target
