"""Lets a library function skip its planning when it is called again on arrays with the same layouts."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import bytewarp as bw
from bytewarp.core.replay import Capture, capturing
from bytewarp.core.replay.cache import Miss, ReplayCache
from bytewarp.core.replay.recording import NotReplayable, Recording

Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_SCRATCH_BYTES = 16 << 20
"""A call that needs more scratch memory takes far longer to run than to plan."""


def repeatable(function: Function) -> Function:
    """Wrap a function that takes `out` by name, and queues work only by launches and `replay.copy`."""
    cache = ReplayCache(function.__name__)

    @functools.wraps(function)
    def wrapper(*arguments: Any, out: Any = None, **keywords: Any) -> Any:
        if capturing.get() is None:
            found = cache.replay(len(arguments), *arguments, *keywords, *keywords.values(), out)
            if type(found) is not Miss:
                return found
            if found.arrays and cache.is_due(found.key):
                return _record(cache, found, out, functools.partial(function, *arguments, out=out, **keywords))
        return function(*arguments, out=out, **keywords)

    return cast(Function, wrapper)


def _record(cache: ReplayCache, call: Miss, out: Any, work: Callable[[], Any]) -> Any:
    """Make a call, and keep its launches."""
    with Capture(_MAX_SCRATCH_BYTES) as capture:
        capture.exclude(call.arrays)
        result = work()
    block = len(call.arrays) - (out is not None)
    like = next((n for n, array in enumerate(call.arrays) if isinstance(array, type(result))), 0)
    with contextlib.suppress(NotReplayable, bw.LaunchError):
        recording = Recording(capture, call.arrays, [[bw.asarray(result)]] if out is None else [])
        if block in recording.written:
            cache.add(call.key, recording, operator.itemgetter(block), like)
    return result
