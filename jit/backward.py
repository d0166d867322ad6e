"""`bytewarp.gradients`: runs the backward kernel that is derived from a launch's kernel."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from bytewarp import runtime
from bytewarp.core import replay
from bytewarp.core.configuration import Configuration, parse_over
from bytewarp.core.interception import intercepting
from bytewarp.core.kernel import Kernel, Launch, without_frames
from bytewarp.core.launch.prepared import Prepared
from bytewarp.core.loading import Loaded
from bytewarp.core.options import Options
from bytewarp.core.replay.cache import Miss, ReplayCache
from bytewarp.core.replay.recording import NotReplayable, Recording
from bytewarp.core.variants.table import Table
from bytewarp.deferred.arrays import convert, dense_copy, share_memory
from bytewarp.deferred.assumptions import Assumptions
from bytewarp.deferred.launches import example_array, open_launch
from bytewarp.deferred.templates import Template, build
from bytewarp.errors import Error, LaunchError
from bytewarp.lowering.analysis.accesses import is_tile_operation
from bytewarp.lowering.gradients import tape
from bytewarp.lowering.gradients.launch import ArrayRole, LaunchKind
from bytewarp.lowering.gradients.rules import gradient_type
from bytewarp.lowering.gradients.transform import SCALAR_GRADIENTS, Derivation
from bytewarp.runtime import DeviceArray
from bytewarp.tracer import types
from bytewarp.tracer.mir.ir import Module
from bytewarp.tracer.requests import GRADIENT_ALIGNMENT, GradientOf, TensorMapOf
from bytewarp.tracer.signature import BlobType, ScalarType


@dataclasses.dataclass(frozen=True)
class Differentiate:
    """The transform that makes a kernel its own backward kernel."""

    kind: LaunchKind

    def __call__(self, module: Module) -> None:
        if any(map(is_tile_operation, module.kernel.operations())):
            from bytewarp.tiles.gradients.transform import TileDerivation  # Slow to import.

            TileDerivation(module, self.kind).run()
        else:
            Derivation(module, self.kind).run()


@dataclasses.dataclass
class _Derived:
    """The backward kernels of one kernel. Its latest launch that outgrew its tape had `threads` threads."""

    kernels: dict[LaunchKind, tuple[Table, Options]] = dataclasses.field(default_factory=dict)
    rewritten: dict[LaunchKind, set[str]] = dataclasses.field(default_factory=dict)
    """The arguments that each wrote in its latest launch, and so is given copies of."""
    threads: int = 0
    tape_slots: int = 0


class NoDerivative(LaunchError):
    """The arguments of a launch rule out its derivative."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.reason = reason

    def __str__(self) -> str:
        return "{} has no derivative, since {}".format(*self.args)


class _TooFewThreads(Exception):
    """A backward kernel that gathers has no thread for some elements."""


_derived: weakref.WeakKeyDictionary[Table, _Derived] = weakref.WeakKeyDictionary()
_recordings: weakref.WeakKeyDictionary[Kernel | Loaded, ReplayCache] = weakref.WeakKeyDictionary()
"""Those of whole calls of `gradients` by their kernel, and those of `Backward.run` by its forward code."""


def gradients(
    launch: Launch, /, *arguments: Any, outputs: Mapping[str, Any], inputs: Collection[str] | None = None
) -> dict[str, Any]:
    """Return the [gradients](gradients.md) of a launch's inputs, by name. No argument is changed.

    `launch` is `kernel.over(n)` or `kernel[grid, block]`, and `arguments` are as they were before the launch.
    `outputs` has the gradient of each written array that has one, by name, such as `"out"` or `"state.x"`.
    `inputs` names the arrays and numbers whose gradients are wanted: by default, all that are floats or complex.
    """
    kernel, shape, bound = open_launch(launch)
    if not isinstance(outputs, Mapping):
        raise LaunchError(
            f"outputs must map the names of written arrays to their gradients, not be a {type(outputs).__name__}"
        )
    inputs = None if inputs is None else (inputs,) if isinstance(inputs, str) else tuple(inputs)

    def derive() -> dict[str, Any]:
        forward = _prepare_forward(kernel, shape, *bound, *arguments)
        backward, given = Backward(forward), forward.given
        found = backward.run(outputs, backward.differentiable if inputs is None else inputs)
        return {name: _like(given[name], it) if name in given else it for name, it in found.items()}

    try:
        if bound or not isinstance(kernel, Kernel):
            return derive()
        names = tuple(outputs), inputs
        return _replayed(kernel, (shape[0] is parse_over, shape[1], names, *arguments, *outputs.values()), derive)
    except Error as error:
        raise without_frames(error) from error.__cause__


