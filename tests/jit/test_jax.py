"""Launches as pure functions under jax.jit and jax.grad."""

import os

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import kernels
from tests.gradients.differences import normal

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


def test_equal_arrays_have_a_gradient_each():
    def total(x):
        return call(scale_and_count[1, 4], x, x, jnp.zeros(1, jnp.int32))[0].sum()

    for gradient in (jax.grad(total), jax.jit(jax.grad(total))):
        assert gradient(jnp.arange(4.0)).tolist() == [0, 2, 4, 6]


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


FACTOR = 2.0


@bw.kernel
def scaled(x, y):
    y[0] = FACTOR * x[0]


@bw.kernel
def scaled_backward(grad_y, grad_x):
    grad_x[0] = FACTOR * grad_y[0]


def scaled_score(score, *position):
    return FACTOR * score


def attend(x):
    values = (x * jnp.arange(32.0).reshape(1, 1, 2, 16) / 64).astype(jnp.float16)
    return kernels.attention(values, values, values, score=scaled_score)[0, 0, 0, :1].astype(x.dtype)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: call(scaled[1, 1], x, jnp.zeros(1)),
        lambda x: call(scaled[1, 1], x, jnp.zeros(1), backward=scaled_backward[1, 1]),
        attend,
    ],
    ids=["derived", "hand-written", "attention"],
)
def test_a_global_that_changes_before_the_backward(function, monkeypatch):
    x, forward = jnp.ones(1), jax.jit(lambda x: jax.vjp(function, x))
    backward = jax.jit(lambda pull_back: pull_back(x))
    eager, compiled = jax.vjp(function, x)[1], jax.block_until_ready(forward(x))[1]
    expected = jax.block_until_ready(backward(compiled))
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "FACTOR", 3.0)
        for stale in (lambda: eager(x), lambda: backward(compiled), lambda: forward(x)):
            with pytest.raises(Exception, match="has changed"):
                jax.block_until_ready(stale())
        if function is not attend:
            assert [it.tolist() for it in jax.value_and_grad(lambda x: function(x)[0])(x)] == [3, [3]]
    assert eager(x) == backward(compiled) == expected


def test_each_eager_call_sees_the_global_of_its_time(monkeypatch):
    x, results = jnp.ones((300, 300)), []
    for factor in (2.0, 3.0, 2.0):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        results.append(call(scaled[1, 1], (x @ x)[0], x[0]))
        jax.block_until_ready(results if jax.default_backend() != "cpu" else ())
    assert [it[0] for it in results] == [600, 900, 600]


def test_a_result_has_a_dtype_that_jax_allows():
    x = jnp.arange(4.0)
    assert call(cube.over(4), x, 1.0, jax.ShapeDtypeStruct((4,), np.float64)).tolist() == [0, 1, 8, 27]
    assert jax.jit(lambda x: kernels.reduce(lambda a, b: a + b, x))(jnp.arange(4)) == 6
    assert jax.jit(kernels.argsort)(-x).tolist() == [3, 2, 1, 0]


def test_what_has_no_derivative_or_no_shape():
    x = jnp.ones((2, 2))
    with pytest.raises(bw.LaunchError, match="cube has no second derivative"):
        jax.grad(lambda x: jax.grad(lambda x: cubed(x, None).sum())(x).sum())(x[0])
    with pytest.raises(bw.LaunchError, match="matmul with its `epilogue` has no derivatives"):
        jax.grad(lambda x: kernels.matmul(x, x, epilogue=lambda total, row, column: total * total).sum())(x)
    with pytest.raises(bw.LaunchError, match="depends on the data"):
        jax.jit(kernels.unique)(x[0])


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes", "dtype"),
    [
        (kernels.matmul, jnp.matmul, [(2, 1, 3, 4), (3, 4, 2)], np.complex64),
        (kernels.matmul, jnp.matmul, [(2, 3, 4), (4,)], np.float32),
        (
            lambda x: kernels.irfft(kernels.rfft(x, 8), 4),
            lambda x: jnp.fft.irfft(jnp.fft.rfft(x, 8), 4),
            [(2, 5)],
            np.float32,
        ),
        (
            lambda x, y: kernels.correlate(x, y, "same"),
            lambda x, y: jnp.correlate(x, y, "same"),
            [(6,), (3,)],
            np.complex64,
        ),
    ],
)
def test_the_library_and_its_gradients(ours, theirs, shapes, dtype):
    arrays = [jnp.asarray(normal(*shape, seed=at, dtype=dtype)) for at, shape in enumerate(shapes)]

    def derivatives(function):
        first = jax.grad(lambda arrays: (abs(function(*arrays) + 1) ** 2).sum())
        return jax.grad(lambda arrays: abs(first(arrays)[0]).sum())(arrays) + first(arrays)

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(lambda: derivatives(theirs))()
    for found, wanted in zip(jax.jit(lambda: derivatives(ours))(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
def test_a_plain_launch_on_a_traced_value_names_the_call_to_use(transform):
    @bw.kernel
    def first(x, out):
        out[0] = x[0]

    with pytest.raises(bw.LaunchError, match=r"'x' is being traced by JAX.*bytewarp\.jax\.call"):
        transform(lambda x: first[1, 1](x, np.zeros(1)))(jnp.ones((2, 2)))
