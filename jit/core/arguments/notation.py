"""Argument types written as text, for compiling a kernel with no example arguments at hand."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from bytewarp.errors import LaunchError
from bytewarp.tracer import types
from bytewarp.tracer.signature import ArgumentType, ArrayType, ScalarType
from bytewarp.tracer.values.abstract import WEAK_TYPES, NumberType

_NOTATION = re.compile(r"(\w+)(?:\[((?::|::1)(?:,(?::|::1))*)?(\]))?")
_PYTHON_NUMBERS = {cls.__name__: number for cls, number in WEAK_TYPES.items()}


def argument_type(text: str) -> ArgumentType:
    """Return the type that `text` names, to give `Kernel.compile` in place of an example argument.

    "int", "float", "bool" and "complex" are Python's numbers, and "float32" is a NumPy scalar. "float32[:, ::1]" is a
    matrix with contiguous, aligned rows; an axis written ":" has any stride.
    """
    match = _NOTATION.fullmatch("".join(text.split())) if isinstance(text, str) else None
    dtype = _dtype(match[1]) if match else None
    number = None if dtype is None else NumberType.of_dtype(dtype)
    axes = match[2].split(",") if match and match[2] else []
    if match is None or dtype is None or number is None or axes.count("::1") > 1:
        raise LaunchError(f"{text!r} is not an argument type such as 'int', 'float32' or 'float32[:, ::1]'")
    if not match[3]:
        return ScalarType(_PYTHON_NUMBERS.get(match[1], number), small=match[1] == "int")
    unit_axis = axes.index("::1") if "::1" in axes else None
    return ArrayType(dtype, len(axes), unit_axis, aligned=unit_axis is not None or not axes)


def _dtype(name: str) -> np.dtype[Any] | None:
    try:
        known = [type.dtype for type in types.NUMBERS if type.dtype_name == name]
        return known[0] if known else np.dtype(name)
    except TypeError:
        return None
