"""What a function of the library states so that `torch.compile`, autograd and autocast can use it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from bytewarp.core.interception import interceptor, torch_support

Function = TypeVar("Function", bound=Callable[..., Any])
Gradients = Mapping[str | tuple[str, ...], Callable[..., Any]]


class Declaration:
    """The arguments of `declare`."""

    __kernel_constant__ = True

    def __init__(self, function: Callable[..., Any], result: Callable[..., Any], gradients: Gradients, autocast: bool):
        self.function, self.result, self.autocast = function, result, autocast
        self.gradients = {(key,) if isinstance(key, str) else key: rule for key, rule in gradients.items()}
        self.name: str = function.__name__

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


def declare(
    function: Function, *, result: Callable[..., Any], gradients: Gradients | None = None, autocast: bool = False
) -> Function:
    """Return the public form of a function that writes no argument but the keyword `out`, if it has one.

    `result` and the rules in `gradients` name the ones that they need of the function's parameters.

    - `result` returns `(shape, dtype)`, or a list of those for a tuple of results, which are contiguous. It sees arrays
      as a `shape`, an `ndim` and a NumPy `dtype`. Extents may be symbolic, so it must not call `int` on one. An
      extent that depends on the data is None.
    - `gradients` has a rule for each differentiable parameter, or for a tuple of them. A rule works on torch tensors,
      by their methods and by declared functions. It may also name `result`, its gradient `grad`, and
      `<parameter>_shape`; only what it names is saved. Broadcast axes are summed for it, and the dtype is converted.
    - With `autocast`, float arguments take the 16-bit type of an enclosing `torch.autocast`.
    """
    declaration = Declaration(function, result, gradients or {}, autocast)

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None:
            return function(*arguments, **keywords)
        if torch.compiler.is_dynamo_compiling():
            return torch_support("dynamo").call_in_graph(
                torch_support("library").call, (declaration, arguments, keywords), {}
            )
        special = (autocast and torch._C._is_any_autocast_enabled()) or torch._C._len_torch_dispatch_stack()
        for value in (*arguments, *keywords.values()) if gradients else ():
            if getattr(value, "requires_grad", False):
                special = special or torch.is_grad_enabled()
        if special or interceptor():
            return torch_support("library").call(declaration, arguments, keywords)
        return function(*arguments, **keywords)

    wrapper.__module__ = "bytewarp.kernels"  # Where pickle finds it.
    return cast(Function, wrapper)
