"""Whatever `safe=True` accepts, the sanitizer finds clean. BYTEWARP_TEST_SCALE multiplies the number of kernels."""

import collections
import os
import random

import numpy as np
import pytest

import bytewarp as bw
from tests.safety import textbook
from tests.safety.programs import define, mutants, random_program
from tests.safety.textbook import ROWS, THREADS, TILE

SCALE = int(os.environ.get("BYTEWARP_TEST_SCALE", "1"))
LAUNCHES = {
    textbook.gemm: ((1, 1), (TILE, TILE), [(TILE, TILE + 3), (TILE + 3, TILE), (TILE, TILE)]),
    textbook.transpose: ((2, 1), (TILE, ROWS), [(2 * TILE, TILE), (TILE, 2 * TILE)]),
    textbook.reduction: (2, THREADS, [200, 2]),
}
each_kernel = pytest.mark.parametrize("function", LAUNCHES, ids=lambda function: function.__name__)


def outcome(source, grid, block, arrays, stated):
    try:
        bw.kernel(define(source), safe=True, block=stated)[grid, block](*arrays)
    except bw.SafetyError:
        return "refused"
    except bw.CompileError:
        return "invalid"
    except bw.KernelError as error:
        if error.cause.startswith(("IndexError", "OverflowError", "ZeroDivisionError", "ValueError")):
            return "stopped"
        pytest.fail(f"accepted for the block {block}, stated as {stated}:\n{source}\n{error}")
    return "clean"


def try_mutant(function, source):
    grid, block, shapes = LAUNCHES[function]
    return outcome(source, grid, block, [np.ones(shape, np.float32) for shape in shapes], block)


@each_kernel
def test_no_barrier_can_be_dropped(function):
    sources = [source for kind, source in mutants(function) if kind == "drop a barrier"]
    assert sources and {try_mutant(function, source) for source in sources} == {"refused"}


@pytest.mark.cpu
@each_kernel
def test_mutants(function, sanitized):
    sources = [source for _, source in mutants(function)]
    chosen = random.Random(7).sample(sources, min(24 * SCALE, len(sources)))
    outcomes = collections.Counter(try_mutant(function, source) for source in chosen)
    print(outcomes)
    assert outcomes["refused"] >= 3 and outcomes["clean"] >= 3 and not outcomes["invalid"]


@pytest.mark.cpu
def test_random_programs(sanitized):
    outcomes = collections.Counter()
    for seed in range(120 * SCALE):
        chance = random.Random(seed)
        source, block = random_program(chance), chance.choice([4, 8, 8, (4, 2), 40])
        arrays = np.array([chance.randint(-1, 4) for _ in range(64)]), np.zeros(128, np.int64)
        outcomes[outcome(source, 2, block, arrays, chance.choice([block, block, None]))] += 1
    print(outcomes)
    assert outcomes["refused"] >= 20 and outcomes["clean"] >= 10
