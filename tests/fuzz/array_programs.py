"""Random programs of array expressions, views and stores, in which every array may alias every other."""

import ast
import warnings

import numpy as np

import bytewarp as bw

HELPERS = """
def bump(target, source):
    old = target * 1
    target += source
    return old

def either(flag, first, second):
    return first if flag else second

def shifted(array):
    later = array[::-1] - 1
    array[0] = 5
    return later

class Holder:
    def __init__(self, array):
        self.array = array
"""
LENGTHS = 3, 4, 5, 11, 20
"""Arrays of these lengths live in registers, or are lazy and then kept in local memory."""
VECTOR_VIEWS = "{v}[::-1]", "{v}[:]", "{m}[{i}]", "{m}[:, {i}]", "{m}.T[{i}]", "{m}[{i}, ::-1]"
MATRIX_VIEWS = "{m}.T", "{m}[::-1]", "{m}[:, ::-1]", "{m}[...]"
TEMPLATES = {
    "V": (
        *("({V} + {V})", "({V} - {S})", "({V} * {small})", "({S} - {V})", "(-{V})", "abs({V})", "({V} % 7)"),
        *("np.maximum({V}, {V})", "np.where({B}, {V}, {V})", "np.where({B}, {V}, {S})", "np.clip({V}, -3, 9)"),
        *("{V}.copy()", "np.array({V})", "{V}.astype(T)", "np.full(N, {S}, T)", "np.arange(N, dtype=T)"),
        *("np.zeros_like({V})", "{V}[::-1]", "{V}[order]", "{M}[{i}]", "{M}.T[{i}]", "{M}.sum(axis={axis}, dtype=T)"),
        *("{M}.max(axis={axis})", "({M} % 5 @ ({V} % 5))", "np.cumsum({V}, dtype=T)", "np.sort({V})"),
        *("np.concatenate(({V}[1:], {V}[:1]))", "bump({v}, {V})", "shifted({v})", "either({C}, {V}, {V})"),
        *("({V} if {C} else {V})", "np.add({V}, {V}, out={v})", "Holder({V}).array", "(lambda: {V})()"),
    ),
    "M": (
        *("({M} + {M})", "({M} - {V})", "({V}[:, None] + {V})", "{M}.T", "{M}.copy()", "np.outer({V} % 5, {V} % 5)"),
        *("np.where({B}, {M}, {V})", "np.eye(N, dtype=T)", "({M} if {C} else {M})", "bump({m}, {V})", "{M}[order]"),
    ),
    "S": ("{V}[{i}]", "{M}[{i}, {i}]", "{V}.sum(dtype=T)", "{V}.min()", "({V} % 5 @ ({V} % 5))", "T({V}.argmax())"),
    "B": ("({V} > {V})", "({V} % 2 == 0)", "(~{B})", "({B} & {B})"),
    "C": ("p", "(not p)", "q", "({S} > 2)", "{B}.any()"),
}
STATEMENTS = (
    *("{vname} = {V}", "{vname} = {V}", "{vname} = {V}", "{vname} = {v}", "{mname} = {M}", "{mname} = {m}"),
    *("{v}[{i}] = {S}", "{v}[:] = {V}", "{v}[1:] = {V}[:-1]", "{m}[{i}] = {V}", "{m}[...] = {M}", "{m}[:, {i}] += {V}"),
    *("{vname} += {V}", "{vname} -= {S}", "{mname} -= {M}", "{v}[{i}] += 1", "{v}[{B}] = {S}", "{v}[order] = {V}"),
    *("{vname}, {vname} = {V}, {V}", "bump({v}, {V})", "{v}.fill({S})", "seen += {V}", "x[{i}] = {S}", "y[:] = {V}"),
)
VECTORS, MATRICES = ("a", "b"), ("g",)


