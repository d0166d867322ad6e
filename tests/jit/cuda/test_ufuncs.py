"""`vectorize` and `guvectorize`."""

import numpy as np
import pytest

from bytewarp import cuda


@cuda.guvectorize(["(f4[:, :], f4[:], f4[:])", "(f8[:, :], f8[:], f8[:])"], "(m,n),(n)->(m)")
def matvec(matrix, vector, out):
    for i in range(len(out)):
        out[i] = 0
        for j in range(len(vector)):
            out[i] += matrix[i, j] * vector[j]


@cuda.guvectorize(["void(i4[:], i4, i4[:], f8[:])"], "(n),()->(),(n)")
def count_and_scale(row, limit, count, scaled):
    count[0] = 0
    for i, value in enumerate(row):
        count[0] += value > limit
        scaled[i] = value / limit


def test_leading_axes_broadcast_and_the_mildest_signature_is_taken():
    matrices, vectors = np.arange(24, dtype=np.float32).reshape(2, 1, 3, 4), np.arange(20).reshape(5, 4)
    expected = np.einsum("aomn,bn->abm", matrices, vectors)
    np.testing.assert_array_equal(matvec(matrices, vectors), expected, strict=True)
    result = matvec(cuda.to_device(matrices), vectors.astype(np.float32), stream=cuda.stream())
    np.testing.assert_array_equal(result.copy_to_host(), expected.astype(np.float32), strict=True)
    assert matvec(matrices[:0], vectors).shape == (0, 5, 3)


def test_numbers_and_several_outputs():
    rows = np.arange(6, dtype=np.int32).reshape(2, 3)
    count, scaled = count_and_scale(rows[1], 4)
    assert (count, scaled.tolist()) == (1, [0.75, 1, 1.25])
    counts, table = np.zeros(2, np.int32), np.zeros((2, 6))
    assert count_and_scale(rows, [1, 2], counts, table[:, ::2])[0] is counts
    assert (counts.tolist(), table.tolist()) == ([1, 3], [[0, 0, 1, 0, 2, 0], [1.5, 0, 2, 0, 2.5, 0]])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: matvec(np.ones((2, 3)), np.ones(4)), ValueError),
        (lambda: matvec(np.ones(3), np.ones(3)), ValueError),
        (lambda: matvec(np.ones((2, 3)), np.ones(3), out=np.ones(3)), ValueError),
        (lambda: matvec(np.ones((2, 3)), np.ones(3), np.ones(2), out=np.ones(2)), ValueError),
        (lambda: matvec(np.ones((2, 3))), TypeError),
        (lambda: matvec(np.ones((2, 3), complex), np.ones(3)), TypeError),
        (lambda: count_and_scale(np.ones(3, np.int32), 2**40), OverflowError),
        (lambda: cuda.guvectorize(["(f8[:], f8[:])"], "(n)->(m)")(lambda x, y: None), ValueError),
        (lambda: cuda.guvectorize(["(f8[:], f8)"], "(n)->()")(lambda x, y: None), TypeError),
        (lambda: cuda.guvectorize(["f8(f8[:], f8[:])"], "(n)->()")(lambda x, y: 0), TypeError),
        (lambda: cuda.vectorize("f8(f8)", colour="red")(lambda x: x), KeyError),
    ],
)
def test_bad_calls_and_declarations(call, error):
    with pytest.raises(error):
        call()


def test_a_kernel_cannot_call_one():
    with pytest.raises(cuda.errors.TypingError, match=r"cannot call matvec\(\)"):
        cuda.jit(lambda x: matvec(x, x[0], x[1]))[1, 1](np.ones((2, 2)))


def test_vectorize_needs_no_numba():
    add = cuda.vectorize(["int32(int32, int32)"])(lambda a, b: a + b)
    x = np.arange(4, dtype=np.int32)
    assert add(cuda.to_device(x), x).copy_to_host().tolist() == [0, 2, 4, 6]
    assert cuda.vectorize(["(int64,)"])(lambda a: a / 2)(x).tolist() == [0, 0.5, 1, 1.5]
    assert cuda.vectorize(lambda a: a // 0)(x).tolist() == [0] * 4
