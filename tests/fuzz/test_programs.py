"""Random programs give CPython's and NumPy's results, bit for bit.

BYTEWARP_FUZZ_PROGRAMS sets how many programs each test gets, and BYTEWARP_FUZZ_SEED which ones. For a long run,
use `python -m tests.fuzz`.
"""

import os
import random

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from tests.fuzz.array_programs import ArrayGenerator, compare_arrays
from tests.fuzz.comparison import compare, source
from tests.fuzz.generator import Generator, Program
from tests.fuzz.structures import StructureGenerator

PROGRAMS = int(os.environ.get("BYTEWARP_FUZZ_PROGRAMS", 15))
SEED = int(os.environ.get("BYTEWARP_FUZZ_SEED", 0))
PIPELINES = {"default": {}, "bare": {"passes": [], "opt": 0}}


@pytest.mark.parametrize("generator", [Generator, StructureGenerator], ids=["numbers", "structures"])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_random_programs_agree_with_cpython(pipeline, generator):
    agreed = set()

    @hypothesis.seed(f"{pipeline} {SEED}")
    @hypothesis.settings(
        max_examples=PROGRAMS, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(strategies.randoms(note_method_calls=False), strategies.integers(0, 255))
    def check(random, input_seed):
        program = generator(random).program()
        hypothesis.note(f"x0, x1, ... are {program.dtypes}\n\n{source(program)}")
        hypothesis.assume(program not in agreed)
        hypothesis.assume(compare(program, input_seed, **PIPELINES[pipeline]))
        agreed.add(program)

    check()
    print(f"{len(agreed)} different programs agreed")
    assert len(agreed) == PROGRAMS


@pytest.mark.parametrize("seed", range(SEED, SEED + PROGRAMS // 3))
def test_random_programs_of_array_values_agree_with_numpy(seed):
    program = ArrayGenerator(random.Random(seed), 3).program()
    print(program)
    compare_arrays(program, seed)


def test_the_comparison_sees_the_last_bit():
    text = "def row(i, n, s, x0, signed, unsigned, floats):\n    floats[i, 0] = x0[i] * x0[-1 - i] + x0[i]"
    program = Program(text, (np.float32,), 1)
    assert compare(program, 0)
    with pytest.raises(AssertionError, match=r"floats\[\d+, 0\] is"):
        compare(program, 0, fastmath=True)
