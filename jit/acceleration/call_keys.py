"""Remembers the calls that gained nothing, by the rough sizes of their arguments."""

from __future__ import annotations

import gc
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import FunctionType, GetSetDescriptorType, ModuleType, NoneType
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.host.reach import ATOMS, descriptor

CallKey = tuple[Any, ...]

_MAX_ITEMS = 16
"""How many items of one container, or attributes of one object, are described."""
_MAX_VALUES = 64
_MAX_KEYS = 256
_TIMING_NOISE = 0.1
_CALLS_BEFORE_TRIAL = 3
"""The first ones compile, and plan their launches."""
_FIRST_RETRY = 8
_CALLS_PER_MARGIN = 32
"""The further calls before a trial, where the estimated gain is as long as the call. Most such trials lose."""


@dataclass
class _Race:
    """The calls of one kind that are expected to gain, and the least seconds that each way has taken."""

    calls: int = 0
    gain: float = 0
    followed: float = math.inf
    plain: float = math.inf


class CallHistory:
    """Decides which calls of one function skip acceleration.

    Counts cannot see page faults or a busy BLAS, so where the estimate is close, one plain call is timed. A busy
    machine may have let that win, so a call is still followed now and then, ever more rarely.
    """

    def __init__(self) -> None:
        self._plain: dict[CallKey, float] = {}
        """The seconds that a call took which gained nothing."""
        self._races: dict[CallKey, _Race] = {}

    def runs_plain(self, key: CallKey) -> bool:
        if key in self._plain or (race := self._races.get(key)) is None:
            return key in self._plain
        if race.plain == math.inf:
            margin = race.gain / race.followed
            return margin < 2 and race.calls >= _CALLS_BEFORE_TRIAL + int(_CALLS_PER_MARGIN * margin)
        return race.plain < 0.9 * race.followed and (race.calls < _FIRST_RETRY or race.calls.bit_count() > 1)

    def ran_plain(self, key: CallKey, seconds: float) -> None:
        if _has_grown(self._plain.get(key, seconds), seconds):
            self._plain.pop(key, None)
        elif (race := self._races.get(key)) is not None:
            race.calls += 1
            race.plain = seconds if _has_grown(race.plain, seconds) else min(race.plain, seconds)

    def followed(self, key: CallKey, seconds: float, gain: float) -> None:
        if len(self._plain) + len(self._races) >= _MAX_KEYS:
            self._plain, self._races = {}, {}
        if gain <= 0:
            self._plain[key] = seconds
        else:
            race = self._races.setdefault(key, _Race())
            race.calls, race.gain, race.followed = race.calls + 1, gain, min(race.followed, seconds)


def _has_grown(before: float, seconds: float) -> bool:
    """Say whether the work has grown where the key is blind."""
    return seconds > 4 * before + _TIMING_NOISE


def call_key(values: Sequence[Any], keywords: Iterable[str]) -> CallKey:
    """Describe a call by what decides its work, to within a factor of two."""
    key: list[Any] = [Engine.smallest, *keywords]
    pending = list(values)
    for value in pending:
        kind = type(value)
        inside: Iterable[Any] = ()
        if kind is np.ndarray:
            key.append((value.dtype, value.size.bit_length(), *map(int.bit_length, value.shape)))
        elif kind is bool or (kind is str and value.isidentifier()):
            key.append(value)
        elif kind in ATOMS:
            key.append((kind, int(value).bit_length()) if issubclass(kind, (int, np.integer)) else kind)
        elif kind in (list, tuple, dict):
            key.append((kind, len(value).bit_length()))
            inside = value.values() if kind is dict else value
        elif kind is FunctionType:
            key.append(value.__code__)
        else:
            key.append(id(kind))  # A metaclass may have a hash of its own.
            inside = attributes_of(value)
        if inside and len(pending) < _MAX_VALUES:
            pending += itertools.islice(inside, _MAX_ITEMS)
    return tuple(key)


def attributes_of(value: Any) -> Iterable[Any]:
    """Return an object's attributes, without running any code of its own."""
    kind: Any = type(value)
    if issubclass(kind, (type, ModuleType)) or type(descriptor(kind, "__dict__")) not in (
        GetSetDescriptorType,
        NoneType,
    ):
        return ()
    if kind.__new__ is object.__new__:  # Asking for its `__dict__` would make one, and slow every use of an attribute.
        return [item for item in gc.get_referents(value) if item is not kind]
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return ()
