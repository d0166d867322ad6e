"""Row kernels on tiles: RMSNorm forward and backward, softmax and cross-entropy. Any width and alignment is right."""

import numpy as np

import bytewarp as bw
from bytewarp import tiles

f32 = np.float32


@bw.kernel(block=256)
def rms_norm(x, weight, out, scales, width: bw.Const):
    row = bw.block_idx.x
    values, gain = tiles.load(x[row], width).astype(f32), tiles.load(weight, width)
    scale = 1 / np.sqrt((values * values).mean() + 1e-6)
    tiles.store(out[row], values * scale * gain)
    if bw.thread_idx.x == 0:
        scales[row] = scale


@bw.kernel(block=256)
def rms_norm_backward(x, weight, scales, d_out, d_x, d_weight, width: bw.Const):
    """Each block takes every so many rows, and adds its part to `d_weight` at the end."""
    gain, total = tiles.load(weight, width).astype(f32), tiles.zeros(width, f32)
    for row in range(bw.block_idx.x, len(x), bw.grid_dim.x):
        normal, slope = tiles.load(x[row], width) * scales[row], tiles.load(d_out[row], width).astype(f32)
        total += slope * normal
        slope *= gain
        tiles.store(d_x[row], (slope - normal * (slope * normal).mean()) * scales[row])
    tiles.add(d_weight, total)


@bw.kernel(block=256, fastmath=True)
def softmax(x, out, width: bw.Const):
    values = tiles.load(x[bw.block_idx.x], width).astype(f32)
    powers = np.exp(values - values.max())
    tiles.store(out[bw.block_idx.x], powers * (1 / powers.sum()))


@bw.kernel(block=128, fastmath=True)
def cross_entropy(logits, labels, losses, chunk: bw.Const = 4096):
    """One pass over a row of any length, which need not fit the registers."""
    row, peak, total = bw.block_idx.x, f32(-3e38), f32(0)
    for part in tiles.stream(logits[row], chunk, fill=-np.inf):
        values = part.astype(f32)
        new = max(peak, values.max())
        peak, total = new, total * np.exp(peak - new) + np.exp(values - new).sum()
    if bw.thread_idx.x == 0:
        losses[row] = peak + np.log(total) - logits[row, labels[row]]


def main(rows=6, width=1000):
    random = np.random.default_rng(0)
    (x, d_out), weight = random.standard_normal((2, rows, width), f32), random.standard_normal(width, f32)
    out, scales, d_weight = np.empty_like(x), np.empty(rows, f32), np.zeros_like(weight)

    rms_norm[rows, 256](x, weight, out, scales, width)
    normal = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6)
    assert np.allclose(out, normal * weight, atol=1e-5)

    rms_norm_backward[4, 256](x, weight, scales, d_out, out, d_weight, width)
    slope = d_out * weight
    assert np.allclose(out, (slope - normal * (slope * normal).mean(1, keepdims=True)) * scales[:, None], atol=1e-5)
    assert np.allclose(d_weight, (d_out * normal).sum(0), atol=1e-5)

    softmax[rows, 256](x, out, width)
    assert np.allclose(out, np.exp(x) / np.exp(x).sum(1, keepdims=True))

    labels, losses = random.integers(width, size=rows), np.empty(rows, f32)
    cross_entropy[rows, 128](x, labels, losses, 512)
    assert np.allclose(losses, -np.log(out[range(rows), labels]))
    print(f"RMSNorm, its gradients, softmax and cross-entropy match NumPy on {rows} rows of {width}")


if __name__ == "__main__":
    main()
