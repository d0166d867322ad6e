"""ThreadIndex, DisjointSlice, tiles and `unsafe`, and what else a safe kernel may do."""

import re

import numpy as np
import pytest

import bytewarp as bw
from tests.listings import opcodes
from tests.safety import textbook
from tests.safety.textbook import ROWS, THREADS, TILE

LAUNCHES = [(3, 8), ((2, 3), 4), (2, (2, 3, 2)), ((1, 2, 2), (3, 1, 2))]
RANDOM = np.random.default_rng(7)


def random(*shape):
    return RANDOM.random(shape, np.float32)


def number(out: bw.DisjointSlice):
    i = bw.thread_index()
    out[i] += i + 1


def visit(out: bw.DisjointSlice):
    for index in out.indices():
        out[index] += 1


@pytest.mark.parametrize("safe", [False, True])
def test_the_index_is_unique_whatever_the_launch(safe):
    kernel = bw.kernel(number, safe=safe)
    for grid, block in LAUNCHES * 3:
        out = bw.zeros(24, np.int64)
        kernel[grid, block](out)
        np.testing.assert_array_equal(out.to_host(), np.arange(1, 25))


@pytest.mark.parametrize("shape", [(50,), (5, 11), (3, 4, 7)])
def test_indices_visits_each_element_once(shape):
    kernel = bw.kernel(visit, safe=True)
    for grid, block in LAUNCHES:
        out = np.zeros(shape, np.int32)
        kernel[grid, block](out)
        assert (out == 1).all()
    kernel[2, 32](np.zeros((*shape[:-1], 0), np.int32))
    assert "check" not in opcodes(kernel.compile(out))


def test_two_coordinates_are_unique_in_a_launch_with_three_axes():
    @bw.kernel(safe=True)
    def count(out: bw.DisjointSlice):
        out[bw.thread_index(2)] += 1

    out = np.zeros((12, 2), np.int32)
    count[(1, 2, 3), (2, 1, 2)](out)
    assert (out == 1).all()


