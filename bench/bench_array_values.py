"""Kernels that use NumPy on rows and small matrices, against the same kernels written out in scalars."""

import math

import numpy as np
import pytest

import bytewarp as bw
from bench.harness import machine

TARGET = 1 / 1.05


@bw.kernel
def forces(position, force):
    i = bw.global_id()
    if i < len(position):
        total = np.zeros(3, position.dtype)
        for other in position:
            gap = other - position[i]
            total += gap / (gap @ gap + 0.01) ** 1.5
        force[i] = total


@bw.kernel
def scalar_forces(position, force):
    i = bw.global_id()
    if i < len(position):
        x, y, z = position[i, 0], position[i, 1], position[i, 2]
        fx = fy = fz = np.float32(0)
        for j in range(len(position)):
            dx, dy, dz = position[j, 0] - x, position[j, 1] - y, position[j, 2] - z
            cube = (dx * dx + dy * dy + dz * dz + 0.01) ** 1.5
            fx, fy, fz = fx + dx / cube, fy + dy / cube, fz + dz / cube
        force[i, 0], force[i, 1], force[i, 2] = fx, fy, fz


@bw.kernel
def solve(a, b, x):
    i = bw.global_id()
    if i < len(a):
        x[i] = np.linalg.solve(a[i], b[i])


@bw.kernel
def scalar_solve(a, b, x):
    """Gaussian elimination with partial pivoting, in the arrays' own precision."""
    i = bw.global_id()
    if i < len(a):
        p, q, r = [(a[i, row, 0], a[i, row, 1], a[i, row, 2], b[i, row]) for row in range(3)]
        if abs(q[0]) > abs(p[0]):
            p, q = q, p
        if abs(r[0]) > abs(p[0]):
            p, r = r, p
        f, g = q[0] / p[0], r[0] / p[0]
        u = q[1] - f * p[1], q[2] - f * p[2], q[3] - f * p[3]
        v = r[1] - g * p[1], r[2] - g * p[2], r[3] - g * p[3]
        (u1, u2, u3), (v1, v2, v3) = (v, u) if abs(v[0]) > abs(u[0]) else (u, v)
        h = v1 / u1
        third = (v3 - h * u3) / (v2 - h * u2)
        second = (u3 - u2 * third) / u1
        x[i, 0], x[i, 1], x[i, 2] = (p[3] - p[1] * second - p[2] * third) / p[0], second, third


@bw.kernel
def normalise(x, out):
    i = bw.global_id()
    if i < len(x):
        out[i] = x[i] / np.linalg.norm(x[i])


@bw.kernel
def scalar_normalise(x, out):
    i = bw.global_id()
    if i < len(x):
        total = np.float32(0)
        for j in range(x.shape[1]):
            total += x[i, j] * x[i, j]
        length = math.sqrt(total)
        for j in range(x.shape[1]):
            out[i, j] = x[i, j] / length


def against_scalars(compare, name, kernels, inputs, expected):
    out = machine.empty(tuple(expected.shape))

    def side(kernel):
        launch = kernel.over(len(expected))

        def run():
            launch(*inputs, out)
            return out

        return run

    ours, scalars = map(side, kernels)
    checks = {"reference": expected, "tolerance": 1e-4, "outputs": [out]}
    compare("Array values", name, ours, {"in scalars": scalars}, target=TARGET, **checks)


def bench_forces(compare):
    position = machine.random((machine.choose(1 << 15, 512), 3))
    points = machine.wide(position)
    gaps = (points - block[:, None] for block in points.reshape(-1, 512, 3))
    expected = machine.xp.concatenate([(it / ((it * it).sum(-1)[..., None] + 0.01) ** 1.5).sum(1) for it in gaps])
    against_scalars(compare, "forces between all pairs", (forces, scalar_forces), [position], expected)


def bench_solve(compare):
    count = machine.choose(1 << 22, 1 << 12)
    a, b = machine.random((count, 3, 3)), machine.random((count, 3))
    for row in range(3):
        a[:, row, (row + 1) % 3] += 10  # Well conditioned, but only with pivoting.
    expected = machine.xp.linalg.solve(machine.wide(a), machine.wide(b)[..., None])[..., 0]
    against_scalars(compare, "a 3 × 3 solve for each thread", (solve, scalar_solve), [a, b], expected)


@pytest.mark.parametrize("width", [3, 100])
def bench_normalise(compare, width):
    x = machine.random((machine.choose(1 << 25, 1 << 14) // width, width))
    rows = machine.wide(x)
    expected = rows / (rows * rows).sum(1)[:, None] ** 0.5
    against_scalars(compare, f"normalising rows of {width}", (normalise, scalar_normalise), [x], expected)
