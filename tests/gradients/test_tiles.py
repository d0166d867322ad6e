"""Derived kernels of tile kernels, against finite differences."""

import math

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import tiles
from tests.gradients.differences import check, normal


def rms_norm(x, w, y, a):
    row = tiles.load(x[bw.block_idx.x], 12, fill=a)
    tiles.store(y[bw.block_idx.x], row / np.sqrt((row * row).mean() + a) * tiles.load(w, 12))


def reductions(x, w, y, a):
    t = tiles.load(x, (3, 10))
    top = t.max(axis=1, keepdims=True) * t.min(axis=0) + t.prod(axis=0) + t.std() * a
    tiles.add(y, top * t.argmax(axis=0))


def shapes(x, w, y, a):
    t, i = tiles.load(x[bw.block_idx.x :], (2, 10)), bw.block_idx.x
    turned = np.concatenate([-t[:, 5:], t[:, :5]], axis=1).reshape(4, 5).T.reshape(2, 10)
    tiles.store(y[i], (turned * t[1, i]).cumsum(axis=0)[1] * a + np.where(t > 1, 0, t).cumprod(axis=1)[0, ::-1])


def online_softmax_of_products(x, w, y, a):
    query, peak, total = tiles.load(x, (3, 4)), tiles.full((3, 1), -np.inf), tiles.zeros((3, 4))
    for key in tiles.stream(x.T, (4, 4), axis=0):
        scores = query @ key.T * a
        new = np.maximum(peak, scores.max(axis=1, keepdims=True))
        peak, total = new, total * np.exp(peak - new) + np.exp(scores - new) @ key
    tiles.store(y, total)  # Each block stores the same.


def function_of_elements(x, w, y, a):
    def iterate(value, position):
        for step in range(position % 3):
            value = math.sin(value * w[step + position % 5]) if value > 0 else value * value * a
        return value, value * w[0]

    first, second = tiles.map(iterate, tiles.load(x[bw.block_idx.x], 10), tiles.arange(10))
    tiles.store(y[bw.block_idx.x], first * second + w[tiles.arange(10) // 2])


def in_place_and_by_threads(x, w, y, a):
    row, scale = y[bw.block_idx.x], a
    for step in range(len(x)):
        t = tiles.load(row, 10)
        if step != 1:
            t *= tiles.from_values([math.cos(value * scale) for value in t.values], 10)
            scale = t.sum() / 9
            if bw.thread_idx.x == step:
                bw.atomic.add(w, step, scale * scale)
        tiles.store(row, t + tiles.load(x[step], 10))


@pytest.mark.parametrize(
    "function",
    [rms_norm, reductions, shapes, online_softmax_of_products, function_of_elements, in_place_and_by_threads],
)
def test_tile_kernels(function):
    outputs = "y w" if function is in_place_and_by_threads else "y"
    launch = bw.kernel(function, block=32)[3, 32]
    check(launch, outputs, x=normal(3, 10), w=normal(10, seed=2), y=normal(3, 10, seed=1), a=0.7)
