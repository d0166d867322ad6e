"""Arrays as values: their results, dtypes and aliasing, against NumPy."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import fails, launch, refused, same

SHORT, MEDIUM, LONG = 3, 40, 700


def rows(length, dtype=np.float64, count=3):
    return np.random.default_rng(length).integers(1, 30, (count, length)).astype(dtype)


def expressions(x, out):
    a, b = x[0], x[1]
    c = a - b * 2
    out[0] = np.where(c > 0, c * c, -a) + np.clip(b, 5, 9)
    out[1] = c[::-1].astype(np.int8) // 3 + np.arange(len(a))
    np.maximum(a, c, out=out[2])


def updates_in_place(x, out):
    c = x[0] - 1
    c /= 4
    x[0] = c * c + x[0]
    x[1, 1:] = x[1, :-1] * 2
    x[2][x[2] > 9] = 0
    out[:] = x[:, :1] * x[0]


def takes_either_branch(x, out):
    for i in range(3):
        row = x[i]
        if row[0] > 15:
            row = row * 2
        out[i] = row + 1


@pytest.mark.parametrize("length", [SHORT, LONG])
@pytest.mark.parametrize("function", [expressions, updates_in_place, takes_either_branch])
def test_an_expression_works_at_any_length(function, length):
    same(function, rows(length), np.zeros((3, length)))


def clear(row):
    row[:] = 0


def misses_later_stores(x, out):
    c, old = x[0] + 1, x[1].copy()
    clear(x[0])
    for j in range(x.shape[1]):
        x[1, j] = old[-1 - j]
    out[0], out[1] = c, old


def shares_its_elements(x, out):
    c = x[0] * 2
    tail, other = c[1:], c
    tail += 1
    other[0] = -1
    before = c + 0
    c *= 3
    out[0], out[1], out[2, 1:] = other, before, tail


def is_carried_by_a_loop(x, out):
    p, total = x[0], np.zeros(x.shape[1])
    for step in range(int(x[2, 0]) % 3 + 2):
        p[0] += step
        p = p * 0.5 + x[1]
        total += p
    out[0], out[1] = p, total


def gathers_and_scatters(x, out):
    order = x[2].astype(int) % len(x[2])
    out[0] = x[0][order] + x[1, order[::-1]]
    x[0, order] += 1
    out[1][x[1] > 9] = x[0][x[1] > 9]


@pytest.mark.parametrize("length", [SHORT, MEDIUM])
@pytest.mark.parametrize(
    "function", [misses_later_stores, shares_its_elements, is_carried_by_a_loop, gathers_and_scatters]
)
def test_a_value_is_kept_where_it_must_be(function, length):
    same(function, rows(length), np.zeros((3, length)))


def test_a_value_that_is_too_long_to_keep_is_an_error():
    fails(misses_later_stores, rows(LONG), np.zeros((3, LONG)), match=r"shape \(700,\) must be kept")


def test_a_number_becomes_an_array_in_a_loop():
    def accumulate(x, out, count):
        total, product = 0.0, 1
        for row in x[:count]:
            total += row
        for row in x[count:]:
            product = product * row
        out[0], out[1], out[2] = total / 2, np.sqrt(product), sum(x)

    same(accumulate, rows(3), np.zeros((3, 3)), 3)


def test_a_run_time_index_picks_an_array_itself():
    def pick(x):
        a, b = x[0] * 2, x[1] * 3
        (a, b, x[2])[int(x[0, 0]) % 2][0] = 7
        x[0], x[1] = a, b

    same(pick, rows(3))


def test_writing_an_array_that_may_have_another_name_in_use_is_refused():
    def scale(x):
        a = x[0] * 2
        b = limited(a)
        b += 1
        x[0], x[1] = a, b

    refused(scale, rows(3), match="changed through another name")


def test_new_arrays():
    def make(x, out):
        v = np.array([x[0, 0], 2, 3])
        out[0] = np.eye(3)[1] + np.ones_like(v) + np.full(3, 7, np.int8) + np.linspace(0, 1, 3)
        out[1] = np.concatenate((v[1:], [4]))[[2, 0, 1]] + np.arange(1, 2.5, 0.5)
        out[2] = (np.stack([v, x[1]], axis=1) * [1, 2]).T.ravel()[3:] + x[1:, 1:].ravel()[:3]

    same(make, rows(3), np.zeros((3, 3)))


@pytest.mark.parametrize("size", [3, 12])
def test_overlapping_assignment(size):
    def transpose(m):
        m[:] = m.T
        m += m[::-1] * 2
        corner = m[:2, :2] * 1
        corner[None][...] = [corner[1], corner[0]]
        m[:2, :2] = corner

    same(transpose, rows(size, count=size))


def test_shapes_that_do_not_broadcast():
    def add(a, b, out):
        out[:] = a + b

    refused(add, np.ones(3), np.ones(4), np.ones(3), match=r"shapes \(3,\) and \(4,\)")
    out = np.zeros(300)
    fails(add, np.ones(300), np.ones(400), out, match=r"shapes \(300,\) and \(400,\)")
    assert not out.any()


@dataclass
class Particle:
    position: np.ndarray
    velocity: np.ndarray

    def advance(self):
        self.velocity = limited(self.velocity)
        self.velocity += 1
        self.position = self.position + self.velocity


def limited(v):
    return v / 2 if v[0] > 8 else v


def test_values_pass_through_helpers_and_structs():
    def simulate(x):
        particle = Particle(x[0], x[1] * 1)
        for _ in range(int(x[2, 0])):
            particle.advance()
        x[2] = Particle(*np.array([particle.position, x[1]])).position + [row[0] for row in x]

    same(simulate, rows(3))


def test_a_field_cannot_carry_a_long_array_round_a_loop():
    def simulate(x):
        particle = Particle(x[0], x[1])
        for _ in range(int(x[2, 0])):
            particle.position = particle.position[::-1] + 1
        x[2] = particle.position

    same(simulate, rows(20))
    refused(simulate, rows(100), match="from one iteration to the next")


def test_a_slice_of_merged_arrays_merges_again():
    def choose(x, out):
        g = x * 2 if x[0, 0] > 3 else x
        out[0] = g[:, -1] if x[0, 1] > 3 else x[1]

    same(choose, rows(3), np.zeros((3, 3)))


def test_the_last_iteration_s_long_array_outlives_the_loop():
    def sort_last(x):
        last = x[0]
        for row in x:
            last = np.sort(row)
        x[0] = last

    same(sort_last, rows(100))


def test_a_cell_may_hold_a_local_array_of_each_iteration():
    def copy_firsts(x):
        for row in x:
            scratch = bw.local(2, x.dtype)
            scratch[1] = row[0]
            row[1] = (lambda: scratch[1])()  # noqa: B023

    launch(copy_firsts, x := rows(3))
    np.testing.assert_array_equal(x[:, 1], x[:, 0])


def test_a_field_cannot_carry_a_local_array_round_a_loop():
    def reverse(x):
        particle = Particle(bw.local(2, x.dtype), None)
        for row in x:
            new = bw.local(2, x.dtype)
            new[0], new[1] = row[0], 0
            new[1] = particle.position[0]
            particle.position = new
        x[0, :2] = particle.position

    def stop_early(x):
        held = [bw.local(1, x.dtype)]
        for row in x:
            new = bw.local(1, x.dtype)
            new[0] = row[0]
            if row[1] > 9:
                break
            held[0] = new
        x[0, 0] = held[0][0]

    for function in (reverse, stop_early):
        refused(function, rows(3), match="from one iteration to the next")


def changed(row):
    result = row * 2
    result[0] = -row[0]
    return result


def differences_in_a_generator(x, out):
    def differences():
        previous = changed(x[0])
        for row in x[1:]:
            current = changed(row)
            yield current - previous
            previous = current

    for i, difference in enumerate(differences()):
        out[i] = difference


def differences_of_a_generator(x, out):
    for i, (previous, current) in enumerate(itertools.pairwise(changed(row) for row in x)):
        out[i] = current - previous


@pytest.mark.parametrize("function", [differences_in_a_generator, differences_of_a_generator])
def test_a_generator_carries_a_kept_array_only_in_registers(function):
    same(function, rows(17, count=9), np.zeros((9, 17)))
    refused(function, rows(100, count=9), np.zeros((9, 100)), match="from one iteration to the next")


def test_a_field_may_get_a_new_local_array_in_each_iteration():
    def renew(particle, value):
        particle.position = bw.local(1, np.float64)
        particle.position[0] = value

    def firsts(particle, x):
        for row in x:
            renew(particle, row[0])
            yield particle.position

    def copy_firsts(x):
        for i, first in enumerate(firsts(Particle(None, None), x)):
            x[i, 1] = first[0]

    launch(copy_firsts, x := rows(3))
    np.testing.assert_array_equal(x[:, 1], x[:, 0])


def test_an_array_that_cannot_be_kept_names_the_way_out():
    fails(lambda x: print(x[x > 0].sum()), rows(LONG)[0], match=r"x.sum\(where=mask\)")
    fails(lambda x: print(np.cumsum(x)[-1]), rows(LONG)[0], match="straight to a view of float64")
    fails(lambda x: print(np.argsort(x)[0]), rows(LONG)[0], match="straight to a view of int64")


def test_argsort_goes_straight_into_a_view_unless_that_holds_its_keys():
    def apart(x, out):
        out[0], out[1:] = np.argsort(-x[0]), x[1:].argsort(axis=0)

    def in_place(x):
        x[0] = np.argsort(x[0])

    x, out = rows(LONG, np.int64), np.zeros((3, LONG), np.int64)
    launch(apart, x, out)
    np.testing.assert_array_equal(out, [np.argsort(-x[0], stable=True), *x[1:].argsort(axis=0, stable=True)])
    same(in_place, np.random.default_rng(0).permutation(100)[None])


def test_a_record_is_copied():
    def swap(records):
        first = records[0].copy()
        records[0] = records[1]
        records[1] = first

    same(swap, np.array([(1, (2, 3)), (4, (5, 6))], [("a", "i4"), ("b", "f8", 2)]))


class Metres(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, value):
        self.value = value

    def __array_ufunc__(self, ufunc, method, *inputs):
        return Metres(ufunc(*[it.value if isinstance(it, Metres) else it for it in inputs]))

    def __array_function__(self, function, types, arguments, keywords):
        return Metres(function([it.value for it in arguments[0]], **keywords))


def test_a_class_takes_part_in_numpy():
    def measure(x):
        x[:2] = np.stack([x[0] * Metres(x[1]), np.sqrt(-Metres(-x[2]))], axis=0).value

    same(measure, rows(3))


def test_collectives_and_atomics_take_rows():
    @bw.kernel
    def total(x, out):
        row = x[bw.global_id()] * 2
        out[1 + bw.global_id()] = bw.block.sum(row) + bw.warp.shuffle(row, 3)
        bw.atomic.add(out, 0, row)

    x, out = rows(3, count=64), np.zeros((65, 3))
    total[1, 64](x, out)
    np.testing.assert_array_equal(out[0], 2 * x.sum(axis=0))
    np.testing.assert_array_equal(out[1:], 2 * x.sum(axis=0) + 2 * x[[3, 35]].repeat(32, axis=0))


@pytest.mark.parametrize("length", [SHORT, 9])
def test_a_reduction_or_a_scan_takes_the_elements_of_a_view(length):
    @bw.kernel
    def exchange(x, out):
        i = bw.global_id()
        total, running = bw.warp.sum(x[i]), bw.warp.scan(x[i, :2])
        x[i] = 0
        bw.sync_threads()
        x[i], out[i] = total, running

    before, out = rows(length, count=32), np.zeros((32, 2))
    exchange[1, 32](x := before.copy(), out)
    np.testing.assert_array_equal(x, [before.sum(axis=0)] * 32)
    np.testing.assert_array_equal(out, before[:, :2].cumsum(axis=0))


def test_print_shows_an_array(capfd):
    launch(lambda x: print(x / 4, x[0] > 9), x := rows(3))
    assert capfd.readouterr().out == f"{x / 4} {x[0] > 9}\n"


def centre(x, out):
    i = bw.global_id()
    if i < len(x):
        c = x[i] - x[i, 0]
        out[i] = c / (c[1] * c[1] + 1)


def test_long_rows_share_one_variant_and_no_row_needs_memory():
    kernel = bw.kernel(centre)
    for length in (4096, 4100, 5000, 8192):
        x, out = rows(length), np.zeros((3, length))
        kernel[1, 4](x, out)
        c = x - x[:, :1]
        np.testing.assert_array_equal(out, c / (c[:, 1:2] ** 2 + 1))
    assert kernel.cache_info().compiles + kernel.cache_info().disk_hits == 1
    for x in (rows(SHORT), rows(LONG)):
        assert ".local" not in kernel.compile(x, x.copy(), arch="sm_90").ptx


def test_a_value_does_not_see_what_other_threads_write_after_a_barrier():
    @bw.kernel
    def rotate(out):
        t, cells = bw.thread_idx.x, bw.shared(32, np.int64)
        cells[t] = t
        bw.sync_threads()
        before = cells + 1
        bw.sync_threads()
        cells[t] = 0
        bw.sync_threads()
        out[t] = before[31 - t]

    rotate[1, 32](out := np.zeros(32, np.int64))
    np.testing.assert_array_equal(out, np.arange(32, 0, -1))


@pytest.mark.parametrize("length", [SHORT, LONG])
def test_a_safe_kernel_computes_with_its_own_rows(length):
    @bw.kernel(safe=True)
    def blend(x, out: bw.DisjointSlice):
        for i in out.indices(1):
            gap = x[i] - x[0]
            out[i] = out[i] * 2 + gap
            out[i] += gap * gap

    x, out = rows(length), rows(length)
    blend[1, 2](x, out)
    np.testing.assert_array_equal(out, 2 * x + (x - x[0]) + (x - x[0]) ** 2)


def races(out):
    cells = bw.shared((32, 20), np.float64)
    cells[bw.thread_idx.x] = cells[31 - bw.thread_idx.x] * 2


def test_a_race_within_an_expression_is_found():
    with pytest.raises(bw.SafetyError, match="may race in shared memory"):
        bw.kernel(safe=True)(races)[1, 32](np.zeros(1))


@pytest.mark.cpu
def test_the_sanitizer_follows_array_values(monkeypatch):
    monkeypatch.setenv("BYTEWARP_SANITIZE", "1")
    launch(misses_later_stores, rows(MEDIUM), np.zeros((3, MEDIUM)))
    with pytest.raises(bw.KernelError, match="race"):
        bw.kernel(races)[1, 32](np.zeros(1))
        bw.synchronize()


def test_clip_ignores_python_bounds_beyond_the_dtype():
    def function(x, bound, out):
        out[0] = np.clip(x, -5, 300)
        out[1] = x.clip(-bound, bound)
        out[2] = np.clip(x[0], 10, bound)

    same(function, np.array([250, 3, 17], np.uint8), 1000, np.zeros((3, 3)))


def test_a_python_number_in_an_outer_operation_has_numpys_dtype():
    def function(x, number, out):
        out[0] = np.multiply.outer(x, number) / 3
        out[1] = np.add.outer(0.1, x)
        out[2] = np.add.outer(x[0], number) + np.add.outer((1, 2, 3), x)[1]

    same(function, rows(3, np.float32)[0], 0.1, np.zeros((3, 3)))


def test_the_parts_of_an_array_can_be_assigned():
    def assign(z, x):
        z.imag *= 2
        z.real = x[0]
        own = z + 1
        own.imag = 3
        z[:] = own
        x.real = 7

    same(assign, rows(SHORT, complex)[0] * (1 + 2j), rows(SHORT))


def test_the_conjugate_of_a_real_array_is_that_array():
    def assign(z, x):
        z.conj()[0] = x.conj()[0] = np.conj(x)[1] = 0

    same(assign, rows(SHORT, complex), rows(SHORT))
