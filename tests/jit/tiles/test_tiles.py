"""Tiles against NumPy: each operation, memory of any shape and alignment, products, and the errors."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import cpp, tiles
from bytewarp.cli.inspection.report import inspect
from tests.listings import opcodes

RANDOM = np.random.default_rng(0)
f32 = np.float32


def integers(shape, dtype=f32):
    return RANDOM.integers(-4, 5, shape).astype(dtype)


def check(function, *arrays, block=64, **options):
    """Compare a function of tiles with the same function of arrays. It returns a tuple of results."""
    expected = [np.asarray(result) for result in function(*arrays)]
    shapes, dtypes = [array.shape for array in arrays], [result.dtype for result in expected]
    wanted = [result.shape for result in expected]

    @bw.kernel(block=block, **options)
    def kernel(inputs, outputs):
        results = function(*[tiles.load(array, shape) for array, shape in zip(inputs, shapes, strict=True)])
        for n in bw.unroll(len(outputs)):
            bw.static_assert(results[n].dtype == dtypes[n] and results[n].shape == wanted[n], "NumPy differs")
            if wanted[n]:
                tiles.store(outputs[n], results[n])
            elif bw.thread_idx.x == block - 1:
                outputs[n][0] = results[n]

    outputs = tuple(np.full(result.shape or 1, 77, result.dtype) for result in expected)
    kernel[1, block](arrays, outputs)
    for number, (got, result) in enumerate(zip(outputs, expected, strict=True)):
        np.testing.assert_allclose(got.astype(float), result.astype(float), 1e-5, 1e-6, err_msg=f"result {number}")


def test_ufuncs_broadcast_and_follow_numpy_types():
    def function(x, n, row):
        total = alias = x * 2
        alias += n
        return total, n // (abs(n) + 1), x < row, np.where(n > 0, x, -np.inf), np.clip(x, -1, row), *divmod(n, 3), 1 - n

    check(function, integers((5, 12)), integers((5, 1), np.int8), integers(12, np.float16))


@pytest.mark.parametrize(("shape", "block"), [((3, 70), 96), ((37, 5), 64), ((2, 500), 512)])
def test_reductions(shape, block):
    def function(x, n):
        spread = x.var(0, ddof=1), np.mean(x, axis=1, keepdims=True)
        return x.sum(), x.max(0), n.argmax(1), np.argmin(x), n.sum((0, 1)), (n > 3).any(-1), n.cumsum(1), *spread

    check(function, integers(shape), integers(shape, np.int16), block=block)


def test_a_nan_wins_a_maximum():
    x = integers((2, 100))
    x[1, 70] = np.nan
    check(lambda x: (x.max(1), x.argmax(1), np.nanmax(x, 1)), x)


def test_rearranging():
    def function(x, index):
        picked = x[index], x[:, index, 1], x[index, :, index], x[-1, 2, 3], x[1, ::-2, None, 1:]
        joined = np.concatenate([x, x[:, :1] > 0], 1), np.stack((index, -index), -1)
        taken = np.take_along_axis(x[0], index[:, None], 1)
        first, second = x[:2].mT
        return (
            first - second,
            np.ones_like(x, np.int8),
            *picked,
            *joined,
            taken,
            x.T,
            x.reshape(-1, 8),
            x.transpose(1, 0, 2),
            x[0] + x[1].T[:1].T,
        )

    check(function, integers((4, 5, 6)), np.array([3, -1, 0, 0, 2]))


def test_moves_within_a_thread_or_a_warp_need_no_shared_memory():
    def function(x):
        pairs, (upper, lower) = x.reshape(8, 32, 2), x.reshape(2, 4, 64)
        return pairs[..., 0] * pairs[..., 1], x[:, 1::2], np.concatenate([lower, x, upper]), x.cumsum(1)

    def kernel(x, out):
        for result in function(tiles.load(x, (8, 64))):
            tiles.store(out, result)

    check(function, x := integers((8, 64)))
    assert ".shared" not in bw.kernel(kernel, block=64).compile(bw.to_device(x), x, arch="sm_90").ptx


def test_scans_across_warps():
    def function(x, column):
        return x.cumsum(), np.cumprod(np.where(x > 0, 1, -1), axis=0), column.cumsum(0), (x > 3).cumsum(1, bool)

    check(function, integers((7, 100)), integers((250, 1)), block=96)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float64])
def test_any_view_is_right(dtype):
    @bw.kernel(block=64)
    def copy(x, whole, out, top, left):
        tile = tiles.load(x[top:, left:], (6, 48), fill=9)
        tiles.store(whole, tile)
        tiles.store(out[top:, left:], tile)

    base = integers((16, 64), dtype)
    for x, top, left in [(base, 1, 16), (base, 12, 32), (base[:, :61], 0, 16), (base, 0, 3), (base.T[::-1], 20, 64)]:
        whole, out = np.zeros((6, 48), dtype), np.zeros(x.shape, dtype)
        copy[1, 64](x, whole, out, top, left)
        part = x[top : top + 6, left : left + 48]
        assert (whole == np.pad(part, [(0, 6 - len(part)), (0, 48 - part.shape[1])], constant_values=9)).all()
        assert (out[top : top + 6, left : left + 48] == part).all() and np.count_nonzero(out) == np.count_nonzero(part)


def test_aligned_rows_move_as_vectors_with_no_check():
    @bw.kernel(block=128)
    def double(x, start):
        tiles.store(x[start:], tiles.load(x[start:], 512) * 2)

    x = bw.zeros(4096, f32)
    aligned, odd = (double.compile(x, start, arch="sm_90") for start in (8, 3))
    assert "ld.global.v4" in aligned.ptx and "st.global.v4" in aligned.ptx and ".v4" not in odd.ptx
    assert "check" not in opcodes(aligned)


@pytest.mark.parametrize(("dtype", "size"), [(np.float16, 509), (np.int8, 512)])
def test_long_rows_move_as_vectors_wherever_they_start(dtype, size):
    @bw.kernel(block=32)
    def copy(x, whole, out, total, spans):
        for n, (start, stop) in enumerate(spans):
            tile = tiles.load(x[start:stop], size, fill=9)
            tiles.store(whole[n], tile)
            tiles.store(out[n, n : n + stop - start], tile)
            tiles.add(total[1:], tile)

    spans = np.array([(n, n + length) for n, length in enumerate([600, 0, 1, 5, 8, 16, 17, 300, 508, 509] * 2)])
    x, whole, out = integers(700, dtype), np.zeros((20, size + 2), f32), np.full((20, 704), 7, dtype)
    copy[1, 32](x, whole, out, total := np.zeros(size + 1, f32), spans)
    for n, (start, stop) in enumerate(spans):
        part = x[start:stop][:size]
        assert whole[n].tolist() == [*part, *[9] * (size - len(part)), 0, 0]
        assert out[n].tolist() == [*[7] * n, *part, *[7] * (704 - n - len(part))]
    assert (total[1:] == whole.sum(0)[:size]).all()
    ptx = copy.compile(x, whole, out, total, spans, arch="sm_90").ptx
    assert "st.global.v4" in ptx and "ld.global.nc.v4" in ptx and not re.search(r"ld\.global\.nc\.b(8|16)", ptx)


def test_each_element_is_added_once():
    @bw.kernel(block=128)
    def count(out):
        tiles.add(out, tiles.arange(7))

    count[3, 128](out := np.zeros(5, np.int32))
    assert out.tolist() == [0, 3, 6, 9, 12]


def test_sums_are_stored_and_added_16_bytes_at_a_time():
    @bw.kernel(block=64)
    def kernel(a, outputs, total):
        product = tiles.load(a, (32, 16)) @ tiles.load(a, (64, 16)).T
        for out in outputs:
            tiles.store(out, product)
        tiles.add(total, product.sum(0))

    a, total = integers((64, 16), np.float16), bw.zeros(64, f32)
    outputs = bw.zeros((32, 64), np.float16), bw.zeros((32, 64), f32), bw.zeros((30, 64), np.float16)[:, :61]
    kernel[1, 64](a, outputs, total)
    expected = a[:32].astype(f32) @ a.T
    assert all((it.to_host() == expected[: len(it), : it.shape[1]]).all() for it in outputs)
    assert (total.to_host() == expected.sum(0)).all()
    ptx = kernel.compile(a, outputs[:2], total, arch="sm_90").ptx
    assert set(re.findall(r"st\.global\.(v\d)?", ptx)) == {"v4"} and "red.relaxed.gpu.global.add.v2.f32" in ptx


def test_a_mapped_function_may_loop_read_and_raise():
    table = np.arange(10.0, 20.0)

    def steps(n):
        count = 0
        if n == 0:
            raise ValueError("zero never ends")
        while n != 1:
            n, count = 3 * n + 1 if n % 2 else n // 2, count + 1
        return count, table[count % 10]

    @bw.kernel(block=32)
    def kernel(x, counts, entries):
        count, entry = tiles.map(steps, tiles.load(x, 5))
        tiles.store(counts, count)
        tiles.store(entries, entry)

    counts, entries = np.zeros(5, int), np.zeros(5)
    kernel[1, 32](np.array([1, 2, 3, 6, 27]), counts, entries)
    assert counts.tolist() == [0, 1, 7, 8, 111] and (entries == table[counts % 10]).all()
    with pytest.raises(bw.KernelError, match="zero never ends"):
        kernel[1, 32](np.array([1, 2, 3, 6]), counts, entries)
        bw.synchronize()


def test_tiles_of_indices_gather_from_an_array():
    @bw.kernel(block=32, safe=True)
    def embed(table, rows, out: bw.DisjointSlice):
        tiles.store(out.tile(3, "block"), table[tiles.load(rows, 3)[:, None], tiles.arange(5)])

    table, rows, out = integers((9, 5)), np.array([8, -2, 0]), np.zeros((3, 5), f32)
    embed[1, 32](table, rows, out)
    assert (out == table[rows]).all()


def test_updates_in_place_that_no_view_outlives():
    def function(x):
        total, turned = x.copy(), (x + 1).T
        kept = total.T.copy()
        turned *= 2
        for _ in range(3):
            total += total.T
        return total, turned, kept

    check(function, integers((4, 4)))


def test_an_index_is_checked():
    @bw.kernel(block=32)
    def kernel(x, index):
        tiles.store(x, tiles.load(x, 4)[tiles.load(index, 4)])

    with pytest.raises(bw.KernelError, match="index 4 is out of bounds for axis 0 with size 4"):
        kernel[1, 32](np.zeros(4), np.arange(1, 5))
        bw.synchronize()


@pytest.mark.parametrize("shape", [(7, 11), (1, 1)])
def test_threads_work_on_their_own_values(shape):
    @bw.kernel(block=64)
    def kernel(x):
        tile = tiles.load(x, shape) + 1
        total = bw.block.sum(sum(tile.values))
        mine = [value + 100 * row + column for value, (row, column) in zip(tile.values, tile.positions(), strict=True)]
        tiles.store(x, tiles.from_values(mine, shape) + total)

    x, (rows, columns) = integers(shape), np.indices(shape)
    expected = x + 1 + 100 * rows + columns + (x + 1).sum()
    kernel[1, 64](x)
    assert (x == expected).all()


def test_tiles_pass_through_loops_and_branches():
    def function(x):
        previous, turns = None, np.int64(0)
        while x.max() < 50:
            x, previous = (x.T if previous is None else x + abs(previous)) + 1, x
            turns += 1
        return x, -x if turns % 2 else x, turns

    check(function, integers((9, 9)))


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k"),
    [(np.float16, 32, 16, 32), (bw.bfloat16, 19, 9, 21), (np.int8, 16, 32, 32), (bw.float8_e4m3fn, 5, 1, 40)]
    + [(np.float32, 13, 20, 7), (np.float64, 1, 9, 16), (np.int16, 8, 8, 3)],
)
def test_products(dtype, m, n, k):
    sums = np.dtype(dtype if np.dtype(dtype).itemsize >= 4 else np.int32 if np.dtype(dtype).kind == "i" else f32)

    @bw.kernel(block=64)
    def kernel(a, b, out):
        product = (tiles.load(a, (m, k)) + dtype(1)) @ (tiles.load(b, (k, n)) + dtype(1))
        bw.static_assert(product.dtype == sums)
        tiles.store(out, product)

    a, b, out = integers((m, k), dtype), integers((k, n), dtype), np.zeros((m, n))
    kernel[1, 64](a, b, out)
    assert (out == (a.astype(float) + 1) @ (b.astype(float) + 1)).all()


def test_products_of_vectors():
    check(lambda a, v: (a @ v, v @ a.T, v @ v), integers((5, 12)), integers(12))


@bw.kernel(block=64)
def streamed(a, b, out, stages: bw.Const):
    for top in range(0, len(a), 32):
        total = tiles.zeros((32, 32), out.dtype)
        rows, columns = tiles.stream(a[top:], (32, 32), 1, stages=stages), tiles.stream(b, (32, 32), 0, stages=stages)
        for left, right in zip(rows, columns, strict=False):
            total += left @ right
        tiles.store(out[top:], total)


@pytest.mark.parametrize(
    ("dtype", "order", "stages"), [("f2", "C", None), ("f2", "F", 4), ("i1", "C", 2), ("f4", "C", 2), ("f8", "F", 2)]
)
def test_streams_are_fetched_ahead(dtype, order, stages):
    a, b = (bw.to_device(integers((208, 208), dtype)) for _ in range(2))
    a, b = ((it.T if order == "F" else it)[:rows, :columns] for it, rows, columns in ((a, 45, 203), (b, 203, 29)))
    out = np.zeros((45, 29), {"i1": np.int32, "f8": float}.get(dtype, f32))
    streamed[1, 64](a, b, out, stages)
    assert (out == a.to_host().astype(float) @ b.to_host().astype(float)).all()
    ptx = streamed.compile(a, b, out, stages, arch="sm_80").ptx
    assert "cp.async.cg" in ptx and ("mma.sync" in ptx) == (dtype != "f4")


@pytest.mark.parametrize(("order", "block", "n", "k"), [("C", 128, 16, 64), ("F", 256, 32, 16)])
def test_warpgroups_multiply_whole_bands_of_rows(order, block, n, k):
    @bw.kernel(block=block)
    def kernel(a, b, out):
        total = tiles.zeros((128, n), f32)
        for left, right in zip(tiles.stream(a, (128, k), 1), tiles.stream(b, (k, n), 0), strict=False):
            total += left @ right + right[None].max(1)
        tiles.store(out, (total > 0).astype(a.dtype) @ tiles.load(b, (n, n)).T + total)

    a, b = (np.asarray(integers(shape, np.float16), order=order) for shape in ((120, 192), (192, n)))
    kernel[1, block](a, b, out := np.zeros((120, n), f32))
    total = a.astype(f32) @ b + b.reshape(-1, k, n).max(1).sum(0)
    assert (out == (total > 0).astype(f32) @ b[:n].T + total).all()
    ptx = kernel.compile(a, b, out, arch="sm_90").ptx
    assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx and "mma.sync" not in ptx


@pytest.mark.parametrize(("dtype", "order"), [(np.int8, "C"), (bw.float8_e4m3fn, "F")])
def test_warpgroups_multiply_bytes(dtype, order):
    @bw.kernel(block=128)
    def kernel(a, b, out):
        total = tiles.zeros((64, 16), out.dtype)
        for left, right in zip(tiles.stream(a, (64, 32), 1), tiles.stream(b, (32, 16), 0), strict=False):
            total += left @ right
        tiles.store(out, total + (tiles.load(a, (64, 32)) * dtype(2)) @ tiles.load(b, (32, 16)))

    a, b = integers((60, 80), dtype), np.asarray(integers((80, 16), dtype), order=order)
    kernel[1, 128](a, b, out := np.zeros((60, 16), np.int32 if dtype is np.int8 else f32))
    x, y = a.astype(f32), b.astype(f32)
    assert (out == x @ y + 2 * x[:, :32] @ y[:32]).all()
    assert "mma.sync" not in (ptx := kernel.compile(a, b, out, arch="sm_90").ptx) and "wgmma.mma_async" in ptx


def test_a_card_without_asynchronous_copies_multiplies_and_adds():
    a = bw.zeros((64, 64), np.float16)
    ptx = streamed.compile(a, a, bw.zeros((64, 64), f32), None, arch="sm_75").ptx
    assert "fma.rn.f32" in ptx and "mma.sync" not in ptx and "cp.async" not in ptx


@pytest.mark.cpu
def test_accesses_to_the_same_memory_do_not_race(monkeypatch):
    monkeypatch.setenv("BYTEWARP_SANITIZE", "1")

    @bw.kernel(block=64)
    def shift(x):
        for _ in range(2):
            tile = tiles.load(x, 100)
            tiles.store(x[1:], tile - tile[::-1].max())

    shift[1, 64](x := np.arange(101))
    assert x.tolist() == [0, 0, *range(-99, 0)]


@pytest.mark.cpu
def test_a_tile_changes_its_layout_outside_a_divergent_branch(monkeypatch):
    monkeypatch.setenv("BYTEWARP_SANITIZE", "1")

    @bw.kernel(block=64)
    def kernel(x, flag, turns):
        tile = tiles.load(x, (16, 16))
        if turns > 1:
            tile = tile.T
            if bw.thread_idx.x == 40:
                flag[0] += 1
        tiles.store(x, tile)

    x, flag = np.arange(256).reshape(16, 16), np.zeros(1)
    kernel[1, 64](result := x.copy(), flag, 3)
    assert (result == x.T).all() and flag[0] == 1


def test_a_safe_kernel_stores_to_its_own_part():
    @bw.kernel(block=64, safe=True)
    def centre(x, out: bw.DisjointSlice, total):
        rows = tiles.load(x[4 * bw.block_idx.x :], (4, 30))
        tiles.store(out.tile(4, "block"), rows - rows.max(1, keepdims=True))
        tiles.add(total, rows.sum(0))

    x, out, total = integers((10, 30)), np.zeros((10, 30), f32), np.zeros(30, f32)
    centre[3, 64](x, out, total)
    assert (out == x - x.max(1, keepdims=True)).all() and (total == x.sum(0)).all()


def test_a_safe_kernel_may_not_race():
    def everywhere(out):
        tiles.store(out, tiles.arange(64))

    def mixed(out: bw.DisjointSlice):
        mine = out.tile(64, "block")
        tiles.store(mine, tiles.arange(64))
        mine[bw.thread_idx.x] = 1

    for function, message in ((everywhere, "nothing shows that threads write different"), (mixed, "also accesses by")):
        with pytest.raises(bw.SafetyError, match=message):
            bw.kernel(function, block=64, safe=True)[2, 64](np.zeros(128))


def divergent(x):
    if bw.thread_idx.x < 32:
        tiles.store(x, tiles.arange(4))


def changing(x):
    tile = tiles.arange(4) if x[0] else tiles.arange(5)
    tiles.store(x, tile)


def stale_view(x):
    tile = tiles.arange(4)
    half = tile[:2]
    for _ in range(len(x)):
        tile += 1
    tiles.store(x, half)


def stale_base(x):
    tile = tiles.arange(4)
    column = tile[:, None]
    column += 1
    tiles.store(x, tile)


def huge_move(x):
    tiles.store(x, tiles.arange(40000)[::-1])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (divergent, "only some threads of the block"),
        (changing, r"shape \(4,\) on one path and a tile of int64 with shape \(5,\)"),
        (stale_view, "still in use"),
        (stale_base, "still in use"),
        (lambda x: tiles.store(x, x[tiles.arange(4) > 1]), "a tile of integers"),
        (huge_move, r"shape \(40000,\) takes 125\d registers in each of 64 threads, which have 255"),
        (lambda x: tiles.store(x[bw.thread_idx.x :], tiles.arange(4)), "may disagree on an operand"),
        (lambda x: tiles.store(x, tiles.arange(4) * bw.thread_idx.x), "may disagree on an operand"),
        (lambda x: tiles.store(x, tiles.arange(4) + tiles.arange(5)), r"cannot broadcast shapes \(4,\) and \(5,\)"),
        (lambda x: tiles.store(x, tiles.arange(8) + bw.local(8, f32)), "may be one thread's own"),
        (lambda x: tiles.store(x, tiles.load(x, int(x[0]))), "must be known at compile time"),
        (lambda x: tiles.store(x, tiles.load(x, (2, 2))), "does not have the axes"),
        (lambda x: tiles.store(x, tiles.arange(4) @ tiles.arange(5)), "cannot multiply tiles"),
        (lambda x: tiles.store(x, np.unique(tiles.arange(4))), "np.unique.. does not take tiles"),
        (lambda x: tiles.store(x, tiles.arange(4).sum(tiles.arange(1))), "axis must be known .* but a tile"),
        (lambda x: tiles.store(x, tiles.arange(2, 4)), "takes a length and a dtype"),
        (lambda x: np.add(x, tiles.arange(8), out=x), "cannot update a 1-D float64 array in place"),
        (lambda x: bw.atomic.add(x, tiles.arange(4), 1), "np.add.at"),
        (lambda x: tiles.store(x, tiles.arange(4)[4:]), "is empty"),
        (lambda x: tiles.store(x, tiles.map(lambda i: bw.atomic.add(x, i, 1), tiles.arange(4))), "cannot write"),
    ],
)
def test_a_misuse_is_refused_at_its_line(function, message):
    with pytest.raises(bw.CompileError, match=message) as caught:
        bw.kernel(function, block=64)[1, 64](np.zeros(8))
    assert "test_tiles.py" in str(caught.value)


def test_fastmath_makes_exp_one_instruction():
    def exponentiate(x):
        tiles.store(x, np.exp(tiles.load(x, 32)))

    x = np.linspace(-20, 20, 32, dtype=f32)
    exact, fast = (bw.kernel(exponentiate, block=32, fastmath=it) for it in (False, True))
    assert "fma" in exact.compile(x, arch="sm_90").ptx and "fma" not in fast.compile(x, arch="sm_90").ptx
    fast[1, 32](result := x.copy())
    np.testing.assert_allclose(result, np.exp(x), 4e-6)


def test_a_second_process_finds_the_kernel_on_disk(tmp_path):
    (tmp_path / "program.py").write_text(
        "import sys, numpy as np, bytewarp as bw\n"
        "from bytewarp import tiles\n"
        "bw.kernel(lambda x: tiles.store(x, np.cumsum(2 * tiles.load(x, x.ndim + 3)).T), block=32)[1, 32](np.ones(4))\n"
        "print('bytewarp.lowering.pipeline' in sys.modules)"
    )
    command, environment = (
        [sys.executable, tmp_path / "program.py"],
        os.environ | {"BYTEWARP_CACHE_DIR": str(tmp_path / "c")},
    )
    runs = [subprocess.run(command, env=environment, capture_output=True, text=True, check=True) for _ in range(2)]
    assert [run.stdout.strip() for run in runs] == ["True", "False"]


def test_inspect_lists_the_moves_through_shared_memory():
    def symmetrise(x):
        tile = tiles.load(x, (16, 16))
        tiles.store(x, tile + tile.T)

    report = inspect(bw.kernel(symmetrise, block=64), [np.zeros((16, 16), f32)], {}, "cpu")
    line = symmetrise.__code__.co_firstlineno + 2
    assert report.tile_moves == [{"file": __file__, "line": line, "tile": "float32 (16, 16)"}]


def test_autotune_searches_tile_sizes():
    @bw.autotune({"size": [24, 80]})
    @bw.kernel(block=32)
    def total(x, out, size: bw.Const):
        out[bw.thread_idx.x] = sum(tile.sum() for tile in tiles.stream(x, size))

    total[1, 32](np.arange(100), out := np.zeros(32, int))
    assert (out == 4950).all()


def test_the_block_must_be_stated():
    with pytest.raises(bw.CompileError, match="must state its block"):
        bw.kernel(divergent)[1, 64](np.zeros(8))


def test_buffers_give_way_to_a_large_move():
    @bw.kernel(block=256)
    def kernel(a, out):
        total, kept = tiles.zeros((128, 128), f32), tiles.load(a, (128, 128))
        for right in tiles.stream(a, (128, 128)):
            total += kept @ right
        tiles.store(out, np.broadcast_to(total, (2, 128, 128))[:, ::-1].sum(0))

    ptx = kernel.compile(bw.zeros((256, 128), np.float16), bw.zeros((128, 128), f32), arch="sm_90").ptx
    assert "cp.async.bulk.tensor" in ptx


def test_an_exported_kernel_asks_nothing_of_the_launcher():
    a = bw.zeros((64, 64), np.float16)
    exported = cpp.export_kernel(streamed, a, a, bw.zeros((64, 64), f32), None, arch="sm_90", format="ptx")
    assert b"mma.sync" in exported.code


def test_stages_must_fit_shared_memory():
    a = bw.zeros((64, 64), np.float16)
    with pytest.raises(bw.CompileError, match=r"30 stages of float16 \(32, 32\) take 76800 bytes of shared memory"):
        streamed.compile(a, a, bw.zeros((64, 64), f32), 30, arch="sm_86")
