"""Seeded programs of assignments between views that overlap, against plain NumPy. PROGRAMS=1000 tries more."""

import os
import random

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.operations.elementwise import UFUNCS
from tests.jit.acceleration.support import check

pytestmark = pytest.mark.usefixtures("eager")
SIDE = 8
SEEDS = range(int(os.environ.get("PROGRAMS", 10)))


class Writer:
    """Every variable is a square. Values stay whole numbers, so that no rounding can hide or excuse a difference."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.names = ["a", "b", "c"]

    def cut(self, extent):
        step = self.random.choice([1, 1, 1, -1, 2, -2] if 2 * extent <= SIDE else [1, 1, -1])
        span = (extent - 1) * abs(step) + 1
        start = self.random.randint(0, SIDE - span)
        return (
            f"{start}:{start + span}:{step}" if step > 0 else f"{start + span - 1}:{start - 1 if start else ''}:{step}"
        )

    def view(self, shape):
        name = self.random.choice(self.names) + self.random.choice(["", "", ".T"])
        if shape == (SIDE, SIDE) and self.random.random() < 0.6:
            return name
        return f"{name}[{self.cut(shape[0])}, {self.cut(shape[1])}]"

    def value(self, shape, depth=2):
        if not depth:
            return self.view(shape)
        x, y, z = (self.value(shape, self.random.randrange(depth)) for _ in range(3))
        row, column = self.view((1, shape[1])), self.view((shape[0], 1))
        return self.random.choice(
            [
                *(x, f"({x} + {y})", f"({x} - {row})", f"({column} * {y} % 7)", f"np.maximum({x}, {y})", f"(2 - {x})"),
                *(f"np.where({x} > {y}, {z}, 1)", f"({x} - {y}.sum(axis=0))", f"{x}.copy()", f"{x}[::-1]"),
                *(f"({x} + {y}.max(axis=1, keepdims=True))", f"np.clip({x}, -3, 4)", f"np.roll({x}, 1, 1)"),
                f"{x}[{y}.argmin(axis=1) % {shape[0]}]",
            ]
        )

    def statement(self):
        shape = self.random.choice([(SIDE, SIDE), (SIDE - 1, SIDE), (4, 6), (3, 3), (1, SIDE), (2, 2)])
        target, value, other = self.view(shape), self.value(shape), self.view(shape)
        name = self.random.choice("abcde")
        choices = [
            *(f"{target}[...] = {value}", f"view = {target}; view += {value}", f"{target}[...] -= {other}"),
            *(f"np.add({other}, {value}, out={target})", f"{target}[{other} > 0] = 3", f"{target}[0, -1] = 5"),
            *(f"mask = {other} > 1; {target}[mask] += {value}[mask]", f"{target}[0].sort()"),
            *(f"seen.append({value})", f"seen.append({other}[-1, 0])", f"seen.append({value}.sum())"),
        ]
        if self.random.random() < 0.3:
            choices = [f"{name} = {self.value((SIDE, SIDE))}"]
            self.names.append(name)
        return self.random.choice(choices)

    def program(self):
        lines = [self.statement() for _ in range(3)]
        lines += ["for _ in range(2):", *(f"    {self.statement()}" for _ in range(2)), self.statement()]
        lines = ["a, b = whole[:8, :8], whole[3:, 2:10]", "seen = []", *lines, f"return seen, {self.names[-1]}"]
        return "\n    ".join(["def program(whole, c):", *lines])


def check_program(seed, dtype, strict):
    namespace, rng = {"np": np}, np.random.default_rng(seed)
    exec(text := Writer(seed).program(), namespace)
    print(text)
    whole, other = (rng.integers(-5, 6, shape).astype(dtype) for shape in ((SIDE + 3, SIDE + 4), (SIDE, SIDE)))
    check(namespace["program"], whole, other, strict=strict and "sort" not in text)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program(seed, request):
    if seed % 2:
        request.getfixturevalue("like_gpu")
    check_program(seed, [np.float64, np.int64, np.float32][seed % 3], strict=True)


@pytest.mark.cpu
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_that_gives_up_on_kernels_midway(seed, monkeypatch):
    def launch(engine, *arguments, plain=Engine.launch):
        plain(engine, *arguments)
        if engine.report.launches > seed % 5:
            engine.smallest = 30 if seed % 2 else 1000

    monkeypatch.setattr(Engine, "launch", launch)
    check_program(seed, np.float64, strict=False)


def test_float32_exponentials_over_their_whole_range():
    x = np.append(np.linspace(-110, 95, 9999), [np.nan, np.inf, -np.inf, 1e30, -1e30, 1e-30]).astype(np.float32)
    for ufunc in (np.exp, np.tanh):
        with np.errstate(all="ignore"):
            expected = ufunc(x.astype(float)).astype(np.float32)
            np.testing.assert_allclose(bw.accelerate(ufunc, strict=True)(x), expected, 4e-7, 1e-44)


@pytest.mark.parametrize("dtype", os.environ.get("DTYPES", "int8 float64").split())
def test_every_ufunc(dtype):
    special = [0, 1, -1, 2, -3, 7, 100, 0.5, -2.5, np.inf, -np.inf, np.nan]
    with np.errstate(all="ignore"):
        values = np.array(special[: {"f": 12, "c": 9}.get(np.dtype(dtype).kind, 7)]).astype(dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))

    def works(ufunc):
        try:
            with np.errstate(all="ignore"):
                return ufunc(*(x, y)[: ufunc.nin]) is not None
        except (TypeError, ValueError):
            return False

    ufuncs = [
        ufunc
        for ufunc in sorted(UFUNCS, key=str)
        if works(ufunc) and (ufunc is not np.reciprocal or x.dtype.kind in "fc")
    ]
    check(lambda x, y: [ufunc(*(x, y)[: ufunc.nin]) for ufunc in ufuncs], x, y, strict=dtype != "bool")