class ArrayGenerator:
    """Writes `kernel(x, y, w, order, out, p, q, k)`. `x` and `y` have N elements, and may be views of `w`, N by N."""

    def __init__(self, random, size=6):
        self.random, self.size = random, size
        self.length = random.choice(LENGTHS)
        self.dtype = random.choice(("int32", "int64", "float64"))
        self.depth, self.indices = 0, ["0", "1", "-1", "k"]
        self.vectors, self.matrices = ["x", "y"], ["w"]

    def __getitem__(self, kind):
        """Fill a field of a template. A small letter is a view that may be written, and a capital any value."""
        choice = self.random.choice
        simple = {"i": self.indices, "small": ("2", "-1"), "axis": "01", "vname": VECTORS, "mname": MATRICES}
        if kind in simple:
            return choice(simple[kind])
        is_leaf = self.depth > 2 or self.random.random() < 0.25 + 0.2 * self.depth
        if kind in "vm":
            names, views = (self.vectors, VECTOR_VIEWS) if kind == "v" else (self.matrices, MATRIX_VIEWS)
            return choice(names) if is_leaf else self.fill(choice(views))
        if is_leaf:
            leaves = {"V": "{v}", "M": "{m}", "S": choice(("T(3)", "T(k)")), "B": "({v} > 1)", "C": choice("pq")}
            return self.fill(leaves[kind])
        return self.fill(choice(TEMPLATES[kind]))

    def fill(self, template):
        self.depth += 1
        text = template.format_map(self)
        self.depth -= 1
        return text

    def block(self, count, nesting):
        return [line for _ in range(count) for line in self.statement(nesting)]

    def statement(self, nesting):
        def body():
            return [f"    {line}" for line in self.block(self.random.randint(1, 2), nesting + 1)]

        kind = self.random.random() + 0.15 * nesting
        if kind < 0.12:
            return [f"if {self['C']}:", *body(), *(["else:", *body()] if self.random.random() < 0.5 else [])]
        if kind < 0.26:
            self.indices.append(f"j{nesting}")
            lines = [f"for j{nesting} in {self.random.choice(('range(k)', 'range(3)', '(0, 2)'))}:", *body()]
            self.indices.pop()
            return lines
        return [self.random.choice(STATEMENTS).format_map(self)]

    def program(self):
        lines = ["seen = out[0]"]
        for names, kind, known in (VECTORS, "V", self.vectors), (MATRICES, "M", self.matrices):
            for name in names:
                self.depth = 2
                lines.append(f"{name} = {self[self.random.choice((kind, kind.lower()))]}")
                self.depth = 0
                known.append(name)
        lines += self.block(self.random.randint(1, self.size), 0)
        lines += [f"out[{row}] = {name}" for row, name in enumerate(VECTORS, 1) if self.random.random() < 0.7]
        lines += [f"out[4:] += {name}" for name in MATRICES if self.random.random() < 0.5]
        heading = f"N, T = {self.length}, np.{self.dtype}\ndef kernel(x, y, w, order, out, p, q, k):\n"
        return heading + "".join(f"    {line}\n" for line in lines)


def _arguments(namespace, seed, p, q, k):
    random, length, dtype = np.random.default_rng(seed), namespace["N"], namespace["T"]
    x, y, w = (random.integers(-9, 10, shape).astype(dtype) for shape in (length, length, (length, length)))
    x, y = [(x, y), (x, x), (w[1], y), (w[0], w[2])][seed % 4]
    return x, y, w, random.permutation(length), np.zeros((4 + length, length), dtype), p, q, k


def _define(text):
    namespace = {"np": np}
    exec(compile(text, "<random program>", "exec"), namespace)
    return namespace


def _copying_before_stores(text):
    """NumPy copies an overlapping value before it stores it, but fails to for a row and a column that cross."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
            node.value = ast.Call(ast.Name("np.copy"), [node.value], [])
    return ast.unparse(tree)


def compare_arrays(text, seed, **options):
    """Fail unless the kernel leaves every array as the function does under NumPy."""
    kernel = bw.kernel(_define(HELPERS + text)["kernel"], **options)
    namespace = _define(_copying_before_stores(HELPERS + text))
    for flags in (True, False, 2), (False, True, 0), (False, False, 1), (True, True, 2):
        expected, actual = (_arguments(namespace, seed, *flags) for _ in range(2))
        with warnings.catch_warnings(action="ignore"):
            namespace["kernel"](*expected)
            kernel[1, 1](*actual)
        for name, ours, theirs in zip("x y w order out".split(), actual, expected, strict=False):
            np.testing.assert_allclose(ours, theirs, 1e-13, err_msg=f"{name}, for p, q, k = {flags}")
    return True
