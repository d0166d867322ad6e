"""Small forms of the faults that random programs have found."""

import re

import numpy as np
import pytest

import bytewarp as bw


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_remainder_with_nan_is_nan(dtype):
    @bw.kernel
    def remainders(n, x, out):
        out[0] = n % dtype(np.nan)
        out[1] = n // dtype(np.nan)
        out[2] = (x[0] if not abs(x[0]) == np.inf else dtype(1)) % 4.0

    out = np.zeros(3, dtype)
    remainders[1, 1](3, np.array([np.nan], dtype), out)
    assert np.isnan(out).all()


def shift_in_local_memory(x, out):
    row = bw.local(6, np.int16)
    row[:] = x
    row[1:] = row[:-1]
    out[:] = row


def shift_in_shared_memory(x, out):
    row = bw.shared(6, np.int16)
    row[:] = x
    row[1:] = row[:-1]
    out[:] = row


@pytest.mark.parametrize("shift", [shift_in_local_memory, shift_in_shared_memory])
def test_addresses_compare_in_64_bits(shift):
    x, out = np.arange(6, dtype=np.int16), np.zeros(6, np.int16)
    kernel = bw.kernel(shift)
    kernel[1, 1](x, out)
    assert out.tolist() == [0, 0, 1, 2, 3, 4]
    ptx = kernel.compile(x, out, arch="sm_90").ptx
    constants = set(re.findall(r"mov\.b64\s+(%rd\d+), -?\d+;", ptx))
    assert not constants & set(re.findall(r"cvta\.to\.\w+\.u64\s+%rd\d+, (%rd\d+);", ptx))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_choice_between_zeros_keeps_the_sign(dtype):
    def choose(i, x, out):
        zero = dtype(0)
        out[i, 0], out[i, 1] = min(zero, x[i]), max(-zero, x[i])
        out[i, 2], out[i, 3] = max(zero, x[i]), min(-zero, x[i])
        out[i, 4], out[i, 5] = min(x[i], zero), max(x[i], zero)

    x = np.array([0.0, -0.0, 1.0, -1.0, np.inf], dtype)
    out, expected = np.ones((2, len(x), 6), dtype)
    for i in range(len(x)):
        choose(i, x, expected)
    kernel = bw.kernel(lambda x, out: choose(bw.global_id(), x, out))
    kernel[1, len(x)](x, out)
    assert out.tobytes() == expected.tobytes()
    ptx = kernel.compile(x, out, arch="sm_90").ptx
    assert not re.search(r"min\.f\d+\s+%\w+, %\w+, 0[fd]0+;|max\.f\d+\s+%\w+, %\w+, 0[fd]80+;", ptx)


def test_an_item_beyond_64_bits_is_named_as_the_cause():
    @bw.kernel
    def choose(i, out):
        out[0] = (0, 10**30, i)[i] % 7

    with pytest.raises(bw.CompileError, match="one of them does not fit a 64-bit int"):
        choose[1, 1](0, np.zeros(1, np.int64))


def test_an_int_beyond_64_bits_does_not_become_a_float_at_a_join():
    @bw.kernel
    def kernel(n, out):
        value = n if n > 0 else 2**64 if n < 0 else 1.0
        out[0] = type(value) is int

    with pytest.raises(bw.CompileError, match="on one path"):
        kernel[1, 1](1, np.zeros(1, np.bool_))


def slice_of_either(x, y, out, p, q):
    chosen = (y if p else np.array(x))[::-1]
    if q:
        chosen = out[1]
    out[0] = chosen


@pytest.mark.parametrize("length", [4, 11])
def test_a_slice_of_either_array_meets_a_third(length):
    kernel, (x, y, z) = bw.kernel(slice_of_either), np.arange(3.0 * length).reshape(3, length)
    for p, q in (False, False), (False, True), (True, False), (True, True):
        out = np.stack([z * 0, z])
        kernel[1, 1](x, y, out, p, q)
        np.testing.assert_array_equal(out[0], z if q else y[::-1] if p else x[::-1])
