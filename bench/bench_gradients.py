"""Derived backward kernels against hand-written ones. Each side allocates its results."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import bytewarp as bw

SECTION = "Derived gradients"

pytestmark = pytest.mark.gpu


@bw.kernel
def gated(x, gate, y):
    if (i := bw.global_id()) < len(y):
        y[i] = x[i] * gate[i] / (1 + math.exp(-gate[i]))


@bw.kernel
def gated_backward(x, gate, grad_y, grad_x, grad_gate):
    if (i := bw.global_id()) < len(grad_y):
        sigmoid = 1 / (1 + math.exp(-gate[i]))
        grad_x[i] = grad_y[i] * gate[i] * sigmoid
        grad_gate[i] = grad_y[i] * x[i] * sigmoid * (1 + gate[i] * (1 - sigmoid))


@bw.kernel
def stencil(x, y):
    if 0 < (i := bw.global_id()) < len(x) - 1:
        y[i] = x[i - 1] - 2 * x[i] + x[i + 1]


@bw.kernel
def stencil_backward(x, grad_y, grad_x):
    def inner(i):
        return grad_y[i] if 0 < i < len(x) - 1 else np.float32(0)

    if (i := bw.global_id()) < len(x):
        grad_x[i] = inner(i - 1) - 2 * inner(i) + inner(i + 1)


def offset(x, i, j):
    dx, dy, dz = x[j, 0] - x[i, 0], x[j, 1] - x[i, 1], x[j, 2] - x[i, 2]
    return dx, dy, dz, bw.fast.rsqrt(dx * dx + dy * dy + dz * dz + 0.1)


@bw.kernel
def forces(x, y):
    if (i := bw.global_id()) < len(x):
        fx = fy = fz = np.float32(0)
        for j in range(len(x)):
            dx, dy, dz, inverse = offset(x, i, j)
            cube = inverse * inverse * inverse
            fx, fy, fz = fx + dx * cube, fy + dy * cube, fz + dz * cube
        y[i, 0], y[i, 1], y[i, 2] = fx, fy, fz


@bw.kernel
def forces_backward(x, grad_y, grad_x):
    if (i := bw.global_id()) < len(x):
        sx = sy = sz = np.float32(0)
        for j in range(len(x)):
            dx, dy, dz, inverse = offset(x, i, j)
            gx, gy, gz, _ = offset(grad_y, i, j)
            cube, along = inverse * inverse * inverse, 3 * (gx * dx + gy * dy + gz * dz) * inverse * inverse
            sx, sy, sz = sx + cube * (gx - along * dx), sy + cube * (gy - along * dy), sz + cube * (gz - along * dz)
        grad_x[i, 0], grad_x[i, 1], grad_x[i, 2] = sx, sy, sz


CASES = {
    "gated activation": (gated, gated_backward, ("x", "gate"), (1 << 24,)),
    "stencil": (stencil, stencil_backward, ("x",), (1 << 24,)),
    "n-body forces": (forces, forces_backward, ("x",), (1 << 14, 3)),
}


def sides(name, size=None):
    """Return the forward launch, the derived backward and the hand-written one."""
    if name not in CASES:
        return rms_norm_sides(size or 8192)
    forward, backward, names, shape = CASES[name]
    shape, random = (size or shape[0], *shape[1:]), np.random.default_rng(0)
    *inputs, y, grad_y = (bw.to_device(random.standard_normal(shape, np.float32)) for _ in range(len(names) + 2))

    def derived():
        return bw.gradients(forward.over(len(y)), *inputs, y, outputs={"y": grad_y}, inputs=names)["x"]

    def by_hand():
        results = [bw.empty(shape, np.float32) for _ in names]
        backward.over(len(y))(*inputs, grad_y, *results)
        return results[0]

    return lambda: forward.over(len(y))(*inputs, y), derived, by_hand


def rms_norm_sides(rows, width=4096):
    """The hand-written kernel reads the scales that the forward launch saved. The derived one recomputes them."""
    examples, random = (
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / "tile_rows.py")),
        np.random.default_rng(0),
    )
    x, y, grad_y = (bw.to_device(random.standard_normal((rows, width), np.float32)) for _ in range(3))
    weight, scales = bw.to_device(random.standard_normal(width, np.float32)), bw.empty(rows, np.float32)
    launch, arguments = examples["rms_norm"][rows, 256], (x, weight, y, scales, width)
    launch(*arguments)

    def derived():
        return bw.gradients(launch, *arguments, outputs={"out": grad_y}, inputs=("x", "weight"))["x"]

    def by_hand():
        grad_x, grad_weight = bw.empty(x.shape, np.float32), bw.zeros(width, np.float32)
        examples["rms_norm_backward"][528, 256](x, weight, scales, grad_y, grad_x, grad_weight, width)
        return grad_x

    return lambda: launch(*arguments), derived, by_hand


@pytest.mark.parametrize("name", [*CASES, "tile RMSNorm"])
def bench_backward(compare, name):
    forward, derived, by_hand = sides(name)
    gradient = by_hand()
    # The forward launch is a yardstick with no gradient of its own to check.
    peers = {"hand-written": by_hand, "forward launch": lambda: (forward(), gradient)[1]}
    targets = {"hand-written": 1 / 1.5, "forward launch": 1 / 4}
    compare(SECTION, name, derived, peers, reference=gradient.to_host(), tolerance=1e-3, target=targets)
