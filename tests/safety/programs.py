"""Seeded sources of kernels that may or may not race: mutants of correct ones, and random programs."""

import ast
import copy
import inspect
import linecache

import numpy as np

import bytewarp as bw
from tests.safety import textbook


def define(source):
    """Return the one function in a source, whose lines errors can show."""
    name, namespace = f"<kernel {hash(source)}>", {**vars(textbook), "np": np, "bw": bw}
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), namespace)
    return namespace[ast.parse(source).body[0].name]


def _is_barrier(node):
    return isinstance(node, ast.Expr) and "sync_threads" in ast.unparse(node)


def _changes(node):
    """Yield the kind and the text of each thing that could stand in a node's place."""
    if _is_barrier(node):
        yield "drop a barrier", "pass"
        yield from (("guard a barrier", f"if bw.{it}_idx.x < 1: bw.sync_threads()") for it in ("thread", "block"))
    elif isinstance(node, ast.Subscript) and not ast.unparse(node.value).endswith("shape"):
        indices = [ast.unparse(it) for it in (node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice])]
        for axis, index in enumerate(indices):
            for change in ("{} + 1", "{} - 1", "({}) // 2", "({}) ^ 1", "-({})", "({} + 1) % 8", "0"):
                changed = [*indices[:axis], change.format(index), *indices[axis + 1 :]]
                yield "shift an index", f"{ast.unparse(node.value)}[{', '.join(changed)}]"
        if len(indices) == 2:
            yield "swap the axes", f"{ast.unparse(node.value)}[{indices[1]}, {indices[0]}]"
    elif isinstance(node, ast.Compare):
        yield from (
            ("change a guard", it) for it in ("True", ast.unparse(node).replace("<", "<=").replace("==", "<= 1 +"))
        )


def mutants(function):
    """Yield the kind and the source of every change of one statement, index or guard."""
    tree = ast.parse(inspect.getsource(function))
    for position, node in enumerate(ast.walk(tree)):
        for kind, text in _changes(node):
            mutant, (statement,) = copy.deepcopy(tree), ast.parse(text).body
            target = list(ast.walk(mutant))[position]
            replacement = statement if isinstance(node, ast.stmt) else statement.value
            target.__class__, target.__dict__ = type(replacement), vars(replacement)
            yield kind, ast.unparse(mutant)


_HEAD = """\
def program(x, out: bw.DisjointSlice):
    s, r, tile, q = bw.shared(64, np.int64), bw.shared((8, 8), np.int64), out.tile(64, "block"), bw.shared(8, np.int64)
    t, y, u, v, p = bw.thread_idx.x, bw.thread_idx.y, 1, x[2], s
"""
_NUMBERS = "t t t t t u u v y 0 1 2 8 bw.block_dim.x bw.block_idx.x bw.warp.lane() bw.block.rank() x[3] x[t]".split()
_FORMS = (
    *("{} + {}", "{} + {}", "{} - {}", "{} * {}", "{} * 2", "{} + 1", "{} + 16", "{} // 2", "{} % 8", "{} & 7"),
    *(
        "{} ^ {}",
        "{} ^ u",
        "{} >> 1",
        "-{}",
        "7 - {}",
        "min({}, {})",
        "max({}, {})",
        "{} % (u + 1)",
        "int(np.uint8({} & 63) * 64)",
    ),
    *("({} << 62) >> 60", "{} if {} < {} else {}", "int(np.int8({} & 63) * 32) // 32", "s[{} & 7]"),
)
_PLACES = (
    *(
        "s[{}]",
        "s[{}]",
        "s[{}]",
        "s[t]",
        "q[t]",
        "q[t]",
        "q[{}]",
        "s[t + u]",
        "p[{}]",
        "p[t]",
        "tile[{}]",
        "tile[t]",
        "r[y, t]",
        "r[{}, {}]",
    ),
    *("r.T[{}, t]", "s[::-1][{}]", "s[u:][{}]", "s.view(np.int32)[{}]", "r.reshape(64)[{}]"),
)
_PLAIN = "u u u v 0 1 2 x[3] x[u&7] x[4] t".split(), ("{} + 1", "{} + {}"), ("s[t + (u & 7)]",)


def random_program(chance):
    """Return a kernel for small blocks whose statements are each likely, but not sure, to be safe."""

    # Half the programs keep their indices plain, so that their safety hangs on control flow alone.
    numbers, forms, places = chance.choice([(_NUMBERS, _FORMS, _PLACES), _PLAIN])

    def fill(text, depth):
        return text.format(*(number(depth) for _ in range(text.count("{}"))))

    def number(depth):
        return (
            f"({fill(chance.choice(forms), depth - 1)})" if depth and chance.random() < 0.55 else chance.choice(numbers)
        )

    def place():
        return fill(chance.choice(places), 2)

    def condition():
        return f"{number(1)} {chance.choice(['<', '<', '==', '!=', '>='])} {chance.choice(['u', 'v', '0', '1', '4'])}"

    def statements(depth, in_loop):
        for _ in range(chance.randint(1, 3) + (depth == 2)):
            kind = chance.choices(
                "write read add sync set swap if for while leave".split(), [5, 3, 1, 4, 3, 1, 3, 2, 1, 1]
            )[0]
            if kind in ("if", "for", "while") and depth:
                counter = f"n{depth}"
                yield from {
                    "if": [f"if {condition()}:"],
                    "for": [f"for {chance.choice('uv')} in range({number(0)}, {number(0)} + 3, {number(0)} % 9 + 1):"],
                    "while": [f"{counter} = 0", f"while {condition()} and {counter} < 3:", f"    {counter} += 1"],
                }[kind]
                yield from (f"    {line}" for line in statements(depth - 1, in_loop or kind != "if"))
                if kind == "if" and chance.random() < 0.4:
                    yield from ("else:", *(f"    {line}" for line in statements(depth - 1, in_loop)))
                continue
            yield {
                "write": f"{place()} = t",
                "read": f"{chance.choice('vww')} = {place()} & 3",
                "add": f"bw.atomic.add(s, {number(1)}, 1)" if places is _PLACES else "u += 1",
                "set": f"{chance.choice('uuv')} = {number(1)} & 7",
                "swap": f"p = r.reshape(64) if {condition()} else s",
                "leave": f"if {condition()}: {chance.choice(['return', 'break', 'continue'][: 1 + 2 * in_loop])}",
            }.get(kind, "bw.sync_threads()")

    return _HEAD + "".join(f"    {line}\n" for line in statements(2, False))
