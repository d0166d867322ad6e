"""`bytewarp.accelerate`."""

from __future__ import annotations

import builtins
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

import numpy as np

from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.exchange import Exchange, is_device_array
from bytewarp.acceleration.call_keys import CallHistory, call_key
from bytewarp.acceleration.host.reach import ATOMS, captured_by, is_users, names_in, package_of, undecorated
from bytewarp.acceleration.host.recorder import Recorder
from bytewarp.acceleration.host.run import Run, must_report_errors
from bytewarp.acceleration.host.translate import translation_of
from bytewarp.acceleration.method import AcceleratedMethod
from bytewarp.acceleration.report import CallReport, CallSite
from bytewarp.acceleration.warmup import Warmup
from bytewarp.core.interception import breaks_graph
from bytewarp.core.replay import Diverged
from bytewarp.core.replay.cache import Miss, ReplayCache
from bytewarp.core.replay.recording import NotReplayable
from bytewarp.errors import CompileError, Location
from bytewarp.runtime import DeviceArray, TorchAdapter, adapter_for
from bytewarp.tracer.decode import Op, decode_for_host

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

_MAX_SEARCHED_OBJECTS = 2000
_TORCH_DIFFERS = frozenset("view size transpose repeat flatten std var sort max min sum mean to nonzero".split())


class Accelerated(Protocol[P, R]):
    """A function that `bytewarp.accelerate` has decorated."""

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R: ...

    def explain(self, *arguments: P.args, **keywords: P.kwargs) -> str:
        """Call the function, and say line by line what ran where and why."""


