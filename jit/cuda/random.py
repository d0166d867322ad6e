"""The xoroshiro128+ generator of Blackman and Vigna, with the numbers that Numba gives for the same seed."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from bytewarp.cuda import arrays, types

xoroshiro128p_dtype = np.dtype([("s0", np.uint64), ("s1", np.uint64)], align=True)
xoroshiro128p_type = types.from_dtype(xoroshiro128p_dtype)

_JUMP = (np.uint64(0xBEAC0467EBA5FACB), np.uint64(0xD86B048B86AA9922))
"""The polynomial that advances a state by 2^64 steps."""
_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))
"""What the largest fractions become, which would round up to 1 in float32."""
_ABOVE_ZERO = np.float32(2.0**-53)
"""The least fraction but 0, which has no logarithm."""
_WORDS = np.ndarray[Any, np.dtype[np.uint64]]


def _rotated(word: Any, count: int) -> Any:
    return word << count | word >> 64 - count


def _step(s0: Any, s1: Any) -> tuple[Any, Any]:
    s1 = s1 ^ s0
    return _rotated(s0, 55) ^ s1 ^ s1 << 14, _rotated(s1, 36)


def _jumped(s0: Any, s1: Any) -> tuple[Any, Any]:
    sum0, sum1 = s0 ^ s0, s1 ^ s1
    for word in _JUMP:
        for bit in range(64):
            if word >> np.uint64(bit) & 1:
                sum0, sum1 = sum0 ^ s0, sum1 ^ s1
            s0, s1 = _step(s0, s1)
    return sum0, sum1


def _split_mix(seed: Any) -> Any:
    word = np.add(np.uint64(seed), np.uint64(0x9E3779B97F4A7C15))
    word = np.multiply(word ^ word >> 30, np.uint64(0xBF58476D1CE4E5B9))
    word = np.multiply(word ^ word >> 27, np.uint64(0x94D049BB133111EB))
    return word ^ word >> 31


def init_xoroshiro128p_state(states: Any, index: Any, seed: Any) -> None:
    states[index]["s0"] = states[index]["s1"] = _split_mix(seed)


def xoroshiro128p_next(states: Any, index: Any) -> Any:
    """Return the next uint64 of the generator `states[index]`."""
    state = states[int(index)]
    s0, s1 = state["s0"], state["s1"]
    state["s0"], state["s1"] = _step(s0, s1)
    return np.add(s0, s1)


def xoroshiro128p_jump(states: Any, index: Any) -> None:
    """Advance a generator by 2^64 steps."""
    state = states[int(index)]
    state["s0"], state["s1"] = _jumped(state["s0"], state["s1"])


def uint64_to_unit_float64(x: Any) -> Any:
    return np.float64(np.uint64(x) >> 11) * 2.0**-53


def uint64_to_unit_float32(x: Any) -> Any:
    return min(np.float32(uint64_to_unit_float64(x)), _BELOW_ONE)


def xoroshiro128p_uniform_float32(states: Any, index: Any) -> Any:
    return uint64_to_unit_float32(xoroshiro128p_next(states, index))


def xoroshiro128p_uniform_float64(states: Any, index: Any) -> Any:
    return uint64_to_unit_float64(xoroshiro128p_next(states, index))


def _box_muller(first: Any, second: Any) -> Any:
    return np.sqrt(-2 * np.log(max(first, _ABOVE_ZERO))) * np.cos(2 * math.pi * second)


def xoroshiro128p_normal_float32(states: Any, index: Any) -> Any:
    return _box_muller(xoroshiro128p_uniform_float32(states, index), xoroshiro128p_uniform_float32(states, index))


def xoroshiro128p_normal_float64(states: Any, index: Any) -> Any:
    first, second = xoroshiro128p_uniform_float32(states, index), xoroshiro128p_uniform_float32(states, index)
    return np.sqrt(-2 * np.float64(np.log(max(first, _ABOVE_ZERO)))) * np.cos(2 * math.pi * np.float64(second))


def _apply(matrix: _WORDS, states: _WORDS) -> _WORDS:
    """Apply a linear map over bits, given as the image of each of a state's 128, a byte at a time."""
    result, digits = np.zeros_like(states), states.astype("<u8").view(np.uint8)
    for place in range(16):
        table = np.zeros((1, 2), np.uint64)
        for image in matrix[8 * place : 8 * place + 8]:
            table = np.concatenate([table, table ^ image])
        result ^= table[digits[:, place]]
    return result


@functools.cache
def _jumps(power: int) -> _WORDS:
    """Return the map that makes `2 ** power` jumps."""
    if power:
        return _apply(_jumps(power - 1), _jumps(power - 1))
    basis = np.packbits(np.eye(128, dtype=np.uint8), axis=1, bitorder="little").view("<u8")
    return np.stack(_jumped(basis[:, 0], basis[:, 1]), axis=1)


def init_xoroshiro128p_states_cpu(states: Any, seed: Any, subsequence_start: Any = 0) -> None:
    """Fill a host array with generators that are each 2^64 steps after the one before."""
    words, start = np.full((1, 2), _split_mix(int(seed) % 2**64)), int(subsequence_start)
    for power in range(start.bit_length()):
        if start >> power & 1:
            words = _apply(_jumps(power), words)
    for power in range((len(states) - 1).bit_length()):
        words = np.concatenate([words, _apply(_jumps(power), words[: len(states) - len(words)])])
    states["s0"], states["s1"] = words[: len(states)].T


def init_xoroshiro128p_states(states: Any, seed: Any, subsequence_start: Any = 0, stream: Any = 0) -> None:
    """Fill a device array with generators that are each 2^64 steps after the one before."""
    host = np.empty(states.shape, xoroshiro128p_dtype)
    init_xoroshiro128p_states_cpu(host, seed, subsequence_start)
    arrays.to_device(host, stream, to=states)


def create_xoroshiro128p_states(n: int, seed: Any, subsequence_start: Any = 0, stream: Any = 0) -> Any:
    """Return a device array of `n` generators."""
    states = arrays.device_array(n, xoroshiro128p_dtype, stream=stream)
    init_xoroshiro128p_states(states, seed, subsequence_start, stream)
    return states
