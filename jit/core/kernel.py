"""`Kernel`: the way from `kernel[grid, block](...)` to a launch."""

from __future__ import annotations

import functools
import inspect
import logging
import operator
import os
from collections.abc import Callable, Mapping
from types import FunctionType, MappingProxyType
from typing import Any, NoReturn, Self, Unpack

from bytewarp.core.arguments.examples import describe_examples
from bytewarp.core.arguments.facts import overlapping
from bytewarp.core.arguments.lists import unrolling_if_needed
from bytewarp.core.arguments.parameters import Parameters
from bytewarp.core.arguments.reader import Arguments
from bytewarp.core.configuration import Configuration, Parser, parse_over, parse_subscript
from bytewarp.core.interception import interceptor, torch_support, under_dynamo
from bytewarp.core.launch import program
from bytewarp.core.launch.prepared import DEFAULT_ARCH, Prepared, load
from bytewarp.core.loading import Loaded
from bytewarp.core.options import Options, OptionValues, Shape
from bytewarp.core.variants.listing import CompiledKernel
from bytewarp.core.variants.table import CacheInfo, Signature, Table, backend_target
from bytewarp.core.variants.variant import Variant
from bytewarp.errors import CompileError, Error, LaunchError
from bytewarp.lowering.architecture import Architecture
from bytewarp.runtime import Device, autograd, current_device
from bytewarp.tracer.intrinsic import Primitive

Launch = Callable[..., None]

