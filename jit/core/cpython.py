"""Spares a compiler two of CPython's costs."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

R = TypeVar("R")


def run_compiler(work: Callable[..., R], *arguments: Any) -> R:
    """Call a function that recurses deeply, and makes many objects and few cycles.

    The garbage collector is paused, since each full collection would also walk all the program's own objects.
    """
    collects = gc.isenabled()
    gc.disable()
    try:
        return work(*arguments)
    finally:
        if collects:
            gc.enable()


# CPython keeps frames in small chunks, and maps and unmaps one whenever a call crosses the end of another. The tracer
# can do that thousands of times. A frame of this size gets a chunk with room for all of it.
run_compiler.__code__ = run_compiler.__code__.replace(co_stacksize=1 << 15)
