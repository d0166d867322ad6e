"""The Philox4x32-10 generator of Salmon, Moraes, Dror and Shaw (2011). It runs in kernels and on the host alike."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
_ROUNDS = tuple(range(10))
_WORD = 0xFFFFFFFF


def _split(number: Any) -> tuple[Any, Any]:
    """Return the low and the high word of a 64-bit integer."""
    return _low(number), _low(number >> 32) if _is_wide(number) else np.uint32(0)


def _is_wide(number: Any) -> bool:
    return isinstance(number, (int, np.int64, np.uint64))


def _low(number: Any) -> Any:
    return np.uint32(number & _WORD) if _is_wide(number) else np.uint32(int(number) & _WORD)


class Philox:
    """A counter-based random generator. Each `(seed, stream)` has its own sequence, so use a stream for each thread.

    `words()`, `uniform()` and `normal()` each give a tuple of four numbers: uint32, float32 in [0, 1), and standard
    normal float32. `uniform(np.float64)` and `normal(np.float64)` give two numbers, from 53 random bits each.
    `offset` skips that many such calls. `Philox.generate(counter, key)` is the function beneath, from four and two
    uint32 to four. All of it works on the host too, with the same words.
    """

    def __init__(self, seed: Any, stream: Any = 0, offset: Any = 0) -> None:
        self._key = _split(seed)
        self._stream = _split(stream)
        self._offset = np.uint64(offset)

    @staticmethod
    def generate(counter: Any, key: Any) -> tuple[Any, ...]:
        a, b, c, d = (np.uint32(word) for word in counter)
        for round in _ROUNDS:
            keys = [_low(np.uint64(word) + round * step) for word, step in zip(key, _KEY_STEPS, strict=True)]
            first, second = _split(_MULTIPLIERS[0] * a), _split(_MULTIPLIERS[1] * c)
            a, b, c, d = second[1] ^ b ^ keys[0], second[0], first[1] ^ d ^ keys[1], first[0]
        return a, b, c, d

    def words(self) -> tuple[Any, ...]:
        counter = (*_split(self._offset), *self._stream)
        self._offset += np.uint64(1)
        return Philox.generate(counter, self._key)

    def uniform(self, dtype: Any = np.float32) -> tuple[Any, ...]:
        if np.dtype(dtype) == np.float32:
            return tuple([np.float32(word >> 8) * 2.0**-24 for word in self.words()])
        if np.dtype(dtype) != np.float64:
            raise TypeError("Philox draws float32 or float64; convert one of those")
        a, b, c, d = self.words()
        return tuple([np.float64(np.uint64(high) << 21 | low >> 11) * 2.0**-53 for low, high in ((a, b), (c, d))])

    def normal(self, dtype: Any = np.float32) -> tuple[Any, ...]:
        draws = self.uniform(dtype)
        return _box_muller(*draws) if len(draws) == 2 else (*_box_muller(*draws[:2]), *_box_muller(*draws[2:]))


def _box_muller(radial: Any, angular: Any) -> tuple[Any, Any]:
    radius, angle = math.sqrt(-2 * math.log(1 - radial)), math.tau * angular
    return type(radial)(radius * math.cos(angle)), type(radial)(radius * math.sin(angle))
