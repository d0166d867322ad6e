"""Lets a library function skip its planning when it is called again on arrays with the same layouts."""

import contextlib
import functools
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import bytewarp as bw
from bytewarp.core.replay import Capture, capturing
from bytewarp.core.replay.cache import Miss, ReplayCache
from bytewarp.core.replay.recording import NotReplayable, Recording

Function = TypeVar("Function", bound=Callable[..., Any])

_SMALL_SCRATCH_BYTES = 1 << 20
"""Beyond this, a replay may take no more scratch memory than the call itself did."""


def repeatable(function: Function) -> Function:
    """Wrap a function that takes any `out` by name, and queues work only by launches and `replay.copy`."""
    cache = ReplayCache(function.__name__)

    @functools.wraps(function)
    def wrapper(*arguments: Any, out: Any = None, **keywords: Any) -> Any:
        named = keywords if out is None else {**keywords, "out": out}
        if capturing.get() is None:
            user_code = bool(arguments) and type(arguments[0]) in (FunctionType, BuiltinFunctionType)
            values = (_function_key(arguments[0]), *arguments[1:]) if user_code else arguments
            found = cache.replay(len(arguments), *values, *keywords, *keywords.values(), out)
            if type(found) is not Miss:
                return found
            if found.arrays and cache.is_due(found.key):
                work = functools.partial(function, *arguments, **named)
                return _record(cache, found, out, work, user_code)
        return function(*arguments, **named)

    return cast(Function, wrapper)


def _function_key(function: Any) -> Any:
    """Return an immutable value that stands for a function, or the function itself if it holds values of its own."""
    if type(function) is BuiltinFunctionType:
        return (function.__module__, function.__name__) if isinstance(function.__self__, ModuleType) else function
    holds_values = function.__closure__ or function.__defaults__ or function.__kwdefaults__ or function.__dict__
    return function if holds_values else (function.__code__, id(function.__globals__))


def _record(cache: ReplayCache, call: Miss, out: Any, work: Callable[[], Any], user_code: bool) -> Any:
    """Make a call, and keep its launches."""
    with Capture(user_code=user_code) as capture:
        capture.exclude(call.arrays)
        result = work()
    results, first = result if type(result) is tuple else (result,), len(call.arrays) - (out is not None)
    blocks = range(first, first + len(results))
    like = next((n for n, array in enumerate(call.arrays) if isinstance(array, type(results[0]))), 0)
    with contextlib.suppress(NotReplayable, bw.LaunchError):
        recording = Recording(capture, call.arrays, [[bw.asarray(it)] for it in results] if out is None else [])
        is_lean = recording.scratch_bytes <= max(capture.peak_bytes, _SMALL_SCRATCH_BYTES)
        if is_lean and set(blocks) <= set(recording.written):
            cache.add(call.key, recording, operator.itemgetter(*blocks), like)
    return result
