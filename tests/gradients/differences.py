"""Compares derived gradients with central differences of the kernel itself."""

import numpy as np

import bytewarp as bw


def normal(*shape, seed=0, dtype=np.float64):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def check(launch, outputs, tolerance=1e-6, **arguments):
    """Check the gradient of each float argument along a random direction, and that no argument changes."""
    names = outputs.split()
    weights = {it: normal(*arguments[it].shape, seed=7 + at, dtype=arguments[it].dtype) for at, it in enumerate(names)}

    def copies():
        return {name: it.copy() if isinstance(it, np.ndarray) else it for name, it in arguments.items()}

    def loss(name, change):
        values = copies()
        values[name] = values[name] + change
        launch(*values.values())
        return sum(np.vdot(weights[it], values[it]).real for it in names)

    before = copies()
    found = bw.gradients(launch, *arguments.values(), outputs=weights)
    assert found.keys() == {name for name, it in arguments.items() if np.asarray(it).dtype.kind in "fc"}
    for name, gradient in found.items():
        np.testing.assert_array_equal(arguments[name], before[name])
        direction = normal(*np.shape(gradient), seed=3, dtype=np.asarray(gradient).dtype)
        direction = direction if isinstance(gradient, np.ndarray) else direction.item()
        expected = (loss(name, 1e-6 * direction) - loss(name, -1e-6 * direction)) / 2e-6
        actual = np.vdot(gradient, direction).real
        assert abs(actual - expected) <= tolerance * (1 + abs(expected)), (name, actual, expected)
    return found
