"""`bf16`, against exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

from bytewarp import cuda
from bytewarp.cuda import bf16

GREATEST = 2**128 - 2**120


def rounded(x, how):
    exponent = abs(x).bit_length() if isinstance(x, int) else math.frexp(x)[1]
    step = Fraction(2) ** (max(exponent, -125) - 8)
    return how(Fraction(x) / step) * step


@pytest.mark.parametrize(
    "values",
    [
        np.array([0, 1.003, -1.003, 1 + 2**-8, 1 + 3 * 2**-8, 1e-39, -1e-45, 3e38], np.float32),
        np.array([257, -259, 2**62 + 2**54 + 1, 2**62 + 2**55 - 1, -(2**62) - 2**55 - 1, 2**63 - 1], np.int64),
    ],
    ids=lambda values: values.dtype.name,
)
def test_each_rounding_to_bfloat16_is_exact(values):
    modes = tuple(getattr(bf16, f"{values.dtype}_to_bfloat16_{mode}") for mode in ("rn", "rz", "rd", "ru"))

    @cuda.jit
    def convert(x, out):
        for place, mode in enumerate(modes):
            out[cuda.grid(1), place] = mode(x[cuda.grid(1)])

    out = np.zeros((len(values), 4))
    convert[1, len(values)](values, out)
    assert out.tolist() == [
        [rounded(x, how) for how in (round, math.trunc, math.floor, math.ceil)] for x in values.tolist()
    ]


def test_functions_and_the_limits_of_conversions():
    @cuda.jit
    def compute(out, x, huge):
        out[0] = bf16.hfma(x, x, -2), bf16.hadd_sat(x, x), bf16.hfma_relu(x, -x, 0), bf16.hisinf(-math.inf * x)
        out[1] = bf16.hmax(x, math.nan), bf16.hmax_nan(x, math.nan), bf16.hadd(256, x - 0.5), bf16.bfloat16_as_uint16(x)
        out[2, :2] = bf16.float32_to_bfloat16_rz(huge), bf16.float32_to_bfloat16_ru(huge)
        out[2, 2:] = bf16.bfloat16_to_int16_rn(x), bf16.bfloat16_to_uint8_rz(1000 * x)

    out = np.zeros((3, 4))
    compute[1, 1](out, 1.5, np.finfo(np.float32).max)
    expected = [[0.25, 1, 0, -1], [1.5, math.nan, 256, 0x3FC0], [float(GREATEST), math.inf, 2, 255]]
    np.testing.assert_array_equal(out, expected)
