"""`bytewarp.gradients`: runs the backward kernel that is derived from a launch's kernel."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from bytewarp import runtime
from bytewarp.core.configuration import Configuration
from bytewarp.core.decorator import kernel as make_kernel
from bytewarp.core.interception import Interceptable, intercepting
from bytewarp.core.kernel import Launch, without_frames
from bytewarp.core.launch.prepared import Prepared
from bytewarp.core.options import Options
from bytewarp.core.variants.table import Table
from bytewarp.deferred.launches import open_launch
from bytewarp.deferred.templates import Template, build
from bytewarp.errors import Error, LaunchError
from bytewarp.lowering.gradients import tape
from bytewarp.lowering.gradients.shadows import ArrayRole
from bytewarp.lowering.gradients.transform import SCALAR_GRADIENTS, Differentiate
from bytewarp.lowering.intrinsics.position import global_id
from bytewarp.runtime import DeviceArray
from bytewarp.runtime.memory import layout
from bytewarp.tracer import types
from bytewarp.tracer.requests import GRADIENT_ALIGNMENT
from bytewarp.tracer.signature import BlobType, ScalarType


@dataclasses.dataclass
class _Derived:
    """The backward kernels of one kernel. Its latest launch that outgrew its tape had `threads` threads."""

    kernels: dict[Differentiate, tuple[Table, Options]] = dataclasses.field(default_factory=dict)
    threads: int = 0
    tape_slots: int = 0


_derived: weakref.WeakKeyDictionary[Table, _Derived] = weakref.WeakKeyDictionary()


def gradients(
    launch: Launch, /, *arguments: Any, outputs: Mapping[str, Any], inputs: Collection[str] | None = None
) -> dict[str, Any]:
    """Return the [gradients](gradients.md) of a launch's inputs, by name. No argument is changed.

    `launch` is `kernel.over(n)` or `kernel[grid, block]`, and `arguments` are as they were before the launch.
    `outputs` has the gradient of each written array that has one, by name, such as `"out"` or `"state.x"`.
    `inputs` names the arrays and numbers whose gradients are wanted: by default, all that are floats or complex.
    """
    kernel, shape, bound = open_launch(launch)
    try:
        forward = _prepare_forward(kernel, shape, *bound, *arguments)
        backward = Backward(forward)
        found = backward.run(outputs, backward.differentiable if inputs is None else inputs)
    except Error as error:
        raise without_frames(error) from error.__cause__
    given = forward.given
    return {name: _like(given[name], it) if name in given else it for name, it in found.items()}


def write_leaf_gradients(
    kernel: Any, call: Template, leaves: Sequence[Any], outputs: Mapping[int, Any], results: Mapping[int, Any]
) -> None:
    """Do as `gradients` does for a launch that a framework has traced. The keys are positions among its leaves."""
    arguments, keywords = build(call, leaves)
    forward = _prepare_forward(kernel, *arguments, **keywords)
    names = {id(array): name for name, array in forward.given.items()}
    seeds = {names[id(leaves[at])]: gradient for at, gradient in outputs.items()}
    wanted = {at: names[id(leaves[at])] for at in results if id(leaves[at]) in names}
    found = Backward(forward).run(seeds, wanted.values())
    for at, result in results.items():
        runtime.borrow(result).copy_from(found[wanted[at]] if at in wanted else 0)


def _prepare_forward(kernel: Interceptable, /, *arguments: Any, **keywords: Any) -> Prepared:
    with intercepting(None):
        candidates: list[Prepared] = kernel._candidates(*arguments, **keywords)
    forward, *others = candidates
    if others:  # What each block writes may depend on the choice that the launch made.
        raise LaunchError(f"{forward.name} is autotuned, and has no derivative except in eager torch; fix its choice")
    return forward


class Backward:
    """The backward of a launch that is prepared, but has not run. It holds no array of another library."""

    def __init__(self, forward: Prepared) -> None:
        self.name, leaves = forward.name, forward.arguments.leaves
        if forward.arguments.columns or any(isinstance(leaf.type, BlobType) for leaf in leaves):
            raise LaunchError(f"{self.name} has no derivative, since it takes a TensorMap or a list; a tuple would do")
        self._arrays = {name: forward.call.arrays[name] for name in forward.arguments.arrays}
        self._arguments, self._formals = forward.arguments.replacing(self._arrays), forward.formals
        self._derived, self._options = _derived.setdefault(forward.table, _Derived()), forward.options
        self._grid, self._block = forward.loaded.user_shape(forward.configuration)
        self._shared_bytes, self._stream = forward.configuration.shared_bytes, forward.call.stream
        self._guards, self._written = forward.variant.guards, forward.written
        self._floats = [name for name, it in self._arrays.items() if _float_type(it.dtype)]
        numbers = {leaf.name: leaf.type.number for leaf in leaves if isinstance(leaf.type, ScalarType)}
        self._parts = {name: 1 + number.complex for name, number in numbers.items() if number.type.is_float}
        self.differentiable = [leaf.name for leaf in leaves if leaf.name in self._floats or leaf.name in self._parts]
        self.first = self._find_aliases(forward.arguments.arrays)
        """For each array, the first argument that is the same array. Its gradient stands for them all."""
        self.outputs = [it for it in self._floats if self.first[it] in map(self.first.get, self._written)]

    def keep_copies(self, unchanging: Collection[str]) -> None:
        """Copy the arrays but those named, so that the launch and later work may overwrite them."""
        with self._stream:
            copies = {it: _copy(self._arrays[it]) for it in set(self.first.values()) if it not in unchanging}
        self._arrays.update({name: copies[first] for name, first in self.first.items() if first in copies})
        self._arguments = self._arguments.replacing(self._arrays)

    def run(self, outputs: Mapping[str, Any], inputs: Collection[str]) -> dict[str, Any]:
        """Return the gradient of each input: a DeviceArray, or a number."""
        first = self.first
        for what, names, allowed in (("output", outputs, self.outputs), ("input", inputs, self.differentiable)):
            if unknown := [name for name in names if name not in allowed]:
                raise LaunchError(f"{self.name} has no float {what} {unknown[0]!r}; its {what}s are {allowed}")
        if not all(guard.holds() for guard in self._guards):
            raise LaunchError(
                f"a global or a constant of {self.name} has changed since its launch; pass it as an argument"
            )
        seeds = {first[name]: gradient for name, gradient in outputs.items()}
        if len(seeds) < len(outputs):
            raise LaunchError(f"some of {list(outputs)} are one array, which has one gradient")
        with self._stream, intercepting(None):
            found, totals = self._launch(seeds, {first.get(name, name) for name in inputs})
        parts = iter(totals.tolist())
        for name, count in self._parts.items():
            found[name] = complex(next(parts), next(parts)) if count == 2 else next(parts)
        return {name: found[first.get(name, name)] for name in inputs}

    def _launch(self, seeds: Mapping[str, Any], wanted: Collection[str]) -> tuple[dict[str, Any], np.ndarray[Any, Any]]:
        """Run the backward kernel, and once more if its tape was too short."""
        grid, block, derived = self._grid, self._block, self._derived
        roles = {name: self._role(name, wanted, seeds) for name in self._arrays}
        scalars = tuple(name in wanted for name, count in self._parts.items() for _ in range(count))
        threads, totals = math.prod(grid) * math.prod(block), np.zeros(len(scalars))
        slots = derived.tape_slots if derived.threads == threads else tape.LOCAL_SLOTS
        while True:
            shadows = {
                name: self._shadow(name, role, seeds.get(name))
                for name, role in roles.items()
                if (role.wanted or role.seeded) and self.first[name] == name
            }
            if not threads or not seeds:
                return shadows, totals
            is_linear = threads == grid[0] * block[0]
            transform = Differentiate(tuple(roles.values()), scalars, block, is_linear, self._shared_bytes, slots)
            lent = [name for name in seeds if name not in wanted]
            launch = self._prepare(transform, shadows, lent)
            launch.run()
            demand = launch.scratch(tape.DEMAND)
            if demand is None or not (needed := int(demand.view(np.int64)[0])):
                sums = launch.scratch(SCALAR_GRADIENTS)
                return shadows, totals if sums is None else sums.view(np.float64).to_host()
            slots = 1 << (needed - 1).bit_length()
            derived.threads, derived.tape_slots = threads, slots

    def _prepare(self, transform: Differentiate, shadows: dict[str, DeviceArray], lent: Sequence[str]) -> Prepared:
        """Prepare the backward kernel, on copies of the arrays that it writes, or that are not in C order.

        The shadows named in `lent` may be the caller's own arrays.
        """
        first, arrays, kernels = self.first, self._arrays, self._derived.kernels
        if transform not in kernels:
            changes = {"safe": False, "dependent": False, "block": transform.block}
            options = self._options.updated(changes | {"transforms": (*self._options.transforms, transform)})
            kernels[transform] = Table(self._formals.function, options), options
        configuration = Configuration(self._grid, self._block, None, self._shared_bytes)
        copies = {it: _copy(arrays[it]) for it in self._floats if first[it] == it and not arrays[it].is_contiguous()}

        def prepare() -> Prepared:
            arguments = self._arguments.replacing({name: copies.get(it, arrays[it]) for name, it in first.items()})
            gradients = {name: shadows[it] for name, it in first.items() if it in shadows}
            return Prepared(*kernels[transform], self._formals, configuration, arguments, gradients)

        launch = prepare()
        written = [name for name in launch.written if name in self._written]
        if not first.keys() >= set(written):
            raise LaunchError(f"{self.name} has no derivative, since it updates a global array; pass that to it")
        copies |= {name: _copy(arrays[name]) for name in {first[it] for it in written} - copies.keys()}
        changed = [name for name in lent if any(launch.given[it] is shadows[name] for it in launch.written)]
        shadows |= {name: _copy(shadows[name]) for name in changed}
        return prepare() if written or changed else launch

    def _role(self, name: str, wanted: Collection[str], seeded: Collection[str]) -> ArrayRole:
        dtype, first = self._arrays[name].dtype, self.first[name]
        element, place = _float_type(dtype), list(self._arrays).index(first)
        return ArrayRole(
            element.name if element else None, 1 + (dtype.kind == "c"), first in wanted, first in seeded, place
        )

    def _shadow(self, name: str, role: ArrayRole, seed: Any) -> DeviceArray:
        shape, dtype = self._arrays[name].shape, role.gradient_dtype
        if seed is None:
            return runtime.zeros(shape, dtype)
        given = runtime.read_array(
            seed if runtime.is_array(seed) else np.full(shape, seed, dtype), f"outputs[{name!r}]"
        )
        if given.shape != shape or (given.dtype.kind == "c" and dtype.kind != "c"):
            raise LaunchError(f"the gradient of {name!r} must be like it, not {given.dtype} with shape {given.shape}")
        if isinstance(given, DeviceArray) and given.device is self._stream.device and given.is_contiguous():
            shadow = _copy(given) if role.wanted or given.pointer % GRADIENT_ALIGNMENT else given
        else:
            shadow = _copy(given)
        if shadow.dtype != dtype:
            source, shadow = shadow, runtime.empty(shape, dtype)
            _convert.over(source.size)(source.ravel(), shadow.ravel())
        return shadow

    def _find_aliases(self, given: Mapping[str, Any]) -> dict[str, str]:
        first, written = {name: name for name in self._arrays}, self._written
        for (name, array), (other_name, other) in itertools.combinations(self._arrays.items(), 2):
            if given[name] is given[other_name]:
                first[other_name] = first[name]
            elif _layout(array) == _layout(other) and array.size:
                if any(_layout(self._arrays[it]) == _layout(array) for it in written if it in first):
                    first[other_name] = first[name]
            elif (name in written or other_name in written) and np.shares_memory(_outline(array), _outline(other)):
                raise LaunchError(
                    f"{self.name} has no derivative for {name!r} and {other_name!r}, which overlap in part"
                )
        for name, array in self._arrays.items():
            if name in written and any(n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True)):
                raise LaunchError(f"{self.name} has no derivative for {name!r}, whose elements overlap")
        return first


@make_kernel
def _convert(source: Any, target: Any) -> None:
    if (index := global_id()) < len(source):
        target[index] = source[index]


@functools.cache
def _float_type(dtype: np.dtype[Any]) -> types.Type | None:
    element = types.complex_part(dtype) or types.from_dtype(dtype)
    return element if element and element.is_float else None


def _copy(array: Any) -> DeviceArray:
    """Return a copy in C order, on the current stream."""
    copy = runtime.empty(array.shape, array.dtype)
    copy.copy_from(array)
    return copy


def _layout(array: DeviceArray) -> Sequence[Any]:
    return array.pointer, array.shape, array.strides, array.dtype


def _outline(array: DeviceArray) -> Any:
    """Return a NumPy array at the same addresses, whose elements must never be read."""
    return layout.host_view(array.pointer, array.shape, array.strides, np.dtype(f"V{array.itemsize}"), None)


def _like(given: Any, gradient: DeviceArray) -> Any:
    """Return a gradient as the kind of array that its argument is, in the same place."""
    if isinstance(given, DeviceArray) or (adapter := runtime.adapter_for(type(given))) is None:
        return gradient
    on_host = isinstance(runtime.read_array(given, "an argument"), np.ndarray)
    return adapter.export(runtime.borrow(gradient.to_host()) if on_host else gradient)
