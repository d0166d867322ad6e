"""`bytewarp.kernel`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack, overload

from bytewarp.core.kernel import Kernel
from bytewarp.core.methods import MethodKernel, is_method
from bytewarp.core.options import Options, OptionValues


@overload
def kernel(function: Callable[..., Any] | Kernel, /, **options: Unpack[OptionValues]) -> Kernel: ...
@overload
def kernel(**options: Unpack[OptionValues]) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Any = ..., /, **options: Unpack[OptionValues]) -> Any:
    """Make a function a kernel, which is compiled when it is first launched.

    - `boundscheck`: False removes the checks of indices and of integers that must fit a type.
    - `fastmath`: fuse every multiply-add, and allow approximate functions.
    - `safe`: compile only if no threads can race or diverge at a barrier. Otherwise raise `SafetyError`.
    - `shapes`: the shapes of arguments, as in `{"a": "m k", "x": "k"}`. Each launch checks them.
    - `block`: the block shape of every launch, which the compiler may then assume.
    - `max_threads`: no launch has more threads in a block.
    - `min_blocks`: ration registers so that this many blocks fit one multiprocessor.
    - `max_registers`: the most registers for each thread.
    - `cluster`: the blocks in each cluster, on sm_90 and later.
    - `cooperative`: all blocks of the grid run at once.
    - `dependent`: a launch may start before the one ahead of it in the stream has ended.
    - `max_depth`: the deepest recursion.
    - `transforms`: transforms of the MIR that run before the passes.
    - `passes`, `opt`: the MIR passes, by default `DEFAULT_PASSES`, and the level of LLVM's optimiser, from 0 to 3.
    - `backend`: a back end, or the name of one.
    - `lineinfo`: profilers and compute-sanitizer see the Python lines.
    """
    if isinstance(function, Kernel):
        return function.with_options(**options)
    checked = Options().updated(options)

    def decorate(function: Any) -> Kernel:
        return (MethodKernel if is_method(function) else Kernel)(function, checked)

    return decorate if function is ... else decorate(function)
