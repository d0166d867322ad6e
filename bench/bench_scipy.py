"""`bytewarp.accelerate` on image programs that are written with SciPy, against SciPy and against `cupyx.scipy`."""

import functools
import importlib

import numpy as np
import pytest

import bytewarp as bw
from bench.bench_accelerate import timed

pytestmark = pytest.mark.gpu


def programs(np, signal, ndimage):
    """Return the programs, on one library's modules."""

    def richardson_lucy(image, psf):
        estimate, mirrored = np.full(image.shape, 0.5), psf[::-1, ::-1]
        for _ in range(10):
            blurred = signal.convolve(estimate, psf, "same", "fft") + 1e-12
            estimate *= signal.convolve(image / blurred, mirrored, "same", "fft")
        return estimate

    def template_matching(image, template):
        centred = template - template.mean(axis=(0, 1), keepdims=True)
        mean = ndimage.uniform_filter(image, template.shape, mode="constant")
        spread = ndimage.uniform_filter(image * image, template.shape, mode="constant") - mean * mean
        products = signal.fftconvolve(image, centred[::-1, ::-1], mode="same")
        return products / np.sqrt(np.maximum(spread, 1e-9) * (centred * centred).sum(axis=(0, 1), keepdims=True))

    return {"Richardson-Lucy": richardson_lucy, "template matching": template_matching}


def on(arrays, scipy):
    pytest.importorskip(f"{scipy}.signal")
    return programs(*map(importlib.import_module, (arrays, f"{scipy}.signal", f"{scipy}.ndimage")))


@functools.cache
def baseline(name, side):
    random, plain = np.random.default_rng(0), on("numpy", "scipy")[name]
    given = random.random((2000, 2000)), random.random((side, side))
    return plain, given, timed(plain, given)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("name", "side"), [("Richardson-Lucy", 15), ("template matching", 31)])
def bench_images(compare, name, side, on_device):
    plain, given, expected = baseline(name, side)
    section, peers, target = "from NumPy arrays", {"SciPy": lambda: expected}, 30
    if on_device:
        given = tuple(map(pytest.importorskip("cupy").array, given))
        peers = {"cupyx.scipy": functools.partial(timed, on("cupy", "cupyx.scipy")[name], given)}
        section, target = "with data on the device", 1.5
    ours = functools.partial(timed, bw.accelerate(plain, strict=True), given)
    options = {"reference": expected.result, "target": target, "clock": "own", "warm": 3, "rounds": 2}
    compare(f"accelerate on SciPy, {section}", name, ours, peers, **options)
