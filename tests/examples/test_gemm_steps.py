"""Each step of the GEMM example gives the product."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import bytewarp as bw
from tests.jit.kernels.gemm.products import BFLOAT16, assert_product, random


@pytest.mark.parametrize("number", range(6))
def test_a_step_gives_the_product(number, target, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    example = importlib.import_module("examples.gemm")
    name, (multiply, _) = list(example.STEPS.items())[number]
    if name not in example.steps_for(bw.current_device()):
        pytest.skip("this GPU lacks the step's feature")
    # Five slabs of depth go round the longest ring.
    rows, depth, columns = (512, 1024, 768) if target == "cuda" else (128, 320, 256)
    a, b = random((rows, depth), BFLOAT16), random((depth, columns), BFLOAT16)
    out = bw.to_device(np.full((rows, columns), np.nan, BFLOAT16))
    multiply(bw.to_device(a), bw.to_device(b), out)
    assert_product(out.to_host(), a, b)
