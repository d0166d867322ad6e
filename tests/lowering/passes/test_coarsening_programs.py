"""Random kernels, launched over many threads, give the same bits with coarsening as without.

Their arguments are unaligned, strided and overlapping views. No two threads race, so there is one right result.
BYTEWARP_FUZZ_PROGRAMS sets how many programs run, and BYTEWARP_FUZZ_SEED which ones.
"""

import math
import os
import random
import textwrap

import ml_dtypes
import numpy as np

import bytewarp as bw
from bytewarp.lowering.passes import fuse_multiply_add
from bytewarp.lowering.passes.coarsening import coarsen_threads, force_coarsening
from tests.fuzz.comparison import compare, define
from tests.fuzz.generator import Generator

PROGRAMS = int(os.environ.get("BYTEWARP_FUZZ_PROGRAMS", 20))
SEED = int(os.environ.get("BYTEWARP_FUZZ_SEED", 0))
DTYPES = (np.float32, np.uint8, ml_dtypes.bfloat16, np.int16, np.int32, np.float64, np.bool_)
POSITIONS = (
    *["bw.global_id({axis})"] * 4,
    "bw.block_idx.{name} * bw.block_dim.{name} + bw.thread_idx.{name}",
    "bw.thread_idx.{name} + bw.block_idx.{name} * {block}",
)
FORCED = [force_coarsening if item is coarsen_threads else item for item in bw.DEFAULT_PASSES]
MARGIN = 16
"""Each row has this many elements more than there are working threads."""


