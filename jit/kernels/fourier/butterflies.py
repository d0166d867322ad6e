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
    # The loop below is quadratic in n, and is traced faster on real parts and with each root made once.
    parts = [(a.real, a.imag, b.real, b.imag) for a, b in zip(sums, differences, strict=True)]
    angles = [math.tau * ((j + half) % n - half) / n for j in bw.unroll(n)]
    roots = [(type(parts[0][0])(math.cos(angle)), type(parts[0][0])(math.sin(angle))) for angle in angles]
    for k in bw.unroll(1, half + 1):
        (a, b, c, d), (cos, sin) = parts[0], roots[k]
        even_real, even_imag, odd_real, odd_imag = values[0].real + a * cos, values[0].imag + b * cos, c * sin, d * sin
        for j in bw.unroll(1, half):
            (a, b, c, d), (cos, sin) = parts[j], roots[(j + 1) * k % n]
            even_real, even_imag = even_real + a * cos, even_imag + b * cos
            odd_real, odd_imag = odd_real + c * sin, odd_imag + d * sin
        even, odd = type(values[0])(even_real, even_imag), type(values[0])(odd_real, odd_imag)
        result[0] += sums[k - 1]
        result[k], result[n - k] = even + odd, even - odd
    return result
