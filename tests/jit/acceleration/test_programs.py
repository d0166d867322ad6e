"""Whole programs give NumPy's results with no fallback, from host arrays and from device arrays."""

import numpy as np
import pytest

import bytewarp as bw
from bench.programs.cases import CASES
from tests.jit.acceleration.support import assert_same, check, outcome, totals


@pytest.mark.parametrize("name", CASES)
def test_a_program_matches_numpy(name, either):
    case = CASES[name]
    check(case.function, *case.arguments(case.small), tolerance=case.tolerance)
    explanation = bw.accelerate(case.function).explain(*case.arguments(case.small))
    assert totals(explanation)[0] > 0 and "come back" not in explanation


@pytest.mark.parametrize(
    "library", ["bytewarp", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch"))]
)
@pytest.mark.parametrize("name", ["jacobi", "softmax", "page_rank", "sparse_product"])
def test_device_arrays_stay_on_the_device(name, library):
    module = pytest.importorskip(library)
    send = {"bytewarp": bw.to_device, "cupy": lambda a: module.asarray(a), "torch": lambda a: module.tensor(a).cuda()}
    case = CASES[name]
    expected, changed, _ = outcome(case.function, case.arguments(case.small))
    given = [send[library](a) if isinstance(a, np.ndarray) else a for a in case.arguments(case.small)]
    found = bw.accelerate(case.function, strict=True)(*given)
    if expected is not None:
        assert type(found) is type(given[0])
        assert_same(bw.asarray(found).to_host(), expected, case.tolerance)
    assert_same(bw.asarray(given[0]).to_host(), changed[0])
    assert totals(bw.accelerate(case.function).explain(*given))[3] < 1000
