"""The error function in float32, within 2 units in the last place.

libdevice chooses each coefficient of one polynomial with a select, which issues at half rate. Evaluating both
polynomials and selecting once takes fewer instructions, nearly all of them multiply-adds.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

BOUNDARY = 0.9375
NEAR = (0.12837915, -0.3761248, 0.11281619, -0.026758652, 0.004980847, -0.00059260376)
"""A minimax fit of erf(x) / x - 1 in powers of x², below the boundary."""
FAR = (0.00024628453, -1.6295182, -0.9137816, -0.15615487, 0.03620099, -0.0060030026, 0.00062381657, -3.0178291e-05)
"""A minimax fit of log2(erfc(x)) in powers of x. It goes on falling where erf has rounded to 1."""
EVERYWHERE = (
    -1.6279086, -0.9184164, -0.1484816, 0.02825368, -0.000774629, -0.001489442, 0.00044550773, -4.5358604e-05,
)  # fmt: skip
"""A fit of log2(erfc(x)) / x that minimises the absolute error of erfc."""


def _literal(value: float) -> str:
    return "0f" + struct.pack(">f", value).hex()


def _horner(result: str, variable: str, coefficients: Sequence[float]) -> str:
    highest, *rest = map(_literal, reversed(coefficients))
    steps = (f"fma.rn.f32 {result}, {result}, {variable}, {coefficient};" for coefficient in rest)
    return f"mov.f32 {result}, {highest}; {' '.join(steps)}"


TEMPLATE = (
    "{ .reg .f32 size, square, near, far; .reg .pred beyond; abs.f32 size, $x; mul.rn.f32 square, $x, $x; "
    f"{_horner('near', 'square', NEAR)} fma.rn.f32 near, near, $x, $x; "
    f"{_horner('far', 'size', FAR)} ex2.approx.ftz.f32 far, far; sub.rn.f32 far, {_literal(1)}, far; "
    f"copysign.f32 far, $x, far; setp.ge.f32 beyond, size, {_literal(BOUNDARY)}; selp.f32 $erf, far, near, beyond; }}"
)
ABSOLUTE_TEMPLATE = (
    f"{{ .reg .f32 size, far; abs.f32 size, $x; {_horner('far', 'size', EVERYWHERE)} mul.rn.f32 far, far, size; "
    f"ex2.approx.ftz.f32 far, far; sub.rn.f32 far, {_literal(1)}, far; copysign.f32 $erf, $x, far; }}"
)
"""As close near 0 as elsewhere, though not in proportion to the result. That is enough for `1 + erf(x)`."""
