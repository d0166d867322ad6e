"""Calls and loops that gain nothing stop being followed, and harmless calls leave arrays on the device."""

import gc
import itertools
import logging
import os
import random
import sysconfig
import tracemalloc
import typing
from types import SimpleNamespace

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration import decorator
from bytewarp.acceleration.call_keys import CallHistory
from bytewarp.acceleration.host.run import Run
from bytewarp.acceleration.loops import launch, trial
from bytewarp.acceleration.loops.inputs import Inputs
from tests.jit.acceleration.support import check, totals


@pytest.fixture
def steps(monkeypatch):
    """The calls that runs have been shown."""
    seen, step = [], Run.step
    monkeypatch.setattr(Run, "step", lambda *arguments, **keywords: seen.append(1) or step(*arguments, **keywords))
    return seen


def monte_carlo(n):
    draw, hits, log = random.Random(0).random, 0, {}
    with np.errstate(all="ignore"):
        for i in range(n):
            x, y = draw(), draw()
            while x > 0.5:
                x -= 0.25
            hits += x * x + y**2 < 1
            log[i % 3] = [k for k in (x, -y) if k > 0]
            if i == n - 2:
                return hits, log, i


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@pytest.mark.parametrize(("function", "n"), [(monte_carlo, 20_000), (fibonacci, 22)])
def test_scalar_code_is_soon_left_alone(function, n, steps):
    accelerated = bw.accelerate(function)
    assert accelerated(n) == function(n)
    assert 0 < len(steps) < 2000
    steps.clear()
    assert accelerated(n + 1) == function(n + 1) and not steps


@pytest.mark.parametrize("wrap", [lambda x: {"x": x}, lambda x: SimpleNamespace(x=[x])])
def test_a_call_is_remembered_by_what_its_arguments_hold(wrap, steps):
    @bw.accelerate
    def total(holder):
        return np.sum(holder["x"] if type(holder) is dict else holder.x[0])

    for size, followed in ((5, True), (6, False), (100_000, True)):
        steps.clear()
        assert total(wrap(np.ones(size))) == size and bool(steps) == followed


def test_arrays_are_ready_for_a_loop_that_is_left_alone_and_kernels_resume(either):
    def mixed(x):
        y, seen = np.exp(x), []
        for i in range(5000):
            seen.insert(i, y[i : i + 2].sum())
            y[i] = 0
        return np.sqrt(y), seen

    x = np.linspace(0, 1, 40_000)
    check(mixed, x, strict=False)
    report = bw.accelerate(mixed).explain(x)
    assert "do not pay" in report and "fused" in report.partition("np.sqrt")[2]


def test_a_device_array_is_not_read_element_by_element():
    def substitute(a):
        for i in range(len(a)):
            for j in range(1, i):
                a[i, j] -= a[i, :j] @ a[:j, j]

    expected = np.random.default_rng(0).random((60, 60)) / 60
    found = bw.to_device(expected)
    assert totals(bw.accelerate(substitute).explain(found))[0] < 200
    substitute(expected)
    np.testing.assert_allclose(found.to_host(), expected)


@pytest.mark.parametrize(("products", "moves"), [(2, False), (8, True)])
def test_a_matrix_crosses_the_bus_only_for_many_products(products, moves, like_gpu):
    def power(a, x):
        for _ in range(products):
            x = a @ x
        return x

    a, x = np.full((600, 600), 1 / 600), np.arange(600.0)
    check(power, a, x, strict=False)
    assert (totals(bw.accelerate(power).explain(a, x))[2] >= a.nbytes) == moves


@bw.kernel
def double(x):
    if bw.global_id() < len(x):
        x[bw.global_id()] *= 2


def test_casts_logs_and_launches_leave_arrays_where_they_are(eager, like_gpu, caplog):
    log = logging.getLogger("user")

    def f(x):
        y = typing.cast(np.ndarray, x + 1)
        before = y * 3
        log.warning("of %d", len(y))
        double.over(len(y))(y)
        double[1, 64](x=y)
        return (y - before).sum()

    check(f, np.arange(40.0))
    assert totals(bw.accelerate(f).explain(np.arange(40.0)))[2:] == [320, 8]
    bw.accelerate(lambda x: log.warning("%s", x + 1))(np.zeros(9))
    assert caplog.messages[-1] == str(np.ones(9))


