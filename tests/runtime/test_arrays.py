"""DeviceArray against NumPy: views, copies and allocation."""

import gc
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bytewarp import runtime
from bytewarp.errors import LaunchError
from tests.runtime.kernels import axpy, ramp

BLOCK = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
INDICES = [
    np.s_[1],
    np.s_[-1, ::-1],
    np.s_[:, 1:3, ::2],
    np.s_[..., 4],
    np.s_[None, 1, ..., None],
    np.s_[::-1, ::-1, ::-1],
    np.s_[2:1],
    np.s_[1, 2, 3, ...],
    np.s_[:, 3::-2, 1:2],
    np.s_[7:, :, -9::-1],
]
HOSTS = {
    "dense": BLOCK,
    "fortran": np.asfortranarray(BLOCK),
    "permuted": BLOCK.transpose(1, 0, 2),
    "stepped": BLOCK[::2, ::-1, 1:],
    "broadcast": np.broadcast_to(BLOCK[0, 0], (3, 5)),
    "empty": BLOCK[:, :0],
    "0-d": np.array(2.5),
    "big-endian": BLOCK.astype(">f8"),
    "unaligned": np.frombuffer(b"x" + BLOCK.tobytes(), np.int32, offset=1),
    "bfloat16": BLOCK.astype(ml_dtypes.bfloat16),
    "bool": BLOCK % 3 == 0,
    "complex": BLOCK * 1j,
    "record": np.array([(1, 2.5), (3, 4.5), (5, 6.5)], "u1,f4"),
}


@pytest.mark.parametrize("name", HOSTS)
def test_round_trip(name):
    host = HOSTS[name]
    array = runtime.to_device(host)
    assert (array.shape, array.dtype) == (host.shape, host.dtype.newbyteorder("="))
    assert_array_equal(array.to_host(), host)
    assert_array_equal(pickle.loads(pickle.dumps(array)).to_host(), host)
    if host.ndim:
        assert_array_equal(array[::-2].copy().to_host(), host[::-2])


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_views_read_and_write_as_in_numpy(index):
    array, expected = runtime.to_device(BLOCK), BLOCK.copy()
    assert_array_equal(array[index].to_host(), BLOCK[index], strict=True)
    for value in (-BLOCK[index], 7, BLOCK[index][None] * 2, 0):
        array[index] = expected[index] = value
        assert_array_equal(array.to_host(), expected)


def test_an_element_is_a_scalar():
    array = runtime.to_device(BLOCK)
    assert array[2, -1, 3] == 58 and type(array[2, -1, 3]) is np.int32
    assert list(array[0, 1]) == [5, 6, 7, 8, 9]


@pytest.mark.parametrize("index", [3, (0, -5), (0, 0, 0, 0), [0, 1], (..., ...), 1.0, True], ids=str)
def test_bad_indices(index):
    with pytest.raises(IndexError):
        runtime.to_device(BLOCK)[index]


def test_other_views():
    array = runtime.to_device(BLOCK)
    assert_array_equal(array.T.to_host(), BLOCK.T)
    assert_array_equal(array.transpose(1, -1, 0).to_host(), BLOCK.transpose(1, 2, 0))
    assert_array_equal(array.reshape(-1, 6).to_host(), BLOCK.reshape(-1, 6))
    assert_array_equal(array.view(np.uint8).to_host(), BLOCK.view(np.uint8))
    assert_array_equal(array.as_strided((2, 3), (4, 4), 8).to_host(), [[2, 3, 4], [3, 4, 5]])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda a: a.T.reshape(60), "contiguous"),
        (lambda a: a.reshape(7, -1), "cannot reshape"),
        (lambda a: a.transpose(0, 0, 1), "order of the axes"),
        (lambda a: a.view(np.int64), "whole int64"),
        (lambda a: a.as_strided((61,), (4,)), "leaves the array"),
        (lambda a: a.copy_from(np.zeros(4, np.int32)), r"shape \(4,\)"),
        (lambda a: a.copy_from(np.zeros(5)), "float64"),
        (lambda a: a.copy_from(runtime.zeros(5)), "float64"),
        (lambda a: a.fill(2**40), "cannot store"),
        (lambda a: a.fill(np.int64(2**40)), "cannot store"),
        (lambda a: a.to_host(np.empty(60, np.int32)), "`out` is"),
        (lambda a: runtime.empty(-1), "negative"),
        (lambda a: runtime.empty(2.5), "a shape is"),
        (lambda a: runtime.empty(2, object), "object"),
        (lambda a: runtime.empty(2, "no such type"), "dtype"),
        (lambda a: runtime.to_device(np.ma.array([1, 2], mask=[0, 1])), "mask"),
    ],
)
def test_bad_input(action, message):
    array = runtime.to_device(BLOCK)
    with pytest.raises(LaunchError, match=message):
        action(array)
    assert_array_equal(array.to_host(), BLOCK)


