"""Small discrete Fourier transforms in one thread's registers. All loops and recursion here end at compile time."""

import cmath
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import bytewarp as bw

Complex: TypeAlias = Any
"""A `numpy.complex64` or a `numpy.complex128`."""

PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)
"""The prime factors whose butterflies fit in a thread's registers."""


def scale(value: Complex, factor: Any) -> Complex:
    """Multiply by a real number in two operations, where a complex product would take four."""
    return type(value)(value.real * factor, value.imag * factor)


def rotate(value: Complex, steps: int, n: int) -> Complex:
    """Multiply by exp(-2πi steps / n). Quarter turns need no arithmetic."""
    if steps == 0:
        return value
    if 4 * steps >= n and n % 4 == 0:
        return rotate(type(value)(value.imag, -value.real), steps - n // 4, n)
    return value * cmath.exp(-2j * math.pi * steps / n)


def dft(values: Sequence[Complex]) -> list[Complex]:
    """Return the transform of `values`, by Cooley and Tukey's split into interleaved parts."""
    n = len(values)
    if n == 1:
        return [values[0]]
    if n == 2:
        return [values[0] + values[1], values[0] - values[1]]
    if n in PRIMES:
        return _odd_dft(values)
    radix = _radix(n)
    size = n // radix
    parts = [dft(values[part::radix]) for part in bw.unroll(radix)]
    columns = [dft([rotate(parts[part][k], part * k, n) for part in bw.unroll(radix)]) for k in bw.unroll(size)]
    return [columns[k % size][k // size] for k in bw.unroll(n)]


def _radix(n: int) -> int:
    for radix in (4, *PRIMES):
        if n % radix == 0 and radix < n:
            return radix
    return n


def _odd_dft(values: Sequence[Complex]) -> list[Complex]:
    """Transform an odd number of values. Outputs k and n - k share their cosine terms and their sine terms."""
    n = len(values)
    half = n // 2
    sums = [values[j] + values[n - j] for j in bw.unroll(1, half + 1)]
    differences = [rotate(values[j] - values[n - j], 1, 4) for j in bw.unroll(1, half + 1)]
    result = [values[0]] * n
    for k in bw.unroll(1, half + 1):
        angles = [math.tau * ((j * k + half) % n - half) / n for j in bw.unroll(1, half + 1)]
        even = values[0] + scale(sums[0], math.cos(angles[0]))
        odd = scale(differences[0], math.sin(angles[0]))
        for j in bw.unroll(1, half):
            even += scale(sums[j], math.cos(angles[j]))
            odd += scale(differences[j], math.sin(angles[j]))
        result[0] += sums[k - 1]
        result[k], result[n - k] = even + odd, even - odd
    return result
