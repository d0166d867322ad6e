"""Loops over rows, slices and small vectors are compiled whole, and keep NumPy's meaning."""

import re
import shutil
import subprocess
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.loops import launch, proofs
from bytewarp.acceleration.report import CallReport
from tests.jit.acceleration.support import check, outcome, totals

pytestmark = pytest.mark.usefixtures("reversed_grid")
GRID, NATIVE, PYTHON = "the iterations are a grid", "one native loop", "Python: "
SIZE = 300
"""More than a GPU's thread has room for."""


@pytest.fixture(autouse=True)
def always_worth_it(monkeypatch):
    monkeypatch.setattr(launch, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(launch, "_WORTH_A_GRID", 0)
    monkeypatch.setattr(launch, "_GPU_THREADS_PER_CORE", 1)
    monkeypatch.setattr(launch, "_COPY_NANOSECONDS", 0)


def inputs():
    rng = np.random.default_rng(0)
    return rng.random((12, SIZE)), rng.random(SIZE), rng.random((12, 3)), rng.integers(0, 12, (12, 20))


def run(body, place, raises=None):
    """Compare a function of a (12 x SIZE), x (SIZE), p (12 x 3) and k (12 x 20 indices), and see where its loop ran."""
    namespace = {"np": np, "bw": bw, "__name__": __name__}
    exec("def loop(a, x, p, k):\n" + textwrap.indent(body, " "), namespace)
    check(namespace["loop"], *inputs(), strict=False, raises=raises)
    if place is not None:
        report = outcome(bw.accelerate(namespace["loop"]).explain, inputs())[0]
        assert place in next(line for line in report.splitlines() if re.search(f"{GRID}|{NATIVE}|{PYTHON}", line))


def each(*statements, first="pass", last="None"):
    return "\n".join([first, "for i in range(12):", *(f" {line}" for line in statements), f"return {last}"])


@pytest.mark.parametrize(
    ("statements", "place"),
    [
        (["a[i, : i + 1] += 2 * a[i, 1 : i + 2]"], GRID),
        (["a[i, : i + 1] += 2 * a[i - 1, 1 : i + 2]"], NATIVE),
        (["a[:, i] = a[:, i] * x[k[i, :12]]"], GRID),
        (["a[:i, i] = a[i, :i]"], GRID),
        (["x[5 * i : 5 * i + 5] = a[i, :5]"], GRID),
        (["x[5 * i : 5 * i + 6] = a[i, :6]"], NATIVE),
        (["for j in range(i): a[i, j] -= a[i, :j] @ a[:j, j]"], GRID),
        (["for j in range(12): a[i, j] -= a[i, :j] @ a[:j, j]"], NATIVE),
        (["x[: 25 * i] += np.flip(x[: 25 * i]) / 2"], NATIVE),
        (["f = 0", "for q in p: f += (q - p[i]) / (1 + np.linalg.norm(q - p[i]))", "a[i, :3] = f"], GRID),
        (["x[: i + 1] = (a[:i, : i + 1, None] * p[:i, None]).sum(axis=0)[:, 1]"], NATIVE),
        (["p[i] = np.sum(a[:, i : i + 9, None] * k[0, :3], (0, 1))"], GRID),
        (
            [
                "k[i, :3] = (p[i] * -99).astype(int)",
                "p[i] = np.linalg.solve(np.eye(3) + p[i], p[i]) * np.median(x[:9])",
            ],
            GRID,
        ),
        (
            [
                "p[i] -= np.round(p[i] * 9, 1)",
                "p[i] += (1j * a[:2, :2]).conj().imag.flatten()[1:]",
            ],
            GRID,
        ),
        (["t = a[i] - x", "u = t * t", "t += 1", "a[i] = u + u * t"], GRID),
        (["x[::2][:20] = x[:20]"], PYTHON),
        (["k[i] = a[i, :20] * 1e30"], PYTHON),
        (["a[i] = (x * -np.inf) ** (0.5 + 0 * i)"], PYTHON),
    ],
)
def test_where_a_loop_runs(statements, place):
    run(each(*statements), place)


def test_a_loop_that_keeps_a_long_row_is_a_grid_only_where_threads_have_room():
    body = each("row = a[i].copy()", "a[i] = 0", "row[1:] += row[:-1]", "a[i, ::-1] -= row")
    run(body, GRID if bw.current_device().target == "cpu" else NATIVE)


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("unread = x[k[i] + 100 * i]", IndexError),
        ("unread = k[i] ** (5 - i)", ValueError),
        ("a[i, : 9 + i // 5] = x[:9]", ValueError),
        ("p[i] += a[:1, :3]", ValueError),
        ("k[i] += x[:20]", TypeError),
    ],
)
def test_numpy_raises_at_the_same_iteration(statement, error):
    run(each("a[i] += 1", statement), None, error)


@pytest.mark.parametrize(
    ("statements", "place"),
    [
        (["v += p[i]"], NATIVE),
        (["w = w - v / 9", "v = v + w * p[i]"], NATIVE),
        (["v += 1", "if i == 5: v = np.array([v[1], v[2], i])", "if i == 8: break"], NATIVE),
        (["if i > 99: v = v * 2"], NATIVE),
        (["v[1:] += w[:-1]", "v, w = w, v"], NATIVE),
        (["new = np.zeros(3)", "new[1:] = v[:-1] - w[1:]", "w, v = v, new", "if i == 0: break"], NATIVE),
        (["new = v + i", "w += new", "w, v = v, new"], NATIVE),
        (["v += 1", "v = p[i]"], PYTHON),
        (["v = w = v + w", "v += 1"], PYTHON),
    ],
)
def test_variables_that_hold_arrays(statements, place):
    run(each(*statements, first="v = old = p[0]; w = np.ones(3)", last="v, w, v is old, v is w"), place)