_NOT_A_KERNEL = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_EAGER_PLANS, _PLAN_INTERVAL = 16, 64
"""Tracing costs as much as dozens of general launches, so a variant that keeps missing its plans is traced rarely."""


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

    Launch it as `kernel[grid, block](...)` or `kernel.over(threads)(...)`. As a method, it gets its instance first.
    """

    __kernel_constant__ = True
    _writable: frozenset[str] | None = None
    """The only arrays that a launch may write, if a framework's compiler relies on that."""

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
        self._known_parameters: Parameters | None = None
        self._plans = program.Plans(self._launch)

    def __repr__(self) -> str:
        return f"<kernel {self.function.__qualname__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from bytewarp.core import pickling

        return pickling.loads, (pickling.dumps(self),)

    def _reduce_by_parts(self) -> tuple[Any, ...]:
        return type(self), (self.function, self._options)

    @_Refusal
    def __call__(context: Any, /, *arguments: Any, **keywords: Any) -> NoReturn:
        raise CompileError("a kernel cannot call a kernel", "call its `.function`; device functions need no decorator")

    @under_dynamo(lambda self, configuration: functools.partial(self._launch, parse_subscript, configuration))
    def __getitem__(self, configuration: tuple[Any, ...]) -> Launch:
        """Take `[grid, block, stream, shared_bytes]`, of which the last two are optional."""
        # Report a wrong shape at once. Later, the check is part of each launch's plan.
        if not self._plans.traced and interceptor() is None:
            parse_subscript(configuration, operator.index)
        return functools.partial(self._plans.launch, parse_subscript, configuration)

    def _traced_over(self, threads: Shape, *, stream: object = None, shared_bytes: int = 0) -> Launch:
        return functools.partial(self._launch, parse_over, (threads, stream, shared_bytes))

    @under_dynamo(_traced_over)
    def over(self, threads: Shape, *, stream: object = None, shared_bytes: int = 0) -> Launch:
        """Launch at least this many threads, on up to three axes, in blocks of a suitable size."""
        if not self._plans.traced and interceptor() is None:
            parse_over((threads, stream, shared_bytes), operator.index)
        return functools.partial(self._plans.launch, parse_over, (threads, stream, shared_bytes))

    def with_options(self, **options: Unpack[OptionValues]) -> Self:
        """Return a kernel of the same function, with these options changed."""
        return type(self)(self.function, self._options.updated(options))

    def cache_info(self) -> CacheInfo:
        """Return how often the code was found in memory (`hits`), found on the disk, and compiled."""
        info = self._table.info()
        return info._replace(hits=info.hits + self._plans.hits)

    def compile(self, /, *arguments: Any, arch: str | None = None, **keywords: Any) -> CompiledKernel:
        """Compile for example arguments or `argument_type`s, and launch nothing. It needs no GPU.

        `arch` is "sm_90", say, or "cpu". By default it is the current GPU's, and sm_90 if there is none.
        """
        try:
            if arch is None:
                on_cpu = backend_target(self._options) == "cpu"
                arch = "cpu" if on_cpu else current_device().arch.replace("cpu", DEFAULT_ARCH)
            target, arch = ("cpu", DEFAULT_ARCH) if arch == "cpu" else ("cuda", arch)
            Architecture.parse(arch)
            examples = self._parameters.bind(arguments, keywords)
            select = functools.partial(self._variant_for, examples, target, arch)
            return CompiledKernel(unrolling_if_needed(self._parameters, examples, select), self._load)
        except Error as error:
            raise without_frames(error) from error.__cause__

    def _variant_for(self, examples: tuple[Any, ...], target: str, arch: str, parameters: Parameters) -> Variant:
        read = Arguments(parameters, examples, examples=True)
        kinds, ranges, values = describe_examples(read)
        signature = Signature.of(read, kinds, target, arch, True)
        if self._options.safe or parameters.disjoint:
            signature = signature._replace(axes=None)
        return self._table.select(signature, list(overlapping(ranges)), observe=True, values=values)[0]

    @property
    def _parameters(self) -> Parameters:
        known = self._known_parameters
        if known is None or known.code is not self.function.__code__:
            known = self._known_parameters = Parameters(self.function)
        return known

    def _launch(self, parse: Parser, key: Any, /, *arguments: Any, **keywords: Any) -> None:
        """Take the general path, for a launch that no plan accepts, and trace a plan for the likes of it."""
        if (intercept := interceptor()) is not None:
            return intercept(self, (parse, key), *arguments, **keywords)
        try:
            launch = self._prepare(parse(key, operator.index), self._parameters.bind(arguments, keywords))
            if self._writable is not None and not self._writable.issuperset(launch.written):
                raise LaunchError(
                    f"{launch.name} now writes {sorted(set(launch.written) - self._writable)}, which it only read when "
                    "the function around it was compiled; choose what it writes by a Const bool, or by two kernels"
                )
            arrays = launch.given
            if autograd.extends_graph(arrays.values(), [arrays[name] for name in launch.written], launch.call.stream):
                torch_support("eager").run(launch)
                return None
            launch.run()
        except Error as error:
            raise without_frames(error) from error.__cause__
        # A plan keeps its stream alive, so a `Stream` that is made for a single launch gets none.
        stream, streams = launch.call.stream, launch.loaded.streams
        is_reused = stream in streams or not stream.is_own
        streams.add(stream)
        if launch.seen and is_reused and launch.is_repeatable:
            misses = launch.loaded.misses = launch.loaded.misses + 1
            if misses <= _EAGER_PLANS or misses % _PLAN_INTERVAL == 0:
                self._add_plan(launch, (parse, key, *arguments), keywords)

    # The next four are those of `Interceptable`.

    @property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def _candidates(self, shape: tuple[Parser, Any], /, *arguments: Any, **keywords: Any) -> list[Prepared]:
        parse, key = shape
        return [self._prepare(parse(key, operator.index), self._parameters.bind(arguments, keywords))]

    def _run(self, shape: tuple[Parser, Any], /, *arguments: Any, **keywords: Any) -> None:
        self._plans.launch(*shape, *arguments, **keywords)

    def _restricted(self, writable: frozenset[str]) -> Self:
        twin = object.__new__(type(self))  # It shares the variants. Its plans are of launches that passed the check.
        vars(twin).update(vars(self), _writable=writable, _plans=program.Plans(twin._launch))
        return twin

    def _prepare(
        self, configuration: Configuration, values: tuple[Any, ...], gradients: Mapping[str, Any] = MappingProxyType({})
    ) -> Prepared:
        def prepare(parameters: Parameters) -> Prepared:
            arguments = Arguments(parameters, values)
            return Prepared(
                self._table, self._options, parameters, configuration, arguments, lambda name, *_: gradients.get(name)
            )

        return unrolling_if_needed(self._parameters, values, prepare)

    def _add_plan(self, launch: Prepared, call: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        from bytewarp.core.launch.plan import write_plan

        try:
            if program.is_available():
                self._plans.add(write_plan(launch, call, keywords))
        except Exception:  # The launch has been made. Another thread may have changed an argument since.
            logging.getLogger("bytewarp").debug("%s stays on the general path", launch.name, exc_info=True)

    def _load(self, variant: Variant, device: Device) -> Loaded:
        return load(variant, device, self._options)


def without_frames(error: Error) -> Error:
    """Drop the compiler's frames from an error, which says all by itself. BYTEWARP_LOG=debug keeps them."""
    return error if os.environ.get("BYTEWARP_LOG") == "debug" else error.with_traceback(None)