def test_a_test_of_a_container_leaves_its_arrays_where_they_are(eager, like_gpu):
    def total(x):
        waiting, named = [x * 2, x * 3], {"first": x * 4}
        while waiting and "first" in named and not {} and bool(named):
            named["first"] += waiting.pop()
        return named["first"].sum()

    check(total, np.arange(1000.0))
    assert totals(bw.accelerate(total).explain(np.arange(1000.0)))[2:] == [8000, 8]


def test_an_installed_package_is_followed(eager):
    namespace = {"__name__": "installed"}
    exec(compile("def f(x): return x * 2", f"{sysconfig.get_path('purelib')}/installed.py", "exec"), namespace)
    check(lambda x: namespace["f"](x) + 1, np.arange(40.0))


def test_a_package_that_gives_kernels_no_work_is_soon_left_alone(eager, steps):
    namespace = {"__name__": "installed"}
    source = "def f(x, n): return f(x, n - 1) if n else len(x)"
    exec(compile(source, f"{sysconfig.get_path('purelib')}/installed.py", "exec"), namespace)
    assert bw.accelerate(lambda x: namespace["f"](x, 50))(np.arange(40.0)) == 40
    assert len(steps) < 50


def test_explain_names_the_users_cause(eager):
    report = bw.accelerate(lambda x: (x + 1) * np.ma.array(x)).explain(np.arange(40.0))
    assert "`*` is given a MaskedArray" in report


@pytest.mark.parametrize(
    ("gain", "plain", "later", "ways"),
    [
        pytest.param(0.01, 0.5, 1, "fffpppppfpppppppf", id="plain wins"),
        pytest.param(0.01, 1.5, 1, "fffpfffffffffffff", id="plain loses"),
        pytest.param(0.01, 0.5, 0.1, "fffpppppfffffffff", id="the machine was busy"),
        pytest.param(0.25, 0.5, 1, "fffffffffffpppppf", id="less close"),
        pytest.param(9, 0.5, 1, "fffffffffffffffff", id="not close"),
    ],
)
def test_a_close_estimate_is_settled_by_timing(gain, plain, later, ways):
    history, found = CallHistory(), ""
    for seconds in (3, 1.2, 1, *[later] * 14):
        found += "p" if history.runs_plain("key") else "f"
        history.ran_plain("key", plain) if found[-1] == "p" else history.followed("key", seconds, gain)
    assert found == ways


def test_a_short_loop_of_small_steps_is_left_alone_at_once(steps):
    def substitute(a, y):
        for i in range(len(a)):
            y[i] -= np.dot(a[i, :i], y[:i])

    check(substitute, np.full((200, 200), 0.01), np.ones(200), strict=False)
    assert 0 < len(steps) < 80


@pytest.mark.parametrize(("terms", "launches"), [(4, 1), (5, 5)])
def test_a_few_iterations_are_one_kernel(terms, launches, eager):
    def horner(x):
        y = np.zeros_like(x)
        for k in range(terms):
            y = y * np.atleast_1d(x) + k  # No compiled loop has `atleast_1d`.
        return y

    check(horner, np.arange(40.0))
    assert totals(bw.accelerate(horner, strict=True).explain(np.arange(40.0)))[0] == launches


@pytest.mark.parametrize(("shape", "way"), [((2, 100_000), "too few for a GPU"), ((1000, 200), "are a grid")])
def test_a_few_long_iterations_stay_on_a_core(shape, way, like_gpu):
    def smooth(a):
        for row in range(len(a)):
            for i in range(1, a.shape[1]):
                a[row, i] += a[row, i - 1] / 2

    check(smooth, np.ones(shape), strict=False)
    assert way in bw.accelerate(smooth).explain(np.ones(shape))


def test_a_while_loop_is_compiled_after_it_was_left_alone():
    def settle(v):
        steps = 0
        while steps < 3000:
            v[1:] = (v[1:] + v[:-1]) / 2
            steps += 1

    check(settle, np.arange(9.0), strict=False)
    report = bw.accelerate(settle).explain(np.arange(9.0))
    assert "one native loop" in report


