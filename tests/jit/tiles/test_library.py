"""NumPy's wider library on tiles, assignment with tiles, and tiles that meet arrays and numbers."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import tiles
from tests.jit.tiles.test_tiles import check, f32, integers


def test_functions_that_tiles_share_with_arrays():
    def function(m, v):
        turned = np.tril(m, 1), np.flip(m, 0), *np.split(m, [3], 1), np.roll(v, 3), np.pad(v, 2, "reflect"), np.diag(m)
        return *turned, np.outer(v, v), np.linalg.norm(m, axis=1), m.clip(max=v), np.float16(v), np.isin(m, (1, 2))

    check(function, integers((3, 7)), integers(7))


def test_reductions_take_numpys_options():
    x = integers((3, 20))
    x[1, 7] = np.nan
    check(lambda x: (np.nanvar(x, 1, ddof=1), x.max(0, initial=1, where=x < 3), np.fmin.accumulate(x, 1)), x)


def test_products_of_stacks_and_by_subscripts():
    stacks = integers((2, 3, 5)), integers((2, 5, 3))
    check(lambda a, b: (a @ b, np.einsum("ij,ki->kj", a[0], b[1]), np.einsum("bij,bji->b", a, b)), *stacks)


def test_sorts_are_stable_and_put_nan_last():
    x = integers((2, 37))
    x[1, [3, 30]] = np.nan
    check(lambda x: (np.sort(x), np.argsort(x.T, 0, kind="stable"), np.searchsorted(np.sort(x[0]), [0, 2])), x)


def test_elements_are_assigned():
    def function(m, v):
        x = alias = m.copy()
        x[1] = v
        x[::-2, 1::3] = x[:2, :2] * 2
        x[x < -2] = 9
        x[v.argmax() % 3, -1] = 7
        return alias, np.exp(m, out=x * 0, where=v > 0)

    check(function, integers((3, 7)), integers(7))


def test_rows_are_gathered_scattered_and_added():
    @bw.kernel(block=32)
    def kernel(table, rows, weight, gathered, scattered, totals):
        chosen = tiles.load(rows, len(rows))
        gathered[...] = block = table[chosen, 1:] * weight
        scattered[len(rows) - 1 - tiles.arange(len(rows))] = block
        np.add.at(totals, chosen, block)

    table, rows, weight = integers((6, 10)), np.array([4, 0, 4, -1, 2]), integers(9)
    outputs = np.zeros((5, 9), f32), np.zeros((5, 9), np.float16), np.zeros((6, 9), f32)
    kernel[1, 32](table, rows, weight, *outputs)
    np.add.at(totals := np.zeros((6, 9)), rows, block := table[rows, 1:] * weight)
    for got, wanted in zip(outputs, (block, block[::-1], totals), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(("count", "room", "block"), [(5, 3, 32), (100, 40, 64), (1500, 900, 128), (300, 1, 32)])
def test_the_last_assignment_to_an_element_stays(count, room, block, monkeypatch):
    def assign(rows, columns, values, line, table, points):
        line[rows] = values[:, 0]
        table[rows, 1:] = values
        points[rows[:, None], columns] = values

    @bw.kernel(block=block)
    def kernel(rows, columns, values, *outputs):
        assign(*[tiles.load(array, array.shape) for array in (rows, columns, values)], *outputs)

    monkeypatch.setenv("BYTEWARP_SANITIZE", "1" if count <= 100 else "0")
    random = np.random.default_rng(count)
    inputs = random.integers(-room, room, count), random.integers(-3, 3, (count, 2), np.int8), random.random((count, 2))
    got, wanted = ([np.zeros(room), np.zeros((room, 3)), np.zeros((room, 3))] for _ in range(2))
    kernel[1, block](*inputs, *got)
    assign(*inputs, *wanted)
    np.testing.assert_equal(got, wanted)


def test_each_warp_keeps_its_own_last_assignment():
    @tiles.owned_by("warp")
    def assign(rows, out):
        out[tiles.load(rows, 70)] = tiles.arange(70)

    @bw.kernel(block=96)
    def kernel(rows, out):
        assign(rows[bw.warp.index()], out[bw.warp.index()])

    rows = np.random.default_rng(0).integers(0, 30, (3, 70))
    kernel[1, 96](rows, out := np.full((3, 30), -1))
    np.put_along_axis(wanted := np.full((3, 30), -1), rows, np.arange(70), 1)
    np.testing.assert_array_equal(out, wanted)


def test_an_assignment_that_a_later_one_replaces_has_no_gradient():
    @bw.kernel(block=32)
    def kernel(x, rows, out):
        out[tiles.load(rows, 5)] = tiles.load(x, 5)

    arguments = np.ones(5), np.array([2, 0, 2, -1, 0]), np.zeros(3)
    found = bw.gradients(kernel[1, 32], *arguments, outputs={"out": np.array([1.0, 2, 3])})
    assert found["x"].tolist() == [0, 0, 0, 3, 1] and found["out"].tolist() == [0, 2, 0]


def test_a_bad_index_is_reported_when_it_overflows_into_a_later_element():
    @bw.kernel(block=32)
    def kernel(rows, columns, out):
        out[tiles.load(rows, 2), tiles.load(columns, 2)] = tiles.ones(2)

    with pytest.raises(bw.KernelError, match="index 4 is out of bounds"):
        kernel[1, 32](np.array([0, 1]), np.array([4, 0]), np.zeros((2, 4)))
        bw.synchronize()


@pytest.mark.parametrize(("length", "room"), [(7, 9), (9, 7)])
def test_an_array_must_broadcast_with_the_tile_that_it_meets(length, room):
    @bw.kernel(block=32)
    def kernel(x, out):
        out[:] = tiles.ones(9) * x

    with pytest.raises(bw.KernelError, match=r"cannot broadcast shape \([79],\) to \([79],\)"):
        kernel[1, 32](np.ones(length), out := np.zeros(room))
        bw.synchronize()
    assert not out.any()


def test_a_number_becomes_a_tile_in_a_loop():
    @bw.kernel(block=32)
    def kernel(x, out):
        total, peak = 0, -np.inf
        for row in x:
            total += (tile := tiles.load(row, 40))
            peak = np.maximum(peak, tile)
        out[0], out[1] = total, peak

    kernel[1, 32](x := integers((5, 40)), out := np.zeros((2, 40), f32))
    np.testing.assert_array_equal(out, [x.sum(0), x.max(0)])


def test_a_scan_solves_a_recurrence_and_for_each_visits_every_element_once():
    def compose(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    @bw.kernel(block=32)
    def kernel(factors, terms, out):
        _, states = tiles.scan(compose, tiles.load(factors, 45), tiles.load(terms, 45))
        tiles.for_each(lambda place, state: bw.atomic.add(out, place, state), tiles.arange(45), states)

    kernel[1, 32](factors := np.sign(integers(45)), terms := integers(45), out := np.zeros(45, f32))
    state = 0
    assert out.tolist() == [state := factor * state + term for factor, term in zip(factors, terms, strict=True)]


def test_a_small_slice_does_not_give_every_thread_the_whole_tile():
    check(lambda m: (m[::-1][2:3, 10:11] + m,), integers((5, 33), np.float64), block=256)
