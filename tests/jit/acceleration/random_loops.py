"""Writes random loops over elements, and over rows and slices, with their arguments.

They use only operations that are correctly rounded, and sum only small multiples of 1/4, so every bit must match.
"""

import math
import random

import numpy as np

SIZE, ROWS, COLUMNS = 48, 48, 6
PARAMETERS = "a, b, m, r, k, p, q"
_DTYPES = ["f8", "f8", "f8", "f4", "f4", "i8", "i8", "i4", "i2", "u1", "?"]
_CONSTANTS = ["0", "1", "2", "3", "-1", "0.0", "-0.0", "0.5", "0.1", "2.0", "True", "np.float32(1.5)", "np.int32(2)"]
_RARE = ["2**53 + 1", "1e-50", "2**24 + 1", "math.inf", "math.nan", "-2**63", "1000", "1e10"]
_HELPERS = """
def pick(x, y):
    if x > y:
        return 1
    return y

def first_above(values, limit):
    for n in range(4):
        if values[n] > limit:
            return n
    return -0.5
"""


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.independent = self.chance(0.55)
        """Most of what it writes keeps the iterations apart."""
        self.counters, self.variables, self.lines = ["i"], [], []
        self.ways = {"s": "sum", "best": self.one("max", "min", ">", "<", "np.maximum", "np.minimum")}

    def chance(self, probability):
        return self.random.random() < probability

    def one(self, *choices):
        return self.random.choice(choices)

    def is_free(self):
        return self.chance(0.04 if self.independent else 0.6)

    def index(self, free):
        if not free:
            return "i"
        counter = self.one(*self.counters)
        return self.one(
            counter, f"{counter} - 1", "i + 1", "-i", "-1 - i", "i // 2", "k[i]", "0", "-1", f"i - {counter}"
        )

    def element(self):
        column = self.one(self.counters[-1] if len(self.counters) > 1 else "0", "-1", "2")
        column = self.counters[-1] if len(self.counters) > 1 and not self.is_free() else column
        index = self.index(self.is_free())
        return self.one(f"a[{index}]", f"b[{index}]", f"m[{index}, {column}]", f"m[{index}][{column}]")

    def addend(self):
        plain = self.one("r[i]", f"r[{self.index(True)}]", "k[i]", "1", "0.25", "(r[i] > 0)", self.counters[-1])
        return f"({plain} if {self.condition(0)} else {self.addend()})" if self.chance(0.25) else plain

    def leaf(self):
        if self.is_free() and self.chance(0.4):
            return self.one("s", "best", "u")
        if self.chance(0.03):
            return f"({self.one(*_RARE)})"
        read_only = f"r[{self.index(True)}]"
        return self.one(
            self.element(), read_only, self.one(*_CONSTANTS), self.one("p", "q", *self.counters), *self.variables
        )

    def number(self, depth=2):
        if not depth or self.chance(0.2):
            return self.leaf()
        x, y = self.number(depth - 1), self.number(depth - 1)
        if self.chance(0.45):
            return f"({x} {self.one('+', '+', '*', '-')} {y})"
        return self.one(
            f"({x} {self.one('/', '//', '%')} {self.one('2', '3', '-0.5', 'np.float32(3)', y)})",
            f"({x} if {self.condition(depth - 1)} else {y})",
            f"({x} if {self.condition(0)} else {y})",
            f"({x} {self.one('and', 'or')} {y})",
            f"{self.one('min', 'max', 'np.maximum', 'np.minimum', 'pick')}({x}, {y})",
            f"{self.one('abs', 'float', 'int', 'round', 'np.float32', 'np.int32', 'math.floor', '-')}({x})",
            self.one(f"math.sqrt(abs({x}))", f"first_above(r, {x})", f"({x}, {y})[i % 2]", f"({self.condition(0)})"),
        )

    def condition(self, depth=1):
        if self.chance(0.3):
            return self.one("i % 3", "k[i] > 20", "r[i] > 0", "not r[i]", "i > 30")
        return f"{self.number(depth)} {self.one('<', '>', '<=', '>=', '==', '!=')} {self.number(0)}"

    def total(self):
        name = self.one("s", "best")
        way = self.ways[name]
        if way == "sum":
            return [self.one("s += {}", "s += {}", "s = {} + s", "s -= {}").format(self.addend())]
        rival = self.number(self.one(0, 0, 1))
        if way in "<>":
            return [f"if {rival} {way} best:", f"    best = {rival}"]
        return [f"best = {way}(best, {rival})"]

    def block(self, depth, count):
        known, lines = list(self.variables), []
        for _ in range(count):
            lines += self.statement(depth)
        self.variables = known
        return [f"    {line}" for line in lines]

    def statement(self, depth):
        kind = self.one("store", "store", "total", "total", "variable", *["if", "loop"] * (depth > 0))
        if self.is_free() and self.chance(0.35):
            jump = self.one("break", "continue", f"return {self.number(1)}, i", f"late = {self.number(1)}")
            guard = self.one(f"i > 36 and {self.condition()}", "k[i] == 7", f"i > 20 and {self.condition(0)}")
            return self.one([f"if {guard}:", f"    {jump}"], [f"u = {self.number()}"], [f"late = {self.number(1)}"])
        if kind == "store":
            return [f"{self.element()} {self.one('=', '=', '+=')} {self.number()}"]
        if kind == "total":
            return self.total()
        if kind == "variable":
            name, value = self.one("t", "v"), self.number()
            self.variables.append(name)
            return [f"{name} = {value}"]
        if kind == "if":
            lines = [f"if {self.condition()}:", *self.block(depth - 1, self.one(1, 2))]
            return lines + (["else:", *self.block(depth - 1, 1)] if self.chance(0.4) else [])
        counter = f"j{len(self.counters)}"
        bounds = self.one("6", "6", "1, 5", "5, -1, -1", "0, 6, 2", "i % 6", "-3, 3", "k[i] % 4")
        self.counters.append(counter)
        lines = [f"for {counter} in range({bounds}):", *self.block(depth - 1, self.one(1, 2))]
        self.counters.pop()
        return lines

    def linear(self):
        terms = [f"{self.one(1, 1, 1, -1, 2, 3, 6)} * {name}" for name in self.counters if self.chance(0.75)]
        return " + ".join([*terms, self.one("0", "0", "0", "1", "2", "-1", "6")])

    def nest(self):
        """Loops whose indices are all linear and much alike, so that independence is a close call."""
        lines = []
        for depth, name in enumerate(["i", "j", "n"][: self.one(1, 2, 2, 3)]):
            self.counters = [*self.counters[:depth], name]
            bounds = self.one("3", "4", "2", "1, 4", "3, 0, -1", "0, 5, 2", "-3, 0", *["i", "i, 4"] * (depth > 0))
            lines.append("    " * depth + f"for {name} in range({bounds}):")
            if self.chance(0.2):
                lines.append("    " * (depth + 1) + self.one("s += 1", f"t = a[{self.linear()}]; s += t", "b[i] += 1"))
        row, column = self.linear(), self.one(*self.counters, "0")

        def element():
            index = self.one(row, row, row, row, f"{row} + 1", self.linear())
            return self.one(f"a[{index}]", f"b[{index}]") if flat else f"m[{index}, {self.one(*[column] * 4, 'i')}]"

        flat = self.chance(0.5)
        for _ in range(self.one(1, 1, 2)):
            lines.append("    " * len(self.counters) + f"{element()} = {element()} // 2 + {' + '.join(self.counters)}")
        return ["s = 0", *lines, "return s"]

    def function(self):
        body = self.nest() if self.chance(0.3) else self.loop()
        return "\n".join([f"def loop({PARAMETERS}):", *(f"    {line}" for line in body)])

    def loop(self):
        bounds = self.one("47", "47", "1, 47", "46, -1, -1", "0, 47, 2", "-47, 0", "-20, 20")
        header = self.one(
            *[[f"for i in range({bounds}):"]] * 4,
            ["for i, v in enumerate(r[:47]):"],
            ["for v, i in zip(b, range(47)):"],
            ["i = -1", "while i < 46:", "    i += 1"],
        )
        self.variables += ["v"] * ("v" in header[0])
        first = [f"{name} = {self.one('0', '0', '0.0', '-0.0', '1', 'r[0]', 'False')}" for name in ("s", "best", "u")]
        body = [*first, *header, *self.block(2, self.one(1, 2, 3, 4))]
        if self.chance(0.15):
            body += ["else:", "    u = 'finished'"]
        return [*body, "return s, best, u, i" + ", late" * any("late" in line for line in body)]


