"""Fingerprints: descriptions of host objects that are alike in every process, for the keys of the disk cache."""

from __future__ import annotations

import enum
import hashlib
import operator
import sys
from types import CodeType, FunctionType, GenericAlias, ModuleType, UnionType
from typing import Any

import numpy as np

from bytewarp.tracer import sets
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.subclasses import HEAP_TYPE
from bytewarp.tracer.torch_names import is_torch_dtype

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})


def is_shipped(holder: Any) -> bool:
    """Say whether bytewarp defines this function, class or instance."""
    return str(getattr(holder, "__module__", "")).startswith("bytewarp.")


def is_opaque(value: Any) -> bool:
    """Say whether one of bytewarp's factories made this object, so that neither its type nor reads tell it apart."""
    maker = value.rule if isinstance(value, Primitive) else type(value)
    return "<" in maker.__qualname__ and is_shipped(maker)


def exported_name(value: Any) -> str | None:
    module = (value.rule if isinstance(value, Primitive) else type(value)).__module__
    return next((f"{module}.{name}" for name, found in vars(sys.modules[module]).items() if found is value), None)


def _code_fingerprint(code: CodeType) -> str:
    parts = (
        (code.co_code, code.co_linetable, code.co_exceptiontable, code.co_filename, code.co_qualname),
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars, code.co_firstlineno, code.co_flags),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, fingerprint(code.co_consts)),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def fingerprint(value: Any) -> str:
    """Describe an object alike in every process. What can change in it is left to the reads that reach it."""
    kind = type(value)
    if kind is int:
        return hex(value)
    if kind is bytes:
        return hashlib.sha256(value).hexdigest()
    if kind in (float, complex) or isinstance(value, np.generic):
        return f"{np.asarray(value).dtype!r}:{kind.__name__}:{np.asarray(value).tobytes().hex()}"
    if kind in ATOMS or isinstance(value, (np.dtype, np.ufunc, np.finfo, np.iinfo, GenericAlias, UnionType)):
        return repr(value)
    if is_torch_dtype(value) or (kind.__module__ == "typing" and not isinstance(value, type)):
        return repr(value)
    if isinstance(value, tuple):
        return f"{fingerprint(kind)}({','.join(map(fingerprint, value))})"
    if kind is slice:
        return f"slice{fingerprint((value.start, value.stop, value.step))}"
    if kind in (operator.itemgetter, operator.attrgetter):
        return f"{kind.__name__}{fingerprint(value.__reduce__()[1])}"
    if kind is frozenset:
        items = map(fingerprint, value)
        return f"{{{','.join(items if sets.has_stable_order(value) else sorted(items))}}}"
    if kind is CodeType:
        return _code_fingerprint(value)
    if isinstance(value, enum.Enum):
        return f"{fingerprint(kind)}.{value._name_}={fingerprint(value._value_)}"
    if isinstance(value, type):
        names = ",".join(f"{base.__module__}.{base.__qualname__}" for base in value.__mro__[:-1] or [object])
        if issubclass(value, enum.Enum):
            names += fingerprint(tuple((name, member._value_) for name, member in value.__members__.items()))
        return f"<{value.__name__} {names}>"
    if isinstance(value, ModuleType):
        return f"module {value.__name__}"
    if is_opaque(value):
        return f"built-in {exported_name(value)}"
    if isinstance(value, Primitive):
        return f"primitive {value.rule.__module__}.{value.rule.__qualname__} {getattr(value, 'name', '')}"
    for base in (int, float, complex, str):
        if isinstance(value, base):
            return f"{fingerprint(kind)} {base.__repr__(value)}"
    for plain in (bytes, frozenset):
        if isinstance(value, plain):
            return f"{fingerprint(kind)} {fingerprint(plain(value))}"
    if callable(value) and (kind is FunctionType or not kind.__flags__ & HEAP_TYPE):
        owner = getattr(value, "__self__", None)
        return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')} {fingerprint(owner)}"
    return f"instance of {fingerprint(kind)}"
