"""What a function of the library states so that `torch.compile`, autograd, autocast and JAX can use it."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar, cast

from bytewarp.core.interception import interceptor, torch_support
from bytewarp.deferred.by_name import call_by_name, parameter_names

Function = TypeVar("Function", bound=Callable[..., Any])
Gradients = Mapping[str | tuple[str, ...], Callable[..., Any]]


class Declaration:
    """The arguments of `declare`."""

    __kernel_constant__ = True

    def __init__(
        self,
        function: Callable[..., Any],
        result: Callable[..., Any],
        gradients: Gradients,
        forward: Declaration | None,
        autocast: bool,
    ) -> None:
        self.function, self.result, self.forward, self.autocast = function, result, forward, autocast
        self.gradients = {(key,) if isinstance(key, str) else key: rule for key, rule in gradients.items()}
        self.name: str = function.__name__

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return the value of each parameter."""
        bound = self.signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return bound.arguments

    def differentiable(self, values: Mapping[str, Any]) -> set[str]:
        """Return the parameters that have gradients in a call. A rule knows only of the functions that it names."""
        functions = functions_in(values).keys()
        named = all(functions <= set(parameter_names(rule)) for rule in self.gradients.values())
        return {name for names in self.gradients for name in names} if named else set()

    def rules_for(self, wanted: Collection[str]) -> dict[tuple[str, ...], Callable[..., Any]]:
        return {names: rule for names, rule in self.gradients.items() if any(name in wanted for name in names)}

    def apply_rules(self, known: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Any]:
        """Return the gradients of at least the `wanted` parameters. `known` has all that their rules name."""
        gradients: dict[str, Any] = {}
        for names, rule in self.rules_for(wanted).items():
            found = call_by_name(rule, known)
            gradients.update(zip(names, found if len(names) > 1 else (found,), strict=True))
        return gradients


def functions_in(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if callable(value) and not isinstance(value, type)}


def declare(
    function: Function,
    *,
    result: Callable[..., Any],
    gradients: Gradients | None = None,
    forward: Callable[..., Any] | None = None,
    autocast: bool = False,
    jax: bool = False,
) -> Function:
    """Return the public form of a function that writes no argument but the keyword `out`, if it has one.

    `result` and the rules in `gradients` name the ones that they need of the function's parameters.

    - `result` returns `(shape, dtype)`, or a list of those for a tuple of results, which are contiguous. It sees arrays
      as a `shape`, an `ndim` and a NumPy `dtype`. Extents may be symbolic, so it must not call `int` on one. An
      extent that depends on the data is None.
    - `gradients` has a rule for each differentiable parameter, or for a tuple of them. A rule takes torch's or JAX's
      arrays, so it keeps to the methods of both, `portable.py` and declared functions. It may also name `result`, its
      gradient `grad`, and `<parameter>_shape`; only what it names is saved. Broadcast axes are summed for it, and the
      dtype is converted. Complex gradients are as in torch.
      A call that is given a function has a gradient only if the rules name that parameter.
    - `forward` is a declared function that runs in this one's place when a gradient is wanted. It returns the result
      and one more array, which a rule may name as `saved`.
    - With `autocast`, float arguments take the 16-bit type of an enclosing `torch.autocast`.
    - A call on values that JAX is tracing is an operation of JAX. With `jax`, so is one on its concrete arrays.
    """
    declaration = Declaration(function, result, gradients or {}, forward and vars(forward)["_declaration"], autocast)

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return torch_support("dynamo").call_in_graph(
                torch_support("library").call, (declaration, arguments, keywords), {}
            )
        if "jax" in sys.modules and _has_jax_value(jax, *arguments, *keywords.values()):
            return importlib.import_module("bytewarp.jax.library").call(declaration, arguments, keywords)
        if torch is None:
            return function(*arguments, **keywords)
        special = (autocast and torch._C._is_any_autocast_enabled()) or torch._C._len_torch_dispatch_stack()
        for value in (*arguments, *keywords.values()) if gradients else ():
            if getattr(value, "requires_grad", False):
                special = special or torch.is_grad_enabled()
        if special or interceptor() or type(keywords.get("dtype")) is torch.dtype:
            return torch_support("library").call(declaration, arguments, keywords)
        return function(*arguments, **keywords)

    wrapper.__module__ = "bytewarp.kernels"  # Where pickle finds it.
    vars(wrapper)["_declaration"] = declaration
    return cast(Function, wrapper)


def _has_jax_value(or_concrete: bool, *values: Any) -> bool:
    kind = (
        getattr(sys.modules.get("jax"), "Array", ())
        if or_concrete
        else getattr(sys.modules.get("jax.core"), "Tracer", ())
    )
    return any(isinstance(value, kind) for value in values)
