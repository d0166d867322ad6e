"""Random kernels in float64, for comparing derived gradients with finite differences.

`python -m tests.gradients.programs 0 10000` tries that range of seeds. On the CPU, threads take turns and a race gives
the right sum, so there the sanitizer watches each launch.
"""

import contextlib
import math
import os
import random
import re
import sys
import time
from unittest import mock

import numpy as np

import bytewarp as bw
from bytewarp import tiles
from tests.gradients.differences import as_a_large_gpu_launch, check, normal

BLOCKS, THREADS = 2, 32
_VARIABLES = "u", "v", "w"
_UNARY = "math.sin({})", "math.tanh({})", "-{}", "math.sqrt(1 + ({}) ** 2)", "math.atan({})"
_BINARY = "({} + {})", "({} - {})", "math.sin({} * {})", "({} / (2 + math.cos({})))", "math.atan2({}, 3 + abs({}))"
_COLLECTIVES = "bw.warp.shuffle_xor({}, 3)", "bw.warp.shuffle({}, i * 5 % 3)", "bw.warp.scan({}) / 8"


class _Threads:
    """Any control flow. Conditions test integers or inputs, so that no rounding makes a tie of two computed floats."""

    def __init__(self, chooser):
        self.random, self.lines, self.cooperates = chooser, [], chooser.random() < 0.3

    def index(self, counters):
        return f"({' + '.join(self.random.sample(['i', '1', 'i // 3', *counters], 2))})"

    def condition(self, counters):
        tests = [f"{self.index(counters)} % {self.random.randint(2, 4)} == 0", f"x[{self.index(counters)} % n] > 0.1"]
        first, second = self.random.sample(tests, 2)
        return self.random.choice([first, f"{first} and {second}", f"{first} or {second}"])

    def value(self, counters, depth=2):
        choose = self.random.choice
        if not depth:
            at = self.index(counters)
            shared = choose(["z[2]", "z[i]", "z[i - 1]", "z[bw.block_idx.x]", f"z[{choose(['5', *counters])}]"])
            return choose([*_VARIABLES, *_VARIABLES, "a", "y[i]", f"x[{at} % n]", f"cells[{at} % 3]", shared, shared])
        form = choose([*_UNARY, *_BINARY, f"({{}} if {self.condition(counters)} else {{}})"])
        return form.format(*[self.value(counters, self.random.randrange(depth)) for _ in range(2)])

    def block(self, indent, counters, is_uniform):
        for _ in range(self.random.randint(1, 3) + 2 * (indent == 1)):
            self.statement(indent, counters, is_uniform)

    def statement(self, indent, counters, is_uniform):
        choose, value, counter = self.random.choice, self.value(counters), f"k{len(self.lines)}"
        kinds = ["assign"] * 3 + ["store", "add"] + ["if", "for", "while"] * (indent < 4)
        kind = choose(
            kinds
            + ["leave"] * bool(counters and not is_uniform) * 2
            + ["shuffle", "tile"] * 2 * (is_uniform and self.cooperates)
        )

        def write(*lines):
            self.lines += ["    " * indent + line for line in lines]

        if kind == "assign":
            write(choose([f"{choose(_VARIABLES)} {choose(['=', '+='])} {value}", f"u, v, w = v, {value}, u"]))
        elif kind == "store":
            write(f"{choose(['y[i]', f'cells[{self.index(counters)} % 3]'])} {choose(['=', '+='])} {value}")
        elif kind == "add":
            write(f"bw.atomic.add(total, {self.index(counters)} % 4, {value})")
        elif kind == "leave":
            write(f"if {self.condition(counters)}:", f"    {choose(['break', 'continue'])}")
        elif kind == "shuffle":
            write(f"{choose(_VARIABLES)} = {choose(_COLLECTIVES).format(value)}")
        elif kind == "tile":
            write(f"tile[i % {THREADS}] = {value}", "bw.sync_threads()")
            write(f"{choose(_VARIABLES)} += tile[{self.index(counters)} % {THREADS}]", "bw.sync_threads()")
        elif kind == "if":
            for line in (f"if {self.condition(counters)}:", "else:")[: self.random.randint(1, 2)]:
                write(line)
                self.block(indent + 1, counters if not is_uniform else [], False)
        else:
            is_uniform = is_uniform and self.random.random() < 0.4
            stop = "n // 20" if is_uniform else f"{self.index(counters)} % 4"
            if kind == "for":
                write(f"for {counter} in range({choose([stop, f'{stop}, 0, -1', f'1, 2 + {stop}, 2'])}):")
            else:
                write(f"{counter} = 1", f"while {counter} <= {stop}:", f"    {counter} {choose(['+= 1', '*= 2'])}")
            self.block(indent + 1, [*counters, counter], is_uniform)

    def program(self):
        self.block(1, [], True)
        start = ["i, n = bw.global_id(), len(x)", "u, v, w, cells = x[i], a, 0.5, bw.local(3, np.float64)"]
        start += [f"tile = bw.shared({THREADS}, np.float64)"] * self.cooperates
        end = "y[i] += u * v + cells[1]", "bw.atomic.add(total, 0, w)"
        lines = [*(f"    {it}" for it in start), *self.lines, *(f"    {it}" for it in end)]
        return lines, (BLOCKS, THREADS), (BLOCKS * THREADS,)


