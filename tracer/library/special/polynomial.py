"""Polynomials, in device Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


def horner(coefficients: Sequence[float], x: Any) -> Any:
    """Evaluate a polynomial whose highest coefficient comes first."""
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


class Polynomial(NamedTuple):
    """An approximation that holds within `radius` of `middle`."""

    middle: float
    radius: float
    coefficients: tuple[float, ...]

    def __call__(self, x: Any) -> Any:
        return horner(self.coefficients, (x - self.middle) * (1 / self.radius))
