"""`vectorize` behaves as a ufunc does."""

import math
import pickle

import numpy as np
import pytest

import bytewarp as bw
from tests.jit.acceleration.support import assert_same

GAIN = 2


@bw.vectorize
def blend(a, b):
    return a * b + 1 if a > b else a - b


def expected_blend(a, b):
    return np.where(a > b, a * b + 1, a - b)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.arange(6, dtype=np.float32)[:, None], np.arange(5, dtype=np.int8)),
        (np.arange(6, dtype=np.float32), 2.5),
        (np.arange(6, dtype=np.int16)[::-2], 3),
        (np.arange(6.0).reshape(2, 3).T, np.float32(2)),
        (np.arange(6, dtype=">f8"), 2.0),
        (np.zeros((0, 3)), 1.0),
    ],
)
def test_broadcasting_and_types_are_numpys(a, b):
    assert_same(blend(a, b), expected_blend(a, b))


def test_numbers_give_a_scalar_and_lists_an_array():
    assert_same(blend(3.0, 2.0), np.float64(7))
    assert_same(blend([1, 5], 2), np.array([-1, 11]))


def test_out_may_overlap_an_input():
    x = np.arange(1000.0)
    expected, out = expected_blend(x[:-1], 7.0), x[1:]
    assert blend(x[:-1], 7.0, out=out) is out
    assert_same(x[1:], expected)
    assert blend(1.0, 3.0, out) is out and (out == -2).all()


def test_a_wrong_call_changes_nothing():
    out = np.zeros(3, int)
    with pytest.raises(TypeError, match="cannot cast"):
        blend(np.ones(3), 1.0, out=out)
    with pytest.raises(ValueError, match="shape|broadcast"):
        blend(np.ones((2, 3), int), 1, out=out)
    with pytest.raises(TypeError, match="2 inputs"):
        blend(out)
    with pytest.raises(TypeError):
        blend(np.array(["a"]), 1)
    assert not out.any()


def test_several_outputs():
    @bw.vectorize
    def polar(z):
        return abs(z), math.atan2(z.imag, z.real), z.real > 0

    z = np.array([1 + 1j, -2j], np.complex64)
    assert_same(polar(z), (abs(z), np.angle(z), z.real > 0))
    angle = np.zeros(2)
    assert polar(z, out=(None, angle, None))[1] is angle and np.allclose(angle, np.angle(z))


def test_signatures_choose_the_first_loop_that_fits():
    add = bw.vectorize(["float32(float32, float32)", "dd->d"])(lambda a, b: a + b)
    assert add(np.ones(2, np.int16), 1).dtype == np.float32
    assert add(np.ones(2, np.int32), 1).dtype == np.float64
    with pytest.raises(TypeError, match="no loop for complex128"):
        add(np.ones(2, complex), 1)
    with pytest.raises(bw.CompileError, match="not a signature"):
        bw.vectorize(["nonsense"])(lambda a: a)


def test_reduce_keeps_the_order_unless_there_is_an_identity(either):
    table = np.random.default_rng(0).integers(0, 100, (300, 70))
    subtract, add = bw.vectorize(lambda a, b: a - b), bw.vectorize(lambda a, b: a + b, identity=0)
    for axis in (0, 1):
        assert_same(subtract.reduce(table, axis), np.subtract.reduce(table, axis))
    assert_same(add.reduce(table, None), table.sum())
    assert_same(add.reduce(table[:0]), table[:0].sum(0))
    with pytest.raises(ValueError, match="identity"):
        subtract.reduce(table[:0])


def test_device_arrays_give_device_arrays():
    x = np.arange(10.0)
    found = blend(bw.to_device(x), x[::-1])
    assert isinstance(found, bw.DeviceArray)
    assert_same(found.to_host(), expected_blend(x, x[::-1]))
    assert blend(x, 3.0, out=found, stream=bw.Stream()) is found
    bw.synchronize()
    assert_same(found.to_host(), expected_blend(x, 3.0))


def test_a_changed_global_changes_the_result_and_its_type(monkeypatch):
    scaled = bw.vectorize(lambda x: x * GAIN)
    assert_same(scaled(np.arange(3)), np.arange(3) * 2)
    monkeypatch.setitem(globals(), "GAIN", 0.5)
    assert_same(scaled(np.arange(3)), np.arange(3) * 0.5)


def test_a_failed_assert_is_raised():
    @bw.vectorize
    def root(x):
        assert x >= 0, "negative"
        return math.sqrt(x)

    with pytest.raises(bw.KernelError, match="negative"):
        root(np.array([1.0, -1.0]))


def test_pickling():
    assert pickle.loads(pickle.dumps(bw.vectorize(lambda x: x + 1)))(np.arange(2)).tolist() == [1, 2]
