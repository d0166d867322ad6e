"""Checks in unrolled code and in nests of loops: each kernel against itself with `boundscheck=False`."""

import numpy as np
import pytest

import bytewarp as bw
from bench.harness import machine

THREADS, WIDEST = 256, 4096


def rms_norm_backward(x, weight, scales, dy, dx, dweight, vector: bw.Const):
    """Each block leaves its part of the weight's gradient in a row of `dweight`."""
    width = x.shape[1]

    def load(array, *index):
        share = []
        for first in bw.unroll(0, WIDEST, THREADS * vector):
            column = first + bw.thread_idx.x * vector
            share += bw.load(array, (*index, column), vector) if column < width else (array.dtype.type(0),) * vector
        return share

    def store(array, row, share):
        for step in bw.unroll(len(share) // vector):
            column = (step * THREADS + bw.thread_idx.x) * vector
            if column < width:
                bw.store(array, (row, column), share[step * vector : (step + 1) * vector])

    weights = [np.float32(w) for w in load(weight)]
    sums = [np.float32(0)] * len(weights)
    for row in range(bw.block_idx.x, len(x), bw.grid_dim.x):
        xs, dys, scale = load(x, row), load(dy, row), scales[row]
        terms = [(np.float32(a) * scale, np.float32(d), w) for a, d, w in zip(xs, dys, weights, strict=True)]
        sums = [total + h * d for total, (h, d, _) in zip(sums, terms, strict=True)]
        mean = bw.block.sum(sum([h * d * w for h, d, w in terms])) / np.float32(width)
        store(dx, row, [(d * w - h * mean) * scale for h, d, w in terms])
    store(dweight, bw.block_idx.x, sums)


@pytest.mark.parametrize("width", [4093, 4096])
def bench_rms_norm_backward(compare, width):
    rows, blocks = machine.choose((16384, 528), (16, 4))
    x, dy, weight = (machine.random(shape, "bfloat16") for shape in ((rows, width), (rows, width), width))
    scales, dx, dweight = machine.random(rows), machine.empty((rows, width), "bfloat16"), machine.empty((blocks, width))
    scale = machine.wide(scales)[:, None]
    h, g = machine.wide(x) * scale, machine.wide(dy) * machine.wide(weight)

    def side(boundscheck):
        launch = bw.kernel(rms_norm_backward, block=THREADS, boundscheck=boundscheck)[blocks, THREADS]

        def run():
            launch(x, weight, scales, dy, dx, dweight, 1 if width % 8 else 8)
            return dx

        return run

    compare(
        "Bounds checks",
        f"RMSNorm backward, rows of {width}",
        side(True),
        {"no checks": side(False)},
        reference=(g - h * (h * g).mean(1)[:, None]) * scale,
        tolerance=5e-3,
        outputs=[dx],
        bytes_moved=6 * rows * width,
    )


def filter_image(image, weights, out, size: bw.Const):
    x, y = bw.global_id(0), bw.global_id(1)
    if y < out.shape[0] and x < out.shape[1]:
        total = np.float32(0)
        for dy in range(size or weights.shape[0]):
            for dx in range(size or weights.shape[1]):
                total += image[y + dy, x + dx] * weights[dy, dx]
        out[y, x] = total


@pytest.mark.parametrize(("size", "is_constant"), [(5, True), (9, False)])
def bench_filter(compare, size, is_constant):
    side = machine.choose(4096, 256)
    image, weights = machine.random((side + size - 1,) * 2), machine.random((size, size))
    out, exact, factors = machine.empty((side, side)), machine.wide(image), machine.wide(weights)

    def launch(boundscheck):
        over = bw.kernel(filter_image, boundscheck=boundscheck).over((side, side))

        def run():
            over(image, weights, out, size if is_constant else None)
            return out

        return run

    compare(
        "Bounds checks",
        f"a {size} × {size} filter, its size known {'when compiled' if is_constant else 'at launch'}",
        launch(True),
        {"no checks": launch(False)},
        reference=sum(exact[y : y + side, x : x + side] * factors[y, x] for y, x in np.ndindex(size, size)),
        tolerance=1e-6,
        outputs=[out],
        flops=2 * (side * size) ** 2,
    )
