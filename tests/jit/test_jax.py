"""Launches as pure functions under jax.jit and jax.grad."""

import os

import numpy as np
import pytest

import bytewarp as bw

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402

from bytewarp.jax import call  # noqa: E402


@bw.kernel
def cube(x, weight, y):
    i = bw.global_id()
    if i < len(y):
        y[i] = weight * x[i] ** 3


@bw.kernel
def cube_backward(x, weight, grad_y, grad_x):
    i = bw.global_id()
    if i < len(x):
        grad_x[i] = 3 * weight * x[i] ** 2 * grad_y[i]


@bw.kernel
def scale_and_count(state, factors, count):
    i = bw.global_id()
    state[i] *= factors[i]
    bw.atomic.add(count, 0, 1)


def cubed(x, backward=cube_backward):
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return call(cube.over(len(x)), x, 2.0, result, backward=backward and backward.over(len(x)))


def test_values_eagerly_compiled_and_mapped():
    x = jnp.arange(300.0) / 64
    for function in (cubed, jax.jit(cubed)):
        for _ in range(4):
            np.testing.assert_allclose(function(x), 2 * x**3, rtol=1e-6)
    np.testing.assert_allclose(jax.jit(jax.vmap(cubed))(x.reshape(3, 100)), 2 * x.reshape(3, 100) ** 3, rtol=1e-6)


def test_a_written_argument_keeps_its_old_value():
    def step(x):
        return x, *call(scale_and_count[1, 4], x, x, count=jnp.ones(1, jnp.int32))

    for function in (step, jax.jit(step)):
        assert [it.tolist() for it in function(jnp.arange(4.0))] == [[0, 1, 2, 3], [0, 1, 4, 9], [5]]


def test_a_chain_in_a_loop_keeps_its_order():
    def step(_, x):
        return call(scale_and_count[4096, 256], x + 1, jnp.full_like(x, 2), jnp.zeros(1, jnp.int32))[0]

    result = jax.jit(lambda x: jax.lax.fori_loop(0, 5, step, x))(jnp.zeros(1 << 20))
    assert (result == 62).all()


def test_gradients():
    x = jnp.arange(5.0)
    gradient = jax.grad(lambda x: (cubed(x) * x).sum())
    for function in (gradient, jax.jit(gradient)):
        np.testing.assert_allclose(function(x), 8 * x**3)


def test_the_gradient_of_an_array_that_is_updated():
    @bw.kernel
    def backward(factors, grad_state):
        grad_state[bw.global_id()] *= factors[bw.global_id()]

    def total(state, factors):
        return call(scale_and_count[1, 4], state, factors, jnp.zeros(1, jnp.int32), backward=backward[1, 4])[0].sum()

    assert jax.grad(total)(jnp.ones(4), jnp.arange(4.0)).tolist() == [0, 1, 2, 3]
    with pytest.raises(bw.LaunchError, match=r"gradients of \['factors'\]"):
        jax.grad(total, 1)(jnp.ones(4), jnp.arange(4.0))


def test_mistakes():
    x = jnp.ones(4)
    with pytest.raises(bw.LaunchError, match="needs a launch shape"):
        call(cube, x, 2.0, x)
    with pytest.raises(bw.LaunchError, match="ShapeDtypeStruct"):
        call(cube.over(4), jax.ShapeDtypeStruct((4,), jnp.float32), 2.0, x)


def test_a_failed_check_is_raised():
    with pytest.raises((jax.errors.JaxRuntimeError, bw.KernelError), match="out of (bounds|range)"):
        jax.jit(lambda x: call(cube.over(8), x[:4], 2.0, x))(jnp.ones(8)).block_until_ready()
        bw.synchronize()
