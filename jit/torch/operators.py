"""Registers a host function, or a pair of kernels, as a PyTorch operator."""

from __future__ import annotations

import contextlib
import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree

from bytewarp import runtime
from bytewarp.core.interception import intercepting
from bytewarp.deferred.by_name import parameter_names
from bytewarp.errors import LaunchError
from bytewarp.torch import caches, graph, saving

if TYPE_CHECKING:
    from bytewarp.core.kernel import Kernel

Configure = Callable[..., Callable[..., None]]
_GRADIENT = "grad_"


def operator(
    name: str,
    *,
    backward: Callable[..., Any] | None = None,
    results: Sequence[str] = ("result",),
    mutates: Sequence[str] = (),
) -> Callable[[Callable[..., Any]], Any]:
    """Decorate a host function that allocates and launches, to get the operator `name`, as in "library::norm".

    The function has torch's type annotations. It returns new tensors, which `results` names, and writes no argument
    but those in `mutates`. To find the results' shapes, torch calls it on fake tensors, and its launches do nothing.

    `backward` is a host function too. It chooses its arguments by name: any parameter or result, `grad_<result>`,
    `<parameter>_shape` and `<parameter>_dtype`. Only those are saved. It returns a gradient, or None, for each
    parameter that is annotated as a tensor. A result whose gradient it does not take is not differentiable.
    """

    def register(function: Callable[..., Any]) -> Any:
        signature = inspect.signature(function, eval_str=True)

        def dry_run(*arguments: Any, **keywords: Any) -> Any:
            with intercepting(graph.skip_launch):
                made = function(*arguments, **keywords)
            caches.add_to_keys(name, made)
            return made

        run: Any = _where_tensors_are(function)
        run.__signature__ = signature
        rule = None if backward is None else _Backward(name, backward, signature, results)
        defined = torch.library.custom_op(name, run, mutates_args=mutates)
        defined.register_fake(dry_run)
        if rule is not None:
            defined.register_autograd(rule.differentiate, setup_context=rule.remember)
        return defined

    return register


