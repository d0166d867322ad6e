"""Registers a kernel as a PyTorch operator, which autograd and `torch.compile` understand."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from bytewarp import runtime
from bytewarp.errors import LaunchError

if TYPE_CHECKING:
    from bytewarp.core.kernel import Kernel

__all__ = ["custom_op"]

torch: Any = importlib.import_module("torch")

Configure = Callable[..., Callable[..., None]]
_GRADIENT = "grad_"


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
        signature = inspect.signature(allocate, eval_str=True)
        inputs, names = list(signature.parameters.values()), _parameter_names(kernel)
        if len(names) <= len(inputs) or any(item.kind is not item.POSITIONAL_OR_KEYWORD for item in inputs):
            raise LaunchError(
                f"{allocate.__name__} must have plain positional parameters, and {kernel.function.__name__} must take "
                "those and then the results"
            )
        adjoint = None if backward is None else _Backward(backward, backward_launch, names, inputs)

        def forward(*arguments: Any) -> Any:
            # The dispatcher leaves out trailing arguments that have their default values.
            arguments += tuple(item.default for item in inputs[len(arguments) :])
            results = allocate(*arguments)
            _run(kernel, launch, (*arguments, *_as_tuple(results)), len(inputs))
            return results

        operator = _define(name, forward, signature, ())
        operator.register_fake(allocate)
        if adjoint is not None:
            adjoint.attach(operator, f"{name}_backward")
        return operator

    return register


class _Backward:
    """A backward kernel, as an operator of its own that writes the gradients in place."""

    def __init__(
        self, kernel: Kernel, launch: Configure | None, forward_names: list[str], inputs: list[inspect.Parameter]
    ) -> None:
        self.kernel, self.launch = kernel, launch
        self.names = _parameter_names(kernel)
        self.forward_names = forward_names
        self.inputs, self.results = forward_names[: len(inputs)], forward_names[len(inputs) :]
        self.types = {name: item.annotation for name, item in zip(self.inputs, inputs, strict=True)}
        tensors = [name for name in forward_names if self.types.get(name, torch.Tensor) is torch.Tensor]
        allowed = forward_names + [_GRADIENT + name for name in tensors]
        if unknown := [name for name in self.names if name not in allowed]:
            raise LaunchError(f"{kernel.function.__name__} takes {unknown}, but may take only {allowed}")
        self.written = [_GRADIENT + name for name in self.inputs if _GRADIENT + name in self.names]
        self.read = [_GRADIENT + name for name in self.results if _GRADIENT + name in self.names]
        if not (self.written and self.read):
            raise LaunchError(f"{kernel.function.__name__} must take the gradients of a result and of an argument")

    def attach(self, forward: Any, name: str) -> None:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(key, kind, annotation=self.types.get(key, torch.Tensor)) for key in self.names]

        def run(*arguments: Any) -> None:
            _run(self.kernel, self.launch, arguments, self.names.index(self.read[0]))

        self.operator = _define(name, run, inspect.Signature(parameters, return_annotation=None), self.written)
        forward.register_autograd(self.differentiate, setup_context=self.remember)

    def remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        values = dict(zip(self.forward_names, (*inputs, *_as_tuple(output)), strict=True))
        needed = {name: value for name, value in values.items() if name in self.names}
        ctx.tensor_names = [name for name, value in needed.items() if isinstance(value, torch.Tensor)]
        ctx.save_for_backward(*(needed.pop(name) for name in ctx.tensor_names))
        ctx.other_values = needed
        likes = {name: values[name.removeprefix(_GRADIENT)] for name in self.written}
        ctx.gradient_layouts = {name: (like.shape, like.dtype, like.device) for name, like in likes.items()}

    def differentiate(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        values = {**ctx.other_values, **dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))}
        values.update(zip((_GRADIENT + name for name in self.results), gradients, strict=True))
        for name, (shape, dtype, device) in ctx.gradient_layouts.items():
            values[name] = torch.zeros(shape, dtype=dtype, device=device)
        self.operator(*(values[name] for name in self.names))
        return tuple(values.get(_GRADIENT + name) for name in self.inputs)


def _define(name: str, function: Any, signature: inspect.Signature, mutated: Sequence[str]) -> Any:
    function.__signature__ = signature
    return torch.library.custom_op(name, function, mutates_args=mutated)


def _run(kernel: Kernel, launch: Configure | None, arguments: Sequence[Any], result: int) -> None:
    # An operator computes where its tensors are, so those on the CPU do not travel to a GPU and back.
    with runtime.cpu_device if arguments[result].is_cpu else contextlib.nullcontext():
        (kernel.over(arguments[result].numel()) if launch is None else launch(kernel, *arguments))(*arguments)


def _parameter_names(kernel: Kernel) -> list[str]:
    return list(inspect.signature(kernel.function).parameters)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)
