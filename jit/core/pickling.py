"""Pickles a kernel by its code, what it captures and its options. Compiled code stays behind."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

import cloudpickle

from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics.rules import PYTHON


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "_reduce_by_parts"):  # A kernel, which must not start a pickler of its own.
            return value._reduce_by_parts()
        if value is PYTHON:
            return _imported, ("bytewarp.tracer.semantics.rules", "PYTHON")
        # Intrinsics are known by identity, so they go by name.
        if isinstance(value, Primitive) or type(value).__module__.startswith("bytewarp.lowering."):
            for module in (sys.modules["bytewarp"], sys.modules.get(value.__module__)):
                for name, item in getattr(module, "__dict__", {}).items():
                    if item is value and module is not None and module.__name__ != "__main__":
                        return _imported, (module.__name__, name)
        return super().reducer_override(value)


def _imported(module: str, name: str) -> Any:
    return getattr(__import__(module, fromlist=[name]), name)


def dumps(value: object) -> bytes:
    """Pickle a kernel or a function by value."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def loads(pickled: bytes) -> Any:
    return pickle.loads(pickled)