class _SliceWriter(_Writer):
    """Its vectors have six elements, or `n` in a triangular loop, and each stays a small multiple of 1/4."""

    def view(self, length):
        if length == "n":
            return self.one("m[i, :n]", "m[i, 6 - n :]", "m[i, :n][::-1]", "a[:n]", "b[i : i + n]", "m[:n, i % 6]")
        if length == "18":
            return self.one("a[i : i + 18]", "b[i : i + 18]", "m[i : i + 18, 2]", "a[:36:2]", "b[i + 18 : i : -1]")
        if not self.is_free():
            return self.one("m[i]", "m[i, :]", "m[i, ::-1]", "a[6 * i : 6 * i + 6]", "b[6 * i : 6 * i + 6]")
        return self.one(
            "m[i - 1]", "m[0]", "m[-1 - i]", "m[:6, i % 6]", "a[i : i + 6]", "b[i:][:6]", "m[k[i]]", "a[i::8][:6]"
        )

    def vector(self, length, depth=2):
        if not depth or self.chance(0.25):
            own = self.variables * 2 if length == self.length else []
            return self.one(
                self.view(length), self.view(length), f"r[i : i + {length}]", f"r[k[i : i + {length}]]", *own
            )
        x, y = self.vector(length, depth - 1), self.vector(length, depth - 1)
        return self.one(
            f"({x} {self.one('+', '-')} {y})",
            f"({x} + {y})",
            f"({x} * {self.one('2', '-1', 'p', 'np.float32(2)', '(1 if i % 2 else 2.0)')})",
            f"({x} - {self.scalar(depth - 1)})",
            f"({x} {self.one('//', '%')} 3)",
            f"np.{self.one('minimum', 'maximum')}({x}, {y})",
            f"np.where({x} > 0, {y}, 1)",
            self.one(f"np.flip({x})", f"abs({x})", f"{x}.copy()", f"np.roll({x}, 1)", f"{x}.astype(float)"),
        )

    def scalar(self, depth):
        x = self.vector(self.length, depth)
        small = f"({x} > 0)"
        return self.one(f"{x}[0]", f"{small}.sum()", f"({small} @ k[: {self.length}])", f"np.argmax({x})", "r[i]")

    def statement(self, depth):
        target, value = self.view(self.length), self.vector(self.length)
        kind = self.one("store", "store", "update", "update", "variable", "total", "other")
        if kind == "variable":
            self.variables.append(name := self.one("t", "v"))
            return [f"{name} = {value}"]
        if kind == "other":
            named = self.one(target, *self.variables)
            return self.one(
                [f"if {self.condition(0)}:", f"    {target} = {self.scalar(1)}"],
                [f"{named}[0] = 1"],
                [f"{named}[{value} > 0] = 2"],
                [f"np.add({value}, 1, out={target})"],
                [f"{named} += 1"],
                [f"u = u - {self.vector('6', 1)}"],
                [f"u, w = w, {self.one('u', 'u', 'w', 'u + w', self.vector('6', 1))}"],
                [f"w, u = u, u + {self.vector('6', 0)}", "w[0] += 1"],
                [f"u += {self.vector('6', 0)}"],
                [f"m[i, k[:2] % 6] = {self.scalar(0)}"],
            )
        if kind == "total":
            return [f"s += {self.scalar(1)}"]
        return [f"{target} {'=' if kind == 'store' else self.one('+=', '-=')} {value}"]

    def leaf(self):
        return self.one("r[i]", "1", "i")

    def function(self):
        self.length = self.one("6", "6", "6", "n", "18")
        header = [f"for i in range({self.one('8', '8', '1, 8', '7, -1, -1')}):", "    n = i % 6 + 1"]
        body = [
            "s, u = 0, np.zeros(6)",
            "first, w = u, np.ones(6)",
            *header,
            *self.block(0, self.one(1, 2, 3)),
            "return s, u, w, first, u is w",
        ]
        return "\n".join([f"def loop({PARAMETERS}):", *(f"    {line}" for line in body)])


