"""Runs a function with and without `accelerate`, and compares all that a caller could see."""

import contextlib
import copy
import io
import re

import numpy as np

import bytewarp as bw


def assert_same(found, expected, tolerance=1e-9):
    assert type(found) is type(expected)
    if isinstance(expected, (np.ndarray, np.generic, float, complex)):
        found, expected = np.asanyarray(found), np.asanyarray(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert (found.flags.c_contiguous, found.flags.f_contiguous) == (
            expected.flags.c_contiguous,
            expected.flags.f_contiguous,
        )
        if expected.dtype.kind in "fc":
            tolerance = max(tolerance, 20 * float(np.finfo(expected.dtype).eps))
            finite = np.abs(expected[np.isfinite(expected)]).astype(float)
            scale = np.median(finite) if finite.size else 0
            np.testing.assert_allclose(found, expected, tolerance, tolerance * scale)
        else:
            np.testing.assert_array_equal(found, expected)
    elif isinstance(expected, (tuple, list)):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()), tolerance)
    elif isinstance(expected, BaseException):
        assert str(found) == str(expected)
    elif hasattr(expected, "__dict__") and not callable(expected):
        assert_same(vars(found), vars(expected), tolerance)
    else:
        assert found == expected


def outcome(function, arguments):
    arguments, printed = copy.deepcopy(arguments), io.StringIO()
    with contextlib.redirect_stdout(printed), np.errstate(all="ignore"):
        try:
            result = function(*arguments)
        except bw.Error:
            raise
        except Exception as error:
            result = error
    return result, arguments, printed.getvalue()


def exactly(function, arguments):
    """Return a call's result or exception, and its arguments afterwards, as text that shows each type and bit."""

    def shown(value):
        if isinstance(value, (tuple, list)):
            return [shown(item) for item in value]
        return f"{value.dtype} {value.tolist()}" if isinstance(value, np.ndarray) else repr(value)

    with np.errstate(all="ignore"):
        try:
            result = function(*arguments)
        except Exception as error:
            result = error
    return shown(result), shown(arguments)


def check(function, *arguments, strict=True, tolerance=1e-9, raises=None):
    expected = outcome(function, arguments)
    assert isinstance(expected[0], raises) if raises else not isinstance(expected[0], Exception), expected[0]
    found = outcome(bw.accelerate(function, strict=strict), arguments)
    if isinstance(found[0], Exception) and not raises:
        raise found[0]
    assert_same(found, expected, tolerance)


def totals(explanation):
    """Return the launches, the kernels, and the bytes sent and fetched."""
    return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", explanation.splitlines()[-1])]