class _Pairs(_Threads):
    """Long loops in which all threads read the same elements, which a GPU reverses in batches."""

    def value(self, counters, depth=2):
        if depth or self.random.random() < 0.4:
            return re.sub(r"\bw\b", "u", re.sub(r"\b(y|cells)\[", "z[", super().value(counters, depth)))
        return f"z[{self.random.choice(['k', 'k', 'k + 1', 'n - 1 - k', '2 * k', 'k * k % n', 'k + r'])}]"

    def program(self):
        choose, counters = self.random.choice, ["k"]
        span = choose(["n // 3", "n // 4", "n // 3, 0, -1", "1, n // 2, 2", "n // 3 - i // 40", "r, n // 3"])
        lines = ["i, n = bw.global_id(), len(x)", "u, v, w = x[i], a, 0.5", f"for r in range({choose(['1', '2'])}):"]
        lines += [f"    for k in range({span}):", "        w += math.sin(u * z[k])"]
        for _ in range(self.random.randint(1, 3)):
            value, condition = self.value(counters), self.condition(counters)
            statements = (
                [f"w += {value}"],
                [f"v = v / 2 + math.sin({value}) / 4"],
                [f"if {condition}:", f"    w += {value}"],
                [f"if {condition} and k > 9:", f"    {choose(['break', 'continue'])}"],
                [f"q = ({value}) / float(k - i % 40)", "w += q if k > i % 40 else 0.0"],
                [f"bw.atomic.add(total, k % 4, {value})"],
            )
            lines += [f"        {it}" for it in choose(statements)]
        lines += ["y[i] += u * v + w"]
        return [f"    {it}" for it in lines], (BLOCKS, THREADS), (BLOCKS * THREADS,)


def _formula(chooser, leaf, forms, depth=2):
    if not depth:
        return leaf()
    return chooser.choice(forms).format(*[_formula(chooser, leaf, forms, chooser.randrange(depth)) for _ in range(2)])


class _Stencil:
    """Reads at small distances from each thread's element, in launches with too few threads, or too many."""

    def __init__(self, chooser):
        self.random, self.shape = chooser, chooser.choice([(37,), (7, 9), (7, 9), (21, 3)])
        self.names = ["i", "j"] if self.shape == (7, 9) else ["i"]
        self.reach, self.is_regular = chooser.choice([0, 1, 1, 2]), chooser.random() < 0.7

    def index(self, name, axis):
        moved, end = f"{name} + {self.random.randint(-self.reach, self.reach)}", f"x.shape[{axis}]"
        others = f"({moved}) % {end}", f"min({name} + 1, {end} - 1)", f"{name} // 2", "1", f"{end} - 1 - {name}"
        return moved if self.is_regular or self.random.random() < 0.7 else self.random.choice(others)

    def element(self, array):
        index = [self.index(name, axis) for axis, name in enumerate(self.names)]
        index += [str(self.random.randrange(3))] * (len(self.shape) - len(index))
        if len(index) == 2 and not self.is_regular and self.random.random() < 0.2:
            return f"{array}.ravel()[({index[0]}) * x.shape[1] + {index[1]}]"
        return f"{array}[{', '.join(index)}]"

    def value(self):
        def leaf():
            return self.random.choice([*map(self.element, "xxxz"), "a", f"z[{', '.join('1' * len(self.shape))}]"])

        return _formula(self.random, leaf, [*_UNARY, *_BINARY, f"({{}} if {self.element('x')} > 0.1 else {{}})"], 3)

    def program(self):
        choose, lines, own = self.random.choice, [], ", ".join((self.names + ["2"])[: len(self.shape)])
        for axis, name in enumerate(self.names):
            position, end = f"bw.global_id({axis})", f"x.shape[{axis}]"
            if self.random.random() < 0.2:
                lines, position = [*lines, f"for {name} in range({position}, {end}, bw.global_size({axis})):"], name
            lines.append(f"if {self.reach} <= ({name} := {position}) < {end} - {self.reach}:")
        lines = ["    " * depth + line for depth, line in enumerate(lines, 1)]
        store, indent = f"y[{own}] = {{}}", "    " * (len(lines) + 1)
        forms = [store] * 3 + [
            f"y[{own}] += {{}}",
            "bw.atomic.add(total, i % 4, {})",
            f"if i % 3: {store}\n{indent}else: {store}",
        ]
        lines += [indent + choose(forms).format(self.value(), self.value()) for _ in range(choose([1, 1, 2]))]
        launches = (
            [((2, 2), (4, 8)), ((1, 3), (8, 4)), ((3, 1), (2, 8))] if "j" in self.names else [(5, 8), (2, 8), (20, 2)]
        )
        return lines, choose(launches), self.shape


