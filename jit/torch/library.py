"""Calls a function of `bytewarp.kernels` under autocast, autograd and tracing, as its declaration says."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree

from bytewarp.deferred.by_name import call_by_name, parameter_names
from bytewarp.kernels.declaration import Declaration, functions_in
from bytewarp.runtime.exchange.adapters.torch import numpy_dtype
from bytewarp.torch import graph, saving
from bytewarp.torch.closures import Closures, refusing_globals


class _ArrayType(NamedTuple):
    """A tensor, as a declaration's `result` sees it."""

    shape: tuple[int, ...]
    ndim: int
    dtype: np.dtype[Any]


def call(declaration: Declaration, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Return the result of a library call."""
    keywords = {name: numpy_dtype(it) if type(it) is torch.dtype else it for name, it in keywords.items()}
    values = declaration.bind(arguments, keywords)
    if not saving.tensors_in(values):
        return declaration.function(*arguments, **keywords)
    if declaration.autocast and values.get("out") is None:
        values = {name: _autocast(value) for name, value in values.items()}
    if _is_differentiable(declaration, values):
        return _Differentiable.apply(declaration, tuple(values), *values.values())
    is_watched = torch.is_grad_enabled() and graph.is_tracing()
    return _forward(declaration, values, Closures({}) if is_watched else None)


def _forward(declaration: Declaration, values: dict[str, Any], reads: Closures | None) -> Any:
    """Make a call, or add its node to the graph. `reads` then notes what the node's functions read of the host."""
    function, out = _with_values(declaration), values.get("out")
    if graph.is_dry_run() or not graph.is_tracing():
        return function(values)
    if reads is not None and functions_in(values):
        function = refusing_globals(declaration.name, function, reads)
    if out is not None:
        graph.trace_writes(declaration.name, saving.tensors_in(out), function, values)
        return out
    return graph.trace_call(declaration.name, function, values)


@functools.cache
def _with_values(declaration: Declaration) -> Callable[[dict[str, Any]], Any]:
    """Return the function of a dict of arguments that makes the call, or in a dry run only allocates its results."""

    def run(values: dict[str, Any]) -> Any:
        if not graph.is_dry_run():
            return declaration.function(**values)
        return _allocate(declaration, values) if values.get("out") is None else values["out"]

    return run


def _allocate(declaration: Declaration, values: dict[str, Any]) -> Any:
    like = min(saving.tensors_in(values), key=lambda tensor: tensor.is_cpu)
    unknown = functools.cache(lambda: torch.library.get_ctx().new_dynamic_size())

    def allocate(shape: Any, dtype: Any) -> Any:
        extents = [unknown() if extent is None else extent for extent in shape]
        return like.new_empty(extents, dtype=getattr(torch, np.dtype(dtype).name))

    types = _pytree.tree_map_only(torch.Tensor, _type_of, values)
    results = call_by_name(declaration.result, types)
    return tuple(allocate(*result) for result in results) if isinstance(results, list) else allocate(*results)


def _is_differentiable(declaration: Declaration, values: dict[str, Any]) -> bool:
    """Return whether the rules cover a call. They know nothing of `out`, nor of the tensors that a function holds."""
    if not torch.is_grad_enabled() or values.get("out") is not None:
        return False
    wanted = {name for name, value in values.items() if torch._C._any_requires_grad(value)}
    return bool(wanted) and wanted <= declaration.differentiable(values) and not Closures(values).need_gradients


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """A library call whose backward is its declaration's rules."""

    @staticmethod
    def forward(ctx: Any, declaration: Declaration, names: tuple[str, ...], *arguments: Any) -> Any:
        values = dict(zip(names, arguments, strict=True))
        ctx.declaration, ctx.names, ctx.functions = declaration, names, Closures(values)
        values |= ctx.functions.copies
        ctx.reads = Closures({}) if ctx.functions.copies and graph.is_tracing() else None
        with ctx.functions if ctx.functions.copies else contextlib.nullcontext():
            if declaration.forward is None:
                result, saved = _forward(declaration, values, ctx.reads), None
            else:
                inputs = {name: it for name, it in values.items() if name != "out"}
                result, saved = _forward(declaration.forward, inputs, ctx.reads)
        ctx.types = {name: _type_of(value) for name, value in values.items() if torch._C._any_requires_grad(value)}
        needed = {name for rule in declaration.rules_for(ctx.types).values() for name in parameter_names(rule)}
        # The functions' tensors are saved only so that autograd notices if they are overwritten.
        known = {**values, "result": result, "saved": saved, "<captured>": ctx.functions.tensors}
        saving.save(ctx, known, {*needed, "<captured>"})
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        ctx.functions.require(ctx.declaration.name)
        if ctx.reads is not None and graph.is_tracing() and not graph.is_dry_run():
            graph.trace_check(ctx.reads, ctx.declaration.name, grads)
        grads = tuple(map(saving.resolved, grads))
        known = {**saving.saved(ctx), "grad": grads[0] if len(grads) == 1 else grads}
        gradients = ctx.declaration.apply_rules(known, ctx.types)
        return (
            None,
            None,
            *(_fit(gradients[name], ctx.types[name]) if name in ctx.types else None for name in ctx.names),
        )


def _fit(gradient: Any, argument: _ArrayType) -> Any:
    """Sum a gradient over the axes that were broadcast, and drop the imaginary part that a real argument lacks."""
    real = gradient.real if gradient.is_complex() and argument.dtype.kind != "c" else gradient
    return real.sum_to_size(argument.shape)


def _autocast(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dtype is torch.float64:
        return value
    device = value.device.type
    return value.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else value


def _type_of(tensor: Any) -> _ArrayType:
    return _ArrayType(tuple(tensor.shape), tensor.ndim, numpy_dtype(tensor.dtype))
