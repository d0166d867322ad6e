"""Splits a length into the radices of a block's stages, or into the lengths of several passes."""

import functools
import itertools

from bytewarp.kernels.fourier.butterflies import PRIMES

MAX_PRIME = 127
"""The largest prime factor whose butterflies a block computes. A length may have one such factor beyond `PRIMES`."""
_FAST_ODD_PARTS = (1, 3, 5, 7, 9, 15)


def rough_part(n: int) -> int:
    """Return the product of the prime factors of `n` that are too large for one thread's butterfly."""
    for prime in PRIMES:
        while n % prime == 0:
            n //= prime
    return n


def is_smooth(n: int) -> bool:
    """Say whether every prime factor of `n` has a butterfly."""
    return rough_part(n) <= MAX_PRIME


def fast_length(least: int) -> int:
    """Return a length to pad to. There are six to an octave, so that few kernels serve every size."""
    return min(odd << ((least - 1) // odd).bit_length() for odd in _FAST_ODD_PARTS)


def radices(n: int, limit: int) -> list[int]:
    """Split a product of `PRIMES` greedily into factors of at most `limit`. A larger prime stands alone."""
    if n == 1:
        return []
    largest = next(divisor for divisor in range(limit, 0, -1) if n % divisor == 0)
    radix = max(largest, next(prime for prime in PRIMES if n % prime == 0))
    return [radix, *radices(n // radix, limit)]


@functools.lru_cache(maxsize=256)
def pass_lengths(n: int, limit: int) -> tuple[int, ...]:
    """Split a smooth `n` into two or more factors of at most `limit`, few in number and alike in size."""
    for count in itertools.count(2):
        lengths, rest = [], n
        for remaining in range(count, 1, -1):
            ideal = rest ** (1 / remaining)
            divisors = [divisor for divisor in range(2, limit + 1) if rest % divisor == 0]
            lengths.append(min((max(divisor / ideal, ideal / divisor), divisor) for divisor in divisors)[1])
            rest //= lengths[-1]
        if rest <= limit:
            break
    return tuple(sorted([*lengths, rest]))
