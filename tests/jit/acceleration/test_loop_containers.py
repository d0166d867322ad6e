"""Compiled loops read lists, strings, dicts, flat views and sorted tables, and go over products of ranges."""

import itertools
import textwrap

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.loops import launch
from tests.jit.acceleration.support import check, outcome

pytestmark = pytest.mark.usefixtures("reversed_grid")


@pytest.fixture(autouse=True)
def always_worth_it(monkeypatch):
    for name in ("_WORTH_COMPILING", "_WORTH_A_GRID", "_COPY_NANOSECONDS", "_ITEM_NANOSECONDS"):
        monkeypatch.setattr(launch, name, 0)


def inputs():
    rng = np.random.default_rng(0)
    settings = {"dt": 0.1, "n": 3, "w": rng.random(30), "log": {1}, "pair": [2, 0.5]}
    return rng.random((6, 5)), np.sort(rng.random(30)).astype(np.float32), [*range(30)], "ACGTé" * 6, settings


def run(body, compiles, raises=None):
    """Compare a function of a (6 x 5), x (30 ascending), w (30 ints), s (30 characters) and the dict d."""
    namespace = {"np": np, "itertools": itertools, "__name__": __name__}
    exec("def loop(a, x, w, s, d):\n" + textwrap.indent(body, " "), namespace)
    check(namespace["loop"], *inputs(), strict=False, raises=raises)
    if raises is None:
        report = outcome(bw.accelerate(namespace["loop"]).explain, inputs())[0]
        assert ("are a grid" in report or "one native loop" in report) == compiles, report


def each(statement, first="pass"):
    return f"{first}\nt = 0\nfor i in range(30):\n {statement}\nreturn t"


@pytest.mark.parametrize(
    "body",
    [
        "t = 0\nfor i, j in np.ndindex(*a.shape): a[i, j] += a[i - 1, j - 1]; t += i * j\nreturn t, i, j",
        "for i, j in itertools.product(range(5, 0, -2), range(1, 4)): a[i, j] = a[j, i - 1] + i",
        "t = 0.0\nfor (i, j), v in np.ndenumerate(a.T): a[j, i - 1] = v; t = t / 2 + v * i\nreturn t",
        "t = 0\nfor n, (v, k, c) in enumerate(zip(a.T.flat, w, s)): t = t / 2 + v * k * (c != 'é') + n\nreturn t",
        each("for j, k in np.ndindex(2, i % 3): t += j * k + w[-i]"),
        each("t += (s[i] == s[i - 5]) + len(s) * d[s[i]]", first="d = dict(zip('ACGTé', range(5)))"),
        each("b, c = d['pair']; x[i] = x[i] * d['dt'] + d['w'][i] * c; t += d['n'] * b"),
        each("a.flat[i] = a.flat[-i] + a[i % 4 : i % 4 + 2, 1:3].ravel()[2] + x.reshape(5, -1)[2, 3]"),
        each("a[:2, :2].reshape(-1)[0] = i; a[2:4].reshape(-1)[i % 10] += a[0, 0]"),
        each("a[i % 6].ravel()[0] += np.sort(a[:2, :2].ravel())[1]"),
        each("t += np.searchsorted(x, i / 30) + x.searchsorted(x[i], side='right') + np.interp(i / 30, x, d['w'])"),
    ],
)
def test_what_compiles(body):
    run(body, compiles=True)


@pytest.mark.parametrize(
    "body",
    [
        each("w[i] += w[i - 1]"),
        each("w.append(i)"),
        each("v = w if i else d['pair']; v += [i]"),
        each("d['n'] += i"),
        each("t += x[w].sum()"),
        each("t += len(d)"),
        each("t += a.flat[i / 1] if i > 30 else 1"),
        each("t += w[i]", first="w[7] = 0.5"),
        each("t += w[i] % 3", first="w[7] = 2**70"),
        each("t += s[i] < 'D'"),
        each("t += (a.flat == a[0, 0]).sum()"),
        each("t += np.searchsorted(d['w'], i / 30)"),
        each("b = a.T * 2; b.ravel()[0] = i; t += b[0, 0]"),
        "rest = a.flat\nnext(rest)\nt = 0\nfor v in rest: t = t / 2 + v\nreturn t",
        "old = np.ndindex(2, 3)\nnew = np.ndindex(6, 5)\nfor i, j in old: a[i, j] = i",
        "for i, j in itertools.product(range(6), (4, 1)): a[i, j] = i",
    ],
)
def test_what_python_runs(body):
    run(body, compiles=False)


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("x[i] = w[i + 1]", IndexError),
        ("x[i] = w[i / 1]", TypeError),
        ("x[i] = w[None]", TypeError),
        ("x[i] = a.flat[i + 1]", IndexError),
        ("x[i] = d['none'] if i > 9 else 0", KeyError),
        ("for j, k in np.ndindex(2, 9 - i): x[i] += 1", ValueError),
    ],
)
def test_errors_are_pythons(statement, error):
    run(each(statement), compiles=False, raises=error)


def test_each_call_reads_the_containers_anew():
    def score(s, w, d):
        t = 0
        for i in range(len(s)):
            t += w[i] * d["k"] * (s[i] == "A")
        return t

    accelerated, w, d = bw.accelerate(score), [1] * 4000, {"k": 2}
    for s, item, k in (("AC", 1, 2), ("AA", 3, 5), ("CA", 0.5, 5), ("AG", True, 1.5)):
        w[:], d["k"] = [item] * 4000, k
        assert repr(accelerated(s * 2000, w, d)) == repr(score(s * 2000, w, d))
        assert "Python:" not in accelerated.explain(s * 2000, w, d)
