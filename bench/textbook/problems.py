"""The data, the launch shape and the float64 reference of each textbook kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.harness import machine
from bench.textbook.with_bytewarp import BINS, RATE, ROWS, SOFTENING, THREADS, TILE, VOLATILITY

xp = machine.xp
LENGTH, SIDE = machine.choose(2**26, 2**18), machine.choose(8192, 512)
STRIDING_BLOCKS = machine.choose(1024, 8)


@dataclass
class Problem:
    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: tuple[Any, ...]
    extents: tuple[int, ...]
    """What the C++ kernel takes after the arguments."""
    outputs: tuple[Any, ...]
    reference: tuple[Any, ...]
    reset: Callable[[], Any] | None = None


def saxpy():
    x, start, y = machine.random(LENGTH), machine.random(LENGTH), machine.empty(LENGTH)

    def reset():
        y[...] = start

    reference = machine.wide(start) + 0.5 * machine.wide(x)
    return Problem(
        "saxpy", (LENGTH // THREADS,), (THREADS,), (np.float32(0.5), x, y), (LENGTH,), (y,), (reference,), reset
    )


def reduction():
    x, sums = machine.random(LENGTH), machine.empty(STRIDING_BLOCKS)
    reference = machine.wide(x).reshape(-1, STRIDING_BLOCKS, THREADS).sum((0, 2))
    return Problem("reduction", (STRIDING_BLOCKS,), (THREADS,), (x, sums), (LENGTH,), (sums,), (reference,))


def transpose():
    x, out = machine.random((SIDE, SIDE)), machine.empty((SIDE, SIDE))
    return Problem("transpose", (SIDE // TILE,) * 2, (TILE, ROWS), (x, out), (SIDE, SIDE), (out,), (x.T,))


def stencil():
    x, out = machine.random((SIDE, SIDE)), machine.empty((SIDE - 2, SIDE - 2))
    w = machine.wide(x)
    reference = 0.2 * (w[1:-1, 1:-1] + w[:-2, 1:-1] + w[2:, 1:-1] + w[1:-1, :-2] + w[1:-1, 2:])
    return Problem("stencil", (SIDE // TILE, SIDE // ROWS), (TILE, ROWS), (x, out), (SIDE, SIDE), (out,), (reference,))


def gemm():
    n = machine.choose(2048, 128)
    a, b, c = machine.random((n, n)), machine.random((n, n)), machine.empty((n, n))
    reference = machine.wide(a) @ machine.wide(b)
    return Problem("tiled GEMM", (n // TILE,) * 2, (TILE, TILE), (a, b, c), (n, n, n), (c,), (reference,))


def histogram():
    values = np.random.default_rng().integers(0, BINS, LENGTH, np.uint8)
    x, counts = machine.array(values), machine.empty(BINS, "int32")

    def reset():
        counts[...] = 0

    reference = xp.bincount(x, minlength=BINS)
    return Problem("histogram", (STRIDING_BLOCKS,), (THREADS,), (x, counts), (LENGTH,), (counts,), (reference,), reset)


def n_body():
    n, rows = machine.choose(132 * THREADS, 512), 512
    bodies, out = machine.random((n, 4)), machine.empty((n, 3))
    wide, parts = machine.wide(bodies), []
    for start in range(0, n, rows):
        gaps = wide[None, :, :3] - wide[start : start + rows, None, :3]
        pulls = wide[:, 3] * ((gaps * gaps).sum(2) + SOFTENING) ** -1.5
        parts.append((gaps * pulls[:, :, None]).sum(1))
    return Problem("n-body", (n // THREADS,), (THREADS,), (bodies, out), (n,), (out,), (xp.concatenate(parts),))


def black_scholes():
    n = LENGTH // 4
    inputs = [abs(machine.random(n)) * scale + least for scale, least in ((10, 5), (10, 5), (2, 0.25))]
    outputs = machine.empty(n), machine.empty(n)
    price, strike, years = map(machine.wide, inputs)
    erf = xp.erf if machine.gpu else np.vectorize(math.erf)
    spread, discounted = VOLATILITY * xp.sqrt(years), strike * xp.exp(-RATE * years)
    d1 = (xp.log(price / strike) + (RATE + VOLATILITY**2 / 2) * years) / spread
    call = (price * (1 + erf(d1 / 2**0.5)) - discounted * (1 + erf((d1 - spread) / 2**0.5))) / 2
    reference = call, call - price + discounted
    return Problem("Black-Scholes", (n // THREADS,), (THREADS,), (*inputs, *outputs), (n,), outputs, reference)


PROBLEMS = {
    make.__name__: make for make in (saxpy, reduction, transpose, stencil, gemm, histogram, n_body, black_scholes)
}
