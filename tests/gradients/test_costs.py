"""What backward kernels and their launches leave out, and that the gradients stay right without it."""

import math
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw
from bytewarp import backward, tiles
from bytewarp.core.launch.prepared import Prepared
from bytewarp.lowering.gradients import batches, tape
from bytewarp.lowering.passes.coarsening import coarsen_threads, force_coarsening
from bytewarp.tracer.requests import Scratch
from tests.gradients.differences import as_a_large_gpu_launch, check, normal, poisoned_memory


def observe(launch, **arguments):
    """Check the gradient of `x`. Count the backward kernel's atomics and the host's zero fills, and look for a tape."""
    launches, atomics, derive = [], [], backward.Differentiate.__call__

    def count(self, module):
        derive(self, module)
        atomics[:] = [it for it in module.kernel.operations() if "atomic" in getattr(it.opcode, "traits", ())]

    def run(self, run=Prepared.run):
        launches.append(self)
        run(self)

    with (
        mock.patch.object(backward.Differentiate, "__call__", count),
        mock.patch.object(Prepared, "run", run),
        mock.patch("bytewarp.lowering.gradients.batches._MAX_OPERATIONS", 0),  # A GPU's batches repeat a loop's code.
        mock.patch.object(backward, "_filled", wraps=backward._filled) as fills,
        mock.patch.dict("os.environ", BYTEWARP_CACHE_SIZE="0"),
    ):
        check(launch, "y", inputs="x", **arguments)
    compiled = launches[0].variant.compiled
    has_tape = any(isinstance(it, Scratch) and it.name == tape.DEMAND for it in compiled.extras)
    return {"atomics": len(atomics), "fills": fills.call_count, "tape": has_tape}


def pointwise(x, y):
    if (i := bw.global_id()) < len(x):
        if x[i, 0] > 0:
            y[i, 0] = x[i, 0] * x[i, 1]
        else:
            y[i, 0] = math.sin(x[i, 2])


def stencil(x, y):
    i, j = bw.global_id(1), bw.global_id(0)
    if 0 < i < x.shape[0] - 1 and 0 < j < x.shape[1] - 1:
        y[i, j] = x[i - 1, j] * x[i + 1, j] - math.sin(x[i, j + 1] * x[i, j - 1])


def rows_in_a_grid_stride_loop(x, y):
    for i in range(bw.global_id(), len(x), bw.global_size()):
        total = 0.0
        for j in range(x.shape[1]):
            value = x[i, j]
            total += (value if value > 0 else 0.1 * value) ** 2
        y[i, 0] = total


def a_search_in_a_sum(x, y):
    i, total = bw.global_id(), 0.0
    low, high = 0, len(x) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if middle < i else (low, middle)
    for j in range(len(x)):
        for k in range(j, 0, -2):
            total += x[low, 0] * k
    y[i, 0] = total


def all_pairs(x, y):
    i, total = bw.global_id(), 0.0
    for j in range(len(x)):
        total += math.sin(x[j, 0] * x[j, 1] + x[j, 2] * i)
    y[i, 0] = total


def tiles_side_by_side(x, y):
    top, left = 4 * bw.block_idx.y, 2 * bw.block_idx.x
    part = tiles.load(x[top:, left:], (4, 2))
    tiles.store(y[top:, left:], part * part.sum())


def reshaped_so_that_threads_meet(x, y):
    i = bw.global_id()
    y[i, 0] = x[i, 1] * x.ravel()[2 * i]