def test_overlapping_and_broadcast_copies():
    array, expected = runtime.to_device(BLOCK), BLOCK.copy()
    for destination, source in ((np.s_[1:], np.s_[:-1]), (np.s_[:], np.s_[::-1, ::-1]), (np.s_[:, 1:], np.s_[0, 2])):
        array[destination], expected[destination] = array[source], expected[source].copy()
        assert_array_equal(array.to_host(), expected)


def test_to_host_fills_only_the_view_it_is_given():
    out = np.zeros((3, 4, 10), ">i4")
    runtime.to_device(BLOCK).to_host(out[..., ::2])
    assert_array_equal(out[..., ::2], BLOCK)
    assert not out[..., 1::2].any()


def test_negative_zero_is_not_cleared():
    array = runtime.zeros(3)
    array.fill(-0.0)
    assert np.signbit(array.to_host()).all()


def test_repr():
    device = runtime.current_device()
    assert repr(runtime.to_device(np.int8([1, 2]))) == f"DeviceArray([1, 2], shape=(2,), dtype=int8, device='{device}')"
    assert repr(runtime.empty(2000)) == f"DeviceArray(shape=(2000,), dtype=float64, device='{device}')"


def test_memory_returns_with_the_last_view():
    device = runtime.current_device()
    gc.collect()
    before = device.memory_info().allocated
    view = runtime.zeros(1000, np.uint8)[10:]
    assert device.memory_info().allocated == before + 1000
    del view
    assert device.memory_info().allocated == before


def test_out_of_memory_is_named_and_survived():
    for nbytes in (1 << 60, 1 << 70):
        with pytest.raises(LaunchError, match="out of memory"):
            runtime.empty(nbytes, np.uint8)
    y = runtime.zeros(64, np.float32)
    axpy(2, ramp(), y)
    assert_array_equal(y.to_host(), 2 * ramp())


def test_comparisons_with_a_number_are_never_silently_false():
    array = runtime.to_device(np.arange(6).reshape(2, 3))
    assert 3 in array and 9 not in array and array in {array}
    with pytest.raises(TypeError, match="to_host"):
        assert array != 0


RECORD = np.dtype([("a", "i4"), ("v", "f4", (2, 3)), ("inner", [("x", "u1"), ("y", "f8")])], align=True)


@pytest.mark.parametrize(
    "statement",
    [
        "d[0]['a'] = 7",
        "d[-1][0] += 7",
        "d[1]['v'][1, 2] = 7",
        "d[1]['v'] = [1, 2, 3]",
        "d[2]['inner']['y'] = 7",
        "d[2]['inner'] = (1, 2)",
        "d[1].a = 7",
        "d['a'][1:] = 7",
        "d['inner']['x'] = [1, 2, 3]",
        "for r in d: r['a'] = 7; r['a'] += 1",
        "d[0]['a'] = 7; d[2] = d[0]",
    ],
)
def test_a_write_to_a_record_reaches_the_device(statement):
    host = np.zeros(3, RECORD)
    device = runtime.to_device(host)
    for array in (host.view(np.recarray), device):
        exec(statement, {"d": array})
    assert host.tobytes() != bytes(host.nbytes)
    assert_array_equal(device.to_host(), host)
    assert isinstance(device[1], np.void) and device[1] == host[1] and device[0]["a"] == host[0]["a"]


def test_any_other_write_to_a_record_is_refused():
    record = runtime.zeros(3, RECORD)[0]
    with pytest.raises((ValueError, RuntimeError), match="read-only"):
        record[["a", "inner"]]["a"] = 7
    with pytest.raises(AttributeError, match="no field 'b'"):
        record.b = 7
