"""Lets a library function skip its planning when it is called again on arrays with the same layouts."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from bytewarp import runtime
from bytewarp.core import replay
from bytewarp.core.replay import capturing, identify_call
from bytewarp.errors import LaunchError

Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_SCRATCH_BYTES = 16 << 20
"""A call that needs more scratch memory takes far longer to run than to plan."""


def repeatable(function: Function) -> Function:
    """Wrap a function that takes `out` by name, and queues work only by launches and `replay.copy`."""
    cache, name = replay.ReplayCache(), function.__name__

    @functools.wraps(function)
    def wrapper(*arguments: Any, out: Any = None, **keywords: Any) -> Any:
        try:
            key, arrays, addresses = identify_call((len(arguments), *arguments, *keywords, *keywords.values(), out))
        except Exception:  # The function itself says what is wrong, if anything.
            arrays = []
        if arrays and capturing.get() is None:
            for recording, result in cache.recordings.get(key, ()):
                if (blocks := recording.replay(name, arrays, addresses)) is not None:
                    return blocks[result]
            if cache.should_record(key):
                return _record(cache, key, arrays, out, lambda: function(*arguments, out=out, **keywords))
        return function(*arguments, out=out, **keywords)

    wrapper.__module__ = "bytewarp.kernels"  # Where pickle finds it.
    return cast(Function, wrapper)


def _record(cache: replay.ReplayCache, key: Any, arrays: list[Any], out: Any, call: Callable[[], Any]) -> Any:
    """Make a call, and keep its launches with the number of the block that is its result."""
    views = [runtime.borrow(array) for array in arrays]
    with replay.Capture(_MAX_SCRATCH_BYTES) as capture:
        capture.exclude(views)
        result = call()
    library, block = runtime.adapter_for(type(result)), len(arrays) - (out is not None)
    like = next((n for n, array in enumerate(arrays) if runtime.adapter_for(type(array)) is library), 0)
    with contextlib.suppress(replay.NotReplayable, LaunchError):
        recording = replay.Recording(capture, arrays, [[runtime.borrow(result)]] if out is None else [], like)
        if block in recording.written:
            cache.add(key, recording, block)
    return result
