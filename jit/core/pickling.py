"""Pickles a kernel by its code, what it captures and its options. Compiled code stays behind."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

import cloudpickle

import bytewarp
from bytewarp.core.kernel import Kernel
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics.rules import PYTHON


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Kernel:
            return Kernel, (value.function, value._options)
        if value is PYTHON:
            return _imported, ("bytewarp.tracer.semantics.rules", "PYTHON")
        # Intrinsics are known by identity, so they go by name.
        if isinstance(value, Primitive) or type(value).__module__.startswith("bytewarp.lowering."):
            for module in (bytewarp, sys.modules.get(value.__module__)):
                for name, item in getattr(module, "__dict__", {}).items():
                    if item is value and module is not None and module.__name__ != "__main__":
                        return _imported, (module.__name__, name)
        return super().reducer_override(value)


def _imported(module: str, name: str) -> Any:
    return getattr(__import__(module, fromlist=[name]), name)


def dumps(kernel: Kernel) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(kernel)
    return buffer.getvalue()


def loads(pickled: bytes) -> Kernel:
    kernel: Kernel = pickle.loads(pickled)
    return kernel
