"""`bytewarp.kernel`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack, overload

from bytewarp.core.kernel import Kernel
from bytewarp.core.options import Options, OptionValues


@overload
def kernel(function: Callable[..., Any] | Kernel, /, **options: Unpack[OptionValues]) -> Kernel: ...
@overload
def kernel(**options: Unpack[OptionValues]) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Any = ..., /, **options: Unpack[OptionValues]) -> Any:
    """Make a function a kernel, which is compiled when it is first launched.

    boundscheck    False removes the checks of indices and of integers that must fit a type.
    safe           Compile only if no threads can race or diverge at a barrier. Otherwise raise `SafetyError`.
    shapes         The shapes of arguments, as in {"a": "m k", "x": "k"}. Each launch checks them.
    block          The block shape of every launch, which the compiler may then assume.
    max_threads    No launch has more threads in a block.
    min_blocks     Ration registers so that this many blocks fit one multiprocessor.
    max_registers  The most registers for each thread.
    cluster        The blocks in each cluster, on sm_90 and later.
    cooperative    All blocks of the grid run at once.
    dependent      A launch may start before the one ahead of it in the stream has ended.
    max_depth      The deepest recursion.
    passes, opt    The MIR passes, by default `DEFAULT_PASSES`, and the level of LLVM's optimiser, from 0 to 3.
    backend        A back end, or the name of one.
    lineinfo       Profilers and compute-sanitizer see the Python lines.
    """
    if isinstance(function, Kernel):
        return function.with_options(**options)
    checked = Options().updated(options)
    if function is ...:
        return lambda function: Kernel(function, checked)
    return Kernel(function, checked)