class _Backward:
    """The backward function of an operator, and what it needs of each call."""

    def __init__(self, name: str, function: Any, forward: inspect.Signature, results: Sequence[str]) -> None:
        self.name, self.function = f"the backward of {name}", _where_tensors_are(function)
        self.names, self.results = parameter_names(function), results
        self.inputs = [key for key, item in forward.parameters.items() if item.kind is not item.KEYWORD_ONLY]
        self.tensors = _tensor_parameters(forward)
        _check_names(
            function.__name__,
            self.names,
            [*forward.parameters, *results, *_gradients_of(results), *saving.described(self.tensors)],
        )

    def remember(self, ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Any = ()) -> None:
        outputs = output if isinstance(output, tuple) or len(self.results) > 1 else (output,)
        if len(outputs) != len(self.results):
            raise LaunchError(f"{self.name} needs a name in `results` for each of {len(outputs)}, not {self.results}")
        values = dict(zip((*self.inputs, *self.results), (*inputs, *outputs), strict=True), **dict(keyword_only_inputs))
        saving.save(ctx, values, self.names)
        constant = [values[name] for name in self.results if _GRADIENT + name not in self.names]
        ctx.mark_non_differentiable(*_pytree.tree_leaves(constant))

    def differentiate(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        grads = _pytree.tree_map_only(torch.Tensor, saving.resolved, grads)
        known = saving.saved(ctx) | dict(zip(_gradients_of(self.results), grads, strict=True))
        run = functools.partial(graph.trace_call, self.name, self.function) if graph.is_tracing() else self.function
        found = run(**{name: known[name] for name in self.names})
        found = found if isinstance(found, tuple) else (found,)
        if len(found) != len(self.tensors):
            raise LaunchError(f"{self.name} must return a gradient or None for each of {self.tensors}")
        gradients = dict(zip(self.tensors, found, strict=True))
        # The dispatcher leaves out trailing arguments that have their default values.
        return tuple(gradients.get(name) for name in self.inputs[: len(ctx.needs_input_grad)])


def custom_op(
    name: str,
    kernel: Kernel,
    *,
    backward: Kernel | None = None,
    launch: Configure | None = None,
    backward_launch: Configure | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Decorate a function that allocates an operator's results, to get the operator `name`, as in "library::relu".

    The function has torch's type annotations, and returns new tensors. `kernel` takes its arguments, then those.

    `backward` chooses its arguments by name: any parameter of `kernel`, `grad_<result>` to read, and `grad_<argument>`,
    which starts as zeros, to write.

    A kernel gets a thread for each element of the first result. For another shape, `launch` or `backward_launch` is
    called with the kernel and its arguments, and returns `kernel[grid, block]`.
    """

    def register(allocate: Callable[..., Any]) -> Any:
        signature, names = inspect.signature(allocate, eval_str=True), parameter_names(kernel.function)
        inputs = list(signature.parameters.values())
        if len(names) <= len(inputs) or any(item.kind is not item.POSITIONAL_OR_KEYWORD for item in inputs):
            raise LaunchError(
                f"{allocate.__name__} must have plain positional parameters, and {kernel.function.__name__} must take "
                "those and then the results"
            )
        results = [f"result{index}" for index in range(len(names) - len(inputs))]

        def forward(*arguments: Any) -> Any:
            # The dispatcher leaves out trailing arguments that have their default values.
            arguments += tuple(item.default for item in inputs[len(arguments) :])
            made = allocate(*arguments)
            _launch(kernel, launch, (*arguments, *_pytree.tree_leaves(made)), len(inputs))
            return made

        vars(forward)["__signature__"] = signature
        rule = backward and _kernel_as_backward(backward, backward_launch, names, signature, results)
        return operator(name, backward=rule, results=results)(forward)

    return register


def _kernel_as_backward(
    kernel: Kernel, launch: Configure | None, forward: Sequence[str], signature: inspect.Signature, results: list[str]
) -> Any:
    """Return a backward function that launches a kernel, whose names are those of the `forward` kernel."""
    names, tensors = parameter_names(kernel.function), _tensor_parameters(signature)
    aliases = dict(zip(forward, (*signature.parameters, *results), strict=True))
    written = {_GRADIENT + name: alias for name, alias in aliases.items() if alias in tensors}
    read = {_GRADIENT + name: _GRADIENT + alias for name, alias in aliases.items() if alias in results}
    _check_names(kernel.function.__name__, names, [*aliases, *written, *read])
    if written.keys().isdisjoint(names) or read.keys().isdisjoint(names):
        raise LaunchError(f"{kernel.function.__name__} must take the gradients of a result and of an argument")
    given = {name: alias for name, alias in (aliases | read).items() if name in names}
    written = {name: alias for name, alias in written.items() if name in names}
    first = names.index(next(name for name in read if name in names))

    def backward(**values: Any) -> tuple[Any, ...]:
        like = values[given[names[first]]]
        zeros = {it: like.new_zeros(values[f"{it}_shape"], dtype=values[f"{it}_dtype"]) for it in written.values()}
        _launch(kernel, launch, [values[given[it]] if it in given else zeros[written[it]] for it in names], first)
        return tuple(map(zeros.get, tensors))

    taken = [*given.values(), *saving.described(written.values())]
    vars(backward)["__signature__"] = inspect.Signature(
        [inspect.Parameter(it, inspect.Parameter.KEYWORD_ONLY) for it in taken]
    )
    return backward


def _launch(kernel: Kernel, launch: Configure | None, arguments: Sequence[Any], result: int) -> None:
    (kernel.over(arguments[result].numel()) if launch is None else launch(kernel, *arguments))(*arguments)


def _where_tensors_are(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function compute on the CPU if its tensors are all there, so that they do not travel to a GPU and back."""

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        tensors = saving.tensors_in((arguments, keywords))
        with runtime.cpu_device if tensors and all(it.is_cpu for it in tensors) else contextlib.nullcontext():
            return function(*arguments, **keywords)

    return run


def _tensor_parameters(signature: inspect.Signature) -> list[str]:
    """Return the parameters whose annotation is a tensor, an optional one, or a list of them."""

    def has_tensor(annotation: Any) -> bool:
        return annotation is torch.Tensor or any(map(has_tensor, typing.get_args(annotation)))

    return [name for name, item in signature.parameters.items() if has_tensor(item.annotation)]


def _gradients_of(names: Sequence[str]) -> list[str]:
    return [_GRADIENT + name for name in names]


def _check_names(function: str, names: Sequence[str], allowed: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in allowed]:
        raise LaunchError(f"{function} takes {unknown}, but may take only {allowed}")
