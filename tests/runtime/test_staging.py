"""NumPy arrays as launch arguments."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bytewarp import runtime
from bytewarp.errors import LaunchError
from tests.runtime.kernels import SLOW, axpy, ramp


def unaligned(values):
    array = np.frombuffer(bytearray(values.nbytes + 1), values.dtype, offset=1)
    array[:] = values
    return array


def packed_field(values):
    records = np.zeros(len(values), "f4,u2")
    records["f0"] = values
    return records["f0"]


FORMS = {
    "dense": np.copy,
    "reversed": lambda values: values[::-1].copy()[::-1],
    "stepped": lambda values: np.repeat(values, 3)[::3],
    "big-endian": lambda values: values.astype(">f4"),
    "unaligned": unaligned,
    "packed field": packed_field,
}


@pytest.mark.parametrize("form", FORMS)
def test_any_layout_is_read_and_written(form):
    x, y = FORMS[form](ramp()), FORMS[form](ramp() + 1)
    axpy(2, x, y)
    assert_array_equal(y, 3 * ramp() + 1)
    assert_array_equal(x, ramp())


def test_broadcast_and_empty_arguments():
    y = ramp()
    axpy(2, np.broadcast_to(np.float32(3), 64), y)
    axpy(2, y[:0], y[:0])
    assert_array_equal(y, ramp() + 6)


def test_overlapping_arrays_share_memory():
    base = ramp()
    call = axpy(1, base[1::2], base[::2])
    assert call.arrays["x"].pointer - call.arrays["y"].pointer == 4
    assert_array_equal(base[::2], ramp()[::2] + ramp()[1::2])
    assert_array_equal(base[1::2], ramp()[1::2])


def test_only_the_written_elements_return():
    base = ramp()
    call = runtime.Call({"x": base[1::2], "y": base[::2]})
    call.begin({"y"})
    call.arrays["y"].fill(-1)
    base[1::2] = 5  # As another thread might.
    call.finish()
    assert_array_equal(base, [-1, 5] * 32)


def test_a_read_only_array_is_never_written():
    y = ramp()
    y.flags.writeable = False
    for array in (y, y[::2], np.frombuffer(y.astype(">f4").tobytes(), ">f4")):
        with pytest.raises(LaunchError, match="'y' is read-only"):
            axpy(1, ramp(), array)
    assert_array_equal(y, ramp())


def test_an_odd_array_may_not_overlap_a_written_one():
    y = ramp().astype(">f4")
    with pytest.raises(LaunchError, match="'x' is unaligned or byte-swapped, and overlaps 'y'"):
        axpy(1, y, y)


@pytest.mark.parametrize("value", [np.array([None]), [1.0], np.ma.array([1.0], mask=[True])], ids=repr)
def test_an_unusable_argument_is_named(value):
    with pytest.raises(LaunchError, match="argument 'x'"):
        axpy(1, value, ramp(1))


def test_pinned_arrays_are_used_in_place():
    y = runtime.pinned(64, np.float32)
    assert axpy(2, ramp(), y, delay=SLOW).arrays["y"].pointer == y.ctypes.data
    assert_array_equal(y, 2 * ramp())


def test_an_existing_array_can_be_pinned():
    y = ramp(4096)
    with runtime.pin(y):
        axpy(1, y, y, runtime.Stream(), delay=SLOW)
    assert_array_equal(y, 2 * ramp(4096))
