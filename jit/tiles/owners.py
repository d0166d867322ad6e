"""Tiles that belong to one warp or warpgroup, and not to the block."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

from bytewarp.errors import CompileError
from bytewarp.tiles import handles, operations
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.compile_time import changed_options
from bytewarp.tracer.values.abstract import Abstract

_P = ParamSpec("_P")
_R = TypeVar("_R")
_THREADS = {"warp": 32, "warpgroup": 128}


@Primitive
def _call(context: Context, threads: Abstract, function: Abstract, /, *arguments: Any, **keywords: Any) -> Abstract:
    count, block = context.static(threads, "the owner"), handles.block_threads(context)
    if block % count:
        raise CompileError(f"a block of {block} threads does not divide into owners of {count}")
    context.emit(operations.OWNERS, count=block // count, threads=count)
    with changed_options(context, tile_threads=count):
        return context.call(function, arguments, keywords)


def owned_by(owner: Literal["warp", "warpgroup"]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Return a decorator for a device function in which each "warp" or "warpgroup" has tiles of its own.

    Owners may take different branches and views, as `bw.warp.index()` or `bw.warpgroup.index()` decides.
    """
    if owner not in _THREADS:
        raise ValueError(f'a tile\'s owner is "warp" or "warpgroup", not {owner!r}')
    threads = _THREADS[owner]

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        return functools.wraps(function)(
            lambda *arguments, **keywords: _call(threads, function, *arguments, **keywords)
        )

    return decorate
