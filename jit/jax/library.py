"""Calls a function of `bytewarp.kernels` as an operation of JAX, as its declaration says."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax

from bytewarp.deferred import templates
from bytewarp.deferred.by_name import call_by_name
from bytewarp.deferred.templates import Template
from bytewarp.errors import LaunchError
from bytewarp.jax import ffi
from bytewarp.jax.calls import JaxSplitter
from bytewarp.kernels.declaration import Declaration
from bytewarp.runtime import Stream

Parts = tuple[tuple[str, Template], ...]
"""The template of each parameter's value."""


def call(declaration: Declaration, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Return the result of a library call, in a way that `jax.jit`, `jax.vmap` and `jax.grad` can follow."""
    values, splitter = declaration.bind(arguments, keywords), JaxSplitter()
    if values.pop("out", None) is not None:
        raise LaunchError(f"{declaration.name}: a call on JAX's arrays takes no `out`")
    parts = tuple((name, splitter.split(value)) for name, value in values.items())
    owners = {part[1]: name for name, part in parts if part[0] == "leaf"}
    ruled = {name for names in declaration.gradients for name in names}

    def remember(*primals: Any) -> tuple[Any, Any]:
        if any(primal.perturbed and owners.get(at) not in ruled for at, primal in enumerate(primals)):
            but = f" but those by {', '.join(sorted(ruled))}" if ruled else ""
            raise LaunchError(f"{declaration.name} has no derivatives{but}; use jax.lax.stop_gradient on other arrays")
        leaves = [primal.value for primal in primals]
        found = _run(declaration.forward or declaration, parts, *leaves)
        result, saved = found if declaration.forward else (found, None)
        return result, (leaves, result, saved)

    def differentiate(residuals: Any, grad: Any) -> tuple[Any, ...]:
        leaves, result, saved = residuals
        grad = jax.numpy.zeros_like(result) if type(grad) is jax.custom_derivatives.SymbolicZero else grad
        found = declaration.apply_rules(
            _values(parts, leaves) | {"result": result, "saved": saved, "grad": grad}, ruled
        )
        return tuple(found.get(owners.get(at, "")) for at in range(len(leaves)))

    function = jax.custom_vjp(functools.partial(_run, declaration, parts))
    function.defvjp(remember, differentiate, symbolic_zeros=True)
    return function(*splitter.leaves)


def _values(parts: Parts, leaves: Sequence[Any]) -> dict[str, Any]:
    return {name: templates.build(template, leaves) for name, template in parts}


def _run(declaration: Declaration, parts: Parts, *leaves: Any) -> Any:
    target = _target(declaration, parts, tuple(jax.ShapeDtypeStruct(it.shape, it.dtype) for it in leaves))
    results = ffi.call(target, leaves, target.results, {})
    return tuple(results) if len(results) > 1 else results[0]


class _Target:
    """What XLA calls for one kind of call."""

    def __init__(self, declaration: Declaration, parts: Parts, types: tuple[Any, ...]) -> None:
        layouts = call_by_name(declaration.result, _values(parts, types))
        self.results = [jax.ShapeDtypeStruct(*it) for it in (layouts if isinstance(layouts, list) else [layouts])]
        self._declaration, self._parts, self._types = declaration, parts, types

    def __call__(self, stream: Stream, operands: Sequence[int], results: Sequence[int]) -> None:
        function, targets = self._declaration.function, ffi.borrow(stream, results, self.results)
        values = _values(self._parts, ffi.borrow(stream, operands, self._types))
        with stream:
            if "out" in self._declaration.signature.parameters:
                function(**values, out=targets[0])
            else:
                for target, result in zip(targets, function(**values), strict=True):
                    target.copy_from(result)


_target = functools.cache(_Target)
