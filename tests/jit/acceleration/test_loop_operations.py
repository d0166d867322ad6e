"""Each operation in a compiled loop gives Python's answer on the edge values of every type, or leaves it to Python.

BYTEWARP_LOOP_CASES sets how many combinations of types are tried for each operation.
"""

import itertools
import math
import os
import random
import warnings

import numpy as np
import pytest

import bytewarp as bw

pytestmark = pytest.mark.usefixtures("eager")
CASES = int(os.environ.get("BYTEWARP_LOOP_CASES", "1"))
_REALS = [0.0, -0.0, 1.0, -2.5, 3.0, 1e10, 1e308, math.inf, math.nan]
_COMPLEX = [0j, complex(-0.0, 1), 2 - 1j, complex(math.inf, 0), complex(1, math.nan), complex(2**53, 0)]
with np.errstate(all="ignore"):
    VALUES = [
        [False, True],
        [0, 1, -1, 3, 64, 300, 2**53 + 1, 2**63 - 1, -(2**63)],
        [*_REALS, 2.0**53, 2.0**63],
        _COMPLEX,
        [np.False_, np.True_],
        *([kind(n) for n in (0, 3, -1, np.iinfo(kind).min, np.iinfo(kind).max)] for kind in (np.int8, np.int64)),
        *([kind(n) for n in (0, 1, 3, np.iinfo(kind).max)] for kind in (np.uint8, np.uint32, np.uint64)),
        *(list(map(kind, _REALS)) for kind in (np.float16, np.float32, np.float64)),
        list(map(np.complex64, _COMPLEX)),
    ]
BINARY = [f"a {symbol} b" for symbol in "+ - * / // % ** << >> & < == and".split()]
BINARY += [f"{name}(a, b)" for name in "max min np.maximum np.fmin math.log math.pow complex divmod".split()]
BINARY += ["np.clip(a, 0.0, b)", "a in (b, 1)"]
UNARY = ["-a", "+a", "~a", "not a", "a.imag", "a is True", "a ** 2", "a ** -1", "a ** 0.5"]
UNARY += [f"{name}(a)" for name in "abs int float round math.floor math.sqrt math.isnan np.sign np.sqrt".split()]
UNARY += [f"np.{name}(a)" for name in "bool_ int32 uint8 uint64 float32 complex64".split()]


def attempt(function, *arguments):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("error", np.exceptions.ComplexWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", UserWarning)
        try:
            return function(*arguments)
        except Exception as error:
            return error


def agree(found, expected, rounded):
    """Powers, logarithms and complex arithmetic may be rounded otherwise."""
    if repr(found) == repr(expected):
        return True
    if not rounded or type(found) is not type(expected) or not isinstance(found, (float, complex, np.inexact)):
        return False
    return expected != 0 and bool(attempt(np.isclose, found, expected, 64 * np.finfo(type(found)).eps, 0))


@pytest.mark.parametrize("expression", BINARY + UNARY)
def test_an_operation_matches_python(expression):
    pairs, wrong = list(itertools.product(VALUES, VALUES if expression in BINARY else [[0]])), []
    for lefts, rights in random.Random(expression).sample(pairs, min(CASES, len(pairs))):
        # The numbers come in an array, so that one kernel serves all of them.
        namespace = {"np": np, "math": math, "A": type(lefts[0]), "B": type(rights[0])}
        body = f"a, b = A(x[0]), B(y[0])\n  result = {expression}"
        exec(f"def f(x, y):\n for i in range(8):\n  {body}\n return result", namespace)
        plain, accelerated = namespace["f"], bw.accelerate(namespace["f"])
        rounded = any(word in expression for word in ("**", "log", "pow")) or np.iscomplexobj([lefts[0], rights[0]])
        for a, b in itertools.product(lefts, rights):
            if expression in ("a ** b", "a << b") and isinstance(a, int) and type(b) is int and b > 64:
                continue  # Python would fill the memory.
            found, expected = (attempt(each, np.array([a]), np.array([b])) for each in (accelerated, plain))
            if not agree(found, expected, rounded):
                wrong.append(f"{a!r}, {b!r}: {found!r}, not {expected!r}")
    assert not wrong, "\n".join(wrong)
