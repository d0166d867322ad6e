import collections
import dataclasses
import enum
import random

import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import launch, refused

X = np.array([0.1, 2.5], np.float32)
Pair = collections.namedtuple("Pair", "left right")
Mode = enum.Enum("Mode", "FAST SAFE")
GAIN = 2


@dataclasses.dataclass
class Point:
    x: int
    y: float


def test_print(capsys):
    def f(x, n):
        print("plain", n, n / 3, n > 1, x[0], None, sep=", ", end="!\n")
        print(f"{n:04d} {n:#x} {x[1]:8.3f} {{{n / 7:.2e}}} {n=} {x[0]!r} {n * 1j} {np.complex64(x[1], 1):.1f}")
        print(
            (n,), [n, 1.5], {"k": n}, Pair(n, "s"), Point(n, 2.0), Mode.FAST if n else Mode.SAFE, n if n > 9 else None
        )
        print("{} {k:>3} {!r}".format(n, x[1], k=n), end="")  # noqa: UP032
        print()

    f(X, 7)
    expected = capsys.readouterr().out
    launch(f, X, 7)
    assert capsys.readouterr().out == expected


def helper(v):
    return v * undefined_name  # noqa: F821


def test_error_shows_the_cause_the_line_and_the_calls():
    def f(x):
        x[0] = sum(helper(v) for v in x)

    text = str(refused(f, X, match="name 'undefined_name' is not defined"))
    assert "return v * undefined_name" in text
    assert "\n" + " " * 15 + "^" * 14 + "\n" in text
    assert text.index("in f\n") < text.index("in helper\n")
    assert "library" not in text


def test_conflict_shows_both_lines():
    def f(x):
        if x[0] > 0:
            value = x[0]
        else:
            value = (1, 2)
        print(value)

    text = str(refused(f, X, match="`value` is .* on one path and .* on another"))
    assert "value = x[0]" in text
    assert "value = (1, 2)" in text


def test_run_time_shape_is_pointed_at():
    def f(n):
        bw.shared(n, np.float32)[0] = 1

    error = refused(f, 4, match="Const")
    assert "dynamic_shared" in str(error)
    assert error.location.end_column - error.location.column == len("n")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("try:\n  x[0] = 1\n except ValueError:\n  pass", "try"),
        ("items = []\n for i in range(n): items.append(i)\n x[0] = items[0]", "bw.local"),
        ("x[0] = len([v for v in range(n)])", "bw.local"),
        ("x[0] = len([0] * n)", "bw.local"),
        ("x[0] = len({n})", "set"),
        ("x[0] = len({n: 1})", "key"),
        ("x[0] = len(str(n))", "cannot measure a string"),
        ("print('a' if n else 'b')", "string"),
        ("x[0] = bytearray(3)[0]", "no heap"),
        ("x[0] = random.random()", "Philox"),
        ("x[0] = x[0.5]", "must be an integer"),
        ("x[0] = x[0, 0]", "too many indices"),
        ("x[0] = 1j * n", "real"),
        ("x[0] = (abs if n else 3)(n)", "one path"),
        ("x[0] = x.tobytes()", "cannot use the attribute 'tobytes'"),
        ("x[0] = x.shap", "did you mean 'shape'"),
        ("global GAIN\n GAIN = n", "global"),
        ("return n", "returns nothing"),
        ("x[0] = n + 2**64", "does not fit"),
        ("v = 2**70 if n else 0\n x[0] = v", "does not fit int64"),
        ("x[0] = 2**10**10", "bits"),
        ("for i in bw.unroll(n): x[0] = i", "Const"),
        ("for i in bw.unroll(10**9): x[0] = i", "4096"),
        ("for i in bw.unroll(4000):\n  for j in bw.unroll(4000): k = i + j", "too large"),
        ("def grow(t): return grow((t,))\n grow(())", "64 deep"),
        ("bw.static_assert(GAIN > 5, f'gain {GAIN} is low')", "gain 2 is low"),
    ],
)
def test_refusals(body, message):
    namespace = {"np": np, "bw": bw, "random": random, "GAIN": GAIN}
    exec(f"def f(x, n):\n {body}", namespace)
    assert refused(namespace["f"], X, 3, match=message).location is not None


def test_changed_host_values_recompile(monkeypatch):
    class Settings:
        bias = 1

    settings, weights, options = Settings(), [1, 2], {"on": True}

    def scaled(v, by=1):
        return v * by

    @bw.kernel
    def f(out):
        out[0] = scaled(GAIN) + settings.bias * 10 + sum(weights) * 100 + options["on"] * 1000

    def check():
        out = np.zeros(1)
        f[1, 1](out)
        assert out[0] == scaled(GAIN) + settings.bias * 10 + sum(weights) * 100 + options["on"] * 1000

    check()
    for change in (
        lambda: monkeypatch.setitem(globals(), "GAIN", 5),
        lambda: setattr(Settings, "bias", 2),
        lambda: setattr(settings, "bias", 3),
        lambda: weights.append(4),
        lambda: options.update(on=False),
        lambda: setattr(scaled, "__defaults__", (2,)),
    ):
        change()
        check()
