"""Loops in which a GPU gives each column of the slices a thread."""

import collections
import os
import random
import re

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.loops import launch
from bytewarp.acceleration.report import CallReport
from tests.jit.acceleration.support import check, exactly

pytestmark = pytest.mark.usefixtures("like_gpu")
BY_COLUMNS = "a thread for each column"
SEEDS = range(*map(int, os.environ.get("BYTEWARP_LOOP_SEEDS", "0:12").split(":")))


@pytest.fixture
def always(monkeypatch, eager, reversed_grid):
    monkeypatch.setattr(launch._LoopLaunch, "_gains_by_columns", lambda *_: True)
    monkeypatch.setattr(launch, "_MIN_STEPS_FOLLOWED", 0)


def matrix(*shape):
    return np.random.default_rng(0).random(shape)


def explained(function, *arguments):
    check(function, *arguments, strict=False)
    return bw.accelerate(function).explain(*arguments)


def gram(data):
    out = np.zeros((data.shape[1],) * 2)
    for i in range(len(out)):
        out[i:, i] = out[i, i:] = data[:, i] @ data[:, i:]
    return out


def test_independent_iterations_of_large_steps_are_one_kernel():
    assert f"a grid, with {BY_COLUMNS}" in explained(gram, matrix(150, 520))


def recursive_filter(x):
    y, gain = np.zeros_like(x), 1.0
    for j in range(1, len(x)):
        gain = 0.5 * gain + 0.25
        y[j] = 0.5 * y[j - 1] + gain * x[j] - 0.25 * x[j - 1]
    return y, gain, j


def test_a_recurrence_keeps_its_order_in_each_column():
    assert f"keep their order, with {BY_COLUMNS}" in explained(recursive_filter, matrix(400, 3000))


def updates_a_triangle(c, a):
    for i in range(len(c)):
        c[i, : i + 1] *= 1.5
        for k in range(a.shape[1]):
            c[i, : i + 1] += a[i, k] * a[: i + 1, k]


def through_a_name(c, a):
    for k in range(a.shape[1]):
        row = c[k % 2]
        row -= a[:, k] * c[2]
        c[3:5, :] = c[0]


def ends_early(c, a):
    for k in range(1, len(c)):
        c[k, 1:] = c[k - 1, 1:] + 1
        if a[k, 0] > 0.9:
            return k


def writes_an_element(c, a):
    for k in range(1, len(c)):
        c[k] = c[k - 1] * 2
        a[k, 0] = k


@pytest.mark.parametrize("function", [updates_a_triangle, through_a_name, ends_early, writes_an_element])
def test_lanes_share_every_kind_of_store(function, always):
    assert BY_COLUMNS in explained(function, matrix(40, 40), matrix(40, 30))


def reads_a_neighbour(c):
    for k in range(1, len(c)):
        c[k, 1:] = c[k - 1, :-1] + 1


def reads_a_total(c):
    for k in range(1, len(c)):
        c[k] = c[k - 1] / c[k - 1].sum()


def shifts_its_columns(c):
    for k in range(1, len(c)):
        c[k, k:] = c[k - 1, k:] + 1


def repeats_one_column(c):
    for k in range(1, len(c)):
        c[k] = c[k - 1, :1] + c[k]


def branches_on_an_element(c):
    for k in range(1, len(c)):
        c[k] = c[k - 1] + (1 if c[k - 1, 5] > 3 else 2)


@pytest.mark.parametrize(
    "function", [reads_a_neighbour, reads_a_total, shifts_its_columns, repeats_one_column, branches_on_an_element]
)
def test_lanes_that_would_meet_are_not_used(function, always):
    assert BY_COLUMNS not in explained(function, matrix(40, 40))


def sweeps_a_volume(u, f):
    for k in range(1, u.shape[2]):
        mean = (f[1:, :, k] + f[:-1, :, k]) / 2
        u[:, :, k] = mean - u[:, :, k - 1] / 3
        u[:, :, k] *= 1.5


def pools(out, x):
    for i in range(out.shape[1]):
        out[:, i, :] = np.max(x[:6, i : i + 2, :], axis=1)


def mixes_ranks(u, f):
    for k in range(1, u.shape[2]):
        u[:, :, k] += f[1:, :, k]
        f[0, :, k] = u[0, :, k]
        f[0, 0, 0] = k


def reads_the_row_above(u, f):
    for k in range(1, u.shape[2]):
        u[1:, :, k] = u[:-1, :, k - 1] + f[0, :, k]


@pytest.mark.parametrize(
    ("function", "lanes"),
    [(sweeps_a_volume, (6, 5)), (pools, (6, 8)), (mixes_ranks, (6, 5)), (reads_the_row_above, (32,))],
)
def test_lanes_share_as_many_axes_as_keep_them_apart(function, lanes, always, monkeypatch):
    used, run = [], launch._LoopLaunch._on_device
    monkeypatch.setattr(
        launch._LoopLaunch, "_on_device", lambda *given, **more: used.append(given[5]) or run(*given, **more)
    )
    assert BY_COLUMNS in explained(function, matrix(6, 5, 8), matrix(7, 5, 8))
    assert set(used) == {lanes}


def grows_past_its_estimate(c):
    for k in range(1, len(c)):
        row = c[k, : 2 * k]
        row[:] = c[k - 1, : 2 * k] + 1


def test_a_row_that_is_wider_than_the_lanes_is_written_whole(always):
    check(grows_past_its_estimate, matrix(40, 80), strict=False)


