"""Calls a function of `bytewarp.kernels` as an operation of JAX, as its declaration says."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax

from bytewarp.deferred import templates
from bytewarp.deferred.arrays import convert
from bytewarp.deferred.assumptions import Assumptions
from bytewarp.deferred.by_name import call_by_name
from bytewarp.deferred.templates import Template
from bytewarp.errors import LaunchError
from bytewarp.jax import ffi
from bytewarp.jax.calls import JaxSplitter
from bytewarp.kernels.declaration import Declaration, functions_in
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
    types = tuple(ffi.array_type(it.shape, it.dtype) for it in splitter.leaves)
    plain, ruled = _Target.of(declaration, parts, types), declaration.differentiable(values)
    saving = declaration.forward and _Target.of(declaration.forward, parts, types)

    def remember(*primals: Any) -> tuple[Any, Any]:
        wanted = {owners.get(at, ""): None for at, primal in enumerate(primals) if primal.perturbed}
        if not wanted.keys() <= ruled:
            but = f" but those by {', '.join(sorted(ruled))}" if ruled else ""
            given = (
                ""
                if ruled
                else "".join(f" with its `{name}`" for name in functions_in(values) if declaration.gradients)
            )
            hint = "use jax.lax.stop_gradient on the arrays that need none"
            raise LaunchError(f"{declaration.name}{given} has no derivatives{but}; {hint}")
        leaves = [primal.value for primal in primals]
        result, saved = saving.call(*leaves) if saving else (function(*leaves), None)
        return result, (leaves, result, saved, wanted)

    def differentiate(residuals: Any, grad: Any) -> tuple[Any, ...]:
        leaves, result, saved, wanted = residuals
        if type(grad) is jax.custom_derivatives.SymbolicZero:
            return (None,) * len(leaves)
        with ffi.backward_of(saving or plain):
            found = _apply_rules(declaration, saving or plain, tuple(wanted), leaves, result, saved, grad)
        return tuple(found.get(owners.get(at, "")) for at in range(len(leaves)))

    function = jax.custom_vjp(lambda *leaves: plain.call(*leaves))
    function.defvjp(remember, differentiate, symbolic_zeros=True)
    return function(*splitter.leaves)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _apply_rules(
    declaration: Declaration, forward: _Target, wanted: tuple[str, ...], leaves: Any, result: Any, saved: Any, grad: Any
) -> dict[str, Any]:
    """Under `jit`, the rules' own calls are operations of JAX too. JAX's gradients are conjugates of ours."""
    values = forward.values(leaves)
    shapes = {f"{name}_shape": it.shape for name, it in values.items() if isinstance(it, jax.Array)}
    found = declaration.apply_rules(values | shapes | {"result": result, "saved": saved, "grad": grad.conj()}, wanted)
    return {name: _fit(found[name].conj(), values[name]) for name in wanted}


def _fit(gradient: Any, argument: Any) -> Any:
    """Sum a gradient over the axes that were broadcast, and give it the argument's dtype."""
    shape = (1,) * (gradient.ndim - argument.ndim) + argument.shape
    real = gradient if argument.dtype.kind == "c" else gradient.real
    total = real.sum([axis for axis, extent in enumerate(shape) if extent != gradient.shape[axis]])
    return total.reshape(argument.shape).astype(argument.dtype)


class _Target(ffi.Target):
    """What XLA calls for one kind of call."""

    def __init__(self, declaration: Declaration, parts: Parts, types: tuple[Any, ...]) -> None:
        self.name, self.assumptions = declaration.name, Assumptions()
        self._function, self._parts, self._types = declaration.function, parts, types
        values = self.values(types)
        found = call_by_name(declaration.result, values)
        layouts = found if isinstance(found, list) else [found]
        if any(None in shape for shape, _ in layouts):
            raise LaunchError(f"JAX cannot trace {self.name}, since the size of its result depends on the data")
        self._results = [ffi.array_type(*it) for it in layouts]
        self._takes_out = "out" in declaration.signature.parameters and self._results[0].dtype == layouts[0][1]
        if functions_in(values):  # Only running the call shows what they read.
            self._function = functools.partial(self.assumptions.run, self._function)

    def values(self, leaves: Sequence[Any]) -> dict[str, Any]:
        return {name: templates.build(template, leaves) for name, template in self._parts}

    def call(self, *leaves: Any) -> Any:
        results = ffi.call(self, leaves, self._results, {})
        return tuple(results) if len(results) > 1 else results[0]

    def run(self, stream: Stream, operands: Sequence[int], results: Sequence[int]) -> None:
        values, targets = (
            self.values(ffi.borrow(stream, operands, self._types)),
            ffi.borrow(stream, results, self._results),
        )
        with stream:
            if self._takes_out:
                self._function(**values, out=targets[0])
                return
            found = self._function(**values)
            for target, result in zip(targets, found if isinstance(found, tuple) else (found,), strict=True):
                convert(target, result)
