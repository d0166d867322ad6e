import itertools

import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import agrees, fails, refused, same

M = np.arange(24.0).reshape(4, 6)
TABLE = np.array([[1, 2], [3, 4]], np.int16)


def digest(view):
    total = 0.0
    for item in view.flat:
        total = total * 1.5 + item
    return total


def test_indexing_and_views():
    def f(m, i):
        v = m[0, -2::-2]
        return (
            *(m[1, -1], m[-i][i], len(v), v[2], m.T[5, 1], m[..., i][1], m[None, i, :, None][0, 2, 0]),
            *(*m.shape, m.ndim, m.size, *m.strides, m.nbytes, m[np.uint8(i), np.int32(-i)]),
            *(digest(m[1:, ::-2]), digest(m.reshape(2, -1, 3).transpose(1, 0, 2)), digest(m[::2, i].reshape(1, 2))),
            *(m.ravel()[7], m.swapaxes(0, 1)[i, 0], m.sum(), m[i].max(), m.min(), m.any(), m.all(), m.item(7)),
        )

    agrees(f, M, 2)


def test_slices_with_run_time_bounds():
    def f(out, x, bounds):
        for row, (start, stop, step) in enumerate(bounds):
            out[row] = (
                digest(x[start:stop:step]),
                len(x[start:stop:step]),
                digest(x[start::step]),
                digest(x[:stop:step]),
            )

    bounds = np.array(list(itertools.product([-9, -7, -2, 0, 3, 7, 9], [-9, -1, 0, 4, 8], [-3, -1, 1, 2])))
    same(f, np.zeros((len(bounds), 4)), np.arange(1.0, 8.0), bounds)


def test_slice_assignment():
    def f(m, other):
        m[0] = 7
        m[1, ::2] = 1, 2, 3
        m[2:, :3] = other[0, 3:]
        m[2:, 3:] = other[:2, :1]
        m[3] += other[1]
        m[:, 0] *= 2
        other[0].fill(m[3, 3])

    same(f, M, M + 0.5)


@pytest.mark.parametrize(
    "statement",
    [
        "m[0, 1:] = m[0, :-1]",
        "m[0, :-1] += m[0, 1:]",
        "m[0] = m[0, ::-1]",
        "m[1:, 1:] = m[:-1, :-1]",
        "m[0, :4] = m[:, 0]",
    ],
)
def test_overlapping_assignment(statement):
    namespace = {}
    exec(f"def f(m): {statement}", namespace)
    same(namespace["f"], M)


def test_views_that_would_need_a_copy_fail():
    def transpose(m):
        m[:, :4] = m[:, :4].T

    same(transpose, M.copy())
    fails(lambda m: m.fill(m.T), np.ones((20, 20)), match="room for 256")
    fails(lambda m: print(m.T.reshape(24)[5]), M, match="not evenly spaced")
    fails(lambda m: print(m.reshape(5, 5)[0, 0]), M, match=r"shape \(4, 6\) to \(5, 5\)")
    fails(lambda m, n: print(m[:0].reshape(n, n)[5, 5]), M, 2**32, match="cannot reshape")
    fails(lambda m: m[0].fill(m[1, :2]), M.copy(), match="cannot broadcast")
    refused(lambda m: print(m[True]), M, match="would make a copy")


def test_dtype_views():
    def f(x, z):
        x.view(np.uint32)[0] ^= 1 << 31
        z.imag[1] = z.real[0]
        return x[0], x.view(np.uint8)[7], x.view(np.complex64)[1].imag, x[1].view(np.int32), z.view(np.float64)[3]

    agrees(f, np.array([1, 2, 3, 4], np.float32), np.array([1 + 2j, 3 + 4j]))


@pytest.mark.parametrize(
    "view",
    [
        lambda m: m.T,
        lambda m: m[::2, 1::3],
        lambda m: m[::-1, ::-1],
        np.asfortranarray,
        lambda m: np.broadcast_to(m[0], (3, 6)),
        lambda m: m[:0],
        lambda m: m[1, 2, ...],
    ],
)
def test_strided_arguments(view):
    def f(out, x):
        out[0] = digest(x)

    out = np.zeros(1)
    bw.kernel(f)[1, 1](out, view(M))
    assert out[0] == pytest.approx(digest(view(M)), rel=1e-14)


@pytest.mark.parametrize("index", [6, -7, 2**40, -(2**63)])
def test_bounds_are_checked(index):
    def f(m, i):
        m[1, i] = 0

    fails(f, M.copy(), index, match=rf"index {index} is out of bounds for axis 1 of shape \(4, 6\)")


@pytest.mark.parametrize("align", [True, False])
def test_structured_arrays(align):
    inner = np.dtype([("flag", "u1"), ("weight", "f8")], align=align)
    dtype = np.dtype([("id", "i2"), ("inner", inner), ("position", "f4", (2, 3)), ("z", "c8")], align=align)

    def f(records):
        first = records[0]
        first["id"] = 7
        first["inner"]["weight"] = 2.5
        first["position"][1] = 1, 2, 3
        records["inner"]["flag"][1:] = 9
        records["position"][1, 0, 2] = first["position"][1, 1] + records[0]["id"]
        records[2] = first
        records[2]["inner"] = 1, 0.25
        records[1]["z"] = 1j * first[0]

    same(f, np.zeros(3, dtype))


def test_global_table_is_never_stale():
    @bw.kernel
    def f(out, i):
        out[0] = TABLE[i, -1] + (TABLE if i else TABLE.T)[0, 1]

    out = np.zeros(1)
    f[1, 1](out, 1)
    assert out[0] == 6
    TABLE[1, 1] = 10
    try:
        f[1, 1](out, 1)
    finally:
        TABLE[1, 1] = 4
    assert out[0] == 12
    refused(lambda: TABLE.fill(0), match="read-only table")
