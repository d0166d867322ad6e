"""Row kernels and causal attention in Triton, as its tutorials write them."""

import triton
import triton.language as tl


@triton.jit
def rms_norm(x, weight, out, scales, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * width + columns, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + columns, inside, 0.0)
    scale = 1 / tl.sqrt(tl.sum(values * values) / width + 1e-6)
    tl.store(out + row * width + columns, values * scale * gain, inside)
    tl.store(scales + row, scale)


@triton.jit
def rms_norm_backward(x, weight, scales, d_out, d_x, d_weight, rows, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    gain, total = tl.load(weight + columns, inside, 0.0).to(tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        scale = tl.load(scales + row)
        normal = tl.load(x + row * width + columns, inside, 0.0) * scale
        slope = tl.load(d_out + row * width + columns, inside, 0.0).to(tl.float32)
        total += slope * normal
        slope *= gain
        tl.store(d_x + row * width + columns, (slope - normal * (tl.sum(slope * normal) / width)) * scale, inside)
    tl.atomic_add(d_weight + columns, total, inside, sem="relaxed")


@triton.jit
def softmax(x, out, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + columns, columns < width, -float("inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values))
    tl.store(out + row * width + columns, powers / tl.sum(powers), columns < width)


@triton.autotune([triton.Config({"BLOCK": 4096}, num_warps=warps) for warps in (4, 8)], key=["width"])
@triton.jit
def cross_entropy(logits, labels, losses, width, BLOCK: tl.constexpr):
    row, peak, total = tl.program_id(0), -3e38, 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * width + columns, columns < width, -float("inf")).to(tl.float32)
        new = tl.maximum(peak, tl.max(values))
        total = total * tl.exp(peak - new) + tl.sum(tl.exp(values - new))
        peak = new
    tl.store(losses + row, peak + tl.log(total) - tl.load(logits + row * width + tl.load(labels + row)))


@triton.jit
def attention(q, k, v, out, scale, length, DEPTH: tl.constexpr, SIZE: tl.constexpr):
    """The length is a multiple of `SIZE`."""
    start, top = tl.program_id(1) * length * DEPTH, SIZE * (tl.num_programs(0) - 1 - tl.program_id(0))
    rows = tl.arange(0, SIZE)
    places = start + rows[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    query, total = tl.load(q + top * DEPTH + places), tl.zeros((SIZE, DEPTH), tl.float32)
    peak, weight = tl.full((SIZE,), -float("inf"), tl.float32), tl.zeros((SIZE,), tl.float32)
    for first in range(0, top + SIZE, SIZE):
        scores = tl.dot(query, tl.load(k + first * DEPTH + places).T) * scale
        if first == top:
            scores = tl.where(rows[None, :] <= rows[:, None], scores, -float("inf"))
        new = tl.maximum(peak, tl.max(scores, 1))
        p, shrink = tl.exp(scores - new[:, None]), tl.exp(peak - new)
        peak, weight = new, weight * shrink + tl.sum(p, 1)
        total = tl.dot(p.to(query.dtype), tl.load(v + first * DEPTH + places), total * shrink[:, None])
    tl.store(out + top * DEPTH + places, total / weight[:, None])