@pytest.mark.parametrize(
    ("function", "shape", "atomics", "fills"),
    [
        (pointwise, (2, 4), 0, 0),
        (pointwise, (1, 4), 0, 1),  # Some rows have no thread.
        (stencil, ((1, 2), (4, 4)), 0, 0),
        (stencil, ((1, 1), (4, 4)), 4, 1),
        (rows_in_a_grid_stride_loop, (2, 2), 0, 1),
        (a_search_in_a_sum, (2, 3), 1, 1),
        (all_pairs, (2, 3), 1, 1),  # Three neighbours share the warp's shuffles and its one add.
        (tiles_side_by_side, ((2, 2), 32), 0, 0),
        (reshaped_so_that_threads_meet, (2, 3), 2, 1),
    ],
)
def test_atomics_fills_and_tapes(function, shape, atomics, fills):
    found = observe(bw.kernel(function, block=shape[1])[shape], x=normal(6, 3), y=normal(6, 3, seed=1))
    assert found == {"atomics": atomics, "fills": fills, "tape": False}


def test_a_stencil_whose_threads_are_coarsened():
    def differences(x, y):
        if 0 < (i := bw.global_id()) < len(x) - 2:
            y[i] = x[i - 1] * x[i + 2]

    passes = [force_coarsening if it is coarsen_threads else it for it in bw.DEFAULT_PASSES]
    check(bw.kernel(differences, passes=passes).over(1024), "y", inputs="x", x=normal(1024), y=normal(1024, seed=1))


def test_sums_over_warps_and_blocks():
    def weighted(x, w, y, a):
        if (i := bw.global_id()) < len(x):
            y[i] = a * w[2] * x[i] + w[0] * sum(math.sin(w[j] * w[j + 1] + w[j + 2] * x[i]) for j in range(len(w) - 2))

    def scaled_rows(x, w, y, a):
        row = tiles.load(x[10 * bw.block_idx.x :], 10)
        tiles.store(y[10 * bw.block_idx.x :], row * tiles.load(w, 10) * a)

    for function in (weighted, scaled_rows):
        with as_a_large_gpu_launch():
            check(
                bw.kernel(function, block=64)[11, 64], "y", x=normal(690), w=normal(7, seed=2), y=np.zeros(690), a=0.7
            )


def pulled(x, w, order, y):
    """Where `j` is `i`, a factor is infinite and its gradient is zero."""
    i, total = bw.global_id(), 0.0
    for j in range(len(w)):
        pull = w[j, 0] * w[j, 2] * x[i] / float(j - i)
        total += (pull if j != i else 0.0) * w[0, 1]
    y[i] = total


def layers(x, w, order, y):
    """It has a tape, a load that few lanes make, a loaded index and an outer loop."""
    i = bw.global_id()
    value = x[i]
    for column in range(2):
        for j in range(len(w)):
            value = math.sin(value + w[order[j], column])
            if (i + j) % 7 == 0:
                value += w[j, 2]
    y[i] = value


def ragged(x, w, order, y):
    """In the first warp the counts differ, and in the second the addresses. Each iteration writes a gradient."""
    i, total = bw.global_id(), 0.0
    column = 0
    while bw.block_idx.x == 1 and column < i % 3:
        column += 1
    for j in range(len(w) - (i < 9)):
        total += w[j, column] * x[(i + j) % len(x)]
        if j == 16 and total > 100:
            break
    y[i] = total


@pytest.mark.parametrize("function", [pulled, layers, ragged])
def test_loops_that_are_reversed_in_batches(function):
    arguments = {"x": normal(96), "w": normal(19, 3, seed=1), "order": np.arange(19) * 4 % 7, "y": np.zeros(96)}
    with (
        as_a_large_gpu_launch(),
        mock.patch.object(batches._Batch, "_add", autospec=True, side_effect=batches._Batch._add) as adds,
        mock.patch.dict("os.environ", BYTEWARP_CACHE_SIZE="0"),
    ):
        check(bw.kernel(function, block=32)[3, 32], "y", 1e-5, "x w", **arguments)
    assert adds.called


def test_a_batch_with_narrow_types():
    @bw.kernel(block=32)
    def product(w, choices, y):
        flag, row, value = choices[0] > 0, choices[1], w[0, 0]
        for j in range(1, w.shape[1]):
            value *= w[row, j if flag else 1]
        y[bw.global_id()] = value

    arguments = np.ones((2, 10), np.float16), np.ones(2, np.uint8), np.empty(32, np.float16)
    with as_a_large_gpu_launch():
        found = bw.gradients(product[1, 32], *arguments, outputs={"y": 1}, inputs=["w"])
    assert found["w"].tolist() == [[32] + [0] * 9, [0] + [32] * 9]


