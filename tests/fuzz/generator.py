"""Writes random programs for CPython to judge. Each expression has a known kind: one type, or one of a few."""

import textwrap
from dataclasses import dataclass, replace

import numpy as np

from tests.fuzz.operators import (
    BOOLS,
    DTYPES,
    FLOATS,
    INTEGERS,
    SIGNED,
    WEAK,
    is_float,
    is_integer,
    members,
    operations,
    spelling,
)

INT_LITERALS = (1, 0, 2, 3, 5, 7, 8, 31, 100, 127)
WIDE_LITERALS = (-1, -2, -7, 255, 256, 1000, 65535, 2**31 - 1, 2**31, -(2**31), 2**32 + 1, 2**40)
HUGE_LITERALS = (3037000499, 3037000500, -3037000500, 2**62, 2**63 - 1, -(2**63))
"""Their products and sums lie on either side of 2^63."""
FLOAT_LITERALS = (0.5, 0.0, 1.0, -0.0, 0.1, -2.5, 3.0, 1e-3, 1e10, 16777217.0, 1e-42, 1e300)
OUTPUTS = {"signed": np.int64, "unsigned": np.uint64, "floats": np.float64}
"""Each holds a value of any narrower type exactly, so a result that was computed in the wrong type shows."""


@dataclass(frozen=True)
class Program:
    """Source with guards. It defines `row(i, n, s, x0, x1, ..., signed, unsigned, floats)` for one thread `i`."""

    text: str
    dtypes: tuple
    columns: int


@dataclass(frozen=True)
class Scope:
    """What the code at one point may read, assign and jump to."""

    readable: dict
    assignable: tuple = ()
    result: type | None = None
    """What the enclosing helper returns. It is None in `row`."""
    in_loop: bool = False
    actions: tuple = ()
    """Further statements that are valid here: a template, and the type of each expression in it."""

    def with_variable(self, name, kind, assignable=False):
        return replace(self, readable=self.readable | {name: kind}, assignable=self.assignable + (name,) * assignable)

    def looping(self):
        return replace(self, in_loop=True)


def indented(text):
    return textwrap.indent(text, "    ")


