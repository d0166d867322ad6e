"""`bytewarp.jax.call`: a launch as a pure function, and its backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from bytewarp import runtime
from bytewarp.core.kernel import Launch
from bytewarp.deferred import launches, templates
from bytewarp.deferred.assumptions import Assumptions
from bytewarp.deferred.templates import Splitter, Template
from bytewarp.errors import LaunchError
from bytewarp.jax import ffi
from bytewarp.runtime import Stream
from bytewarp.runtime.memory.layout import dense_strides

_GRADIENT = "grad_"


def call(launch: Launch, /, *arguments: Any, backward: Launch | None = None, **keywords: Any) -> Any:
    """Make a launch, such as `kernel.over(n)`, as a pure function: return new values for the arrays that it writes.

    The result is one array, or a tuple of them in the order of the arguments. In place of an array whose every element
    is written, a `jax.ShapeDtypeStruct` saves the cost of filling it. Python numbers are constants of the trace.

    `jax.grad` runs the derived kernel, unless `backward` is given.
    That is a launch too. Its kernel chooses its arguments by name: any parameter, as the launch left it, and
    `grad_<parameter>`. For an array that was read, that starts as zeros, to be written. For one that was written it is
    the result's gradient, and the kernel may overwrite it with the gradient of the array's earlier value.
    """
    forward = _PureLaunch(launch, arguments, keywords)
    given = [at for at, leaf in enumerate(forward.leaves) if not isinstance(leaf, jax.ShapeDtypeStruct)]

    def with_arrays(arrays: Sequence[Any]) -> list[Any]:
        known = dict(zip(given, arrays, strict=True))
        return [known.get(at, leaf) for at, leaf in enumerate(forward.types)]

    def run(*arrays: Any) -> tuple[Any, ...]:
        return tuple(forward.run(with_arrays(arrays)).values())

    def remember(*primals: Any) -> tuple[Any, ...]:
        leaves = with_arrays([primal.value for primal in primals])
        results = forward.run(leaves)
        wanted = {at: None for at, primal in zip(given, primals, strict=True) if primal.perturbed}
        if backward is None:
            return tuple(results.values()), ([primal.value for primal in primals], wanted)
        return tuple(results.values()), ([results.get(at, leaf) for at, leaf in enumerate(leaves)], wanted)

    def differentiate(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        leaves, wanted = residuals
        pairs = zip(forward.target.results, cotangents, strict=True)
        outputs = {at: it for at, it in pairs if type(it) is not SymbolicZero}
        with ffi.backward_of(forward.target):
            if backward is None:
                gradients = _launch_derived(forward, with_arrays(leaves), outputs, list(wanted))
            else:
                gradients = _launch_backward(forward, backward, leaves, outputs, list(wanted))
        return tuple(gradients.get(at) for at in given)

    function = jax.custom_vjp(run)
    function.defvjp(remember, differentiate, symbolic_zeros=True)
    results = function(*(forward.leaves[at] for at in given))
    return results[0] if len(results) == 1 else results


class JaxSplitter(Splitter):
    """Its leaves are JAX's values. Equal arrays are separate leaves, since writing one leaves the other."""

    def split(self, value: Any) -> Template:
        if isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray):
            self.leaves.append(jax.numpy.asarray(value) if isinstance(value, np.ndarray) else value)
            return "leaf", len(self.leaves) - 1
        template = super().split(value)
        if self.foreign:
            raise LaunchError(f"JAX cannot trace a launch that is given a {self.foreign[0]}; pass JAX's arrays")
        return template