def slice_source(seed):
    return _SliceWriter(seed).function()


def source(seed):
    return _Writer(seed).function()


def define(text):
    namespace = {"np": np, "math": math, "__name__": __name__}
    exec(_HELPERS + text, namespace)
    return namespace["loop"]


def arguments(seed):
    """The same seed gives the same elements, and the same sharing of memory."""
    choose, rng = random.Random(seed), np.random.default_rng(seed)

    def array(shape, special):
        dtype = np.dtype(choose.choice(_DTYPES))
        values = rng.integers(0 if dtype.kind in "ub" else -8, 9, shape) / (4 if dtype.kind == "f" else 1)
        if dtype.kind == "f" and choose.random() < 0.3:
            values[rng.random(shape) < 0.2] = choose.choice(special)
        if choose.random() < 0.2 and dtype.kind == "f":
            values = np.where(values > 0, -values, values)  # A maximum of zero.
        return values.astype(dtype)

    special = [-0.0, -0.0, math.nan, math.inf]
    memory, m = array(2 * SIZE, special), array((ROWS, COLUMNS), special)
    a = memory[:SIZE]
    others = [array(SIZE, special)] * 6 + [a, memory[1 : SIZE + 1], a[::-1], memory[SIZE:], memory[::2], m[:, 2]]
    k = rng.integers(-SIZE * choose.choice([0, 1]), SIZE, SIZE).astype(choose.choice(["i8", "i4"]))
    p, q = (choose.choice([2, -3, 0.75, True, np.float32(0.1), np.float64(-2), np.int64(5)]) for _ in range(2))
    return a, choose.choice(others), m, array(SIZE, special), k, p, q
