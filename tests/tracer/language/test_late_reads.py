"""Operands are read when Python reads them, and sums keep NumPy's accuracy."""

import itertools
import math

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.tracer.library.summation import compensated_sum
from tests.tracer.language.oracle import agrees, fails, launch, refused, same

M = np.arange(12).reshape(2, 6) ** 2
FORTRAN, TABLE = np.asfortranarray(M), M.copy()


def statement(text):
    scope = {"np": np}
    exec(f"def f(m): {text}", scope)
    return scope["f"]


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_a_long_sum_does_not_drift(dtype):
    def f(x, out):
        out[0], out[1] = x.sum(), np.sum(x.T[::-4])

    x, out = np.full((1000, 1000), 100.1, dtype), np.zeros(2, dtype)
    launch(f, x, out)
    np.testing.assert_allclose(out, x[0, 0].item() * np.array([10**6, 250_000]), rtol=4 * np.finfo(dtype).eps)


def test_a_short_sum_has_numpys_bits():
    def f(x, out):
        for n in range(len(out)):
            out[n] = x[:n].sum()

    x = np.random.default_rng(0).normal(size=128).astype(np.float32)
    same(f, x, np.zeros(129, np.float32))
    x[3] = np.inf
    same(f, np.tile(x, 3), np.zeros(4, np.float32))
    agrees(lambda x: (x.sum(),), np.tile(x, 3))


def test_the_compensated_sum_of_newer_pythons():
    def f(x):
        exact = [float(x[0]), float(x[1]), float(x[2])]
        return compensated_sum(exact), compensated_sum(float(v) for v in x), compensated_sum(x), math.fsum(x)

    assert agrees(f, np.array([1e100, 1.0, -1e100])).tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize(
    "text",
    [
        "m += (m[1], m[0])",
        "m[:, ::-1] -= [m[0, ::-1], m[0, ::-1]]",
        "m[0, :2] *= (m[0, 1, ...], m[0, 0, ...])",
        "m.reshape(2, 2, 3)[...] = [m[0, 3:], m[0, :3]]",
        "m[:] = (m[1], m[0])",
        "m[0, :3] = m[0, ::2]",
        "m[0, ::-2] = m[0, 2::-1]",
        "m[:, :4].reshape(2, 2, 1, 2)[1, 1] += m.T.reshape(3, 2, 2)[1, 1, 0] + m[::-1, :3].reshape(2, -1)[1, 2]",
        "m.T[1:] = m.T[:-1]",
        "m.view(np.int32)[0, :6] = m[0]",
        "r = m[:, 1].ravel(); r[0] = 7; m[1, 1] = 5; m[0, 0] = r[0] + r[1]",
        "m.T.ravel()[1] = -1; m.ravel()[2] = -2; m[0, 0] = m.T.ravel()[1]",
    ],
)
def test_assignment_between_views_of_one_array(text):
    same(statement(text), M)


def test_what_would_need_a_temporary_fails():
    same(statement("m[:, 1:] += (m[1, :-1], m[0, :-1])"), M.copy())
    fails(statement("m[::2].ravel()[0] = 1"), np.zeros(600), match="room for 256")


def test_floats_cannot_update_integers_in_place():
    fails(statement("m[0, :2] += (1.5, 2)"), M.copy(), match="in place by a float")


def test_compacting_a_long_array_takes_linear_time():
    same(statement("m[: len(m) // 2] = m[::2]"), np.arange(2_000_000))


def test_a_product_keeps_the_items_that_it_began_with():
    def f(x, writes):
        kept = [x[0], x[1]]
        for a, b, c in itertools.product(x, kept, x.flat):
            kept[1] += 1
            if writes:
                x[1] += a * b + c
        x[0] = sum(a * b for a, b in itertools.product(x, repeat=2))

    same(f, np.arange(1, 5), True)
    same(f, np.arange(200), False)
    fails(f, np.arange(1, 300), True, match="room for 256")


def test_flat_is_an_iterator():
    def f(m):
        items = m.flat
        return next(items), sum(items), sum(items), np.size(m, 1), np.transpose(m, axes=None)[1, 0]

    agrees(f, M)


def test_the_strides_of_a_global_array():
    agrees(lambda: (*TABLE.strides, FORTRAN[1, 2]))
    refused(lambda: print(FORTRAN.T.strides), match="without its own strides")


def test_a_global_array_that_is_only_measured_may_change():
    data = np.zeros(4)

    @bw.kernel
    def bump(x):
        x[0] += len(data) + data.size + data.shape[0]

    for _ in range(3):
        bump[1, 1](data)
    assert data[0] == 36 and bump.cache_info().compiles + bump.cache_info().disk_hits == 1


def test_a_product_that_is_left_early_does_not_see_a_store():
    def f(x):
        for a, b in itertools.product(x, repeat=2):
            x[1] += a + b
            if b > 2:
                break

    same(f, np.arange(1, 100))
    fails(f, np.arange(1, 300), match="room for 256")
