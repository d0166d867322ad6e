"""Subclasses of the number and array types, whose instances a kernel holds at run time as bare numbers and arrays."""

from __future__ import annotations

import numpy as np

_BARE = (int, float, complex, np.generic, np.ndarray)
_TRUSTED_PACKAGES = ("bytewarp", "enum", "ml_dtypes")
_TRUSTED_CLASSES = (np.memmap, np.recarray, np.record)
_HOST_ONLY = frozenset(
    f"__{name}__"
    for name in "new init init_subclass class_getitem array_finalize array_wrap array_priority copy deepcopy reduce "
    "reduce_ex getnewargs getstate setstate del doc module dict".split()
)
HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8
"""Bits of a class's `__flags__`."""


def is_mutable_class(cls: type) -> bool:
    """Say whether a program can change this class, as it can one that is written in Python."""
    return cls.__flags__ & (HEAP_TYPE | IMMUTABLE_TYPE) == HEAP_TYPE


def _is_users(cls: type) -> bool:
    return is_mutable_class(cls) and str(cls.__module__).partition(".")[0] not in _TRUSTED_PACKAGES


def overridden_member(cls: type) -> str | None:
    """Name a method or property by which a subclass of a number or array type behaves unlike that type, if any."""
    if not issubclass(cls, _BARE) or not _is_users(cls):
        return None
    native = next(base for base in cls.__mro__ if issubclass(base, _BARE) and not base.__flags__ & HEAP_TYPE)
    for base in cls.__mro__:
        if _is_users(base) and base not in _TRUSTED_CLASSES:
            for name, member in vars(base).items():
                is_special = name.startswith("__") and callable(member)
                # An enum copies some of its bases' methods into itself.
                is_copied = hasattr(member, "__objclass__") or getattr(member, "__module__", None) == "enum"
                if name not in _HOST_ONLY and not is_copied and (is_special or hasattr(native, name)):
                    return name
    return None


def is_erased(cls: type) -> bool:
    """Say whether an argument of this class arrives as its number or array type, so that no kernel can tell it."""
    is_enum = hasattr(cls, "__members__")
    return issubclass(cls, _BARE) and _is_users(cls) and not is_enum and overridden_member(cls) is None
