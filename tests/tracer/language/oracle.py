"""Runs a function under CPython and as a one-thread kernel, and compares what each wrote."""

import copy
import warnings

import numpy as np
import pytest

import bytewarp as bw


def launch(function, *arguments, **options):
    bw.kernel(**options)(function)[1, 1](*arguments)
    bw.synchronize()


def same(function, *arguments, rtol=0.0, atol=0.0):
    """Check every array argument after both runs. With no tolerance, fusion is off and the results are equal."""
    expected, actual = (copy.deepcopy(arguments) for _ in range(2))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        function(*expected)
    options = {} if rtol else {"passes": [step for step in bw.DEFAULT_PASSES if "fuse" not in step.__name__]}
    launch(function, *actual, **options)
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(got, np.ndarray) and got.dtype.kind == "V" and got.dtype.names is None:
            got, wanted = got.astype(float), wanted.astype(float)
        if isinstance(got, np.ndarray) and rtol:
            np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol)
        elif isinstance(got, np.ndarray):
            np.testing.assert_array_equal(got, wanted)
    return actual


def agrees(function, *arguments, dtype=float, **tolerance):
    """Check a function that returns a flat sequence of numbers. The arguments are run-time values."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        count = len(function(*copy.deepcopy(arguments)))
    assert count

    def collect(out, *values):
        for position, value in enumerate(function(*values)):
            out[position] = value

    return same(collect, np.zeros(count, dtype), *arguments, **tolerance)[0]


def refused(function, *arguments, match):
    with pytest.raises(bw.CompileError, match=match) as caught:
        launch(function, *arguments)
    return caught.value


def fails(function, *arguments, match):
    with pytest.raises(bw.KernelError, match=match) as caught:
        launch(function, *arguments)
    return caught.value
