"""Splits a length into the radices of a block's stages, or into the lengths of several passes."""

import functools
import itertools

from bytewarp.kernels.fourier.butterflies import PRIMES


def is_smooth(n: int) -> bool:
    """Say whether every prime factor of `n` has a butterfly."""
    for prime in PRIMES:
        while n % prime == 0:
            n //= prime
    return n == 1


def radices(n: int, limit: int) -> list[int]:
    """Split a smooth `n` greedily into factors of at most `limit`. A larger prime stands alone."""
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
