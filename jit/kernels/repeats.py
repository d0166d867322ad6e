"""Marks the library's functions whose calls can be recorded and replayed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def repeatable(function: Function) -> Function:
    """Mark a function that makes one `Call`, queues all its work on that call's stream, and takes `out` by name."""
    return function