class _Caller:
    """Decides for each call of one function: to run it as it is, to replay it, or to follow its steps."""

    def __init__(self, function: FunctionType, strict: bool) -> None:
        self.function, self.strict = function, strict
        self.package = str(function.__module__).partition(".")[0]
        self._history = CallHistory()
        self._warmup = Warmup(function, self.package)
        self._cache = ReplayCache(function.__name__)

    @breaks_graph
    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any], lines: bool) -> tuple[Any, CallReport | None]:
        function, values = self.function, (*arguments, *keywords.values())
        on_device = any(map(is_device_array, values))
        key = None if lines or self.strict or on_device else call_key(values, keywords)
        start = time.perf_counter()
        if key is not None and self._history.runs_plain(key):
            result = function(*arguments, **keywords)
            self._history.ran_plain(key, time.perf_counter() - start)
            return result, None
        if key is not None and self._warmup.runs_plain(key, values):
            try:
                return function(*arguments, **keywords), None
            finally:
                self._warmup.seconds += time.perf_counter() - start
        call = Miss()
        if on_device and not any(map(_records_gradients, values)):
            described = Engine.smallest, Engine.simulates_gpu, len(arguments), *keywords, *values
            try:
                is_watched = lines or must_report_errors(self.strict)
                call = Miss.of(described) if is_watched else self._cache.replay(*described)
            except Diverged:
                call = Miss()
            if type(call) is not Miss:
                return call, None
            if not all(map(is_device_array, call.arrays)):
                call = Miss(reason="an argument is an array on the host")
        unfit = call.reason
        site = CallSite(Location(function.__code__.co_filename, function.__code__.co_firstlineno, function.__name__))
        if reason := self._fallback_reason(values, lines):
            if self.strict:
                raise CompileError(
                    f"this would run as it is: {reason}", "drop strict=True to allow that", site.location
                )
            report = CallReport("", lines)
            report.site = site
            report.note(f"Python: {reason}")
            return function(*arguments, **keywords), report
        exchange = Exchange(function.__name__, values, lines)
        report = exchange.engine.report
        report.site = site
        if call.arrays and (lines or self._cache.is_due(call.key)):
            recorder = Recorder(exchange.engine, self.package, self.strict, function)
            with recorder.capture as capture:
                capture.exclude(call.arrays)
                result = self._run(recorder, exchange, arguments, keywords)
            try:
                recording = recorder.recording(exchange, call.arrays, result)
                if not lines:  # It would displace one that has a plan by now.
                    self._cache.add(call.key, *recording)
                report.remark = "Later calls like this one replay its launches."
            except NotReplayable as error:
                unfit = str(error)
            result = recorder.returned(result)
        else:
            run = Run(exchange.engine, self.package, self.strict)
            result = self._run(run, exchange, arguments, keywords)
            if key is not None:
                self._history.followed(key, time.perf_counter() - start, run.cost_model.gain())
        if unfit is not None:
            report.remark = f"Later calls cannot replay this one: {unfit}."
        return result, report

    def _run(self, run: Run, exchange: Exchange, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        try:
            try:
                result = run.follow(self.function, ())(
                    *map(exchange.inward, arguments), **{name: exchange.inward(v) for name, v in keywords.items()}
                )
                if run.refusal is not None:
                    raise run.refusal
            except BaseException:
                exchange.finish()
                raise
            result = exchange.finish(result)  # The stand-ins die here, and so need not come back.
            return result
        finally:
            run.close()
            exchange.close()

    def _fallback_reason(self, values: Sequence[Any], lines: bool) -> str | None:
        if fallback_reason := translation_of(self.function.__code__, lines or self.strict).fallback_reason:
            large = any(isinstance(value, np.ndarray) and value.size >= Engine.smallest for value in values)
            small = not large and any(isinstance(value, np.ndarray) for value in values)
            return None if small and self.strict else f"the function holds {fallback_reason}"
        arrays = [value for value in values if is_device_array(value) and not isinstance(value, DeviceArray)]
        if any(map(_records_gradients, arrays)):
            return "a tensor records gradients"
        return next(self._uses_of(package_of(type(arrays[0])), type(arrays[0]), values), None) if arrays else None

    def _uses_of(self, library: str, kind: type, values: Sequence[Any]) -> Iterator[str]:
        """Find signs that the function is written for the arguments' own library, which NumPy cannot stand in for."""
        own, shared = _members_of(kind)
        reached: list[Any] = [self.function, *values]
        seen = set(map(id, values))
        for number, value in enumerate(reached):
            inside: list[Any] = []
            if type(value) is FunctionType and is_users(value, self.package):
                names = names_in(value.__code__)
                inside = captured_by(value)
                is_numpy = "axis" in names or any(package_of(item) == "numpy" for item in inside)
                signs = {name for name in names & own | names & shared if name not in value.__globals__}
                signs = {name for name in signs if name not in _builtins_in(value.__code__)}
                signs -= shared if is_numpy else set()
                signs |= names & _TORCH_DIFFERS if library == "torch" and not is_numpy else set()
                yield from (f"the function uses {library}'s `{name}`" for name in sorted(signs))
            elif type(value) in (list, tuple, dict):
                inside = list(value.values() if type(value) is dict else value)
            elif number > len(values) and (is_device_array(value) or package_of(value) == library):
                yield f"the function reaches {library} other than through its arguments"
            elif not isinstance(value, (ModuleType, type)) and not is_device_array(value):
                inside = list(getattr(value, "__dict__", {}).values())
            if len(reached) < _MAX_SEARCHED_OBJECTS:
                reached += [item for item in inside if type(item) not in ATOMS and id(item) not in seen]
                seen.update(map(id, inside))


@functools.lru_cache(maxsize=256)
def _builtins_in(code: CodeType) -> set[str]:
    """Return the names of built-ins that are no attributes in some code. `float(x)` is not torch's `x.float()`."""
    steps = [step for block in decode_for_host(code).blocks for step in block.instructions]
    names = vars(builtins).keys() - {step.data for step in steps if step.op is Op.ATTRIBUTE}
    return names.intersection(*[_builtins_in(inner) for inner in code.co_consts if type(inner) is CodeType])


@functools.cache
def _members_of(kind: type) -> tuple[frozenset[str], frozenset[str]]:
    """Return the members that an ndarray lacks: those that nothing in NumPy is called, and the others."""
    members = {*dir(kind), "dim", "keepdim"} - {*dir(np.ndarray), *dir(list)} | {"device"}
    elsewhere = {*dir(np), *dir(np.linalg), *dir(np.fft)}
    return frozenset(members - elsewhere), frozenset(members & elsewhere)


def _records_gradients(array: Any) -> bool:
    return isinstance(adapter_for(type(array)), TorchAdapter) and array.requires_grad


@overload
def accelerate(function: Callable[P, R], /, *, strict: bool = False) -> Accelerated[P, R]: ...
@overload
def accelerate(*, strict: bool = False) -> Callable[[Callable[P, R]], Accelerated[P, R]]: ...
def accelerate(function: Any = ..., /, *, strict: bool = False) -> Any:
    """Run a NumPy function's array work as kernels, with the same results, side effects and exceptions.

    What kernels cannot do runs in NumPy as before, or is a CompileError with `strict=True`. `f.explain(...)` makes the
    call and says what ran where.
    """
    if function is ...:
        return functools.partial(accelerate, strict=strict)
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(accelerate(function.__func__, strict=strict))
    if isinstance(function, AcceleratedMethod):
        function = function.function
    if not callable(function):
        raise CompileError(f"accelerate takes a function, not a {type(function).__name__}")
    plain = undecorated(function) if type(function) is FunctionType else _calling(function)
    caller = _Caller(plain, strict)

    @functools.wraps(function)
    def accelerated(*arguments: Any, **keywords: Any) -> Any:
        return caller.call(arguments, keywords, False)[0]

    def explain(*arguments: Any, **keywords: Any) -> str:
        return str(caller.call(arguments, keywords, True)[1])

    vars(accelerated).update(explain=explain, _bw_plain=(cast(FunctionType, accelerated).__code__, plain))
    scope = str(getattr(function, "__qualname__", "")).rpartition(".")[0]
    is_method = type(function) is FunctionType and scope and not scope.endswith(">")
    return AcceleratedMethod(accelerated) if is_method else accelerated


def _calling(callee: Callable[..., Any]) -> FunctionType:
    return cast(FunctionType, lambda *arguments, **keywords: callee(*arguments, **keywords))
