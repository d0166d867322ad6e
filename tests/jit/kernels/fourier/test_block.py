"""BlockFFT inside a user's kernel, and the choices that are made on the host."""

import math

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.kernels import BlockFFT
from bytewarp.kernels.fourier import butterflies, factors, tiles
from tests.jit.kernels.fourier.signals import assert_close, signal, wide


@bw.kernel
def autocorrelate(plan: bw.Const, x, out):
    line, thread = bw.block_idx.x, bw.thread_idx.x
    buffer = bw.shared(plan.shared_size, plan.dtype)
    values = plan.forward([x[line, thread + i * plan.threads] for i in range(plan.points)], thread, buffer)
    values = plan.inverse([value * value.conjugate() for value in values], thread, buffer)
    for i, value in enumerate(values):
        out[line, thread + i * plan.threads] = value


@pytest.mark.parametrize(
    "plan",
    [BlockFFT(128), BlockFFT(42, np.complex128, points=3), BlockFFT(6 * 41), BlockFFT(8 * 17, points=2)],
    ids=repr,
)
def test_in_a_bounds_checked_kernel(plan):
    x = signal((2, plan.n), plan.dtype)
    out = np.full_like(x, np.nan)
    autocorrelate[len(x), plan.threads](plan, x, out)
    assert_close(out, np.fft.ifft(abs(np.fft.fft(wide(x))) ** 2))


def test_the_wrong_number_of_values():
    plan = BlockFFT(64)

    @bw.kernel
    def short(x):
        x[0] = plan.forward([x[0]], bw.thread_idx.x, bw.shared(plan.shared_size, plan.dtype))[0]

    with pytest.raises(bw.CompileError, match="`points` values"):
        short[1, plan.threads](signal(64))


@pytest.mark.parametrize(
    ("arguments", "points", "message"),
    [
        ((131,), None, "no prime factor above 127"),
        ((37 * 41,), None, "at most one above 31"),
        ((74,), 37, "must divide 2"),
        ((0,), None, "positive length"),
        ((64, np.float32), None, "complex64 or complex128"),
        ((64,), 5, "must divide"),
        ((2**16,), None, "2048 threads"),
    ],
)
def test_impossible_plans(arguments, points, message):
    with pytest.raises(bw.CompileError, match=message):
        BlockFFT(*arguments, points=points)


@pytest.mark.parametrize("n", [n for n in range(1, 65) if factors.rough_part(n) == 1])
def test_butterflies_under_cpython(n):
    x = signal(n, np.complex128)
    assert_close(np.array(butterflies.dft(list(x))), np.fft.fft(x))


@pytest.mark.parametrize("shared_kib", [48, 99, 227])
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_every_pass_fits_a_block(dtype, shared_kib):
    limit = tiles.longest_across(dtype, shared_kib * 1024)
    for n in filter(factors.is_smooth, range(2, limit + 1)):
        columns = np.empty((n, 2), dtype).T.strides
        assert tiles.choose_tiling(columns, columns, (2,), n, dtype, False, shared_kib * 1024), n


@pytest.mark.parametrize("n", [2**13, 2**22, 2**23, 2**30, 13**8, 3**18, 2 * 13**3, 10**9, 30030**2])
def test_pass_lengths(n):
    lengths = factors.pass_lengths(n, 2048)
    assert math.prod(lengths) == n
    assert 1 < min(lengths) <= max(lengths) <= 2048