@pytest.mark.cpu
def test_large_zeros_are_not_written():
    def canvas(a):
        whole = np.zeros((3000, 3000))
        whole[:10, :10] = a
        return whole

    assert totals(bw.accelerate(canvas).explain(np.ones((10, 10))))[0] == 0
    assert bw.accelerate(canvas, strict=True)(np.ones((10, 10))).sum() == 100


@pytest.mark.cpu
@pytest.mark.parametrize(("width", "is_kernel"), [(3, True), (500, False)])
def test_a_bare_reduction_is_a_kernel_only_where_numpys_loops_are_short(width, is_kernel):
    x, sums = np.arange(300_000.0).reshape(-1, width), bw.accelerate(lambda x: x.sum(1), strict=True)
    assert (sums(x) == x.sum(1)).all()
    assert bool(totals(sums.explain(x))[0]) == is_kernel


def nearest(x, lengths, out):
    for i in range(len(out)):
        out[i] = np.abs(x - x[i]).argmin()


def ragged(x, lengths, out):
    for i in range(len(out)):
        out[i] = np.tanh(x[: lengths[i]]).max()


def ragged_by_items(x, lengths, out):
    for i, length in enumerate(lengths):
        out[i] = np.tanh(x[:length]).max()


@pytest.mark.cpu
@pytest.mark.parametrize("function", [nearest, ragged, ragged_by_items])
def test_a_loop_of_numpys_fastest_routines_is_not_compiled(function, monkeypatch):
    monkeypatch.setattr(launch._LoopLaunch, "_speedup", lambda self: 1)
    arguments = np.arange(20_000, dtype=np.float32), np.full(2000, 9000), np.empty(2000)
    assert "NumPy's own routines" in bw.accelerate(function).explain(*arguments)


@pytest.mark.parametrize("view", [np.real, np.flip])
def test_a_carried_view_keeps_its_strides(view):
    def real(x):
        for _ in range(5000):
            x = (x * (0.6 + 0.8j) + 1).real
        return x

    def flip(x):
        for _ in range(5000):
            x = np.flip(x / 2 + 1)
        return x

    check(real if view is np.real else flip, np.arange(5.0), strict=False)


def long_function(body):
    """Return a function of 60 lines, which takes far longer to rewrite than to run on a few numbers."""
    namespace = {"np": np, "__name__": __name__}
    lines = "\n".join(f"    x = np.sqrt(x * x + {n}) - x[::-1] / 2" for n in range(60))
    exec(f"def f(x, n):\n    {body}\n{lines}\n    return x", namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    ("body", "n", "followed"),
    [
        ("pass", 3, False),
        ("for i in range(len(x)): x[i] += n", 3, False),
        ("for _ in range(n): x = x / 2", 3, False),
        ("for _ in range(n): x = x / 2", 5000, True),
        ("for _ in range(n.steps): x = x / 2", SimpleNamespace(steps=5000), True),
        ("for _ in range(int(1 / n)): x = x / 2", 0.001, True),
        ("for _ in n: x = x / 2", iter(()), True),
        ("x = x[:1] + np.ones((n, n))[0]", 1000, True),
        ("while x[0] > n: x = x / 2", 1e-9, True),
    ],
)
def test_a_long_function_is_rewritten_only_if_its_call_may_be_long(body, n, followed, steps):
    function = long_function(body)
    np.testing.assert_array_equal(bw.accelerate(function)(np.arange(1.0, 9), n), function(np.arange(1.0, 9), n))
    assert bool(steps) == followed


def test_a_long_function_is_followed_once_its_calls_have_paid_for_that(steps, monkeypatch):
    monkeypatch.setattr(decorator, "time", SimpleNamespace(perf_counter=itertools.count(step=0.1).__next__))
    accelerated, followed = bw.accelerate(long_function("pass")), []
    for _ in range(10):
        accelerated(np.ones(8), 3)
        followed.append(bool(steps))
    assert not any(followed[:2]) and followed[-1]


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_a_package_is_installed_wherever_its_folder_is(folder, steps):
    namespace = {"__name__": "installed"}
    source = "def f(x): return abs(abs(abs(x)))"
    exec(compile(source, os.path.join("elsewhere", folder, "installed.py"), "exec"), namespace)
    assert bw.accelerate(lambda f: f(-2))(namespace["f"]) == 2 and len(steps) == 1


