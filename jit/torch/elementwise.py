"""The gradient of a `vectorize` function of tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from bytewarp.backward import gradients
from bytewarp.core.decorator import kernel
from bytewarp.lowering.intrinsics.position import global_id
from bytewarp.torch.eager import refuse_second_derivative


@kernel
def _apply(function: Callable[..., Any], inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
    if (index := global_id()) < len(outputs[0]):
        results = function(*[it if isinstance(it, (int, float, complex)) else it[index] for it in inputs])
        for output, result in zip(outputs, results if isinstance(results, tuple) else (results,), strict=True):
            output[index] = result


class Vectorized(torch.autograd.Function):  # type: ignore[misc]
    """Takes a vectorized function, and then its arguments: tensors and Python numbers."""

    @staticmethod
    def forward(ctx: Any, vectorized: Any, *arguments: Any) -> Any:
        ctx.function, ctx.numbers = vectorized.function, [None if torch.is_tensor(it) else it for it in arguments]
        ctx.save_for_backward(*[it if torch.is_tensor(it) else None for it in arguments])
        return vectorized(*arguments)

    @staticmethod
    def backward(ctx: Any, *later: Any) -> tuple[Any, ...]:
        refuse_second_derivative("a vectorized function")
        shape, tensors = later[0].shape, ctx.saved_tensors
        pairs = zip(tensors, ctx.numbers, strict=True)
        inputs = tuple(number if it is None else it.expand(shape).reshape(-1) for it, number in pairs)
        outputs = tuple(it.new_empty(shape.numel()) for it in later)
        seeds = {
            f"outputs[{at}]": it.resolve_conj().reshape(-1)
            for at, it in enumerate(later)
            if it.is_floating_point() or it.is_complex()
        }
        wanted = {at: f"inputs[{at}]" for at in range(len(inputs)) if ctx.needs_input_grad[1 + at]}
        launch = _apply.over(shape.numel())
        found = gradients(launch, ctx.function, inputs, outputs, outputs=seeds, inputs=wanted.values())
        sums = {at: found[name].reshape(shape).sum_to_size(tensors[at].shape) for at, name in wanted.items()}
        return None, *map(sums.get, range(len(inputs)))
