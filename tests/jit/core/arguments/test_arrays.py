"""Arrays of any layout are read as NumPy reads them, and the facts that code relies on hold at every launch."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.core.arguments.facts import derive_facts
from bytewarp.lowering import pipeline
from tests.jit.support import builds


@bw.kernel
def copy_matrix(source, out):
    for i in range(source.shape[0]):
        for j in range(source.shape[1]):
            out[i, j] = source[i, j]


def add(x, y, out):
    i = bw.global_id()
    if i < len(out):
        out[i] = x[i] + y[i]


VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "stepped": lambda a: a[::2, 1::3],
    "reversed": lambda a: a[::-1, ::-1],
    "offset": lambda a: a[1:, 3:],
    "column": lambda a: a[:, 2:3],
    "row of the transpose": lambda a: a.T[2:3],
    "new axis": lambda a: a[None, :, 1],
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("place", [np.asarray, bw.to_device])
def test_views_in_turn(place):
    matrix = np.arange(48, dtype=np.float32).reshape(6, 8)
    placed = place(matrix)
    for view in [*VIEWS.values()] * 3:
        out = place(np.full(view(matrix).shape, -1, np.float32))
        copy_matrix[1, 1](view(placed), out)
        np.testing.assert_array_equal(np.asarray(out), view(matrix))


def unaligned(matrix):
    odd = np.zeros(matrix.nbytes + 1, np.uint8)[1:].view(matrix.dtype).reshape(matrix.shape)
    odd[...] = matrix
    return odd


@pytest.mark.parametrize("make", [unaligned, lambda a: a.astype(">f4"), lambda a: np.broadcast_to(a[0], a.shape)])
def test_odd_host_arrays(make):
    source = make(np.arange(8, dtype=np.float32).reshape(2, 4))
    for _ in range(3):
        out = unaligned(np.zeros((2, 4), np.float32))
        copy_matrix[1, 1](source, out)
        np.testing.assert_array_equal(out, source)


def test_no_dimensions():
    @bw.kernel
    def double(x):
        x[()] *= 2

    x = np.array(3.0)
    for _ in range(3):
        double[1, 1](x)
    assert x == 24


def test_a_read_only_array_is_read_but_never_written():
    kernel, x, out = bw.kernel(add), np.ones(4), np.zeros(4)
    x.flags.writeable = False
    for _ in range(3):
        kernel[1, 4](x, x, out)
    assert out.tolist() == [2] * 4
    with pytest.raises(bw.LaunchError, match="'out' is read-only"):
        kernel[1, 4](out, out, x)
    assert x.tolist() == [1] * 4


def test_new_sizes_compile_nothing():
    kernel = bw.kernel(add)
    for n in (1000, 0, 1, 2, 15, 16, 17, 4097):
        x, out = bw.to_device(np.arange(n, dtype=np.float32)), bw.zeros(n, np.float32)
        kernel.over(n)(x, x, out)
        np.testing.assert_array_equal(out.to_host(), 2 * np.arange(n))
    assert builds(kernel) == 1


@pytest.mark.parametrize("place", [np.asarray, bw.to_device])
@pytest.mark.parametrize("overlap_first", [False, True])
def test_code_that_assumes_no_overlap_never_sees_one(place, overlap_first):
    @bw.kernel
    def running(x, out):
        for i in range(len(out)):
            out[i] = x[i] + 1

    for overlap in [overlap_first] * 3 + [not overlap_first] * 3 + [overlap_first]:
        buffer = place(np.zeros(40, np.float32))
        out = buffer[4:20] if overlap else buffer[16:32]
        running[1, 1](buffer[:16], out)
        assert np.asarray(out).tolist() == (np.repeat([1, 2, 3, 4], 4).tolist() if overlap else [1] * 16)
    assert builds(running) == 2


def test_only_an_overlap_with_a_written_array_costs_the_read_only_loads():
    kernel, x, y = bw.kernel(add), np.ones(8, np.float32), np.ones(8, np.float32)
    assert "ld.global.nc" in kernel.compile(x, x, y, arch="sm_90").ptx
    assert "ld.global.nc" not in kernel.compile(x, y, x, arch="sm_90").ptx


def test_inputs_that_overlap_are_compiled_once_and_found_on_the_disk(cache, monkeypatch):
    compiles, real = [], pipeline.compile_module
    monkeypatch.setattr(pipeline, "compile_module", lambda *given: compiles.append(1) or real(*given))
    x, y = np.ones(8, np.float32), np.ones(8, np.float32)
    for arguments, count in [((x, x, y), 1), ((x, x, y), 1), ((x, y, x), 2), ((x, y, x), 2)]:
        ptx = bw.kernel(add).compile(*arguments, arch="sm_90").ptx
        assert len(compiles) == count and ("ld.global.nc" in ptx) == (arguments[2] is y)


@pytest.mark.parametrize(
    ("misalignment", "shape", "strides", "expected"),
    [
        (0, (8, 4), (16, 4), (1, True, True)),
        (0, (4, 8), (4, 16), (0, True, True)),
        (4, (8, 4), (16, 4), (1, False, True)),
        (0, (8, 3), (12, 4), (1, False, True)),
        (0, (8,), (-4,), (None, False, True)),
        (0, (8,), (0,), (None, True, True)),
        (0, (2**31 - 1,), (4,), (0, True, True)),
        (0, (2**31,), (4,), (0, True, False)),
        (0, (2**31,), (0,), (None, True, False)),
        (0, (2**16, 2**16), (-(2**18), 4), (1, True, False)),
        (0, (1, 4), (2**40, 4), (1, True, False)),
    ],
)
def test_facts(misalignment, shape, strides, expected):
    kind = derive_facts(misalignment, shape, strides, np.dtype(np.float32)).type
    assert (kind.unit_axis, kind.aligned, kind.small) == expected


def test_an_extent_past_32_bits():
    @bw.kernel
    def last(x, out):
        out[0], out[1] = len(x), x[len(x) - 1]

    out = np.zeros(2, np.int64)
    for n in (5, 5, 2**33):
        last[1, 1](np.broadcast_to(np.int8(7), n), out)
        assert out.tolist() == [n, 7]
