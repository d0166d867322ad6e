"""The public forms of attention, with their results' shapes and its gradient."""

from collections.abc import Callable
from typing import Any

from bytewarp.errors import LaunchError
from bytewarp.kernels.attention import functions
from bytewarp.kernels.attention.functions import Layout
from bytewarp.kernels.declaration import declare
from bytewarp.kernels.repeats import repeatable


def _checked(rule: Callable[..., list[Layout]], *arrays: Any) -> list[Layout]:
    try:
        return rule(*arrays)
    except ValueError as error:
        raise LaunchError(f"attention: {error}") from None


def _gradients(
    grad: Any, q: Any, k: Any, v: Any, result: Any, saved: Any, causal: bool, scale: Any, score: Any, mask: Any
) -> Any:
    return attention_backward(grad, q, k, v, result, saved, causal=causal, scale=scale, score=score, mask=mask)


attention_forward = declare(
    repeatable(functions.attention_forward),
    result=lambda q, k, v: _checked(functions.forward_results, q, k, v),
    autocast=True,
    jax=True,
)
attention_backward = declare(
    repeatable(functions.attention_backward),
    result=lambda grad, q, k, v, result, statistics: _checked(
        functions.backward_results, grad, q, k, v, result, statistics
    ),
    jax=True,
)
attention = declare(
    repeatable(functions.attention),
    result=lambda q, k, v: _checked(functions.forward_results, q, k, v)[0],
    gradients={("q", "k", "v"): _gradients},
    forward=attention_forward,
    autocast=True,
    jax=True,
)
