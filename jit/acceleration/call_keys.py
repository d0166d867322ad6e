"""The keys by which calls that gained nothing are remembered: the rough sizes of their arguments."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from types import FunctionType, GetSetDescriptorType, ModuleType, NoneType
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.host.reach import ATOMS, descriptor

CallKey = tuple[Any, ...]

_MAX_ITEMS = 16
"""How many items of one container, or attributes of one object, are described."""
_MAX_VALUES = 64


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
            inside = _attributes(value)
        if inside and len(pending) < _MAX_VALUES:
            pending += itertools.islice(inside, _MAX_ITEMS)
    return tuple(key)


def _attributes(value: Any) -> Iterable[Any]:
    """Return an object's attributes, without running any code of its own."""
    kind = type(value)
    if issubclass(kind, (type, ModuleType)) or type(descriptor(kind, "__dict__")) not in (
        GetSetDescriptorType,
        NoneType,
    ):
        return ()
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return ()
