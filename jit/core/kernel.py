"""`Kernel`: the way from `kernel[grid, block](...)` to a launch."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Unpack

import numpy as np

from bytewarp import runtime
from bytewarp.core import preconditions
from bytewarp.core.arguments.facts import VECTOR_BYTES, Facts, facts_of, overlapping
from bytewarp.core.arguments.packing import flatten
from bytewarp.core.arguments.parameters import Parameters
from bytewarp.core.arguments.reader import Arguments
from bytewarp.core.configuration import Configuration
from bytewarp.core.loading import Loaded
from bytewarp.core.options import Options, OptionValues, Shape
from bytewarp.core.variants.listing import CompiledKernel
from bytewarp.core.variants.table import CacheInfo, Signature, Table, backend_target, compiler_lock
from bytewarp.core.variants.variant import Variant
from bytewarp.errors import CompileError, Error, LaunchError
from bytewarp.lowering.architecture import Architecture
from bytewarp.tracer import types
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.signature import ArrayType

if TYPE_CHECKING:
    from bytewarp.core.launch.binder.generator import Probe

Launch = Callable[..., None]

DEFAULT_ARCH = "sm_90"
"""What `compile` targets on a machine with no GPU, and what the CPU stands in for."""
_MOST_CONFIGURATIONS = 512
_MOST_BINDERS = 16
_MOST_PLANS = 4
_PATIENCE = 4
_NOT_A_KERNEL = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Prepared(NamedTuple):
    """A call whose arrays are on a device and whose code is loaded there."""

    arguments: Arguments
    facts: dict[str, Facts]
    call: runtime.Call
    variant: Variant
    seen: bool
    """The variant was in memory already."""
    loaded: Loaded
    written: list[str]
    parameters: bytes


class _Refusal(Primitive):
    """`Kernel.__call__`. Its rule answers a call in a kernel, and this a call on the host."""

    def __call__(self, kernel: Kernel, /, *arguments: Any, **keywords: Any) -> NoReturn:
        name = kernel.function.__name__
        raise LaunchError(
            f"a kernel needs a launch shape: write {name}[grid, block](...) or {name}.over(threads)(...); "
            f"{name}.function is the plain function"
        )


class Kernel:
    """A function that runs on a grid of threads. `bytewarp.kernel` makes one.

    A launch falls through three tiers. A native plan repeats one earlier launch on a GPU with new addresses and
    numbers. A generated binder knows one signature, and writes plans. The general path reads arguments of any kind,
    raises the errors, and installs a binder when it sees a signature for the second time.
    """

    __kernel_constant__ = True

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        if not isinstance(function, FunctionType):
            raise CompileError(
                f"a kernel must be a Python function, not a {type(function).__name__}",
                "options are given by name, as in @bytewarp.kernel(boundscheck=False)",
            )
        if function.__code__.co_flags & _NOT_A_KERNEL:
            raise CompileError(f"{function.__name__} yields or is async, and a kernel must be a plain function")
        functools.update_wrapper(self, function, ("__module__", "__name__", "__qualname__", "__doc__"), ())
        self.function = function
        """The undecorated function."""
        self._options = options
        self._table = Table(function, options)
        self._table.dropped = self._forget_binders
        self._known_parameters: Parameters | None = None
        self._forget_binders()

    def __repr__(self) -> str:
        return f"<kernel {self.function.__qualname__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from bytewarp.core import pickling

        return pickling.loads, (pickling.dumps(self),)

    @_Refusal
    def __call__(context: Any, /, *arguments: Any, **keywords: Any) -> NoReturn:
        raise CompileError("a kernel cannot call a kernel", "call its `.function`; device functions need no decorator")

    def __getitem__(self, configuration: tuple[Any, ...]) -> Launch:
        """Take `[grid, block, stream, shared_bytes]`, of which the last two are optional."""
        try:
            return self._launches[configuration]
        except (KeyError, TypeError):
            pass
        return self._configure(self._launches, configuration, Configuration.of_subscript(configuration))

    def over(self, threads: Shape, *, stream: object = None, shared_bytes: int = 0) -> Launch:
        """Launch at least this many threads, on up to three axes, in blocks of a suitable size."""
        key = threads, stream, shared_bytes
        try:
            return self._covers[key]
        except (KeyError, TypeError):
            pass
        if threads is None:
            raise LaunchError("over() needs a number of threads, not None")
        return self._configure(self._covers, key, Configuration(None, None, stream, shared_bytes, threads))

    def with_options(self, **options: Unpack[OptionValues]) -> Kernel:
        """Return a kernel of the same function, with these options changed."""
        return Kernel(self.function, self._options.updated(options))

    def cache_info(self) -> CacheInfo:
        """Return how often the code was found in memory (`hits`), found on the disk, and compiled."""
        return self._table.info()

    def compile(self, /, *arguments: Any, arch: str | None = None, **keywords: Any) -> CompiledKernel:
        """Compile for example arguments or `argument_type`s, and launch nothing. It needs no GPU.

        `arch` is "sm_90", say, or "cpu". By default it is the current GPU's, and sm_90 if there is none.
        """
        try:
            if arch is None:
                on_cpu = backend_target(self._options) == "cpu"
                arch = "cpu" if on_cpu else runtime.current_device().arch.replace("cpu", DEFAULT_ARCH)
            target, arch = ("cpu", DEFAULT_ARCH) if arch == "cpu" else ("cuda", arch)
            Architecture.parse(arch)
            parameters = self._parameters
            read = Arguments(parameters, parameters.bind(arguments, keywords), examples=True)
            examples = {name: _example(name, value) for name, value in read.arrays.items()}
            kinds = {name: kind for name, (kind, _) in examples.items()}
            overlaps = list(overlapping([extent for _, extent in examples.values()]))
            signature = Signature.of(read, kinds, target, arch, True)
            if self._options.safe or parameters.disjoint:
                signature = signature._replace(axes=None)
            return CompiledKernel(self._table.select(signature, overlaps, observe=True)[0], self._load)
        except Error as error:
            raise without_frames(error) from error.__cause__

    @property
    def _parameters(self) -> Parameters:
        known = self._known_parameters
        if known is None or known.code is not self.function.__code__:
            known = self._known_parameters = Parameters(self.function)
        return known

    def _configure(self, cache: dict[Any, Launch], key: Any, configuration: Configuration) -> Launch:
        launch = MethodType(self._entry, configuration)
        if len(self._configurations) >= _MOST_CONFIGURATIONS:
            for kept in (self._launches, self._covers, self._configurations):
                kept.clear()
        # A plan takes a few launches' time to write, which a shape that is used once would not repay.
        configuration.patience = _PATIENCE if self._configurations else 0
        if configuration.is_fixed:
            with contextlib.suppress(TypeError):  # Another library's stream may have no hash.
                cache[key] = launch
                configuration.place = cache, key
                self._configurations.append(configuration)
        return launch

    def _forget_binders(self) -> None:
        self._entry: Callable[..., None] = self._enter
        self._probes: tuple[Probe, ...] = ()
        self._launches: dict[Any, Launch] = {}
        self._covers: dict[Any, Launch] = {}
        self._configurations: list[Configuration] = []

    def _enter(self, configuration: Configuration, /, *arguments: Any, **keywords: Any) -> None:
        self._dispatch(configuration, self._bind(arguments, keywords))

    def _bind(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        return self._parameters.bind(arguments, keywords)

    def _dispatch(self, configuration: Configuration, values: tuple[Any, ...], tried: Probe | None = None) -> None:
        try:
            for probe in self._probes:
                if probe is not tried and probe(configuration, values):
                    return
            self._launch(configuration, values)
        except Error as error:
            raise without_frames(error) from error.__cause__

    def _launch(self, configuration: Configuration, values: tuple[Any, ...]) -> None:
        """The general path."""
        ready = self._prepare(configuration, values)
        ready.loaded.run(configuration, ready.call, ready.written, ready.parameters)
        if ready.seen:
            self._install_binder(ready)

    def _prepare(self, configuration: Configuration, values: tuple[Any, ...]) -> Prepared:
        parameters = self._parameters
        if len(values) != len(parameters.names):  # A binder knew the function before its code was replaced.
            values = parameters.bind(values, {})
        arguments = Arguments(parameters, values)
        with runtime.cpu_device if backend_target(self._options) == "cpu" else contextlib.nullcontext():
            call = runtime.Call(arguments.arrays, configuration.stream)
        device, arrays = call.device, call.arrays
        facts = {name: _facts(name, array) for name, array in arrays.items()}
        extents = [
            (array.pointer + facts[name].low, array.pointer + facts[name].high) for name, array in arrays.items()
        ]
        kinds = {name: known.type for name, known in facts.items()}
        arch = DEFAULT_ARCH if device.target == "cpu" else device.arch
        signature = Signature.of(arguments, kinds, device.target, arch, configuration.small_grid)
        if self._options.safe or parameters.disjoint:
            signature = signature._replace(axes=configuration.axes)
        variant, seen = self._table.select(signature, list(overlapping(extents)))
        loaded = variant.loaded.get(device) or self._load(variant, device)
        written = [name for name, writes in zip(arrays, variant.packing.written, strict=True) if writes]
        preconditions.check_preconditions(variant, arguments, arrays, facts, written)
        packed = variant.packing.pack(*flatten(arguments.leaves, arrays, facts))
        return Prepared(arguments, facts, call, variant, seen, loaded, written, packed)

    def _load(self, variant: Variant, device: runtime.Device) -> Loaded:
        with compiler_lock:
            if device not in variant.loaded:
                variant.loaded[device] = Loaded(variant.compiled, self._options, device, self.function)
            return variant.loaded[device]

    def _install_binder(self, ready: Prepared) -> None:
        from bytewarp.core.launch.binder import generator

        variant, key = ready.variant, generator.binder_key(ready.loaded, ready.arguments)
        # A binder cannot tell interleaved views from ones that overlap.
        if key is None or (variant.admitted and not variant.request.exclusive):
            return
        if key not in variant.binders:
            follows = backend_target(self._options) != "cpu"
            host = generator.Host(self._parameters, self._bind, self._dispatch, self._promote, self._table, follows)
            variant.binders[key] = generator.generate(variant, ready.loaded, ready.arguments, ready.facts, host)
        binder = variant.binders[key]
        if binder.probe not in self._probes:
            self._probes = (binder.probe, *self._probes[: _MOST_BINDERS - 1])
            self._entry = binder.launch
            for configuration in self._configurations.copy():
                if configuration.place is not None:
                    cache, subscript = configuration.place
                    cache[subscript] = MethodType(binder.launch, configuration)
                    configuration.plans, configuration.patience = 0, min(configuration.patience, _PATIENCE)

    def _promote(self, variant: Variant, types: Any, configuration: Configuration, *launched: Any) -> None:
        """Put a native plan for the call that a binder has just launched in front of that binder."""
        # A launch that keeps missing its plans gets new ones ever more rarely.
        configuration.plans += 1
        configuration.patience = _PATIENCE ** min(configuration.plans, _MOST_PLANS + 1)
        if configuration.place is None or not self._parameters.all_positional:
            return
        from bytewarp.core.launch.native.writer import Example, write_plan

        cache, subscript = configuration.place
        fallback = cache.get(subscript)
        if fallback is None or configuration.plans % _MOST_PLANS == 1:
            fallback = MethodType(self._entry, configuration)
        launch = write_plan(variant, types, Example(configuration, *launched), self._table.native_hits, fallback)
        if launch is not None and subscript in cache:
            cache[subscript] = launch


def _facts(name: str, array: runtime.DeviceArray) -> Facts:
    if not types.is_supported(array.dtype):
        raise LaunchError(f"argument {name!r} has dtype {array.dtype}, which kernels cannot use")
    return facts_of(array.dtype, array.pointer % VECTOR_BYTES, tuple(array.shape), tuple(array.strides))


def _example(name: str, value: Any) -> tuple[ArrayType, tuple[int, int]]:
    """Return the type of an example array, and the addresses that it spans."""
    if isinstance(value, ArrayType):
        return value, (0, 0)
    array = runtime.read_array(value, f"argument {name!r}")
    if isinstance(array, np.ndarray):
        usable = array.dtype.isnative and array.flags.aligned
        array = runtime.asarray(array if usable else np.empty(array.shape, array.dtype.newbyteorder("=")))
    return _facts(name, array).type, array.byte_range


def without_frames(error: Error) -> Error:
    """Drop the compiler's frames from an error, which says all by itself. BYTEWARP_LOG=debug keeps them."""
    return error if os.environ.get("BYTEWARP_LOG") == "debug" else error.with_traceback(None)