def _replayed(owner: Kernel | Loaded, values: Sequence[Any], work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Do work that follows from some device arrays and immutable values, by a recording if the like has been done."""
    if replay.capturing.get() is not None:
        return work()
    cache = _recordings.get(owner) or _recordings.setdefault(owner, ReplayCache("a backward kernel"))
    if type(call := cache.replay(*values)) is not Miss:
        return call  # type: ignore[no-any-return]
    # A recording cannot tell one array under two names from two views of it.
    are_plain = all(type(it) is DeviceArray for it in call.arrays) and len({*call.addresses}) == len(call.arrays) > 0
    if not (are_plain and cache.is_due(call.key)):
        return work()
    with replay.Capture(sys.maxsize, user_code=True) as capture:
        found = work()
    if all(type(it) is DeviceArray and it.size for it in found.values()):
        results = [*dict.fromkeys(found.values())]
        places = {name: len(call.arrays) + results.index(it) for name, it in found.items()}
        with contextlib.suppress(NotReplayable):
            recording = Recording(capture, call.arrays, [[it] for it in results])
            cache.add(call.key, recording, lambda arrays: {name: arrays[at] for name, at in places.items()})
    return found


def write_leaf_gradients(
    kernel: Any, call: Template, leaves: Sequence[Any], outputs: Mapping[int, Any], results: Mapping[int, Any]
) -> None:
    """Do as `gradients` does for a launch that a framework has traced. The keys are positions among its leaves."""

    def prepare() -> Prepared:
        arguments, keywords = build(call, leaves)
        return _prepare_forward(kernel, *arguments, **keywords)

    # The leaves are separate values, though the framework's compiler may keep equal ones in one array or buffer.
    counts = collections.Counter(map(id, leaves))
    leaves = [it[...] if counts[id(it)] > 1 and runtime.is_array(it) else it for it in leaves]
    forward = prepare()
    arrays = {id(it): forward.call.arrays[name] for name, it in forward.given.items()}
    written = {id(forward.given[name]) for name in forward.written}
    if shared := [key for key in written if sum(share_memory(arrays[key], it) for it in arrays.values()) > 1]:
        with forward.call.stream:
            leaves = [dense_copy(arrays[id(it)]) if id(it) in shared else it for it in leaves]
        forward = prepare()
    names = {id(array): name for name, array in forward.given.items()}
    seeds = {names[id(leaves[at])]: gradient for at, gradient in outputs.items()}
    into = {names[id(leaves[at])]: runtime.borrow(it) for at, it in results.items() if id(leaves[at]) in names}
    Backward(forward).run(seeds, into, into=into)
    for result in (it for at, it in results.items() if id(leaves[at]) not in names):
        runtime.borrow(result).fill(0)


def _prepare_forward(kernel: Any, /, *arguments: Any, **keywords: Any) -> Prepared:
    with intercepting(None):
        if isinstance(kernel, Kernel):
            return kernel._candidates(*arguments, **keywords)[0]
        chosen: Prepared = kernel._chosen(*arguments, **keywords)
        return chosen


class Backward:
    """The backward of a launch that is prepared, but has not run. It holds no array of another library."""

    def __init__(self, forward: Prepared) -> None:
        self.name, leaves = forward.name, forward.arguments.leaves
        if forward.arguments.columns or any(isinstance(leaf.type, BlobType) for leaf in leaves):
            raise NoDerivative(self.name, "it takes a TensorMap or a list; a tuple would do")
        self._arrays = {name: forward.call.arrays[name] for name in forward.arguments.arrays}
        self._arguments, self._formals = forward.arguments.replacing(self._arrays), forward.formals
        self._derived, self._options = _derived.setdefault(forward.table, _Derived()), forward.options
        self._grid, self._block = forward.loaded.user_shape(forward.configuration)
        self._shared_bytes, self._stream = forward.configuration.shared_bytes, forward.call.stream
        self._loaded, self._written = forward.loaded, forward.written
        self._released: dict[str, DeviceArray] = {}
        self._assumptions = Assumptions(forward.variant.guards)
        compiled = forward.variant.compiled
        # A tensor map reads its array with no use of the pointer.
        mapped = {it.array for it in compiled.extras if isinstance(it, TensorMapOf)}
        self._unread = {compiled.slots[position].name for position in {*compiled.unread} - mapped}
        self._floats = [name for name, it in self._arrays.items() if _float_type(it.dtype)]
        numbers = {leaf.name: leaf.type.number for leaf in leaves if isinstance(leaf.type, ScalarType)}
        self._parts = {name: 1 + number.complex for name, number in numbers.items() if number.type.is_float}
        self.differentiable = [leaf.name for leaf in leaves if leaf.name in self._floats or leaf.name in self._parts]
        self.first = self._find_aliases(forward.arguments.arrays)
        """For each array, the first argument that is the same array. Its gradient stands for them all."""
        self.outputs = [it for it in self._floats if self.first[it] in map(self.first.get, self._written)]

    def release(self, unchanging: Collection[str]) -> dict[str, DeviceArray]:
        """Let go of the arrays, but those named, and return the bytes of those that are read, for `restored`."""
        needed = {first for name, first in self.first.items() if name not in self._unread}
        arrays = {name: it for name, it in self._arrays.items() if self.first[name] == name and name not in unchanging}
        with self._stream:
            copies = {
                name: dense_copy(it).ravel().view(np.uint8) for name, it in arrays.items() if name in needed and it.size
            }
        self._released = {
            name: example_array(0, it.device, it.shape, (0,) * it.ndim, it.dtype) for name, it in arrays.items()
        }
        self._replace(self._released)
        return copies

    def restored(self, copies: Mapping[str, DeviceArray]) -> Backward:
        """Return a backward that can run, from what `release` returned."""
        twin = copy.copy(self)
        with self._stream:
            twin._replace(
                {
                    name: copies[name].view(it.dtype).reshape(it.shape)
                    if name in copies
                    else runtime.empty(it.shape, it.dtype)
                    for name, it in self._released.items()
                }
            )
        return twin

    def _replace(self, arrays: Mapping[str, DeviceArray]) -> None:
        self._arrays = self._arrays | {name: arrays[first] for name, first in self.first.items() if first in arrays}
        self._arguments = self._arguments.replacing(self._arrays)

    def run(
        self,
        outputs: Mapping[str, Any],
        inputs: Collection[str],
        narrow: bool = False,
        into: Mapping[str, DeviceArray] = {},
    ) -> dict[str, Any]:
        """Return the gradient of each input: a DeviceArray, or a number. Those that go `into` an array are left out.

        With `narrow`, a gradient that needs no sums in memory may have its array's 16-bit type.
        """
        first = self.first
        for what, names, allowed in (("output", outputs, self.outputs), ("input", inputs, self.differentiable)):
            if unknown := [name for name in names if name not in allowed]:
                raise LaunchError(f"{self.name} has no float {what} {unknown[0]!r}; its {what}s are {allowed}")
        self._assumptions.require(self.name)
        if len({first[name] for name in outputs}) < len(outputs):
            raise LaunchError(f"some of {list(outputs)} are one array, which has one gradient")
        with self._stream, intercepting(None):
            seeds = {first[name]: self._read_seed(name, gradient) for name, gradient in outputs.items()}
            shape = self._grid, self._block, self._shared_bytes
            choice = tuple(first.values()), tuple(seeds), tuple(inputs), tuple(into), narrow
            leaves = (it.value for it in self._arguments.leaves if first.get(it.name, it.name) == it.name)
            work = functools.partial(self._run, seeds, inputs, narrow, into)
            return _replayed(self._loaded, (shape, choice, *leaves, *seeds.values(), *into.values()), work)

    def _run(
        self, seeds: Mapping[str, DeviceArray], inputs: Collection[str], narrow: bool, into: Mapping[str, DeviceArray]
    ) -> dict[str, Any]:
        first = self.first
        wanted = {first.get(name, name) for name in inputs}
        shadows = _Shadows(self._arrays, self._grid, seeds, wanted, {first[name]: it for name, it in into.items()})
        roles = tuple(self._role(name, wanted, seeds, narrow) for name in self._arrays)
        scalars = tuple(name in wanted for name, count in self._parts.items() for _ in range(count))
        sums = self._launch(roles, scalars, shadows) if seeds and math.prod(self._grid) else None
        parts = itertools.repeat(0.0) if sums is None else iter(sums.view(np.float64).to_host().tolist())
        found: dict[str, Any] = {name: shadows.result(name) for name in wanted if name in first}
        for name, count in self._parts.items():
            found[name] = complex(next(parts), next(parts)) if count == 2 else next(parts)
        for name, target in into.items():
            if found[first[name]] is not target:
                replay.copy(target, found[first[name]])
        return {name: found[first.get(name, name)] for name in inputs if name not in into}

    def _launch(self, roles: tuple[ArrayRole, ...], scalars: tuple[bool, ...], shadows: _Shadows) -> DeviceArray | None:
        """Run the backward kernel, and once more if its tape was too short. Return the numbers' gradients."""
        derived, spans = self._derived, [blocks * size for blocks, size in zip(self._grid, self._block, strict=True)]
        slots = derived.tape_slots if derived.threads == math.prod(spans) else tape.LOCAL_SLOTS
        axes = tuple(axis for axis, span in enumerate(spans) if span > 1 or not axis)
        kind = LaunchKind(
            roles, scalars, self._block, axes, self._shared_bytes, _has_warps(self._stream.device), slots, True
        )
        while True:
            shadows.supplied.clear()
            try:
                launch = self._prepare(kind, shadows)
            except _TooFewThreads:
                kind = dataclasses.replace(kind, may_gather=False)
                continue
            launch.run()
            demand = launch.scratch(tape.DEMAND)
            if demand is None or not (needed := int(demand.view(np.int64)[0])):
                return launch.scratch(SCALAR_GRADIENTS)
            kind = dataclasses.replace(kind, tape_slots=1 << (needed - 1).bit_length())
            derived.threads, derived.tape_slots = math.prod(spans), kind.tape_slots

    def _prepare(self, kind: LaunchKind, shadows: _Shadows) -> Prepared:
        """Prepare the backward kernel, on copies of the arrays that it writes, or that are not in C order."""
        first, arrays, derived = self.first, self._arrays, self._derived
        if kind not in derived.kernels:
            transforms = *self._options.transforms, Differentiate(kind)
            options = self._options.updated(
                {"safe": False, "dependent": False, "block": kind.block, "transforms": transforms}
            )
            derived.kernels[kind] = Table(self._formals.function, options), options
        configuration, copies = (
            Configuration(self._grid, self._block, None, self._shared_bytes),
            dict[str, DeviceArray](),
        )
        needed = derived.rewritten.get(kind, set()) | {
            first[it] for it in self._floats if not arrays[it].is_contiguous()
        }
        while True:
            copies |= {name: dense_copy(arrays[name]) for name in needed & arrays.keys() if name not in copies}
            arguments = self._arguments.replacing({name: copies.get(it, arrays[it]) for name, it in first.items()})
            launch = Prepared(*derived.kernels[kind], self._formals, configuration, arguments, shadows.supply)
            written = [name for name in launch.written if name in self._written]
            if not first.keys() >= set(written):
                raise LaunchError(f"{self.name} has no derivative, since it updates a global array; pass that to it")
            needed = derived.rewritten[kind] = {first[name] for name in written}
            if needed <= copies.keys():
                return launch

    def _role(self, name: str, wanted: Collection[str], seeds: Mapping[str, DeviceArray], narrow: bool) -> ArrayRole:
        dtype, first = self._arrays[name].dtype, self.first[name]
        element, is_wanted, is_seeded = _float_type(dtype), first in wanted, first in seeds
        narrow = dtype.itemsize == 2 and (narrow or not is_wanted) and (not is_seeded or seeds[first].dtype == dtype)
        place = list(self._arrays).index(first)
        return ArrayRole(
            element.name if element else None, 1 + (dtype.kind == "c"), is_wanted, is_seeded, narrow, place
        )

    def _read_seed(self, name: str, seed: Any) -> DeviceArray:
        shape, dtype = self._arrays[name].shape, _summed(self._arrays[name].dtype)
        if not runtime.is_array(seed):
            if not (np.isscalar(seed) and np.can_cast(np.asarray(seed).dtype, dtype, "same_kind")):
                raise LaunchError(
                    f"the gradient of {name!r} must be an array like it, or one such number, not {seed!r}"
                )
            return _filled(runtime.empty(shape, dtype), seed)
        given = runtime.read_array(seed, f"outputs[{name!r}]")
        if given.shape != shape or (given.dtype.kind == "c" and dtype.kind != "c"):
            raise LaunchError(f"the gradient of {name!r} must be like it, not {given.dtype} with shape {given.shape}")
        if isinstance(given, DeviceArray) and given.device is self._stream.device:
            return given
        return dense_copy(given)

    def _find_aliases(self, given: Mapping[str, Any]) -> dict[str, str]:
        first, written = {name: name for name in self._arrays}, self._written
        for (name, array), (other_name, other) in itertools.combinations(self._arrays.items(), 2):
            if given[name] is given[other_name]:
                first[other_name] = first[name]
            elif _layout(array) == _layout(other) and array.size:
                if any(_layout(self._arrays[it]) == _layout(array) for it in written if it in first):
                    first[other_name] = first[name]
            elif (name in written or other_name in written) and share_memory(array, other):
                raise NoDerivative(self.name, f"{name!r} and {other_name!r} overlap in part")
        for name, array in self._arrays.items():
            if name in written and any(n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True)):
                raise NoDerivative(self.name, f"the elements of {name!r} overlap")
        return first


