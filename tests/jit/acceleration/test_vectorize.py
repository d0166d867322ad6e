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


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_arrays_may_overlap_though_neither_is_a_view_of_the_other(library):
    module = pytest.importorskip(library)
    wrap = module.from_numpy if library == "torch" else lambda array: np.asarray(memoryview(array))
    x = np.arange(10.0)
    expected = expected_blend(x[:-1], x[1:])
    assert_same(np.asarray(blend(wrap(x[:-1]), wrap(x[1:]))), expected)
    blend(wrap(x[:-1]), wrap(x[1:]), out=wrap(x[1:]))
    assert_same(x[1:], expected)
    x = np.arange(10.0)
    bw.vectorize(lambda a: (-a, 2 * a))(wrap(x[3:8]), out=(wrap(x[::2]), wrap(x[1::2])))
    assert x.tolist() == [-3, 6, -4, 8, -5, 10, -6, 12, -7, 14]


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


def test_where_skips_the_function_and_keeps_out(either):
    @bw.vectorize
    def root(x):
        assert x >= 0
        return math.sqrt(x)

    x = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)
    for mask in (x >= 0, np.array([[False], [False], [True]]), [[0], [0], [1]], False):
        expected = np.sqrt(x, out=np.full(x.shape, 0.1), where=mask)
        assert_same(root(x, out=np.full(x.shape, 0.1), where=mask), expected)
    assert_same(root(x, where=x >= 0), np.sqrt(np.maximum(x, 0)))
    assert_same(root(4.0, where=[True, False]), np.array([2.0, 0.0]))
    with pytest.raises(TypeError, match="booleans"):
        root(x, where=x)


def test_where_with_several_outputs_that_overlap_it(either):
    def run(function):
        x, odd = np.arange(9), np.arange(9) % 2 == 1
        return function(x, 3, out=(x, odd), where=odd)

    assert_same(
        run(bw.vectorize(lambda a, b: (a // b, a > b))),
        (np.array([0, 0, 2, 1, 4, 1, 6, 2, 8]), np.isin(np.arange(9), [5, 7])),
    )


@pytest.mark.parametrize("types", [[], ["bb->b", "ll->l", "ff->f", "dd->d"]])
def test_dtype_is_the_type_to_compute_in(types):
    add, small = bw.vectorize(types)(lambda a, b: a + b), np.array([100, 120], np.int8)
    for inputs, dtype in [((small, small), int), ((small, 1000), "f4"), ((small / 7, 2), "f4"), ((small, small), "i1")]:
        assert_same(add(*inputs, dtype=dtype), np.add(*inputs, dtype=dtype))
    assert_same(add.reduce(small, dtype=int), np.int64(220))
    assert_same(add.accumulate(small, dtype=float), np.array([100.0, 220.0]))
    for dtype in (int, object):
        with pytest.raises(TypeError):
            add(small / 7, 1, dtype=dtype)


def test_outer():
    a, b = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(4, dtype=np.int8)
    subtract = bw.vectorize(lambda a, b: a - b)
    for pair in [(a, b), (b, a.T), (a, 2.0), ([1, 2], [3]), (a[:0], b)]:
        assert_same(subtract.outer(*pair), np.subtract.outer(*pair))
    out = np.ones((4, 4))
    assert subtract.outer(b, b, out=out, where=b > 1) is out
    assert_same(out, np.subtract.outer(b, b, out=np.ones((4, 4)), where=b > 1))
    assert_same(subtract.outer(bw.to_device(a), b).to_host(), np.subtract.outer(a, b))
    with pytest.raises(ValueError, match="two inputs"):
        bw.vectorize(lambda a: a).outer(a, b)


def test_accumulate_runs_in_order_along_any_axis(either):
    subtract = bw.vectorize(lambda a, b: a - b)
    table = np.random.default_rng(0).integers(0, 100, (5, 6, 7))
    for array in (table, table.T, table.transpose(1, 0, 2)[::-1, :, ::2], table[:1, :, :1], table[:0]):
        for axis in (0, 1, -1):
            assert_same(subtract.accumulate(array, axis), np.subtract.accumulate(array, axis))
    assert_same(subtract.accumulate(bw.to_device(table)).to_host(), np.subtract.accumulate(table))
    assert_same(bw.vectorize(lambda a, b: a / b).accumulate([8, 2, 8]), np.array([8, 4, 0.5]))
    with pytest.raises(np.exceptions.AxisError):
        subtract.accumulate(table, 3)
    with pytest.raises(TypeError, match="scalar"):
        subtract.accumulate(1)


@pytest.mark.parametrize("shape", [(1024,), (1055,), (1056,), (3, 1500, 2)])
def test_an_identity_lets_accumulate_split_a_line_but_not_swap_its_operands(shape, either):
    latest = bw.vectorize(lambda a, b: b if b else a, identity=0)
    steps = np.arange(math.prod(shape)).reshape(shape)
    sparse, axis = steps * (steps % 97 == 5), len(shape) // 2
    assert_same(latest.accumulate(sparse, axis), np.maximum.accumulate(sparse, axis))
    assert_same(bw.vectorize(lambda a, b: a + b, identity=0).accumulate(steps, axis), steps.cumsum(axis))


def test_reduce_and_accumulate_take_out(either):
    add, table = bw.vectorize(lambda a, b: a + b), np.arange(12).reshape(3, 4)
    row, single, expected = np.zeros(4), np.zeros(()), table.cumsum(0)
    assert add.reduce(table, out=row) is row and row.tolist() == [12, 15, 18, 21]
    assert add.reduce(row, out=(single,)) is single and single == 66
    assert add.accumulate(table, out=table) is table
    assert_same(table, expected)
    with pytest.raises(ValueError, match="shape"):
        add.accumulate(table, out=row)


def test_the_numbers_of_inputs_and_results():
    assert (blend.nin, blend.nout) == (2, 1)
    assert bw.vectorize(lambda n: (n >> 1, n & 1)).nout == 2
    assert bw.vectorize(["f->fff"])(lambda x: (x, x, x)).nout == 3


def test_keywords_within_an_accelerated_function(eager, either):
    def function(x):
        return blend(x + 1, 3, out=x * 2, where=x > 5, dtype=np.float32)

    x = np.arange(20.0)
    assert_same(bw.accelerate(function, strict=True)(x), np.where(x > 5, expected_blend(x + 1, 3), x * 2))
