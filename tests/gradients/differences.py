"""Compares derived gradients with central differences of the kernel itself."""

import contextlib
from unittest import mock

import numpy as np

import bytewarp as bw
from bytewarp import backward, runtime
from bytewarp.lowering.gradients import totals

_AS_ON_A_GPU = {
    "ADD_IN_WARP": totals._declare(totals._add_in_warp, totals._add_in_warp),
    "ADD_IN_BLOCK": totals._declare(totals._add_in_block, totals._add_in_block),
    "MIN_THREADS": 0,
}


def normal(*shape, seed=0, dtype=np.float64):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


@contextlib.contextmanager
def as_a_large_gpu_launch():
    """Kernels that are derived within this sum over warps and blocks on any target, and blocks work for several."""
    with mock.patch.multiple(totals, **_AS_ON_A_GPU), mock.patch.object(backward, "_has_warps", lambda device: True):
        yield


@contextlib.contextmanager
def poisoned_memory():
    """An element of a gradient that is neither zeroed nor written is a NaN."""

    def empty(shape, dtype, allocate=runtime.empty):
        array = allocate(shape, dtype)
        array.ravel().view(np.uint8).fill(255)
        return array

    with mock.patch.object(runtime, "empty", empty):
        yield


def check(launch, outputs, tolerance=1e-6, inputs=None, **arguments):
    """Check the gradient of each float argument, or of `inputs`, along a random direction, and that none changes."""
    names, inputs = outputs.split(), inputs and inputs.split()
    weights = {it: normal(*arguments[it].shape, seed=7 + at, dtype=arguments[it].dtype) for at, it in enumerate(names)}

    def copies(changed=None, change=0):
        """One array under two names stays one."""
        made = {id(it): it.copy() for it in arguments.values() if isinstance(it, np.ndarray)}
        values = {name: made.get(id(it), it) for name, it in arguments.items()}
        if changed:
            values[changed] += change
        return values

    def loss(name, change):
        launch(*(values := copies(name, change)).values())
        return sum(np.vdot(weights[it], values[it]).real for it in names)

    before = copies()
    with poisoned_memory():
        found = bw.gradients(launch, *arguments.values(), outputs=weights, inputs=inputs)
    assert found.keys() == {*(inputs or (name for name, it in arguments.items() if np.asarray(it).dtype.kind in "fc"))}
    for name, value in arguments.items():
        assert np.array_equal(value, before[name])
    for name, gradient in found.items():
        direction = normal(*np.shape(gradient), seed=3, dtype=np.asarray(gradient).dtype)
        direction = direction if isinstance(gradient, np.ndarray) else direction.item()
        actual = np.vdot(gradient, direction).real
        for step in (1e-6, 1e-9):  # The first is too long for a function that oscillates fast.
            expected = (loss(name, step * direction) - loss(name, -step * direction)) / (2 * step)
            if abs(actual - expected) <= tolerance * (1 + abs(expected)):
                break
        assert abs(actual - expected) <= tolerance * (1 + abs(expected)), (name, actual, expected)
    return found
