"""What a pass, a transform, an intrinsic, a taught function or a back end needs of the compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

from bytewarp.lowering.backends.protocol import Artifact, Backend, Program, find_backend, register_backend
from bytewarp.lowering.intrinsic import Declaration, Effect, Expansion, Intrinsic, Needs
from bytewarp.lowering.passes import Cursor, fuse_multiply_add, remove_dead_code, rewrite
from bytewarp.lowering.requests import (
    request_alignment,
    request_gradient,
    request_scratch,
    request_tensor_map,
    request_value,
)
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Module, Operation, Value
from bytewarp.tracer.mir.parser import parse_module
from bytewarp.tracer.mir.printer import format_module
from bytewarp.tracer.overloads import teach
from bytewarp.tracer.values.abstract import Array, Scalar

__all__ = [
    "Constant", "Cursor", "Module", "Operation", "Value", "format_module", "ops", "parse_module", "rewrite", "types",
    "fuse_multiply_add", "remove_dead_code",
    "request_alignment", "request_gradient", "request_scratch", "request_tensor_map", "request_value",
    "Array", "Context", "Effect", "Expansion", "Needs", "Scalar", "intrinsic", "teach",
    "Artifact", "Backend", "Program", "find_backend", "register_backend",
]  # fmt: skip


def intrinsic(**declared: Unpack[Declaration]) -> Callable[[Callable[..., Any]], Intrinsic]:
    """Declare a new operation. The decorated function runs at compile time, checks the arguments and emits it."""

    def declare(rule: Callable[..., Any]) -> Intrinsic:
        # The compiler knows some of its own operations by name, so a user's must never share one.
        named = declared.copy()
        named["name"] = f"user_{declared.get('name', rule.__name__)}"
        return Intrinsic(rule, **named)

    return declare
