"""Derived kernels against finite differences, and what is refused."""

import cmath
import dataclasses
import math
import subprocess
import sys

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import extend, tiles
from bytewarp.lowering.passes.coarsening import coarsen_threads, force_coarsening
from tests.gradients.differences import check, normal


def product_in_a_loop(x, y, a):
    i, total = bw.global_id(), 1.0
    for j in range(i, len(x)):
        total *= x[j] * a
    y[i] = total


def accumulator_used_after_its_loop(x, y, a):
    i, total = bw.global_id(), 0.0
    for j in range(i + 1):
        total += x[j] * a
    y[i] = math.sin(total) * total


def continue_break_and_return(x, y, a):
    i, total = bw.global_id(), a
    for j in range(len(x) - 1, -1, -1):
        if j == i or x[j] < -1 and i > 2:
            continue
        if x[j] > 1 and i % 2:
            break
        k = 0
        while k < j % 3:
            total, k = math.tanh(total * x[j]) + a, k + 1
            if total > 1.5 and i == 4:
                y[i] = total * total
                return
    else:
        total *= total
    y[i] = total


def element_multiplied_in_place(x, y, a):
    i = bw.global_id()
    y[i] *= x[i]
    y[i] *= y[i] * a


def overwritten_after_it_was_read(x, y, a):
    i = bw.global_id()
    y[i] = x[i] * x[i]
    x[i] = a
    y[i] += x[i] * y[i]


def atomic_adds(x, y, a):
    i = bw.global_id()
    bw.atomic.add(y, i % 3, x[i] * x[-i])
    bw.atomic.sub(y, 0, x[i] * a)


def one_value_stored_by_all(x, y, a):
    y[0] = x[1] * a


def local_arrays(x, y, a):
    i = bw.global_id()
    for turn in range(i % 3 + 1):
        cells = bw.local(4, np.float64)
        for j in range(len(x)):
            cells[j % 4] = cells[(j + turn) % 4] * a + x[j]
        y[i] *= cells[i % 4]


def swapped_arrays(x, y, a):
    i, source, target = bw.global_id(), x, y
    for _ in range(i):
        target[i] = math.sin(source[i]) * a + target[i]
        source, target = target, source


@dataclasses.dataclass
class Pair:
    low: float
    high: float


def powers(base, count):
    value = base
    for _ in range(count):
        yield Pair(min(value, base), max(value, base))
        value *= base


def helpers_structs_and_generators(x, y, a):
    i = bw.global_id()
    y[i] = sum(map(lambda pair: pair.low * a + pair.high**2, powers(x[i], i)))  # noqa: C417


def real_math(x, y, a):
    i = bw.global_id()
    u, v = math.tanh(x[i]) * 0.9, abs(x[i]) + 1.1
    total = math.asin(u) + 2 * math.acos(u) + math.atan(v) + math.atanh(u) + math.acosh(v) + math.asinh(u) + math.tan(u)
    total += math.exp(u) + math.exp2(u) + math.expm1(u) + math.log(v) + math.log2(v) + math.log10(v) + math.log1p(v)
    total += math.sinh(u) + math.cosh(u) + math.cos(u) + math.erf(u) + 3 * math.erfc(u) + math.cbrt(v) + math.sqrt(v)
    total += math.atan2(u, a) + v**u + math.hypot(u, a, v) + v % a + v // a + math.copysign(u, -a) + math.ldexp(u, i)
    total += math.gamma(v) + math.lgamma(u - 2)
    y[i] = total / v + math.floor(v) + np.maximum(u, -0.1) + np.logaddexp(u, a)


def small_linear_algebra(x, y, a):
    i = bw.global_id()
    v = np.array([x[i], x[i - 1], a])
    matrix = np.outer(v, v[::-1]) + 5 * np.eye(3)
    y[i] = np.linalg.solve(matrix, np.cross(v, matrix @ v)).sum() + np.linalg.norm(v) * np.linalg.det(matrix)


@pytest.mark.parametrize(
    "function",
    [
        product_in_a_loop,
        accumulator_used_after_its_loop,
        continue_break_and_return,
        element_multiplied_in_place,
        overwritten_after_it_was_read,
        atomic_adds,
        one_value_stored_by_all,
        local_arrays,
        swapped_arrays,
        helpers_structs_and_generators,
        real_math,
        small_linear_algebra,
    ],
)
def test_one_thread_for_each_element(function):
    outputs = "x y" if function in (overwritten_after_it_was_read, swapped_arrays) else "y"
    check(bw.kernel(function)[2, 4], outputs, x=normal(8, seed=5), y=normal(8, seed=1), a=0.7)


def test_complex_math():
    @bw.kernel
    def waves(z, w, c):
        i = bw.global_id()
        w[i] = cmath.exp(z[i]) * w[i].conjugate() / (c + abs(z[i])) + cmath.sqrt(z[i]) * cmath.log(z[i]) + z[i] ** 2

    z = normal(4, dtype=complex)
    z[0] = 1.5  # On the real axis, the formulas take sizes and restore signs.
    check(waves[1, 4], "w", z=z, w=normal(4, seed=1, dtype=complex), c=0.5 - 1j)


