"""Random kernels in float64, for comparing derived gradients with finite differences.

`python -m tests.gradients.programs 0 10000` tries that range of seeds.
"""

import math
import random
import sys

import numpy as np

import bytewarp as bw
from tests.gradients.differences import check, normal

BLOCKS, THREADS = 2, 32
_VARIABLES = "u", "v", "w"
_UNARY = "math.sin({})", "math.tanh({})", "-{}", "math.sqrt(1 + ({}) ** 2)", "math.atan({})"
_BINARY = "({} + {})", "({} - {})", "math.sin({} * {})", "({} / (2 + math.cos({})))", "math.atan2({}, 3 + abs({}))"
_COLLECTIVES = "bw.warp.shuffle_xor({}, 3)", "bw.warp.shuffle({}, i * 5 % 3)", "bw.warp.scan({}) / 8"


class _Writer:
    """Conditions test integers or the inputs, so that no rounding makes a tie of two computed floats."""

    def __init__(self, seed):
        self.random, self.lines = random.Random(seed), []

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
            return choose([*_VARIABLES, *_VARIABLES, "a", "y[i]", f"x[{at} % n]", f"cells[{at} % 3]"])
        form = choose([*_UNARY, *_BINARY, f"({{}} if {self.condition(counters)} else {{}})"])
        return form.format(*[self.value(counters, self.random.randrange(depth)) for _ in range(2)])

    def block(self, indent, counters, is_uniform):
        for _ in range(self.random.randint(1, 3) + 2 * (indent == 1)):
            self.statement(indent, counters, is_uniform)

    def statement(self, indent, counters, is_uniform):
        choose, value, counter = self.random.choice, self.value(counters), f"k{len(self.lines)}"
        kinds = ["assign"] * 3 + ["store", "add"] + ["if", "for", "while"] * (indent < 4)
        kind = choose(kinds + ["leave"] * bool(counters and not is_uniform) * 2 + ["shuffle", "tile"] * is_uniform)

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


def source_of(seed):
    writer = _Writer(seed)
    writer.block(1, [], True)
    start = [
        "def program(x, y, total, a):",
        "    i, n = bw.global_id(), len(x)",
        f"    u, v, w, cells, tile = x[i], a, 0.5, bw.local(3, np.float64), bw.shared({THREADS}, np.float64)",
    ]
    return "\n".join([*start, *writer.lines, "    y[i] += u * v + cells[1]", "    bw.atomic.add(total, 0, w)"])


def check_program(seed):
    scope, count = {"bw": bw, "math": math, "np": np}, BLOCKS * THREADS
    exec(source_of(seed), scope)
    launch = bw.kernel(scope["program"])[BLOCKS, THREADS]
    check(launch, "y total", 1e-4, x=normal(count, seed=1), y=normal(count, seed=2), total=np.zeros(4), a=0.7)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check_program(seed)
        except (AssertionError, bw.Error) as error:
            print(f"seed {seed}: {error}\n{source_of(seed)}", flush=True)
