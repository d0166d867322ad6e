"""`bytewarp.autotune`: tries each configuration of a kernel once for each kind of problem, and keeps the fastest."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bytewarp import runtime
from bytewarp.core.arguments.reader import Arguments
from bytewarp.core.cache import keys
from bytewarp.core.cache.store import Entry, Store
from bytewarp.core.configuration import Configuration
from bytewarp.core.decorator import kernel as make_kernel
from bytewarp.core.interception import interceptor
from bytewarp.core.kernel import Kernel, Launch, without_frames
from bytewarp.core.launch.prepared import Prepared
from bytewarp.core.options import OptionValues
from bytewarp.errors import CompileError, Error, LaunchError, PerformanceWarning
from bytewarp.tracer.reads import Reads, roots
from bytewarp.tracer.values.abstract import constant_key
from bytewarp.tuning.trial import measure

Choice = Mapping[str, Any]
"""A value for each name that is tuned."""
Space = Mapping[str, Iterable[Any]] | Iterable[Choice]
Key = Sequence[str] | None

_PLAIN = frozenset({bool, int, float, np.float32, np.int32, type(None)})
_MAX_CALL_KEYS = 1024


class Trial(NamedTuple):
    """One configuration's median time, or why it was skipped."""

    choice: Choice
    seconds: float
    error: Error | None = None


class _TunedShape(NamedTuple):
    """A launch shape in which each part may be a function of the choice."""

    grid: Any = None
    block: Any = None
    stream: Any = None
    shared_bytes: Any = 0
    threads: Any = None

    def resolve(self, choice: Choice) -> _TunedShape:
        shape = _TunedShape(*(part(choice) if callable(part) else part for part in self))
        return shape._replace(block=choice.get("block")) if shape.block is None else shape


def autotune(
    space: Space, *, key: Key = None, progress: bool = True
) -> Callable[[Kernel | Callable[..., Any]], TunedKernel]:
    """Decorate a kernel so that its first launch on each kind of problem searches `space` for the fastest choice.

    `space` maps names to the values to try, in every combination, or lists the choices as dicts. A name is a `Const`
    parameter, which callers then leave out, or an option of `kernel`, such as `block`. Problems differ by device,
    argument types and array shapes, rounded up to powers of two. With `key`, they differ by device, argument types
    and the exact shapes or values of the parameters that it names. Winners are kept in the disk cache.
    """
    if isinstance(space, Mapping):
        for name, values in space.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise CompileError(f"autotune needs a list of the values to try for {name!r}, not {values!r}")
        choices: list[Any] = [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]
    else:
        choices = list(space) if isinstance(space, Iterable) else []
    if not choices or not all(isinstance(choice, Mapping) and choice.keys() == choices[0].keys() for choice in choices):
        raise CompileError(
            "autotune needs at least one choice, and the same names in each",
            "write @bytewarp.autotune({'tile': [16, 32], 'block': [128, 256]})",
        )
    return lambda function: TunedKernel(
        make_kernel(function), choices, (key,) if isinstance(key, str) else key, progress
    )


