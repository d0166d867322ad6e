"""Kernels with a thread for each element or pixel, written the obvious way, against torch and a device copy."""

import numpy as np
import pytest

import bytewarp as bw
from bench.harness import machine

SECTION = "A thread for each element"
LENGTH, SIDE = machine.choose(1 << 26, 1 << 18), machine.choose(8192, 512)
xp = machine.xp


@bw.kernel
def scale(a, b, out):
    i = bw.global_id()
    if i < len(out):
        out[i] = 2 * a[i]


@bw.kernel
def add(a, b, out):
    i = bw.global_id()
    if i < len(out):
        out[i] = a[i] + b[i]


@bw.kernel
def cast(a, b, out):
    i = bw.global_id()
    if i < len(out):
        out[i] = a[i]


@bw.kernel
def formula(a, b, out):
    i = bw.global_id()
    if i < len(out):
        out[i] = a[i] + 3 * a[i] * b[i]


@bw.kernel
def stencil(x, out):
    i, j = bw.global_id(1), bw.global_id(0)
    if 0 < i < x.shape[0] - 1 and 0 < j < x.shape[1] - 1:
        out[i, j] = 0.2 * (x[i, j] + x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])


@bw.kernel
def grey(image, out):
    i, j = bw.global_id(1), bw.global_id(0)
    if i < out.shape[0] and j < out.shape[1]:
        out[i, j] = np.uint8(0.299 * image[i, j, 0] + 0.587 * image[i, j, 1] + 0.114 * image[i, j, 2])


OPERATIONS = {
    "scale": (scale, lambda a, b: 2 * a, lambda a, b, out: xp.mul(a, 2, out=out)),
    "add": (add, lambda a, b: a + b, lambda a, b, out: xp.add(a, b, out=out)),
    "cast": (cast, lambda a, b: a, lambda a, b, out: out.copy_(a)),
    "formula": (formula, lambda a, b: a + 3 * a * b, lambda a, b, out: xp.addcmul(a, a, b, value=3, out=out)),
}
"""Our kernel, the reference, and the one torch operation that does the same."""
CASTS = {"float32": "bfloat16", "bfloat16": "float32", "uint8": "float32"}


def random(shape, dtype):
    if dtype != "uint8":
        return machine.random(shape, dtype)
    return machine.array(np.random.default_rng().integers(0, 256, shape, np.uint8))


def launcher(kernel, threads, *arguments):
    def run():
        kernel.over(threads)(*arguments)
        return arguments[-1]

    return run


@pytest.mark.parametrize("dtype", CASTS)
@pytest.mark.parametrize("name", OPERATIONS)
def bench_elementwise(compare, name, dtype):
    kernel, exact, peer = OPERATIONS[name]
    result = CASTS[dtype] if name == "cast" else dtype
    a, b, out = random(LENGTH, dtype), random(LENGTH, dtype), machine.empty(LENGTH, result)
    reference = exact(machine.wide(a), machine.wide(b))
    compare(
        SECTION,
        f"{name}, {dtype}" + f" to {result}" * (name == "cast"),
        launcher(kernel, LENGTH, a, b, out),
        {"torch": machine.choose(lambda: peer(a, b, out), None)},
        reference=reference % 256 if result == "uint8" else reference,
        tolerance={"float32": 1e-6, "bfloat16": 1e-2, "uint8": 0}[result],
        outputs=[out],
        target=0.95,
        bytes_moved=a.nbytes * (1 + (name in ("add", "formula"))) + out.nbytes,
    )


def against_a_copy(compare, name, kernel, x, out, check):
    source = random((x.nbytes + out.nbytes) // 2, "uint8")
    target = machine.empty(len(source), "uint8")

    def copy():
        target[...] = source
        return target

    def check_either(result):
        assert (target == source).all() if result is target else check()

    ours, peers = launcher(kernel, (SIDE, SIDE), x, out), {"device copy": copy}
    compare(SECTION, name, ours, peers, check=check_either, outputs=[out], target=0.85, bytes_moved=2 * len(source))


def bench_stencil(compare):
    x, out = machine.random((SIDE, SIDE)), machine.empty((SIDE, SIDE))
    w = machine.wide(x)
    reference = 0.2 * (w[1:-1, 1:-1] + w[:-2, 1:-1] + w[2:, 1:-1] + w[1:-1, :-2] + w[1:-1, 2:])

    def check():
        return machine.relative_error(out[1:-1, 1:-1], reference) < 1e-6

    against_a_copy(compare, "5-point stencil, float32", stencil, x, out, check)


def bench_grey(compare):
    image, out = random((SIDE, SIDE, 3), "uint8"), machine.empty((SIDE, SIDE), "uint8")
    red, green, blue = (machine.wide(image[..., channel]) for channel in range(3))
    reference = xp.floor(0.299 * red + 0.587 * green + 0.114 * blue)
    against_a_copy(compare, "RGB to grey, uint8", grey, image, out, lambda: (machine.wide(out) == reference).all())
