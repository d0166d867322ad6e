"""NumPy lays out a new array as its operands are. Code that could tell the order gets NumPy's answer or an error."""

import numpy as np
import pytest

from tests.tracer.language.oracle import refused, same

IN_ANOTHER_ORDER = {
    "operator": lambda m: m.T * 1,
    "like": lambda m: np.zeros_like(m.T),
    "astype": lambda m: m.T.astype(np.float32),
    "np.copy": lambda m: np.copy(m.T),
    "chain": lambda m: np.sqrt(m.T + 1)[:, :] * 2,
    "gather": lambda m: m[:, np.arange(m.shape[1])],
    "concatenate": lambda m: np.concatenate([m.T, m.T]),
    "pair": lambda m: np.divmod(m.T, 3)[0],
}
IN_C_ORDER = {
    "operator": lambda m: m * 1 + m[0],
    "like": lambda m: np.zeros_like(m),
    "copy": lambda m: (m.T * 1).copy(),
    "outer sum": lambda m: m[0][:, None] + m[1],
    "gather": lambda m: m[np.arange(len(m))],
    "product": lambda m: m @ m.T,
}


def matrix(shape):
    return np.arange(1.0, np.prod(shape) + 1).reshape(shape)


def writes_through_ravel(make):
    def kernel(m, out):
        made = make(m)
        made.ravel()[0] = -5
        out[0] = made[0, 0]

    return kernel


@pytest.mark.parametrize("shape", [(2, 3), (7, 8)])
@pytest.mark.parametrize("name", IN_ANOTHER_ORDER)
def test_a_write_that_may_or_may_not_show_is_refused(name, shape):
    kernel = writes_through_ravel(IN_ANOTHER_ORDER[name])
    refused(kernel, matrix(shape), np.zeros(1), match="another name|another order")


@pytest.mark.parametrize("shape", [(2, 3), (7, 8)])
@pytest.mark.parametrize("name", IN_C_ORDER)
def test_a_write_shows_where_numpy_gives_a_view(name, shape):
    assert same(writes_through_ravel(IN_C_ORDER[name]), matrix(shape), np.zeros(1))[1] == -5


@pytest.mark.parametrize("shape", [(2, 3), (7, 90)])
@pytest.mark.parametrize("name", IN_ANOTHER_ORDER)
def test_reading_works_in_any_order(name, shape):
    make = IN_ANOTHER_ORDER[name]

    def kernel(m, out):
        out[0, : m.size], out[1, : m.size] = make(m).ravel()[: m.size], np.reshape(make(m), -1)[: m.size]

    same(kernel, matrix(shape), np.zeros((2, 630)))


def writes_the_original(m, out):
    made = m * 1
    flat = made.reshape(-1)
    made[0, 0] = -5
    out[0] = flat[0]


def shows_strides(m, out):
    out[0] = (m * 1).strides[0]


@pytest.mark.parametrize("kernel", [writes_the_original, shows_strides])
def test_the_order_of_an_argument_counts(kernel):
    same(kernel, matrix((2, 3)), np.zeros(1))
    refused(kernel, np.asfortranarray(matrix((2, 3))), np.zeros(1), match="another name|another order")


def test_a_flattened_array_can_be_written_if_the_original_is_done_with():
    def kernel(m, out):
        flat = (m.T * 2).ravel()
        flat[1] = -5
        out[:] = flat

    same(kernel, matrix((2, 3)), np.zeros(6))


@pytest.mark.parametrize(
    "make",
    [
        lambda m: np.float64(m),
        lambda m: np.linalg.matrix_power(m, 1),
        lambda m: m[np.array(1)],
        lambda m: np.ix_(m[0], m[1])[0],
    ],
)
def test_the_odd_functions_that_return_a_view_or_a_copy(make):
    def kernel(m):
        make(m)[0] = -5

    same(kernel, matrix((3, 3)))