class _PureLaunch(JaxSplitter):
    """A launch whose arrays are JAX's values."""

    def __init__(self, launch: Launch, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        super().__init__()
        self.kernel, shape, bound = launches.open_launch(launch)
        self.template = self.split(((shape, *bound, *arguments), keywords))
        self.types = tuple(ffi.array_type(leaf.shape, leaf.dtype) for leaf in self.leaves)
        self.target = _Target.of(self.kernel, self.template, self.types, tuple(map(_is_new, self.leaves)))

    def run(self, leaves: Sequence[Any]) -> dict[int, Any]:
        """Return the new value of each leaf that is written, by its position."""
        target = self.target
        aliases = {target.operands.index(at): index for index, at in enumerate(target.results) if at in target.operands}
        operands, types = [leaves[at] for at in target.operands], [self.types[at] for at in target.results]
        return dict(zip(target.results, ffi.call(target, operands, types, aliases), strict=True))

    def by_name(self, leaves: Sequence[Any]) -> dict[str, Any]:
        """Return the value of each of the kernel's parameters."""
        (_, *arguments), keywords = templates.build(self.template, leaves)
        bound = self.kernel._signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return dict(bound.arguments)


class _Target(ffi.Target):
    """What XLA calls for one kind of launch. `operands` and `results` are the positions of their leaves."""

    def __init__(self, kernel: Any, template: Template, types: Sequence[Any], is_new: Sequence[bool]) -> None:
        self._types = types
        device = runtime.cpu_device if jax.default_backend() == "cpu" else runtime.get_device("cuda")
        examples = [
            launches.example_array(at, device, it.shape, dense_strides(it.shape, 1, "C"), it.dtype)
            for at, it in enumerate(types)
        ]
        self.names, written, self._launch, guards = launches.analyse(kernel, template, examples)
        self.name, self.assumptions = kernel.__name__, Assumptions(guards)
        self._build = templates.builder(template)
        self.operands, self.results = [at for at, new in enumerate(is_new) if not new], sorted(written)
        if not written or len({*self.operands, *written}) < len(types):
            raise LaunchError(f"{kernel.__name__} must write an array, and each one that is a ShapeDtypeStruct")

    def run(self, stream: Stream, operands: Sequence[int], results: Sequence[int]) -> None:
        addresses = dict(zip((*self.operands, *self.results), (*operands, *results), strict=True))
        arguments, keywords = self._build(ffi.borrow(stream, (addresses[at] for at in sorted(addresses)), self._types))
        self._launch(*arguments, **keywords)


class _DerivedTarget(ffi.Target):
    """What XLA calls for a derived backward. Its operands are the launch's leaves, and then the outputs' gradients."""

    def __init__(
        self, kernel: Any, template: Template, types: Sequence[Any], outputs: Sequence[int], wanted: Sequence[int]
    ) -> None:
        self._kernel, self._template, self._outputs, self._wanted = kernel, template, outputs, wanted
        self.name, self.assumptions = kernel.__name__, Assumptions()
        sums = [(types[at].shape, jax.numpy.promote_types(types[at].dtype, np.float32)) for at in wanted]
        self.results = [jax.ShapeDtypeStruct(*it) for it in sums]
        self._types, self._count = [*types, *(types[at] for at in outputs), *self.results], len(types)

    def run(self, stream: Stream, operands: Sequence[int], results: Sequence[int]) -> None:
        from bytewarp.backward import write_leaf_gradients  # Slow to import.

        arrays = ffi.borrow(stream, (*operands, *results), self._types)
        outputs = dict(zip(self._outputs, arrays[self._count : len(operands)], strict=True))
        wanted = dict(zip(self._wanted, arrays[len(operands) :], strict=True))
        with stream:
            write_leaf_gradients(self._kernel, self._template, arrays[: self._count], outputs, wanted)


def _launch_derived(
    forward: _PureLaunch, leaves: Sequence[Any], outputs: dict[int, Any], wanted: list[int]
) -> dict[int, Any]:
    """Return the gradients of the `wanted` leaves, which are as the launch found them. JAX's are conjugates of ours."""
    wanted = [at for at in wanted if jax.numpy.issubdtype(leaves[at].dtype, np.inexact)]
    target = _DerivedTarget.of(forward.kernel, forward.template, forward.types, tuple(outputs), tuple(wanted))
    arrays = [jax.numpy.zeros(it.shape, it.dtype) if _is_new(it) else it for it in leaves]
    found = ffi.call(target, [*arrays, *map(jax.numpy.conj, outputs.values())], target.results, {})
    return {at: it.conj().astype(leaves[at].dtype) for at, it in zip(wanted, found, strict=True)}


def _launch_backward(
    forward: _PureLaunch, backward: Launch, leaves: Sequence[Any], given: dict[int, Any], wanted: list[int]
) -> dict[int, Any]:
    """Return the gradients of the `wanted` leaves. `leaves` are as the launch left them."""
    name = forward.kernel.__name__
    initial = [
        jax.numpy.copy(given[at]) if at in given else jax.numpy.zeros_like(leaf) for at, leaf in enumerate(leaves)
    ]
    values = forward.by_name(leaves) | {_GRADIENT + key: it for key, it in forward.by_name(initial).items()}
    kernel, _, bound = launches.open_launch(backward)
    names = list(kernel._signature.parameters)[len(bound) :]
    if unknown := [key for key in names if key not in values]:
        raise LaunchError(f"{kernel.__name__} takes {unknown}, but may take only {list(values)}")
    adjoint = _PureLaunch(backward, (), {key: values[key] for key in names})
    written = {id(adjoint.leaves[at]): result for at, result in adjoint.run(adjoint.leaves).items()}
    if missing := [forward.target.names[at] for at in wanted if id(initial[at]) not in written]:
        raise LaunchError(
            f"jax.grad needs the gradients of {missing} of {name}, which {kernel.__name__} does not write"
        )
    taken = set(map(id, adjoint.leaves))
    if ignored := [forward.target.names[at] for at in given if id(initial[at]) not in taken]:
        raise LaunchError(f"jax.grad reached {ignored} of {name}, whose gradients {kernel.__name__} does not take")
    return {at: written[id(initial[at])] for at in wanted}


def _is_new(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)
