"""Calls a function with the values that its parameters name."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any


@functools.cache
def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def call_by_name(function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    return function(**{name: values[name] for name in parameter_names(function)})
