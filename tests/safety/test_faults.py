"""Each faulty kernel is refused and is shown to be faulty by running it. Its twin is accepted, and runs clean."""

import numpy as np
import pytest

import bytewarp as bw
from tests.safety.faults import CASES, N

each_case = pytest.mark.parametrize("name", CASES)


def checked(body: bw.Const, x, out: bw.DisjointSlice, counts, bug: bw.Const):
    body(x, out, counts, bug)


def vouched(body: bw.Const, x, out: bw.DisjointSlice, counts, bug: bw.Const):
    with bw.unsafe():
        body(x, out, counts, bug)


def launch(wrapper, name, bug, **options):
    body, _, _, (grid, block), shape = CASES[name]
    arrays = np.arange(8 * N), np.zeros(shape, np.int64), np.zeros(N, np.int64)
    bw.kernel(wrapper, **options)[grid, block, None, 16 * N](body, *arrays, bug)


def test_there_are_enough():
    assert len(CASES) >= 40


@each_case
@pytest.mark.parametrize("stated", [False, True])
def test_the_fault_is_refused(name, stated):
    with pytest.raises(bw.SafetyError, match=CASES[name][1]) as caught:
        launch(checked, name, True, safe=True, block=CASES[name][3][1] if stated else None)
    assert "faults.py" in caught.value.location.visible()[0].file and caught.value.hint


@pytest.mark.cpu
@each_case
def test_the_sanitizer_finds_the_fault(name, sanitized):
    with pytest.raises(bw.KernelError, match=f"^{CASES[name][2]}") as caught:
        launch(vouched, name, True)
    assert "faults.py" in caught.value.location.visible()[0].file


@each_case
def test_the_twin_is_accepted_and_clean(name, sanitized):
    launch(checked, name, False, safe=True, block=CASES[name][3][1])