class TunedKernel:
    """An autotuned kernel. Any part of its launch shape may be a function of the choice, which is a dict."""

    __kernel_constant__ = True

    def __init__(self, kernel: Kernel, choices: Sequence[Choice], key: Key, progress: bool) -> None:
        functools.update_wrapper(self, kernel.function, ("__module__", "__name__", "__qualname__", "__doc__"), ())
        self.kernel = kernel
        self.best: Choice | None = None
        """The choice of the latest launch."""
        self.trials: list[Trial] = []
        """The results of the latest search in this process."""
        self._choices, self._key, self._progress = choices, key, progress
        self._winners: dict[Any, int] = {}
        self._choice_by_call: dict[Any, int] = {}
        self._lock = threading.RLock()

        parameters, name = kernel._parameters, kernel.function.__name__
        self._constants = [tuned for tuned in choices[0] if tuned in parameters.constants]
        options = [tuned for tuned in choices[0] if tuned not in parameters.constants]
        for tuned in options:
            if tuned not in OptionValues.__annotations__:
                raise CompileError(f"{tuned!r} is neither a Const parameter of {name} nor an option of a kernel")
        for unknown in sorted(set(key or ()) - set(parameters.names)):
            raise CompileError(f"the key names {unknown!r}, which is not a parameter of {name}")
        self._options = [{tuned: choice[tuned] for tuned in options} for choice in choices]
        self._kernels: dict[int, Kernel] = {}
        self._positional = parameters.names[: parameters.code.co_argcount]
        self._exact = {*parameters.constants, *(key or ())}

    def __repr__(self) -> str:
        return f"<kernel {self.kernel.function.__qualname__}, tuned over {len(self._choices)} choices>"

    def __reduce__(self) -> tuple[Any, ...]:
        return TunedKernel, (self.kernel, self._choices, self._key, self._progress)

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        self.kernel()

    def __getitem__(self, configuration: Any) -> Launch:
        """Take `[grid, block, stream, shared_bytes]`. If `block` is tuned, it may be None here or left out."""
        parts = configuration if isinstance(configuration, tuple) else (configuration,)
        if not 1 <= len(parts) <= 4:
            raise LaunchError(f"a launch is written kernel[grid, block](...), and not with [{configuration!r}]")
        return functools.partial(self._launch, _TunedShape(*parts))

    def over(self, threads: Any, *, stream: object = None, shared_bytes: Any = 0) -> Launch:
        """Launch at least this many threads."""
        return functools.partial(self._launch, _TunedShape(None, None, stream, shared_bytes, threads))

    def _launch(self, shape: _TunedShape, /, *arguments: Any, **keywords: Any) -> None:
        if (intercept := interceptor()) is None:
            return self._run(shape, *arguments, **keywords)
        # The framework must see the sizes that the shape's functions compute, so they are called now.
        parts = [
            functools.partial(self._look_up, tuple([part(choice) for choice in self._choices]))
            if callable(part)
            else part
            for part in shape
        ]
        return intercept(self, _TunedShape(*parts), *arguments, **keywords)

    def _look_up(self, values: Sequence[Any], choice: Choice) -> Any:
        return values[self._choices.index(choice)]

    # The next four are those of `Interceptable`.

    @property
    def _signature(self) -> inspect.Signature:
        signature = self.kernel._signature
        return signature.replace(
            parameters=[it for it in signature.parameters.values() if it.name not in self._constants]
        )

    def _candidates(self, shape: _TunedShape, /, *arguments: Any, **keywords: Any) -> list[Prepared]:
        """Prepare the launch of each choice that works. If none does, raise the first one's error."""
        launches, errors = [], []
        for index in range(len(self._choices)):
            try:
                launches.append(self._prepare(index, shape, arguments, keywords))
            except (CompileError, LaunchError) as error:
                errors.append(error)
        if not launches:
            raise errors[0]
        return launches

    def _restricted(self, writable: frozenset[str]) -> TunedKernel:
        twin = object.__new__(TunedKernel)
        vars(twin).update(vars(self), _kernel=functools.cache(lambda at: self._kernel(at)._restricted(writable)))
        return twin

    def _run(self, shape: _TunedShape, /, *arguments: Any, **keywords: Any) -> None:
        try:
            call_key = self._call_key(arguments, keywords)
            index = self._choice_by_call.get(call_key)
            if index is None:
                index = self._choose(shape, arguments, keywords)
                if len(self._choice_by_call) >= _MAX_CALL_KEYS:
                    self._choice_by_call.clear()
                if call_key is not None:
                    self._choice_by_call[call_key] = index
            self.best = self._choices[index]
            kernel, (grid, block, stream, shared_bytes, threads) = self._kernel(index), shape.resolve(self.best)
            if threads is None:
                launch = kernel[grid, block, stream, shared_bytes]
            else:
                launch = kernel.over(threads, stream=stream, shared_bytes=shared_bytes)
            launch(*arguments, **keywords, **self._chosen_constants(index))
        except Error as error:
            raise without_frames(error) from error.__cause__

    def _chosen(self, shape: _TunedShape, /, *arguments: Any, **keywords: Any) -> Prepared:
        """Prepare the launch that `_run` makes. Copies of the arrays get the same choice, as a backward needs."""
        return self._prepare(self._choose(shape, arguments, keywords), shape, arguments, keywords)

    def _call_key(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...] | None:
        """Describe a call of plain arrays and numbers cheaply, and at least as finely as `_problem` does."""
        parts: list[Any] = [*keywords]
        names = itertools.chain(self._positional, itertools.repeat("*"))
        for name, value in (*zip(names, arguments, strict=False), *keywords.items()):
            kind = type(value)
            if kind in _PLAIN:
                parts.append(constant_key(value) if name in self._exact or name == "*" else kind)
            elif kind is runtime.DeviceArray or isinstance(runtime.adapter_for(kind), runtime.TorchAdapter):
                parts.append((kind, value.shape, value.dtype, value.device))
            else:
                return None
        return tuple(parts)

    def _choose(self, shape: _TunedShape, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> int:
        for name in sorted(keywords.keys() & self._constants):
            raise LaunchError(f"{name!r} is tuned, so leave it out; launch `.kernel` to choose it yourself")
        device, read, sizes = self._problem(shape, arguments, keywords)
        problem = device, read.types, sizes
        with self._lock:
            if problem not in self._winners:
                self._winners[problem] = self._winner(self._disk_key(device, read, sizes), shape, arguments, keywords)
            return self._winners[problem]

    def _chosen_constants(self, index: int) -> dict[str, Any]:
        return {name: self._choices[index][name] for name in self._constants}

    def _kernel(self, index: int) -> Kernel:
        if index not in self._kernels:
            options: Any = self._options[index]
            first = self._options.index(options)
            own = self._kernel(first) if first < index else self.kernel.with_options(**options) if options else None
            self._kernels[index] = own or self.kernel
        return self._kernels[index]

    def _problem(
        self, shape: _TunedShape, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[runtime.Device, Arguments, tuple[Any, ...]]:
        """Return what tells this problem from others: its device, its arguments' types, and its sizes."""
        parameters = self.kernel._parameters
        values = parameters.bind(arguments, keywords | self._chosen_constants(0))
        read = Arguments(parameters, values)
        arrays = {name: runtime.read_array(array, f"argument {name!r}") for name, array in read.arrays.items()}
        devices = [array.device for array in arrays.values() if not isinstance(array, np.ndarray)]
        if shape.stream is not None and not callable(shape.stream):
            devices.append(runtime.as_stream(shape.stream).device)
        sizes: list[Any] = [(array.dtype, array.ndim) for array in arrays.values()]
        if self._key is None:
            sizes += [max(extent - 1, 0).bit_length() for array in arrays.values() for extent in array.shape]
        for _, name, value in read.leaves if self._key else ():
            if name.replace("[", ".").partition(".")[0] in (self._key or ()):
                sizes.append(tuple(arrays[name].shape) if name in arrays else value)
        return devices[0] if devices else runtime.current_device(), read, tuple(sizes)

    def _disk_key(self, device: runtime.Device, read: Arguments, sizes: tuple[Any, ...]) -> str | None:
        function = self.kernel.function
        try:
            space = keys.describe_extension((self._choices, self.kernel._options))
            described = keys.describe((function.__code__, read.types, sizes, tuple(self._key or ())))
            reached = Reads(roots(function, read.types)).digest()
            return keys.digest("autotune", keys.toolchain(), device.name, space, described, reached)
        except keys.Uncacheable:
            return None

    def _winner(self, key: str | None, shape: _TunedShape, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> int:
        store = Store.default()
        if key and (entry := store.load(key)):
            return int(entry.record)
        self.trials = []
        for index, choice in enumerate(self._choices):
            self.trials.append(trial := self._try(index, shape, arguments, keywords))
            outcome = (
                f"skipped: {str(trial.error).splitlines()[0]}" if trial.error else f"{trial.seconds * 1e6:,.1f} us"
            )
            self._say(f"{index + 1}/{len(self._choices)} {_show(choice)}: {outcome}")
        index, best = min(enumerate(self.trials), key=lambda pair: pair[1].seconds)
        if best.error is not None:
            best.error.add_note(
                f"None of the {len(self.trials)} choices works. This is the error of {_show(best.choice)}."
            )
            raise best.error
        self._say(f"chose {_show(best.choice)}")
        if key:
            store.save(key, Entry(index))
        return index

    def _try(self, index: int, shape: _TunedShape, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Trial:
        choice = self._choices[index]
        best = min((trial.seconds for trial in self.trials), default=math.inf)
        try:
            ready = self._prepare(index, shape, arguments, keywords)
            return Trial(choice, measure(ready, ready.configuration, best))
        except (CompileError, LaunchError) as error:
            return Trial(choice, math.inf, error.with_traceback(None))

    def _prepare(
        self, index: int, shape: _TunedShape, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Prepared:
        kernel, configuration = self._kernel(index), Configuration(*shape.resolve(self._choices[index]))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PerformanceWarning)
            values = kernel._parameters.bind(arguments, keywords | self._chosen_constants(index))
            return kernel._prepare(configuration, values)

    def _say(self, message: str) -> None:
        if self._progress:
            print(f"tuning {self.kernel.function.__name__}: {message}", file=sys.stderr, flush=True)


def _show(choice: Choice) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in choice.items())