class RandomKernel:
    """A kernel and its launch. Threads read `x` anywhere, and update their own elements of `y`, `z` and `alias`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = pick = self.random.choice
        self.block = (pick((32, 8, 5, 1, 48)), pick((1, 2)), pick((1, 2)))[: pick((1, 1, 2, 2, 3))]
        self.threads = (pick((400, 397, 768, 131)), 3, 2)[: len(self.block)]
        self.axes = self.random.sample(range(len(self.block)), len(self.block))
        """The launch's axis for each of the indices `i`, `j` and `k`."""
        self.channels = pick((0, 0, 0, 2, 3))
        self.dtypes = {"x": pick(DTYPES), "y": pick(DTYPES), "z": pick(DTYPES)}
        self.dtypes["alias"] = self.dtypes["y"]
        self.owned = {name: pick(("i", "i", "i", "i", "i + 1", "i + shift", "n - 1 - i")) for name in "yz"}
        self.owned["alias"] = self.owned["y"]
        self.sharing = pick(("none", "none", "same", "interleaved"))
        self.readable = ["y", "z"] if self.sharing == "none" else ["y", "alias"]
        self.source = self._write()

    def element(self, name, index=None):
        channel = [str(self.random.randrange(self.channels))] if self.channels else []
        return f"{name}[{', '.join([*'kj'[3 - len(self.block) :], index or self.owned[name], *channel])}]"

    def leaf(self):
        near = self.pick(("i", "i", "i", "i + 1", "i - 1", "i + 5", "i + shift", "i // 2", "3", "(i * 7) % n"))
        places = (
            "i",
            "bw.grid_dim.x + bw.grid_dim.y",
            "bw.global_size() % 97",
            "shift",
            "bw.thread_idx.x + 2 * bw.block_idx.x",
        )
        reads = [self.element("x", near)] * 5 + [self.element(self.pick(self.readable)), self.pick(places), "v"]
        return f"np.int32({self.pick(reads)})"

    def expression(self):
        forms = ("{0}", "{0} + {1}", "{0} * 3 - {1}", "{0} if {2} else {1}", "{0} // {3} if {3} else {1}")
        return self.pick(forms).format(self.leaf(), self.leaf(), self.condition(), "v")

    def condition(self):
        forms = ("{0} > 3", "{0} & 1", "i % 3 == 0", "2 < i < n - 9", "shift > 0", "v == 0 or i == 70")
        return self.pick(forms).format(self.leaf())

    def store(self):
        name = self.pick(self.readable)
        return f"{self.element(name)} = {name}.dtype.type(({self.expression()}) & 127)"

    def statement(self, depth):
        kinds = ("store", "store", "assign", "return", "assert", "branch", "branch")
        kind = self.pick(kinds if depth else kinds[:3])
        if kind == "branch":
            heads = [f"if {self.condition()}:", "else:"][: self.pick((1, 2))]
            return "\n".join(f"{head}\n{textwrap.indent(self.statement(depth - 1), '    ')}" for head in heads)
        return {
            "store": self.store(),
            "assign": f"v = {self.expression()}",
            "return": f"if {self.condition()}:\n    return",
            "assert": f"assert {self.leaf()} < 1 << 30",
        }[kind]

    def _write(self):
        lines = [
            f"{variable} = " + self.pick(POSITIONS).format(axis=axis, name="xyz"[axis], block=block)
            for variable, axis, block in zip("ijk", self.axes, self.block, strict=False)
        ]
        inside = " and ".join(["i < n", "j < 3", "k < 2"][: len(self.block)])
        body = ["v = np.int32(2)", *(self.statement(2) for _ in range(self.pick((0, 1, 2)))), self.store()]
        if self.channels and self.pick((True, False)):
            name = self.pick(self.readable)
            place = self.element(name).rpartition(",")[0]
            body += [
                f"for c in range({self.channels}):\n    {place}, c] = {name}.dtype.type(({self.leaf()} + c) & 127)"
            ]
        lines += [f"if {inside}:", textwrap.indent("\n".join(body), "    ")]
        return "def kernel(x, y, z, alias, n, shift):\n" + textwrap.indent("\n".join(lines), "    ")

    def run(self, seed, passes):
        """Launch on views that follow from the seed. Return the bytes under them, and whether it was coarsened."""
        pick, values = random.Random(seed).choice, np.random.default_rng(seed)
        shape = (*self.threads[:0:-1], self.threads[0] + MARGIN, *[self.channels][: self.channels])
        buffers, views = [], {}
        for name in "xyz":
            start, step = pick((0, 0, 0, 1, 2, 4)), pick((1,) * 7 + (2, -1))
            step = 2 if name == "y" and self.sharing == "interleaved" else step
            size = math.prod(shape) * abs(step)
            buffers.append(bw.to_device(values.integers(0, 9, size + 8).astype(self.dtypes[name])))
            rows = buffers[-1][start : start + size].reshape((*shape[:-1], -1))
            views[name] = rows[..., ::step]
            if name == "y":
                alias = rows[..., 1::2] if self.sharing == "interleaved" else views[name]
        kernel = bw.kernel(define(self.source, np=np)["kernel"], passes=passes)
        grid = tuple(-(-threads // block) for threads, block in zip(self.threads, self.block, strict=True))
        alias = buffers[0] if self.sharing == "none" else alias
        arguments = *views.values(), alias, self.threads[0], pick((0, 4, 16, 3))
        order = np.argsort(self.axes)
        kernel[tuple(grid[n] for n in order), tuple(self.block[n] for n in order)](*arguments)
        (variant,) = kernel._table.variants()
        return [buffer.to_host().tobytes() for buffer in buffers], bool(variant.compiled.extras)


def test_random_kernels_give_the_same_bits_with_coarsening_as_without():
    coarsened = 0
    for seed in range(SEED * PROGRAMS, (SEED + 1) * PROGRAMS):
        program = RandomKernel(seed)
        expected, _ = program.run(seed, bw.DEFAULT_PASSES)
        actual, changed = program.run(seed, FORCED)
        assert actual == expected, f"seed {seed}:\n{program.source}"
        coarsened += changed
    print(f"{coarsened} of {PROGRAMS} programs were coarsened")
    assert coarsened >= PROGRAMS // 2


def test_random_arithmetic_agrees_with_cpython_when_coarsened():
    passes = [item for item in FORCED if item is not fuse_multiply_add]
    seeds = range(SEED * PROGRAMS, SEED * PROGRAMS + PROGRAMS // 2)
    assert sum(compare(Generator(random.Random(seed), size=2).program(), seed, passes=passes) for seed in seeds)