class _Tiles:
    """Each block has its own rows of `y`, and its tiles of `x` and `z` may be its own, overlap or be all the same."""

    _FORMS = (
        *("np.sin({})", "np.tanh({})", "({} + {})", "np.sin({} * {})", "({} / (2 + np.cos({})))", "({} * a)"),
        *("({} - {}.mean())", "({} * np.tanh({}.sum(0)))", "({} + {}.mean(1, keepdims=True))", "{}[::-1]"),
        *("({} + ({} + RAMP).max(1)[:, None])", "np.tanh({} @ ({}.T @ RAMP) / 8)", "{}.cumsum(0)"),
        *("np.where(RAMP > 0.3, {}, {})", "tiles.map(bend, {}, RAMP)", "({} * np.cos({}).prod(0))"),
    )

    def __init__(self, chooser):
        self.random, self.lines = chooser, []

    def value(self, rows):
        def leaf():
            array = self.random.choice("xxz")
            loads = (
                f"tiles.load({array}[{self.random.choice(rows)}:], (2, 5))",
                f"{array}[tiles.arange(2)[:, None] + b, tiles.arange(5) // 2]",
            )
            return self.random.choice(["t", "t", "s", *loads[:1] * 5, loads[1], "tiles.load(y[2 * b :], (2, 5))"])

        return _formula(self.random, leaf, self._FORMS, self.random.randint(1, 2))

    def block(self, indent, rows):
        for _ in range(self.random.randint(1, 2)):
            value, counter = self.value(rows), f"k{len(self.lines)}"
            simple = (
                f"t = {value}",
                f"s = s + {value}",
                f"tiles.store(y[2 * b :], {value})",
                f"tiles.add(total, {value}[0, :4])",
            )
            nested = "if b != 1:", f"for {counter} in range(b + 1):", "for t in tiles.stream(x[b:], (2, 5)):"
            self.lines.append("    " * indent + (line := self.random.choice([*simple, *nested * (indent < 2)])))
            if line in nested:
                self.block(indent + 1, rows + [counter] * ("range" in line))

    def program(self):
        self.block(1, ["2 * b", "2 * b", "b", "0"])
        start = "b, RAMP = bw.block_idx.x, np.sin(tiles.arange(2)[:, None] * 5.0 + tiles.arange(5))", "t = s = RAMP"
        return (
            [*(f"    {it}" for it in start), *self.lines, "    tiles.store(y[2 * b :], t * np.cos(s))"],
            (3, THREADS),
            (self.random.choice([5, 6, 7]), 5),
        )


def _bend(value, weight):
    for _ in range(2 if weight > 0 else 1):
        value = math.sin(value * weight) + value / 2
    return value


def check_program(seed):
    chooser = random.Random(seed)
    writer = [_Threads, _Stencil, _Tiles, _Stencil, _Threads, _Stencil, _Threads, _Stencil][seed % 8]
    writer = _Pairs if seed % 16 == 15 else writer
    lines, (grid, block), shape = writer(chooser).program()
    source = "\n".join(["def program(x, z, y, total, a):", *lines])
    scope = {"bw": bw, "math": math, "np": np, "tiles": tiles, "bend": _bend}
    exec(source, scope)
    launch, x = bw.kernel(scope["program"], block=block, opt=0 if seed % 5 else 3)[grid, block], normal(*shape, seed=1)
    arguments = {"x": x, "z": x if chooser.random() < 0.25 else normal(*shape, seed=4), "y": normal(*shape, seed=2)}
    written = {"y": re.search(r"y\[[^\]]*\] \+?=|store\(y", source), "total": "add(total" in source}
    outputs, inputs = " ".join(it for it in written if written[it]), chooser.choice([None, "x z a", "x z", "x z", "x"])
    try:
        with (
            mock.patch.dict(os.environ, BYTEWARP_SANITIZE="1"),
            as_a_large_gpu_launch() if writer is _Pairs or chooser.random() < 0.3 else contextlib.nullcontext(),
        ):
            check(launch, outputs, 1e-4, inputs, **arguments, total=np.zeros(4), a=0.7)
    except (AssertionError, bw.Error) as error:
        error.add_note(source)
        raise


if __name__ == "__main__":
    os.environ["BYTEWARP_CACHE_SIZE"] = "0"
    seeds, failures = range(*map(int, sys.argv[1:])), 0
    for count, seed in enumerate(seeds, 1):
        try:
            check_program(seed)
        except (AssertionError, bw.Error) as error:
            failures += 1
            print(f"seed {seed}: {error}", *error.__notes__, sep="\n", flush=True)
        if count % 50 == 0 or count == len(seeds):
            print(f"{count} programs in {time.process_time():.0f} s of CPU time, {failures} failed", flush=True)
