"""A list is one argument: of any length, with a run-time index, and with every rule that holds for its items."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import cpp
from bytewarp.core.launch import prepared, program

SIZES = [2, 3]


def ramps(*sizes, dtype=np.float32):
    return [np.arange(size, dtype=dtype) + size for size in sizes]


def descend(weights, gradients, rate):
    weight, gradient = weights[bw.block_idx.x], gradients[bw.block_idx.x]
    for i in range(bw.thread_idx.x, len(weight), bw.block_dim.x):
        weight[i] -= rate * gradient[i]


def descend_any_rank(weights, gradients):
    weight, gradient = weights[bw.block_idx.x].ravel(), gradients[bw.block_idx.x].reshape(-1)
    assert isinstance(weights[bw.block_idx.x], np.ndarray)
    for i in range(bw.thread_idx.x, weight.size, bw.block_dim.x):
        weight[i] -= gradient[i]


@pytest.fixture
def general_launches(monkeypatch):
    """Has an item for each launch that no plan took."""
    launches, run = [], prepared.Prepared.run
    monkeypatch.setattr(prepared.Prepared, "run", lambda launch: (launches.append(None), run(launch))[1])
    return launches


def test_a_new_count_or_size_needs_no_new_code_and_no_new_plan(general_launches):
    kernel = bw.kernel(descend)
    for sizes in [(3, 70), (5,), (2, 9, 4), (1, 0, 300, 7), tuple(range(400))]:
        weights, gradients = ([bw.to_device(it) for it in ramps(*sizes)] for _ in range(2))
        kernel[len(sizes), 32](weights, gradients, np.float32(0.25))
        for weight, start in zip(weights, ramps(*sizes), strict=True):
            np.testing.assert_array_equal(np.asarray(weight), start * 0.75)
    assert sum(kernel.cache_info()[1:]) == 1
    assert len(general_launches) == 2 or not program.is_available()


def test_a_plan_refuses_items_that_its_code_does_not_suit():
    kernel = bw.kernel(descend)
    for step in (1, 1, 1, 2, -1):
        last = bw.to_device(np.ones(8, np.float32))
        kernel[2, 4]([bw.zeros(3, np.float32), last[::step]], [bw.to_device(it) for it in ramps(8, 8)], 1.0)
        expected = np.ones(8, np.float32)
        expected[::step] -= ramps(8)[0][: len(expected[::step])]
        np.testing.assert_array_equal(np.asarray(last), expected)


def test_only_the_written_list_must_be_writable():
    kernel, weights, gradients = bw.kernel(descend), ramps(2, 3), ramps(2, 3)
    gradients[1].flags.writeable = False
    for _ in range(3):
        kernel[2, 4](weights, gradients, 1.0)
    with pytest.raises(bw.LaunchError, match=r"'weights\[1\]' is read-only"):
        kernel[2, 4](gradients, weights, 1.0)


def test_items_may_overlap_each_other_and_other_arguments():
    @bw.kernel
    def bump(arrays, other, out):
        for i, array in enumerate(arrays):
            before = other[0]
            array[0] += 1
            out[i] = other[0] - before + array[0]

    x, out = np.zeros(4), np.zeros(3)
    bump[1, 1]([x[1:], x, x[:2]], x, out)
    assert out.tolist() == [1, 2, 3] and x.tolist() == [2, 1, 0, 0]


def test_an_index_is_checked_and_counts_from_the_end():
    @bw.kernel
    def first_of(arrays, at, out):
        out[0] = arrays[at][0] + 100 * len(arrays) * (type(arrays) is list)

    out = np.zeros(1)
    first_of[1, 1](ramps(2, 5, 3), -2, out)
    assert out[0] == 305
    with pytest.raises(bw.KernelError, match="index 3 is out of range for a list of 3"):
        first_of[1, 1](ramps(2, 5, 3), 3, out)


def test_items_may_differ_in_strides():
    @bw.kernel
    def corners(matrices, out):
        out[bw.thread_idx.x] = matrices[bw.thread_idx.x][-1, 1]

    m, out = np.arange(24.0).reshape(4, 6), np.zeros(3)
    matrices = [m, m.T, m[::-2, 1::2]]
    corners[1, 3](matrices, out)
    assert out.tolist() == [matrix[-1, 1] for matrix in matrices]


def test_arrays_of_any_rank_are_reached_flat():
    kernel = bw.kernel(descend_any_rank)
    for shapes in [[(2, 3), (4,)], [(), (5,), (2, 1, 2)], [(3,), (0, 2), (4, 4), (1,)]] * 2:
        weights = [bw.zeros(shape, np.float32) for shape in shapes]
        gradients = [np.arange(np.prod(shape), dtype=np.float32).reshape(shape) for shape in shapes]
        kernel[len(shapes), 4](weights, [*map(bw.to_device, gradients)])
        for weight, gradient in zip(weights, gradients, strict=True):
            np.testing.assert_array_equal(np.asarray(weight), -gradient)
    assert sum(kernel.cache_info()[1:]) == 1
    with pytest.raises(bw.CompileError, match="not C-contiguous"):
        kernel[2, 4]([np.zeros((2, 3)).T, np.zeros(2)], ramps(6, 2))
    with pytest.raises(bw.CompileError, match=r"number of axes(.|\n)*ravel"):
        bw.kernel(descend)[2, 4]([np.zeros((2, 3)), np.zeros(2)], ramps(6, 2), 1.0)


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    scale: float
    bias: None = None


class Model:
    def __init__(self, layers):
        self.layers, self.sizes = layers, SIZES


def test_a_field_may_hold_a_list_of_objects_and_a_list_of_numbers_stays_constant():
    @bw.kernel
    def total(model, counts, out):
        sums = bw.local(model.sizes[0], np.float64)
        for layer, count in zip(model.layers, counts):  # noqa: B905
            sums[0] += layer.weight[-1] * layer.scale + count
        out[0] = sums[0]

    for sizes in [(2,), (2, 3), (4, 1, 2), (5, 5)]:
        out, counts = bw.zeros(1, np.float64), [-size for size in sizes]
        model = Model([Layer(bw.to_device(weight), 0.5) for weight in ramps(*sizes)])
        total[1, 1](model, counts, out)
        assert out[0] == sum((2 * size - 1) / 2 - size for size in sizes)
    assert sum(total.cache_info()[1:]) == 1


def unpacks(arrays, out):
    matrix, vector = arrays
    out[0] = matrix[1, 1] + vector[1]


def slices(arrays, out):
    out[0] = sum([array[0] for array in arrays[1:]])


def updates(arrays, out):
    arrays[1] += 1
    arrays[bw.thread_idx.x] *= 2
    for array in reversed(arrays):
        out[0] = 10 * out[0] + array[0]


def nested(arrays, out):
    out[0] = arrays[1 - bw.thread_idx.x][-1][0] + len(arrays[bw.thread_idx.x])


def mixed(arrays, out):
    for array in arrays:
        out[0] += array[1]


@pytest.mark.parametrize(
    ("function", "arrays", "expected"),
    [
        (unpacks, [np.eye(2), np.arange(2.0)], 2),
        (slices, ramps(1, 2, 3), 5),
        (updates, ramps(1, 2), 32),
        (nested, [ramps(1), ramps(2, 3)], 4),
        (mixed, [np.arange(2), np.arange(3, dtype=np.float32)], 2),
        (mixed, [], 0),
    ],
)
def test_a_list_does_what_it_does_in_python(function, arrays, expected):
    out = np.zeros(1)
    bw.kernel(function)[1, 1](arrays, out)
    assert out[0] == expected


def test_a_kernel_cannot_change_the_list():
    @bw.kernel
    def swap(arrays):
        arrays[0] = arrays[1]

    @bw.kernel
    def grow(arrays):
        arrays.append(arrays[0])

    for kernel in swap, grow:
        with pytest.raises(bw.Error, match="cannot change a list that belongs to the host"):
            kernel[1, 1](ramps(2, 2))


def test_it_compiles_for_a_gpu_and_keeps_no_array_alive():
    kernel = bw.kernel(descend)
    assert "st.global" in kernel.compile(ramps(2, 3), ramps(2, 3), 0.5, arch="sm_90").ptx
    arrays = [bw.zeros(3, np.float32), bw.zeros(2, np.float32)]
    for _ in range(3):
        kernel[2, 4](arrays, arrays, 0.5)
    reference = weakref.ref(arrays.pop(0))
    gc.collect()
    assert reference() is None


def test_an_exported_kernel_takes_no_list():
    with pytest.raises(bw.CompileError, match="cannot take the list 'weights'"):
        cpp.export_kernel(bw.kernel(descend), ramps(2), ramps(2), 0.5, arch="sm_90")


def test_a_graph_keeps_its_tables_and_streams_stay_in_order():
    kernel, stream = bw.kernel(descend), bw.Stream()
    weights, gradients = ([bw.to_device(it) for it in ramps(3, 5)] for _ in range(2))
    for _ in range(3):
        kernel[2, 4, stream](weights, gradients, 1.0)
    with bw.Graph() as graph:
        kernel[2, 4](weights, gradients, 1.0)
    for size in range(70):
        kernel[1, 4]([bw.zeros(size, np.float32)], [bw.zeros(size, np.float32)], 1.0)
    stream.synchronize()
    graph.launch()
    bw.synchronize()
    np.testing.assert_array_equal(np.asarray(weights[1]), -3 * ramps(5)[0])


def test_autograd_hears_of_every_tensor(target):
    torch = pytest.importorskip("torch")
    kernel = bw.kernel(descend)
    weights = [torch.ones(size, device=target, requires_grad=True) for size in (2, 3, 4)]
    gradients = [torch.ones_like(weight) for weight in weights]
    for step in range(1, 5):
        kernel[3, 4](weights, gradients, 1.0)
        assert [it._version for it in weights + gradients] == [step] * 3 + [0] * 3
    assert weights[2].tolist() == [-3] * 4
    outputs = [torch.zeros_like(weight) for weight in weights]
    kernel[3, 4](outputs, [*gradients[:2], weights[2]], 1.0)
    with pytest.raises(RuntimeError, match="descend"):
        outputs[2].sum().backward()
