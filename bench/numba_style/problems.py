"""Arguments, launch shapes and NumPy's answers for the kernels. The last argument of each kernel is its result."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bench.numba_style.kernels import BINS, BLOCK, TAPS, TILE
from bytewarp.cuda import random


class Problem(NamedTuple):
    launch: tuple[Any, ...]
    arguments: list[Any]
    answer: Callable[[], Any]
    tolerance: float = 1e-6


def _cover(count):
    return -(-count // BLOCK), BLOCK


def _plane(side):
    return (side // 32, side // 8), (32, 8)


def _singles(generator, *shape):
    return generator.standard_normal(shape, np.float32)


def saxpy(generator, side):
    x, y = _singles(generator, 2, side**2)
    return Problem(_cover(len(x)), [0.1, x, y, np.zeros_like(x)], lambda: 0.1 * x.astype(float) + y)


def matmul(generator, side):
    a, b = _singles(generator, 2, side // 2, side // 2)
    return Problem(((len(a) // TILE,) * 2, (TILE, TILE)), [a, b, np.zeros_like(a)], lambda: a.astype(float) @ b, 1e-5)


def transpose(generator, side):
    a = _singles(generator, side, side)
    return Problem(((side // 32,) * 2, (32, 8)), [a, np.zeros_like(a)], lambda: a.T, 0)


def stencil(generator, side):
    u = _singles(generator, side, side)
    shifts = [(1, 0), (-1, 0), (1, 1), (-1, 1)]
    return Problem(_plane(side), [u, np.zeros_like(u)], lambda: sum(np.roll(u, *shift) for shift in shifts) / 4, 0)


def block_sums(generator, side):
    x, blocks = _singles(generator, side**2), side // 4
    launch = blocks, BLOCK, 0, 8 * BLOCK
    return Problem(launch, [x, np.zeros(blocks)], lambda: x.reshape(-1, blocks, BLOCK).sum((0, 2), float), 1e-12)


def row_sums(generator, side):
    a = _singles(generator, side * 2, side // 2)
    return Problem(_cover(32 * len(a)), [a, np.zeros(len(a), np.float32)], lambda: a.sum(1, float))


def histogram(generator, side):
    x = generator.integers(0, BINS, side**2, np.uint8)
    return Problem((side // 4, BINS), [x, np.zeros(BINS, np.uint32)], lambda: np.bincount(x, minlength=BINS), 0)


def block_scan(generator, side):
    x = generator.integers(-99, 99, side**2, np.int32)
    return Problem(_cover(len(x)), [x, np.zeros_like(x)], lambda: x.reshape(-1, BLOCK).cumsum(1).ravel(), 0)


def mandelbrot(generator, side):
    def answer():
        c = -2 + 3 * np.arange(side) / side + 1j * (-1 + 2 * np.arange(side) / side)[:, None]
        z, counts, inside = np.zeros_like(c), np.zeros(c.shape, int), np.ones(c.shape, bool)
        for _ in range(30):
            z = np.where(inside, z * z + c, 0)
            inside &= z.real**2 + z.imag**2 < 4
            counts += inside
        return counts

    return Problem(_plane(side), [30, np.zeros((side, side), np.uint8)], answer, 1e-4)


def black_scholes(generator, side):
    price, strike, years = generator.uniform(1, 3, (3, side**2))

    def answer():
        cdf, spread = np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2), 0.3 * np.sqrt(years)
        d = (np.log(price / strike) + (0.02 + 0.3**2 / 2) * years) / spread
        return price * cdf(d) - strike * np.exp(-0.02 * years) * cdf(d - spread)

    return Problem(_cover(len(price)), [price, strike, years, 0.02, 0.3, np.zeros_like(price)], answer, 1e-12)


def gravity(generator, side):
    bodies = generator.random((4 * side, 4), np.float32)

    def answer():
        gaps = bodies[None, :, :3].astype(float) - bodies[:, None, :3]
        return (gaps * (bodies[:, 3] / ((gaps**2).sum(2) + 0.01) ** 1.5)[..., None]).sum(1)

    return Problem((len(bodies) // 64, 64), [bodies, np.zeros((len(bodies), 3), np.float32)], answer, 1e-4)


def nearest_centre(generator, side):
    points, centres = generator.random((side**2 // 16, 8)), generator.random((16, 8))
    arguments = [points, centres, np.zeros(len(points), np.int32)]
    return Problem(_cover(len(points)), arguments, lambda: ((points[:, None] - centres) ** 2).sum(2).argmin(1), 0)


def convolve(generator, side):
    x = _singles(generator, side**2 + len(TAPS) - 1)
    return Problem(_cover(side**2), [x, np.zeros(side**2, np.float32)], lambda: np.correlate(x.astype(float), TAPS))


def sparse_product(generator, side):
    rows = side**2 // 16
    starts = np.concatenate([[0], generator.integers(1, 24, rows).cumsum()]).astype(np.int32)
    columns, values = generator.integers(0, rows, starts[-1], np.int32), generator.random(starts[-1])
    x = generator.random(rows)
    arguments = [starts, columns, values, x, np.zeros(rows)]
    return Problem(_cover(rows), arguments, lambda: np.add.reduceat(values * x[columns], starts[:-1]), 1e-12)


def search(generator, side):
    table, keys = np.sort(_singles(generator, 4 * side)), _singles(generator, side**2)
    return Problem(_cover(len(keys)), [table, keys, np.zeros(len(keys), np.int32)], lambda: table.searchsorted(keys), 0)


def mix_bits(generator, side):
    x = generator.integers(0, 2**32, side**2, np.uint32)

    def answer():
        h = x.astype(np.uint64)
        for _ in range(8):
            h = (h ^ h >> 33) * np.uint64(0xFF51AFD7ED558CCD)
        reversed_bits = sum((x >> place & 1) << 31 - place for place in range(32))
        return (h >> 16).astype(np.uint32) ^ np.bitwise_count(h) ^ (32 - np.frexp(x)[1]) ^ reversed_bits

    return Problem(_cover(len(x)), [x, np.zeros_like(x)], answer, 0)


def darts(generator, side):
    states = np.zeros(max(side**2 // 16, BLOCK), random.xoroshiro128p_dtype)
    random.init_xoroshiro128p_states_cpu(states, 1)

    def answer():
        own, results = states.copy(), np.zeros(len(states))
        for i in range(len(own)):
            points = np.reshape([random.xoroshiro128p_uniform_float64(own, i) for _ in range(64)], (32, 2))
            results[i] = ((points**2).sum(1) <= 1).sum() + random.xoroshiro128p_normal_float32(own, i)
            results[i] += random.xoroshiro128p_normal_float64(own, i)
        return results

    return Problem(_cover(len(states)), [states, 32, np.zeros(len(states))], answer)


def segment_maxima(generator, side):
    x, segments = _singles(generator, side**2), generator.integers(0, side, side**2, np.int32)
    arguments = [x, segments, np.full(side, -np.inf, np.float32)]
    return Problem((side // 2, BLOCK), arguments, lambda: [x[segments == n].max() for n in range(side)], 0)


def locked_counts(generator, side):
    x, slots = _singles(generator, side**2), side // 16
    arguments = [x, np.zeros(slots, np.int32), np.zeros(slots, np.int64)]
    return Problem(_cover(len(x)), arguments, lambda: (x.reshape(-1, slots, BLOCK) > 0).sum((0, 2)), 0)


def resample(generator, side):
    image = _singles(generator, side, side)

    def answer():
        y, x = np.indices(image.shape) - side / 2
        u = np.clip(x * math.cos(0.3) - y * math.sin(0.3) + side / 2, 0, side - 1.001)
        v = np.clip(x * math.sin(0.3) + y * math.cos(0.3) + side / 2, 0, side - 1.001)
        corners = [(v.astype(int) + down, u.astype(int) + right) for down in (0, 1) for right in (0, 1)]
        return sum(image[row, column] * (1 - abs(v - row)) * (1 - abs(u - column)) for row, column in corners)

    return Problem(_plane(side), [image, 0.3, np.zeros_like(image)], answer)


PROBLEMS = {
    make.__name__: make
    for make in (
        *(saxpy, matmul, transpose, stencil, block_sums, row_sums, histogram, block_scan, mandelbrot, black_scholes),
        *(gravity, nearest_centre, convolve, sparse_product, search, mix_bits, darts, segment_maxima, locked_counts),
        resample,
    )
}


def problem(name, side):
    """Return a problem of about `side ** 2` elements. `side` is a power of two, from 64."""
    return PROBLEMS[name](np.random.default_rng(0), side)


def error(result, expected):
    """Return ‖result − expected‖ / ‖expected‖."""
    result, expected = np.asarray(result, float), np.asarray(expected, float)
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)
