"""Twenty kernels in Numba's style give NumPy's answers. The benchmarks compare them with numba-cuda."""

import numpy as np
import pytest

from bench.numba_style.kernels import build
from bench.numba_style.problems import PROBLEMS, error, problem
from bytewarp import cuda
from bytewarp.cuda import random

KERNELS = build(cuda, random, cuda.types)


def run(module, kernel, case):
    arguments = [module.to_device(item) if isinstance(item, np.ndarray) else item for item in case.arguments]
    kernel[case.launch](*arguments)
    return arguments[-1].copy_to_host()


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_kernel_gives_the_answer_of_numpy(name):
    case = problem(name, 64)
    assert error(run(cuda, KERNELS[name], case), case.answer()) <= case.tolerance