@pytest.mark.cpu
def test_arrays_that_shrink_do_not_pile_up():
    @bw.accelerate(strict=True)
    def lattice(v):
        for _ in range(40):
            v = (v[1:] + v[:-1]) / 2
        return v

    values = np.ones(100_000)
    lattice(values)
    tracemalloc.start()
    try:
        assert (lattice(values) == 1).all()
        assert tracemalloc.get_traced_memory()[1] < 12 * values.nbytes
    finally:
        tracemalloc.stop()


def test_a_loop_over_tuples_of_indices_leaves_arrays_where_they_are(eager, like_gpu):
    def f(x):
        y = x + 1
        for (i, j), (k, _) in zip(itertools.product(range(2), repeat=2), np.ndindex(2, 2), strict=False):
            y = y * (i + k) + j
        return y.sum()

    check(f, np.arange(40.0))
    assert totals(bw.accelerate(f).explain(np.arange(40.0)))[2:] == [320, 8]


def first_above(x, level):
    for i in range(len(x)):
        if x[i] > level:
            return i


def walk(x, level):
    i = 0
    while x[i] <= level:
        i += 1
    return i


@pytest.mark.parametrize("search", [first_above, walk])
def test_a_loop_that_ends_early_is_credited_with_what_it_did(search, monkeypatch):
    monkeypatch.setattr(trial, "_QUICK_SECONDS", 0)

    def searches(x):
        return [search(x, 20 if k else 50_000) for k in range(500)]

    x = np.arange(100_000.0)
    check(searches, x, strict=False)
    assert 0 < totals(bw.accelerate(searches).explain(x))[0] < 100


@pytest.mark.parametrize(("plain_seconds", "launches"), [(1e-6, 16), (1, 59)])
def test_a_loop_of_many_quick_launches_is_timed_against_python(plain_seconds, launches, monkeypatch):
    clock, account = [0.0], Run.account

    def now():
        clock[0] += 1e-4
        return clock[0]

    def open_account(run, instructions):
        clock[0] += (plain_seconds - 1e-4) * (not run._patience)
        return account(run, instructions)

    def scan(a):
        found = []
        for step in range(60):
            for i in range(len(a)):
                if a[i, 0] > step:
                    for j in range(a.shape[1]):
                        a[i, j] -= 1
            found.insert(step, a[0, 0])
        return found

    monkeypatch.setattr(trial, "time", SimpleNamespace(perf_counter=now))
    monkeypatch.setattr(Run, "account", open_account)
    a = np.ones((40, 2000))
    check(scan, a, strict=False)
    assert totals(bw.accelerate(scan).explain(a))[0] == launches


@pytest.mark.parametrize("nest", [list, lambda items: dict(zip("abcdefghijkl", items, strict=True))])
def test_loops_that_cannot_compile_are_rarely_looked_at(nest, monkeypatch):
    def tally(table, counts):
        for _ in range(5):
            for _ in range(5):
                for _ in range(5):
                    for _ in range(5):
                        for n in range(5):
                            counts[n] += len(table)

    table = 1.0
    for _ in range(4):
        table = nest([table] * 12)
    looks, passed = [], Inputs._passed
    monkeypatch.setattr(Inputs, "_passed", lambda self, *given: looks.append(self) or passed(self, *given))
    check(tally, table, [0] * 5, strict=False)
    assert len({*looks}) <= 30 and max(map(looks.count, {*looks})) < 1500


def test_a_call_does_not_give_its_arguments_a_dict():
    class Neuron:
        def __init__(self):
            self.voltage = 1.0

    neuron = Neuron()
    before = list(map(type, gc.get_referents(neuron)))
    assert bw.accelerate(lambda it: it.voltage)(neuron) == 1
    assert list(map(type, gc.get_referents(neuron))) == before


@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (lambda x: [i * i for i in range(len(x))], 0),
        (lambda x: [v for v in x.tolist() if v > 0.5], 0),
        (lambda x: [x[i : i + 3].max() for i in range(len(x))], 1),
    ],
)
def test_a_comprehension_is_compiled_only_if_its_items_take_work(function, launches):
    assert totals(bw.accelerate(function).explain(np.linspace(0, 1, 30_000)))[0] == launches