class _Shadows:
    """The gradient arrays of one backward launch, which are made as its kernel requests them."""

    def __init__(
        self,
        arrays: Mapping[str, DeviceArray],
        grid: Sequence[int],
        seeds: Mapping[str, DeviceArray],
        wanted: Collection[str],
        into: Mapping[str, DeviceArray],
    ) -> None:
        self._arrays, self._grid, self._seeds, self._wanted, self._into = arrays, grid, seeds, wanted, into
        self.supplied: dict[str, tuple[object, DeviceArray]] = {}
        """Each with the request that it met."""

    def supply(self, name: str, request: GradientOf, is_written: bool) -> DeviceArray:
        if self.supplied.get(name, [None])[0] != (request, is_written):
            self.supplied[name] = (request, is_written), self._make(name, request, is_written)
        return self.supplied[name][1]

    def result(self, name: str) -> DeviceArray:
        """Return a gradient after the launch, also one that the kernel had no use for."""
        if name in self.supplied:
            return self.supplied[name][1]
        return self._make(name, GradientOf(0, _summed(self._arrays[name].dtype).name), True)

    def _make(self, name: str, request: GradientOf, is_written: bool) -> DeviceArray:
        shape, dtype, seed = self._arrays[name].shape, np.dtype(request.dtype), self._seeds.get(name)

        def suits(array: DeviceArray) -> bool:
            return array.dtype == dtype and array.is_contiguous() and not array.pointer % GRADIENT_ALIGNMENT

        if seed is not None and suits(seed) and not (is_written or name in self._wanted):
            return seed
        reaches = zip(request.axes, request.reach, shape, strict=False)
        short = [axis for axis, reach, extent in reaches if reach * (self._grid[axis] if axis >= 0 else 1) < extent]
        if request.gathers and max(short, default=-1) >= 0:
            raise _TooFewThreads
        shadow = self._into[name] if name in self._into and suits(self._into[name]) else runtime.empty(shape, dtype)
        if seed is None:
            return shadow if request.axes and not short else _filled(shadow, 0)
        convert(shadow, seed)
        return shadow


def _has_warps(device: runtime.Device) -> bool:
    return device.target != "cpu"


@functools.cache
def _float_type(dtype: np.dtype[Any]) -> types.Type | None:
    element = types.complex_part(dtype) or types.from_dtype(dtype)
    return element if element and element.is_float else None


def _filled(array: DeviceArray, number: Any) -> DeviceArray:
    replay.copy(array, array.dtype.type(number))
    return array


def _summed(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which the gradients of an array are summed."""
    element = types.from_dtype(dtype)
    return gradient_type(element).dtype if element else dtype


def _layout(array: DeviceArray) -> Sequence[Any]:
    return array.pointer, array.shape, array.strides, array.dtype


def _like(given: Any, gradient: DeviceArray) -> Any:
    """Return a gradient as the kind of array that its argument is, in the same place."""
    if isinstance(given, DeviceArray) or (adapter := runtime.adapter_for(type(given))) is None:
        return gradient
    on_host = isinstance(runtime.read_array(given, "an argument"), np.ndarray)
    return adapter.export(runtime.borrow(gradient.to_host()) if on_host else gradient)