def rms_norm(x, w, y):
    row = tiles.load(x[bw.block_idx.x], 24).astype(np.float32)
    tiles.store(y[bw.block_idx.x], row * bw.fast.rsqrt((row * row).mean()) * tiles.load(w, 24))


def test_16_bit_gradients_that_are_written_once_need_no_float32(target):
    torch = pytest.importorskip("torch")
    x, w, slope = (torch.randn(shape, device=target).bfloat16() for shape in ((3, 24), 24, (3, 24)))
    leaves, requests, supply = [x.requires_grad_(), w.requires_grad_()], {}, backward._Shadows.supply

    def note(self, name, request, is_written):
        requests[name] = request.dtype
        return supply(self, name, request, is_written)

    with mock.patch.object(backward, "dense_copy", wraps=backward.dense_copy) as copies, poisoned_memory():
        bw.kernel(rms_norm, block=32)[3, 32](x, w, y := torch.empty_like(x, requires_grad=False))
        assert not copies.called  # The inputs are leaves, and the output is never read.
        with mock.patch.object(backward._Shadows, "supply", note):
            found = torch.autograd.grad(y, leaves, slope)
    assert requests == {"x": "bfloat16", "w": "float32", "y": "bfloat16"}
    expected = torch.nn.functional.rms_norm(x.double(), (24,), w.double(), 0)
    torch.testing.assert_close(found, torch.autograd.grad(expected, leaves, slope.double()))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_product_of_16_bit_tiles_keeps_a_tiny_gradient(dtype):
    @bw.kernel(block=32)
    def product(a, b, y):
        total = tiles.zeros((16, 8), np.float32)
        for left, right in zip(tiles.stream(a, (16, 16), axis=1), tiles.stream(b, (16, 8)), strict=False):
            total += left @ right
        tiles.store(y, total)

    a, b, slope = (np.rint(3 * normal(*shape)) for shape in ((9, 20), (20, 7), (9, 7)))
    arguments, slope = (a.astype(dtype), b.astype(dtype), np.empty((9, 7), np.float32)), np.float32(slope * 2.0**-40)
    found = bw.gradients(product[1, 32], *arguments, outputs={"y": slope}, inputs=["a", "b"])
    np.testing.assert_array_equal(found["a"], slope @ b.T)
    np.testing.assert_array_equal(found["b"], a.T @ slope)


OFFSET = 1.0


def test_a_repeated_call_is_replayed(monkeypatch):
    @bw.kernel
    def update(x, z, y, a):
        i = bw.global_id()
        y[i] = y[i] * (x[i] + OFFSET) * a + z[i // 2]

    def assert_right(seed, a=2.0, aliased=False):
        x, y, slope = normal(3, 4, seed=seed)
        arrays = [bw.to_device(it) for it in (x, x, y, slope)]
        arrays[1] = arrays[not aliased]
        found = bw.gradients(update[1, 4], *arrays[:3], a, outputs={"y": arrays[3]}, inputs=["x", "z", "y"])
        by_x, by_z = slope * y * a, np.bincount([0, 0, 1, 1], slope, 4)
        expected = [by_x + by_z] * 2 if aliased else [by_x, by_z]
        np.testing.assert_allclose([it.to_host() for it in found.values()], [*expected, slope * (x + OFFSET) * a])
        np.testing.assert_array_equal([it.to_host() for it in arrays[2:]], [y, slope])

    for aliased in (False, True):
        for seed in range(5):
            assert_right(seed, aliased=aliased)
    with mock.patch.object(backward, "Prepared", None), mock.patch.object(backward, "_prepare_forward", None):
        assert_right(5)
    assert_right(6, a=3.0)
    monkeypatch.setitem(globals(), "OFFSET", 2.0)
    assert_right(7)