def mismatches_late(c, a):
    for k in range(1, len(c)):
        c[k, :20] = c[k - 1, :20] + a[k, : 20 - k // 35 * 2]


def test_an_error_leaves_what_python_would(always):
    check(mismatches_late, matrix(40, 40), matrix(40, 30), strict=False, raises=ValueError)


def column_source(seed):
    """Return a loop whose slices mostly line up, and now and then do not."""
    draw = random.Random(seed)

    def view():
        row, columns = draw.choice(["k", "k", "k - 1", "0"]), draw.choice(["1:-1"] * 14 + [":-2", "2:", "1:2"])
        name = draw.choice("aabc")
        return f"{name}[{columns}, {row}]" if name == "c" and draw.random() < 0.9 else f"{name}[{row}, {columns}]"

    def statement():
        value = draw.choice([view(), f"{view()} * 3 - {view()}", f"np.maximum({view()}, k)", "t", "k", "b[k, 0]"])
        return draw.choice([f"{view()} = {value}"] * 3 + [f"{view()} += {value}", f"t = {view()} + 1", f"t = {view()}"])

    body = "".join(f"        {statement()}\n" for _ in range(draw.randint(2, 4)))
    return f"def function(a, b, c):\n    for k in range(1, 24):\n        t = {view()} * 2\n{body}"


def plane_source(seed):
    """The same, on slices with two axes."""
    draw = random.Random(seed)
    return re.sub(
        r"([abc])\[(?!k, 0)",
        lambda it: f"{it[1]}[{draw.choice(['1:-1'] * 12 + [':-2', '1', '1:2'])}, ",
        column_source(seed),
    ).replace("b[k, 0]", "b[0, k, 0]")


@pytest.mark.parametrize(("source", "shape"), [(column_source, (24, 24)), (plane_source, (5, 24, 24))])
def test_random_loops_match_python(source, shape, always, monkeypatch):
    notes = collections.Counter()
    monkeypatch.setattr(CallReport, "note", lambda self, text: notes.update([BY_COLUMNS in text]))
    for seed in SEEDS:
        namespace = {"np": np}
        exec(text := source(seed), namespace)
        for sources in ((0, 1, 2), (0, 0, 2)):
            outcomes = []
            for function in (namespace["function"], bw.accelerate(namespace["function"])):
                arrays = np.random.default_rng(seed).integers(0, 9, (3, *shape)).astype(float)
                outcomes.append(exactly(function, [arrays[at] for at in sources]))
            assert outcomes[0] == outcomes[1], text
    assert notes[True] >= len(SEEDS) // 3


def eliminates(a, b):
    for k in range(1, len(a)):
        factor = 1 / (b[k] - a[k - 1])
        b[k] *= factor
        a[k] = (a[k] - b[k - 1]) * factor


def shifts_what_it_kept(a, b):
    for k in range(1, len(a)):
        old = a[k] * 2
        a[k] = b[k]
        b[k, 1:] = old[:-1]


def updates_what_it_kept(a, b):
    for k in range(1, len(a)):
        old = a[k] * 2
        old += b[k - 1]
        b[k] = old


def test_a_lane_keeps_only_its_own_element_of_a_wide_temporary(always):
    assert BY_COLUMNS in explained(eliminates, matrix(9, 700), matrix(9, 700) + 3)


@pytest.mark.parametrize("function", [shifts_what_it_kept, updates_what_it_kept])
def test_a_temporary_of_which_a_lane_needs_more_is_still_right(function, always):
    check(function, matrix(9, 700), matrix(9, 700) + 3, strict=False)


def shortest_paths(path):
    for k in range(len(path)):
        path[:] = np.minimum(path, np.add.outer(path[:, k], path[k, :]))


def test_steps_that_one_core_does_sooner_than_python_launches_them_are_one_native_loop():
    assert "one native loop" in explained(shortest_paths, matrix(200, 200))


def escapes(z, c, counts):
    for n in range(40):
        inside = np.less(abs(z), 2)
        counts[inside] = n
        z[inside] = np.square(z[inside]) + c[inside] * (n % 2 + 1) / 2


def test_each_lane_applies_a_mask_to_its_own_element(always):
    assert BY_COLUMNS in explained(escapes, matrix(9, 50) * 0j, matrix(9, 50) - 0.7j, np.zeros((9, 50), int))


@pytest.mark.parametrize(
    "statement",
    [
        "a[m] = b[m] - b[m].sum() % 7",
        "a[m] = np.cumsum(b[m])",
        "a[m] = b[m][::-1]",
        "a[m] = b[m] @ b[m]",
        "a[m] += b[m]",
        "a[m] = b[m] + b[0, :1]",
        "a[m] = np.add(a[m], 1, b[m])",
        "a[m] = b[m] / len(b[m])",
        "a[m] = b[::-1][m]",
        "a[m] = b[~m].size",
        "kept = a[m] = b[m] + 1; b[0, 0] = kept.size",
        "a[m] = b[m] + (m := m[::-1])[0, 0]",
        "rows = m[:, 0]; a[rows] = b[rows] + 1",
        "a[m], b[m] = b[m], a[m]",
        "t = a * 1; t[m] = b[m] + 1; a[:] = t",
        "a[m] = np.float32(b[m]) * n",
    ],
)
def test_other_uses_of_a_mask_keep_their_meaning(statement, always):
    namespace = {"np": np}
    exec(f"def function(a, b):\n for n in range(30):\n  m = (a * 7 + n) % 3 < 1\n  {statement}", namespace)
    check(
        namespace["function"], np.round(matrix(6, 20) * 9), np.round(matrix(6, 20).T * 5).reshape(6, 20), strict=False
    )