class Generator:
    """The first of each set of choices is the simplest, which is where hypothesis shrinks to."""

    def __init__(self, random, size=7):
        """`size` is the most statements at the top of the program."""
        self.random, self.size = random, size
        self.dtypes = tuple(self.pick(DTYPES) for _ in range(self.number(1, 3)))
        third = [self.pick((*WEAK, *self.dtypes))] * self.number(0, 1)
        self.mixed = frozenset({self.pick(WEAK), self.dtypes[0], *third})
        self.palette = tuple(dict.fromkeys((*self.dtypes, *WEAK, self.mixed, BOOLS)))
        self.operations = operations(self.palette)
        self.helpers = []
        self.names = 0
        self.columns = 0

    def number(self, low, high):
        return self.random.randint(low, high)

    def pick(self, options):
        return options[self.number(0, len(options) - 1)]

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def kind(self):
        return self.pick((*self.dtypes, *self.dtypes, int, int, float, bool, self.mixed, self.mixed, self.mixed))

    def program(self):
        definitions = [self.helper() for _ in range(self.number(0, self.size // 3))]
        arrays = [f"x{index}" for index in range(len(self.dtypes))]
        scope = Scope({"i": int, "n": int, "len(x0)": int, "s": float})
        lines = []
        for array, dtype in zip(arrays, self.dtypes, strict=True):
            scope = scope.with_variable(f"{array}[-1 - i]", dtype)
            name = self.name("v")
            lines.append(f"{name} = {array}[i]")
            scope = scope.with_variable(name, dtype, assignable=True)
        body, scope = self.block(scope, depth=1 + (self.size > 3), size=self.number((self.size + 1) // 2, self.size))
        lines += [body, *(self.store(name, scope.readable[name]) for name in scope.assignable)]
        head = f"def row({', '.join(['i', 'n', 's', *arrays, *OUTPUTS])}):\n"
        return Program("\n\n".join([*definitions, head + indented("\n".join(lines))]), self.dtypes, self.columns)

    def helper(self):
        name, result, scope = self.name("helper"), self.kind(), Scope({})
        for _ in range(self.number(1, 3)):
            scope = scope.with_variable(self.name("p"), self.kind(), assignable=True)
        parameters = scope.readable
        body, scope = self.block(Scope(parameters, scope.assignable, result), depth=2, size=self.number(1, 2))
        body += f"\nreturn {self.expression(scope, result)}"
        self.helpers.append((name, parameters, result))
        return f"def {name}({', '.join(parameters)}):\n{indented(body)}"

    # Expressions.

    def literal(self, kind):
        if kind in (bool, np.bool_):
            value = self.pick((True, False))
        elif is_float(kind):
            value = self.pick(FLOAT_LITERALS)
        elif kind is int:
            value = self.pick(INT_LITERALS * 2 + WIDE_LITERALS + HUGE_LITERALS)
        else:
            value = self.pick((*INT_LITERALS, np.iinfo(kind).max, np.iinfo(kind).min, *[-1] * (kind in SIGNED)))
        return f"({value})" if kind in WEAK else f"{spelling(kind)}({value})"

    def leaf(self, scope, kind):
        names = [name for name, other in scope.readable.items() if other == kind]
        if names and self.number(0, 5) < 5:
            return self.pick(names[::-1])
        if not isinstance(kind, frozenset):
            return self.literal(kind)
        member = self.pick(members(kind))
        # Most Python ints should fit the integer that they will meet.
        return str(self.pick(INT_LITERALS)) if member is int and self.number(0, 2) < 2 else self.leaf(scope, member)

    def expression(self, scope, kind, depth=3):
        if depth <= 0:
            return self.leaf(scope, kind)
        forms = (self.leaf_form, *[self.binary] * 8, *[self.unary] * 4, self.conditional, self.call, self.special)
        if isinstance(kind, frozenset):
            forms += (self.conditional,) * 6
        return self.pick(forms)(scope, kind, depth - 1) or self.leaf(scope, kind)

    def leaf_form(self, scope, kind, depth):
        return self.leaf(scope, kind)

    def unary(self, scope, kind, depth):
        return self.apply(scope, self.operations[kind, 1], depth)

    def binary(self, scope, kind, depth):
        return self.apply(scope, self.operations[kind, 2], depth)

    def apply(self, scope, rows, depth):
        if not rows:
            return None
        template, kinds = self.pick(rows)
        operands = [self.expression(scope, kind, depth - self.number(0, 1)) for kind in kinds]
        typed = [kind for kind in kinds if kind in INTEGERS]
        if (
            int in kinds
            and typed
            and not any(f" {symbol} " in template for symbol in ("<", "<=", "==", "!=", ">", ">="))
        ):
            # A Python int must fit the integer that it meets. Mostly see to it, and sometimes test the check.
            place = kinds.index(int)
            fitting = (f"({operands[place]} & {np.iinfo(typed[0]).max >> 1})", str(self.pick(INT_LITERALS)))
            operands[place] = self.pick((*fitting * 8, operands[place]))
        return template.format(*operands)

    def condition(self, scope, depth=2):
        form = self.pick(("test",) * 4 + ("truth", "({} and {})", "({} or {})", "(not {})", "chain"))
        if form == "truth":
            return self.expression(scope, self.kind(), depth - 1)
        if form == "chain":
            kind = self.pick((*self.dtypes, *WEAK))
            return "({} < {} <= {})".format(*(self.expression(scope, kind, depth - 1) for _ in range(3)))
        if form != "test" and depth > 0:
            return form.format(*(self.condition(scope, depth - 1) for _ in range(form.count("{}"))))
        return self.binary(scope, self.pick((np.bool_, np.bool_, bool, BOOLS)), depth - 1)

    def conditional(self, scope, kind, depth):
        first, second = (self.expression(scope, self.arm_kind(kind), depth) for _ in range(2))
        return f"({first} if {self.condition(scope, depth)} else {second})"

    def arm_kind(self, kind):
        """Return a kind whose values may stand where `kind` is wanted."""
        return self.pick([kind, *[each for each in members(kind) if each in self.palette]])

    def call(self, scope, kind, depth):
        helpers = [helper for helper in self.helpers if helper[2] == kind]
        if helpers:
            return self.call_of(scope, self.pick(helpers), depth)
        parameter, parameter_kind = self.name("q"), self.kind()
        body = self.expression(scope.with_variable(parameter, parameter_kind), kind, depth)
        return f"(lambda {parameter}: {body})({self.expression(scope, parameter_kind, depth)})"

    def call_of(self, scope, helper, depth):
        name, parameters, _ = helper
        positional = len(parameters) - self.number(0, 1)
        arguments = [
            (f"{parameter}=" if index >= positional else "") + self.expression(scope, kind, depth)
            for index, (parameter, kind) in enumerate(parameters.items())
        ]
        return f"{name}({', '.join(arguments)})"

    def special(self, scope, kind, depth):
        index, form = self.expression(scope, int, depth), self.number(0, 2)
        if form == 0 and scope.result is None and kind in self.dtypes:
            return f"x{self.dtypes.index(kind)}[{index} % len(x0) - {self.pick((0, 'len(x0)'))}]"
        if form == 1 and (kind in INTEGERS or kind in FLOATS):
            variable = self.name("j")
            term = self.expression(scope.with_variable(variable, int), kind, depth)
            return self.pick(("sum({} for {} in range(1 + ({} & 3)))", "sum([{} for {} in range(3)])")).format(
                term, variable, index
            )
        return f"({', '.join(self.expression(scope, kind, depth - 1) for _ in range(3))})[{index} % 3]"

    # Statements. Each returns its text and the scope after it.

    def statements(self, depth):
        simple = (self.define, self.define, self.assign, self.augment, self.swap, self.call_statement, self.leave)
        return simple + (self.branch, self.branch, self.for_loop, self.while_loop, self.accumulate) * (depth > 0)

    def block(self, scope, depth, size):
        lines = []
        for _ in range(size):
            text, scope = self.pick(self.statements(depth))(scope, depth - 1)
            lines.append(text)
        return "\n".join(lines), scope

    def suite(self, head, scope, depth):
        body, inner = self.block(scope, depth, self.number(1, 3))
        if scope.result is None:
            stores = [self.store(name, inner.readable[name]) for name in inner.assignable[len(scope.assignable) :]]
            body = "\n".join([body, *stores])
        return f"{head}\n{indented(body)}"

    def store(self, text, kind):
        self.columns += 1
        types = members(kind)
        array = "unsigned" if kind is np.uint64 else "signed"
        if any(map(is_float, types)) or (np.uint64 in types and len(types) > 1):
            array = "floats"
        line = f"{array}[i, {self.columns - 1}] = {text}"
        if len(types) > 1:
            line += "\n" + self.store(f"(type({text}) is {spelling(self.pick(types))})", bool)
        return line

    def define(self, scope, depth):
        name, kind = self.name("v"), self.kind()
        return f"{name} = {self.expression(scope, kind)}", scope.with_variable(name, kind, assignable=True)

    def call_statement(self, scope, depth):
        if not self.helpers:
            return self.define(scope, depth)
        name, helper = self.name("v"), self.pick(self.helpers)
        return f"{name} = {self.call_of(scope, helper, 1)}", scope.with_variable(name, helper[2], assignable=True)

    def assign(self, scope, depth):
        name = self.pick(scope.assignable)
        return f"{name} = {self.expression(scope, scope.readable[name])}", scope

    def augment(self, scope, depth):
        name = self.pick(scope.assignable)
        kind = scope.readable[name]
        if isinstance(kind, frozenset):
            return self.assign(scope, depth)
        if kind in (bool, np.bool_):
            symbol = self.pick("^&|")
        else:
            symbol = self.pick("+-*" + "^&|" * is_integer(kind))
        check = f"\nfits«{name}»" if kind is int else ""
        return f"{name} {symbol}= {self.expression(scope, kind, 2)}{check}", scope

    def swap(self, scope, depth):
        first = self.pick(scope.assignable)
        kind = scope.readable[first]
        second = self.pick([name for name in scope.assignable if scope.readable[name] == kind])
        return f"{first}, {second} = {second}, {self.expression(scope, kind, 1)}", scope

    def leave(self, scope, depth):
        result = "return" if scope.result is None else f"return {self.expression(scope, scope.result, 2)}"
        way_out = self.pick(("break", "continue", "break", "continue", result)) if scope.in_loop else result
        return f"if {self.condition(scope, 1)} and {self.condition(scope, 1)}:\n    {way_out}", scope

    def branch(self, scope, depth):
        heads = [f"{word} {self.condition(scope)}:" for word in ("if", "elif")[: self.pick((1, 1, 2))]]
        return "\n".join(self.suite(head, scope, depth) for head in heads + ["else:"] * self.number(0, 1)), scope

    def iterable(self, scope):
        count, start = f"{self.expression(scope, int, 1)} % 5", f"{self.expression(scope, int, 1)} % 9 - 4"
        ranges = (f"range({count})", "range(3)", f"range({start}, {count}, 2)", f"range({count}, {start}, -3)")
        return self.pick((*ranges, f"reversed(range({count}))", "(2, -1, 9)", f"range(0, 6, 1 + {count})"))

    def with_else(self, text, scope, depth):
        return text + ("\n" + self.suite("else:", scope, depth) if self.number(0, 4) == 4 else ""), scope

    def for_loop(self, scope, depth):
        name = self.name("j")
        inner = scope.looping().with_variable(name, int)
        return self.with_else(self.suite(f"for {name} in {self.iterable(scope)}:", inner, depth), scope, depth)

    def while_loop(self, scope, depth):
        name = self.name("k")
        after = scope.with_variable(name, int)
        test = f"{name} < {self.number(1, 4)}" + (f" and {self.condition(after)}" if self.number(0, 1) else "")
        head = f"{name} = 0\nwhile {test}:\n    {name} += 1"
        return self.with_else(self.suite(head, after.looping(), depth), after, depth)

    def accumulate(self, scope, depth):
        """A sum that starts as a Python number and takes its type from its terms."""
        kinds = [kind for kind in self.dtypes if kind in INTEGERS or kind in FLOATS]
        if not kinds:
            return self.define(scope, depth)
        name, variable, kind = self.name("v"), self.name("j"), self.pick(kinds)
        term = self.expression(scope.with_variable(variable, int), kind, 2)
        loop = f"for {variable} in {self.iterable(scope)}:\n    {name} += {term}"
        start = self.pick((0, 0.0, 0.1)) if is_float(kind) else self.pick((0, 1))
        text = f"{name} = {start}\n{loop}"
        if {type(start), kind} <= self.mixed:
            kind = self.mixed
        else:
            text += f"\n{name} = {spelling(kind)}({name})"
        return text, scope.with_variable(name, kind, assignable=True)
