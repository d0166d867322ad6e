"""Matrix products on tiles: a GEMM and causal attention, on tensor cores where the card has them."""

import numpy as np

import bytewarp as bw
from bytewarp import tiles


@bw.kernel(block=256)
def gemm(a, b, out, m: bw.Const = 128, n: bw.Const = 256, k: bw.Const = 64, stages: bw.Const = None):
    """On a card with less than 128 KB of shared memory, `n` should be 128."""
    top, left = m * bw.block_idx.y, n * bw.block_idx.x
    total = tiles.zeros((m, n), np.float32)
    along_a = tiles.stream(a[top:], (m, k), axis=1, stages=stages)
    along_b = tiles.stream(b[:, left:], (k, n), axis=0, stages=stages)
    for rows, columns in zip(along_a, along_b, strict=False):
        total += rows @ columns
    tiles.store(out[top:, left:], total)


@bw.kernel(block=256, fastmath=True)
def attention(q, k, v, out, scale, depth: bw.Const, size: bw.Const = 128, stages: bw.Const = None):
    """The arrays are heads × length × depth, and each block takes `size` queries."""
    head, top = bw.block_idx.y, size * (bw.grid_dim.x - 1 - bw.block_idx.x)
    query, total = tiles.load(q[head, top:], (size, depth)), tiles.zeros((size, depth), np.float32)
    peak, weight = tiles.full((size, 1), -np.inf, np.float32), tiles.zeros((size, 1), np.float32)
    keys = tiles.stream(k[head, : top + size], (size, depth), axis=0, stages=stages)
    values = tiles.stream(v[head, : top + size], (size, depth), axis=0, stages=stages)
    for step, (key, value) in enumerate(zip(keys, values, strict=False)):
        scores = query @ key.T * scale
        if size * step == top:
            scores = np.where(tiles.arange(size) <= tiles.arange(size)[:, None], scores, -np.inf)
        new = np.maximum(peak, scores.max(axis=1, keepdims=True))
        p, shrink = np.exp(scores - new), np.exp(peak - new)
        peak, weight = new, weight * shrink + p.sum(axis=1, keepdims=True)
        total = total * shrink + p.astype(value.dtype) @ value
    tiles.store(out[head, top:], total / weight)


def main():
    """The tiles are small, so that the CPU compiles its stand-ins for the tensor cores quickly."""
    random = np.random.default_rng(0)
    a, b = (random.integers(-4, 5, shape).astype(np.float16) for shape in ((70, 104), (104, 40)))
    out = np.empty((70, 40), np.float32)
    gemm[(2, 2), 256](a, b, out, 64, 32, 16)
    assert (out == a @ b).all()

    q, k, v = random.standard_normal((3, 2, 75, 16)).astype(np.float16)
    out = np.empty(q.shape, np.float32)
    attention.with_options(block=64)[(3, 2), 64](q, k, v, out, 0.25, 16, 32)
    p = np.tril(np.exp(q.astype(float) @ k.swapaxes(1, 2) * 0.25))
    assert np.allclose(out, p / p.sum(2, keepdims=True) @ v, atol=2e-3)
    print("the GEMM and attention match NumPy")


if __name__ == "__main__":
    main()
