"""The textbook problems that suit Triton. It has no threads, so these are its own idiom and not the same algorithm."""

import triton
import triton.language as tl

from bench.textbook.with_bytewarp import RATE, TILE, VOLATILITY

BLOCK = 1024


@triton.jit
def _saxpy(a, x, y, n, block: tl.constexpr):
    i = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(y + i, tl.load(y + i, i < n) + a * tl.load(x + i, i < n), i < n)


def saxpy(a, x, y):
    _saxpy[(triton.cdiv(len(y), BLOCK),)](float(a), x, y, len(y), BLOCK)


@triton.jit
def _transpose(x, out, height, width, tile: tl.constexpr):
    i = tl.program_id(1) * tile + tl.arange(0, tile)[:, None]
    j = tl.program_id(0) * tile + tl.arange(0, tile)[None, :]
    inside = (i < height) & (j < width)
    tl.store(out + j * height + i, tl.load(x + i * width + j, inside), inside)


def transpose(x, out):
    _transpose[triton.cdiv(x.shape[1], TILE), triton.cdiv(x.shape[0], TILE)](x, out, *x.shape, TILE)


@triton.jit
def _black_scholes(prices, strikes, terms, call, put, n, rate, volatility, block: tl.constexpr):
    i = tl.program_id(0) * block + tl.arange(0, block)
    price, strike, years = tl.load(prices + i, i < n), tl.load(strikes + i, i < n), tl.load(terms + i, i < n)
    spread = volatility * tl.sqrt(years)
    d1 = (tl.log(price / strike) + (rate + 0.5 * volatility * volatility) * years) / spread
    discounted = strike * tl.exp(-rate * years)
    above = 0.5 * (1.0 + tl.erf(d1 * 0.7071067811865476))
    exercised = 0.5 * (1.0 + tl.erf((d1 - spread) * 0.7071067811865476))
    tl.store(call + i, price * above - discounted * exercised, i < n)
    tl.store(put + i, discounted * (1.0 - exercised) - price * (1.0 - above), i < n)


def black_scholes(*arrays):
    _black_scholes[(triton.cdiv(len(arrays[0]), BLOCK),)](*arrays, len(arrays[0]), RATE, VOLATILITY, BLOCK)