def test_an_index_reads_like_an_int_and_passes_through_helpers():
    def put(out, where: bw.ThreadIndex, value):
        out[where, 1] = value

    @bw.kernel(safe=True)
    def rows(out: "bw.DisjointSlice"):
        for i in out.indices(1):
            out[i][0] = max(i, 2) + float(i) ** 0.5
            put(out, i, np.float32(i // 2))

    out, i = np.zeros((9, 2)), np.arange(9)
    rows[1, 4](out)
    np.testing.assert_allclose(out, np.stack([np.maximum(i, 2) + i**0.5, i // 2], 1))


@pytest.mark.parametrize(
    ("owner", "grid", "block"), [("thread", (3, 2), (2, 2)), ("warp", 4, 96), ("block", (4, 3), 8)]
)
def test_tiles_cover_the_array_and_stop_at_its_edges(owner, grid, block):
    @bw.kernel(safe=True)
    def fill(out: bw.DisjointSlice):
        tile = out.tile((2, 3), owner)
        if owner == "thread" or (bw.warp.lane() if owner == "warp" else bw.thread_idx.x) == 0:
            for i, j in np.ndindex(tile.shape):
                tile[i, j] += 100 * (tile.corner[0] + i) + tile.corner[1] + j

    out = np.zeros((5, 10), np.int32)
    fill[grid, block](out)
    np.testing.assert_array_equal(out, 100 * np.arange(5)[:, None] + np.arange(10))


def test_the_textbook_kernels():
    x, y, out = random(3, 100)
    for add in (textbook.add, textbook.add_strided):
        out[:] = 0
        bw.kernel(add, safe=True).over(100)(x, y, out)
        np.testing.assert_array_equal(out, x + y)
    a, b, c, flipped, sums = random(20, 30), random(30, 40), random(20, 40), random(30, 20), random(2)
    bw.kernel(textbook.gemm, safe=True)[(3, 2), (TILE, TILE)](a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-5)
    bw.kernel(textbook.transpose, safe=True, block=(TILE, ROWS)).over((2 * TILE, 2 * ROWS))(a, flipped)
    np.testing.assert_array_equal(flipped, a.T)
    bw.kernel(textbook.reduction, safe=True)[2, THREADS](x, sums)
    np.testing.assert_allclose(sums, [x[:THREADS].sum(), x[THREADS:].sum()], rtol=1e-5)


def test_a_safe_vector_add_has_the_instructions_of_its_raw_twin():
    def raw(x, y, out):
        i = bw.global_id()
        if i < len(out):
            out[i] = x[i] + y[i]

    def instructions(kernel):
        return sorted(re.findall(r"^\t(?:@%p\d+ )?([a-z][\w.]+)", kernel.compile(*arrays, arch="sm_90").ptx, re.M))

    arrays, shapes = (random(8), random(8), random(8)), {"x": "n", "y": "n", "out": "n"}
    assert instructions(bw.kernel(textbook.add, safe=True, shapes=shapes)) == instructions(
        bw.kernel(raw, boundscheck=False)
    )


def test_a_safe_gemm_has_no_check_and_no_further_barrier():
    shapes = {"a": "m k", "b": "k n", "c": "m n"}
    kernel = bw.kernel(textbook.gemm, safe=True, block=(TILE, TILE), shapes=shapes)
    counts = opcodes(kernel.compile(random(8, 8), random(8, 8), random(8, 8)))
    assert "check" not in counts and counts["sync_threads"] == 2


def test_a_proof_for_flat_blocks_is_not_used_for_deep_ones():
    kernel, x = bw.kernel(textbook.reduction, safe=True), bw.to_device(random(100))
    for _ in range(3):
        kernel[2, THREADS](x, bw.zeros(2, np.float32))
    with pytest.raises(bw.SafetyError, match="race in shared memory"):
        kernel[1, (THREADS, 2)](x, bw.zeros(2, np.float32))


def test_the_error_shows_both_lines_and_a_way_out():
    @bw.kernel(safe=True)
    def reverse(out: bw.DisjointSlice):
        staged, t = bw.shared(64, np.int64), bw.thread_idx.x
        staged[t] = t
        out[bw.thread_index()] = staged[63 - t]

    with pytest.raises(bw.SafetyError, match=r"(?s)staged\[t\] = t.*staged\[63 - t\].*hint: put bw.sync_threads"):
        reverse.compile(np.zeros(64))


def constructs(out: bw.DisjointSlice, given):
    out[bw.ThreadIndex(0)] = 1


def takes(out: bw.DisjointSlice, given: bw.ThreadIndex):
    out[given] = 1


def adds(out: bw.DisjointSlice, given):
    out[bw.thread_index() + 1] = 1


def wraps(out: bw.DisjointSlice, given):
    bw.DisjointSlice(out)[bw.thread_index()] = 1


def cuts_a_tile(out: bw.DisjointSlice, given):
    bw.DisjointSlice.tile(out.tile(2), 2)[0] = 1


def adds_an_axis(out: bw.DisjointSlice, given):
    out[None, bw.thread_index()] = 1


@pytest.mark.parametrize("forgery", [constructs, takes, adds, wraps, cuts_a_tile, adds_an_axis])
def test_a_proof_cannot_be_forged_even_in_an_ordinary_kernel(forgery):
    with pytest.raises(bw.SafetyError):
        bw.kernel(forgery)[1, 4](np.zeros(8), 0)


@pytest.mark.parametrize("cls", [bw.ThreadIndex, bw.DisjointSlice])
def test_the_host_cannot_make_one(cls):
    with pytest.raises(bw.Error, match="cannot be constructed"):
        cls(0)


def test_unsafe_vouches_for_its_body_and_no_more():
    def scatter(order, out: bw.DisjointSlice, after: bw.Const):
        i = bw.thread_index()
        with bw.unsafe():
            out[order[i]] = i
            bw.warp.active_mask()
        if after:
            bw.warp.active_mask()

    order, out = RANDOM.permutation(32), np.zeros(32, np.int64)
    bw.kernel(scatter, safe=True)[1, 32](order, out, False)
    np.testing.assert_array_equal(out, np.argsort(order))
    with pytest.raises(bw.SafetyError, match="warp_active_mask is a raw operation"):
        bw.kernel(scatter, safe=True)[1, 32](order, out, True)


def test_only_a_with_statement_enters_unsafe():
    enter = bw.unsafe.__enter__

    class Endless(bw.unsafe):
        def __exit__(self, *exception): ...

    def by_hand(out):
        bw.unsafe().__enter__()
        out[0] = bw.thread_idx.x

    def by_alias(out):
        enter(None)
        out[0] = bw.thread_idx.x

    def by_subclass(out):
        with Endless():
            pass
        out[0] = bw.thread_idx.x

    for function in (by_hand, by_alias, by_subclass):
        with pytest.raises(bw.CompileError, match="cannot be called by hand|cannot replace __exit__"):
            bw.kernel(function, safe=True)[1, 32](np.zeros(1))


@pytest.mark.parametrize(
    "raw",
    [
        lambda: bw.inline_ptx("mov.u32 $0, %smid;", np.uint32),
        lambda: bw.mbarrier().init(1),
        lambda: bw.arrive(1, 32),
        lambda: bw.grid.sync(),
        lambda: bw.cluster.map(bw.shared(4, np.int32), 0)[0] + 1 > 0 and bw.cluster.sync(),
    ],
)
def test_raw_operations_need_unsafe(raw):
    def kernel(operation: bw.Const):
        operation()

    with pytest.raises(bw.SafetyError, match="unsafe"):
        bw.kernel(kernel, safe=True).compile(raw, arch="sm_90")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boundscheck": False}, "keeps its bounds checks"),
        ({"passes": [*bw.DEFAULT_PASSES, lambda module: None]}, "could undo the proof"),
        ({"dependent": True}, "cannot be dependent"),
    ],
)
def test_options_that_would_undo_the_guarantee(options, message):
    with pytest.raises(bw.SafetyError, match=message):
        bw.kernel(number, safe=True, **options)[1, 4](np.zeros(4))


def test_the_proof_needs_no_passes():
    out = np.zeros(4)
    bw.kernel(visit, safe=True, passes=())[1, 2](out)
    assert (out == 1).all()


def test_an_index_out_of_bounds_touches_nothing():
    whole = np.zeros(8)
    with pytest.raises(bw.KernelError, match="out of bounds"):
        bw.kernel(number, safe=True)[1, 8](whole[:4])
    assert not whole[4:].any()


def test_a_range_that_steps_past_64_bits_ends():
    @bw.kernel(safe=True)
    def leap(x, out: bw.DisjointSlice, start, step):
        for k in range(start & 3, 2**63 - 1, step & 2**63 - 1 | 1):
            out[bw.thread_index()] += x[k if k < 4 else 0]

    out = np.zeros(1)
    leap[1, 1](np.arange(1.0, 5.0), out, 1, 2**62)
    assert out[0] == 3


def test_shared_and_local_arrays_start_as_zeros():
    @bw.kernel(safe=True)
    def peek(out: bw.DisjointSlice):
        t, i = bw.thread_idx.x, bw.thread_index()
        arrays = bw.shared(99, np.uint8), bw.dynamic_shared(np.uint8), bw.local(99, np.uint8), bw.local(2000, np.uint8)
        for array in arrays:
            out[i] += array[-1 - t]
        bw.sync_threads()
        for array in arrays:
            array[98 - t] = 7

    out = np.zeros(5 * 64, np.int64)
    peek[5, 64, None, 99](out)
    assert not out.any()


def test_the_library_of_collectives_is_safe(sanitized):
    @bw.kernel(safe=True)
    def combine(out: bw.DisjointSlice):
        i = bw.thread_index()
        results = bw.block.sum(1), bw.block.scan(1), bw.block.exclusive_scan(1), bw.warp.sum(1), bw.warp.scan(1)
        for k, result in enumerate(results):
            out[i, k] = result

    out, t = np.zeros((40, 5), np.int64), np.arange(40)
    combine[1, 40](out)
    np.testing.assert_array_equal(out.T, [t * 0 + 40, t + 1, t, np.where(t < 32, 32, 8), t % 32 + 1])