def test_a_tape_grows_to_what_the_loop_needs():
    @bw.kernel
    def pendulum(angle, steps):
        i, speed = bw.global_id(), 0.0
        for _ in range(steps + i):
            speed -= 0.01 * math.sin(angle[i])
            angle[i] += 0.01 * speed

    for steps in (3, 700, 5):
        check(pendulum[2, 3], "angle", angle=normal(6), steps=steps)


def shared_tiles(x, y):
    t, tile, total = bw.thread_idx.x, bw.shared(64, np.float64), 0.0
    if bw.global_id() >= len(x):
        return
    for turn in range(2):
        tile[t] = x[bw.global_id()] * (total + 1)
        bw.sync_threads()
        total += math.sin(tile[(t + turn + 1) % 8] * tile[0])
        bw.sync_threads()
    y[bw.global_id()] = total


def shuffles(x, y):
    i = bw.global_id()
    v = x[i] * x[i]
    y[i] = bw.warp.shuffle_up(v, 3) * bw.warp.shuffle_xor(v, 5) + bw.warp.shuffle(v, i * i % 7)
    y[i] += bw.warp.shuffle_down(v, 1, width=4) * bw.warp.Group(4).scan(v)


def reductions_and_scans(x, y):
    if (i := bw.global_id()) < len(x):
        y[i] = x[i] / math.sqrt(bw.block.sum(x[i] * x[i])) + bw.block.scan(x[i]) * bw.warp.reduce(x[i], max)


@pytest.mark.parametrize(("function", "count"), [(shared_tiles, 100), (shuffles, 128), (reductions_and_scans, 100)])
def test_threads_that_cooperate(function, count):
    check(bw.kernel(function)[2, 64], "y", x=normal(count), y=np.zeros(count))


def square(x, y):
    if (i := bw.global_id()) < len(x):
        y[i] = x[i] * x[i]


def test_views_and_one_array_under_two_names():
    launch, table = bw.kernel(square).over(4), normal(4, 2)
    found = bw.gradients(launch, table[::-1, 0], table[:, 1], outputs={"y": 1.0})
    np.testing.assert_array_equal(found["x"], 2 * table[::-1, 0])
    assert not found["y"].any()
    x = bw.to_device(table[:, 0])
    np.testing.assert_array_equal(bw.gradients(launch, x, x, outputs={"y": 1.0})["x"].to_host(), 2 * table[:, 0])
    with pytest.raises(bw.LaunchError, match="overlap in part"):
        bw.gradients(launch, x[1:], x[:-1], outputs={"y": 1.0})
    with pytest.raises(bw.LaunchError, match=r"no float output 'x'; its outputs are \['y'\]"):
        bw.gradients(launch, table[:, 0], np.ones(4), outputs={"x": 1.0})
    for seed in (np.ones(3), np.ones(4, complex), 1j, None, "1", [1, 2, 3, 4]):
        with pytest.raises(bw.LaunchError, match="the gradient of 'y' must be"):
            bw.gradients(launch, table[:, 0], np.ones(4), outputs={"y": seed})
    assert bw.gradients(launch, table[:, 0], np.ones(4), outputs={"y": 1}, inputs=iter(["x"])).keys() == {"x"}


def test_a_backward_kernel_whose_threads_are_coarsened():
    passes = [force_coarsening if it is coarsen_threads else it for it in bw.DEFAULT_PASSES]
    check(bw.kernel(square, passes=passes).over(1003), "y", x=normal(1003), y=normal(1003, seed=1))


def test_an_outputs_gradient_is_left_as_it_was():
    def stored_by_all(x, y):
        y[1] = x[0]

    x, seed = bw.to_device(normal(8)), bw.to_device(np.ones(8))
    for function, expected in ((square, 2 * normal(8)), (stored_by_all, np.eye(8)[0])):
        found = bw.gradients(bw.kernel(function)[1, 8], x, bw.empty(8), outputs={"y": seed}, inputs=["x"])
        np.testing.assert_array_equal(found["x"].to_host(), expected)
        assert seed.to_host().tolist() == [1] * 8


def test_gradients_of_16_bit_arrays_are_summed_in_float32():
    @bw.kernel
    def spread(x, y):
        y[bw.global_id()] = x[1] * 3

    x, y = np.ones(2, np.float16), np.ones(4096, np.float16)
    found = bw.gradients(spread[16, 256], x, y, outputs={"y": y}, inputs=["x"])["x"]
    assert found.dtype == np.float32 and found.tolist() == [0, 3 * 4096]


def test_an_infinity_that_the_path_never_used_does_no_harm():
    @bw.kernel
    def inverse(x, y):
        i = bw.global_id()
        value = x[1] / math.sqrt(x[i])
        if x[i] > 0:
            y[i] = value

    assert bw.gradients(inverse[1, 2], np.array([0.0, 4]), np.zeros(2), outputs={"y": 1})["x"].tolist() == [0, 0.25]