@pytest.mark.parametrize(
    ("statements", "place"),
    [
        (
            ["new = np.zeros_like(x)", "new[1:] = x[:-1] - y[1:]", "y, x = x, new", "a = a + np.roll(a, 1, 0) * x"],
            NATIVE,
        ),
        (["x = y = x + y", "x[0] += 1"], PYTHON),
        (["a = (a.T * p[:, 0]).T + a", "x = x[::-1]"], PYTHON),
    ],
)
def test_long_arrays_are_carried_too(statements, place):
    run(each(*statements, first="y = x + 1", last="a, x, y, x is y"), place)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("statements", "place"),
    [(["a[i] = x * i"], GRID), (["row = a[i].copy()", "a[i] = 0", "a[i, ::-1] -= row"], NATIVE)],
)
def test_long_rows_on_a_gpu(statements, place, like_gpu):
    run(each(*statements), place)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("statement", "lanes"),
    [("a[i, j] += t[0]", 64), ("a[i, j + 1] += a[i, j]", 1), ("t[0] += 1; a[i, j] = t[0]", 1)],
)
def test_lanes_share_only_an_independent_inner_loop(statement, lanes, like_gpu, monkeypatch):
    used, perform = set(), launch._LoopLaunch._launch
    monkeypatch.setattr(launch._LoopLaunch, "_launch", lambda *given: used.add(given[5][1]) or perform(*given))
    run(each(f"t = p[i]{'.copy()' * ('t[0] +=' in statement)}", f"for j in range(40): {statement}"), GRID)
    assert used == {(lanes,)}


def test_arguments_that_overlap_in_one_call_only():
    def shift(target, source):
        for i in range(len(target)):
            target[i] = source[i] + 1

    accelerated = bw.accelerate(shift)
    for source, place in (
        (slice(6, 12), GRID),
        (slice(0, 6), GRID),
        (slice(1, 7), NATIVE),
        (slice(5, None, -1), NATIVE),
    ):
        found, expected = inputs()[0], inputs()[0]
        assert place in accelerated.explain(found[:6], found[source])
        shift(expected[:6], expected[source])
        np.testing.assert_array_equal(found, expected)


def test_one_proof_serves_an_inner_loop_whatever_the_outer_counter(monkeypatch, tmp_path):
    monkeypatch.setenv("BYTEWARP_CACHE_DIR", str(tmp_path))

    def eliminate(a, log):
        for k in range(9, 39):
            log.append(k)
            for i in range(k + 1, 40):
                a[i, k:] -= a[i, k] / a[k, k] * a[k, k:]

    proved, prove = [], proofs.find_conflict
    monkeypatch.setattr(proofs, "find_conflict", lambda *given: proved.append(1) or prove(*given))
    check(eliminate, np.random.default_rng(0).random((40, 40)) + 40 * np.eye(40), [], strict=False)
    assert 0 < len(proved) < 15 and "native" not in bw.accelerate(eliminate).explain(np.eye(40), [])


def test_closures_and_objects_pass_their_arrays(either):
    def scale(a, x, options):
        weights = x * 2

        def weighted(row):
            return row * weights + options.inner.offsets

        for i in range(len(a)):
            a[i] = weighted(a[i]) + options.inner.offsets

    arguments = (*inputs()[:2], SimpleNamespace(inner=SimpleNamespace(offsets=np.arange(SIZE))))
    check(scale, *arguments, strict=False)
    assert GRID in bw.accelerate(scale).explain(*arguments)


def test_device_arrays_move_once_for_a_loop_in_order():
    def substitute(a):
        for i in range(1, len(a)):
            a[i] -= a[i - 1] / 2

    expected = inputs()[0]
    found = bw.to_device(expected)
    assert totals(bw.accelerate(substitute).explain(found))[::2] == [1, expected.nbytes]
    substitute(expected)
    np.testing.assert_array_equal(found.to_host(), expected)


def test_large_steps_and_matrix_products_are_not_one_thread_s_work():
    def steps(a, b):
        for _ in range(2):
            a[...] = a @ b if b.ndim > 1 else a * b

    large, square = np.ones(16 * Engine.smallest), np.eye(30)
    assert "the loop works on whole arrays" in bw.accelerate(steps).explain(large, large.copy())
    assert "NumPy's own routines" in bw.accelerate(steps).explain(square, square.copy())


@pytest.mark.cpu
@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
def test_a_grid_of_rows_assembles_for_a_gpu(like_gpu, monkeypatch, tmp_path):
    launches, perform = [], CallReport.launch
    monkeypatch.setattr(CallReport, "launch", lambda *given: launches.append(given) or perform(*given))
    statements = "a[i, 1:] += a[i, :-1] * (x[k[i]] @ x[:20])", "s += np.linalg.norm(p[i] - p[0])"
    run(each(*statements, first="s = 0.0", last="s"), GRID)
    _, kernel, _, arguments, *_ = launches[0]
    (tmp_path / "loop.ptx").write_text(kernel.compile(*arguments, arch="sm_90").ptx)
    subprocess.run(["ptxas", "-arch=sm_90", "loop.ptx", "-o", "loop.cubin"], cwd=tmp_path, check=True, timeout=120)


class Counted:
    calls = 0

    def __len__(self):
        Counted.calls += 1
        return 3


COUNTED = Counted()


def test_the_estimate_runs_none_of_the_users_code():
    def length():
        return len(COUNTED)

    def fill(x):
        for i in range(9):
            x[i] = length()

    Counted.calls = 0
    bw.accelerate(fill)(np.zeros(9))
    assert Counted.calls == 9