@extend.intrinsic(nvptx="add.f64 $0, $1, $1;", cpu=extend.Expansion(lambda x: x + x))
def twice(context, x):
    return extend.Scalar(*context.emit(twice, [context.scalar(x)], [extend.types.F64]))


@extend.intrinsic(nvptx="mul.f64 $0, $1, $1;", cpu=extend.Expansion(lambda x: x * x), partials=[lambda x: 2 * x])
def squared(context, x):
    return extend.Scalar(*context.emit(squared, [context.scalar(x)], [extend.types.F64]))


def test_derivatives_of_ones_own_and_stopped_gradients():
    doubled = bw.derivative(lambda x: 2)(twice)

    @bw.derivative(lambda x, scale: (scale, None))
    def rounded(x, scale):
        return np.rint(x) * scale

    @bw.kernel
    def mixed(x, y):
        y[0] = doubled(x[0]) + rounded(x[1], x[2]) + x[3] * bw.stop_gradient(x[3]) + squared(x[4])

    found = bw.gradients(mixed[1, 1], np.array([1, 2.2, 3, 4, 5]), np.zeros(1), outputs={"y": 1})
    assert found["x"].tolist() == [2, 3, 2, 4, 10]


def index_from_an_atomic(x, y, counter):
    y[bw.atomic.add(counter, 0, 1)] = x[bw.global_id()]


def custom_intrinsic(x, y, counter):
    y[0] = twice(x[0])


def bits(x, y, counter):
    y[0] = (x[0].view(np.int64) + 1).view(np.float64)


def bits_in_memory(x, y, counter):
    y.view(np.int64)[0] = x.view(np.int64)[0]


def atomic_maximum(x, y, counter):
    bw.atomic.max(y, 0, x[0])


def stopped_tile(x, y, counter):
    tiles.store(y, bw.stop_gradient((tiles.load(x, 4), 1.0))[0])


def eigenvalues(x, y, counter):
    y[0] = np.linalg.eigvalsh(np.array([[x[0], x[1]], [x[1], x[2]]]))[0]


def gather_of_what_is_overwritten(x, y, counter):
    tiles.store(y, y[tiles.arange(4)] * x[0])


@tiles.owned_by("warp")
def copy_in_each_warp(x, y):
    tiles.store(y, tiles.load(x, 4))


def tiles_of_a_warp(x, y, counter):
    copy_in_each_warp(x, y)


def return_between_barriers(x, y, counter):
    if bw.sync_count(True) > bw.thread_idx.x * 2 and bw.sync_any(True):
        y[0] = x[0]


@pytest.mark.parametrize(
    ("function", "culprit"),
    [
        (index_from_an_atomic, "atomic_add"),
        (custom_intrinsic, "user_twice"),
        (bits, "bits of a float"),
        (bits_in_memory, "bits of a float"),
        (atomic_maximum, "atomic_"),
        (stopped_tile, "not a tile"),
        (eigenvalues, "eigenvalue"),
        (gather_of_what_is_overwritten, "which the kernel writes"),
        (tiles_of_a_warp, "owned by a warp"),
        (return_between_barriers, "only some threads"),
    ],
)
def test_refusals_name_the_operation_and_its_line(function, culprit):
    launch = bw.kernel(function, block=32)[1, 32]
    with pytest.raises(bw.CompileError, match=culprit) as caught:
        bw.gradients(launch, np.ones(32), np.ones(32), np.zeros(1, np.int32), outputs={"y": 1})
    assert caught.value.location.visible()[0].line == function.__code__.co_firstlineno + 1


def test_a_return_before_the_first_barrier_passes_the_sanitizer(monkeypatch):
    @bw.kernel
    def mirrored(x, y, a):
        i, staged = bw.global_id(), bw.shared(64, np.float64)
        if i >= len(x):
            return
        staged[i] = x[i] * a
        bw.sync_threads()
        y[i] = staged[len(x) - 1 - i] * x[i]

    monkeypatch.setenv("BYTEWARP_SANITIZE", "1")
    with bw.get_device("cpu"):
        check(mirrored[1, 64], "y", x=normal(40), y=normal(40), a=0.7)


def test_a_shortcut_of_the_library_is_refused_where_it_is_taken():
    @bw.kernel
    def power(x, y):
        y[0] = x[0] ** x[1]

    with pytest.raises(bw.KernelError, match="no derivative at exactly this argument"):
        bw.gradients(power[1, 1], np.full(2, 2 + 0j), np.ones(1, complex), outputs={"y": 1})


def test_a_plain_launch_imports_no_differentiation():
    script = "import sys, numpy, bytewarp; bytewarp.kernel(lambda x: None)[1, 1](numpy.ones(1)); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "bytewarp.core" in loaded and "bytewarp.lowering.gradients" not in loaded
