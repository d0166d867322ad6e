"""`jit`, and the object that it makes of a function: a kernel on the host, and a device function in a kernel."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NoReturn

from bytewarp import runtime
from bytewarp.core.kernel import Launch
from bytewarp.core.options import Options
from bytewarp.cuda import types
from bytewarp.cuda.cudadrv.driver import native_stream
from bytewarp.cuda.device.memory import allow_aliasing, instance_name, unite_shared_arrays
from bytewarp.cuda.launching import NumbaKernel
from bytewarp.cuda.overloads import Key, Overload, Overloads
from bytewarp.cuda.semantics import signatures
from bytewarp.cuda.semantics.rules import NumbaRules
from bytewarp.cuda.transfers import wrap_arg
from bytewarp.lowering.options import CompileOptions
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.values.abstract import Abstract

_HINTS = {"forceinline", "cache", "lto", "nrt", "shared_memory_carveout", "nopython", "nogil"}
"""Options that change no result: helpers are inlined and kernels cached without being asked."""
_OPTIONS = {"fastmath", "debug", "boundscheck", "opt", "lineinfo", "max_registers", "launch_bounds", "link"}


def unknown_options(options: Mapping[str, Any]) -> list[str]:
    """Return the names of the options that `jit` does not have, unless they are given as nothing."""
    known = {*_HINTS, *_OPTIONS, "extensions"}
    return [name for name, value in options.items() if name not in known and value not in (None, (), [])]


def jit(func_or_sig: Any = None, device: bool = False, inline: Any = "never", **options: Any) -> Any:
    """Make a function a kernel or a device function, with Numba's types. It is compiled when it is first launched.

    `func_or_sig` may be a signature or a list of them, to which calls are then converted.
    """
    if unknown := unknown_options(options):
        raise NotImplementedError(f"bytewarp.cuda does not support the option {unknown[0]!r} of jit")
    options.update(device=device, inline=inline)
    if isinstance(func_or_sig, FunctionType) or hasattr(func_or_sig, "py_func"):
        return Dispatcher(func_or_sig, (), options)
    listed = func_or_sig if isinstance(func_or_sig, list) else [] if func_or_sig is None else [func_or_sig]
    declared = tuple(map(types.as_signature, listed))
    return lambda function: Dispatcher(function, declared, options)


class _CheckedOnCpu(Options):
    """Checks indices on the CPU, as Numba's simulator does, since a stray write there would corrupt the process."""

    def for_compiler(self, target: str, arch: str, small_grid: bool) -> CompileOptions:
        checked = dataclasses.replace(self, boundscheck=self.boundscheck or target == "cpu")
        return Options.for_compiler(checked, target, arch, small_grid)


class _Call(Primitive):
    """`Dispatcher.__call__`. Its rule answers a call in a kernel, and this a call on the host."""

    def __call__(self, dispatcher: Dispatcher, /, *arguments: Any, **keywords: Any) -> NoReturn:
        name = dispatcher.py_func.__name__
        raise ValueError(
            f"the launch configuration was not specified: write {name}[blocks, threads](...); "
            f"{name}.py_func is the plain function"
        )


class Dispatcher:
    """A function decorated with `jit`."""

    __kernel_constant__ = True

    def __init__(self, function: Any, declared: Sequence[types.Signature], options: Mapping[str, Any]) -> None:
        function = getattr(function, "py_func", function)
        if not isinstance(function, FunctionType):
            raise TypeError(f"jit takes a Python function, not a {type(function).__name__}")
        functools.update_wrapper(self, function)
        self.py_func = function
        self.targetoptions = dict(options)
        self._declared = tuple(declared)
        self._specialization: Key | None = None
        self.extensions = list(options.get("extensions") or ())
        self._fastmath, self._debug = bool(options.get("fastmath")), bool(options.get("debug"))
        self._inline = options.get("inline") in (True, "always")
        self._link = _linking().libraries(options["link"]) if options.get("link") else ()

    @property
    def _identity(self) -> str:
        """What the disk cache must know of this object, besides its function."""
        return repr((self._declared, self._fastmath, self._inline, self._link and _linking().digest(self._link)))

    def __repr__(self) -> str:
        return f"<cuda.jit function {self.py_func.__qualname__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from bytewarp.core import pickling

        return _restored, (
            pickling.dumps(self.py_func),
            self._declared,
            self.targetoptions | {"extensions": self.extensions},
        )

    def __get__(self, instance: object, owner: type | None = None) -> Dispatcher:
        return self

    @_Call
    def __call__(context: Any, self: Any, /, *arguments: Abstract, **keywords: Abstract) -> Abstract:
        dispatcher: Dispatcher = self.value
        return dispatcher._trace(context, arguments, keywords)

    def _trace(self, context: Context, arguments: Sequence[Abstract], keywords: Mapping[str, Abstract]) -> Abstract:
        context.reads.fixed(self, "_identity")
        function, result_type = context.reads.fixed(self, "py_func"), None
        if self._declared:
            names = function.__code__.co_varnames[len(arguments) : function.__code__.co_argcount]
            named = {name: value for name, value in keywords.items() if name in names}
            arguments = [*arguments, *(named[name] for name in names if name in named)]
            keywords = {name: value for name, value in keywords.items() if name not in named}
            chosen = signatures.choose(context, function.__name__, self._declared, arguments)
            arguments = [signatures.converted(context, *pair) for pair in zip(arguments, chosen.args, strict=True)]
            result_type = chosen.return_type
        outer, passed = context.options, [*arguments, *keywords.values()]
        inherited = outer.rules if isinstance(outer.rules, NumbaRules) else NumbaRules()
        link = tuple(dict.fromkeys((*inherited.link, *self._link)))
        rules = NumbaRules(self._fastmath, inherited.debug, self._inline, link, instance_name(context, self, passed))
        context.options = dataclasses.replace(outer, rules=rules)
        try:
            return signatures.converted(context, context.call(function, arguments, keywords), result_type)
        finally:
            context.options = outer

    @functools.cached_property
    def kernel(self) -> NumbaKernel:
        """The bytewarp kernel that a launch runs."""
        given = self.targetoptions.get
        bounds = given("launch_bounds")
        max_threads, min_blocks, *_ = (*bounds, None) if isinstance(bounds, tuple) else (bounds, None)
        takes_addresses = any(isinstance(kind, types.CPointer) for it in self._declared for kind in it.args)
        options = {
            "rules": NumbaRules(self._fastmath, self._debug),
            "transforms": (unite_shared_arrays, *[allow_aliasing] * takes_addresses),
            "boundscheck": bool(given("boundscheck") or self._debug or os.environ.get("NUMBA_BOUNDSCHECK") == "1"),
            "opt": 1 if given("opt") is False else 3,
            "lineinfo": bool(given("lineinfo") or self._debug),
            "max_registers": given("max_registers") and max(given("max_registers", 0), 16) or None,
            "max_threads": max_threads,
            "min_blocks": min_blocks,
        }
        defaults = Options() if given("boundscheck") is False else _CheckedOnCpu()
        function = _converting(self) if self._declared or self._link else self.py_func
        kernel = NumbaKernel(function, defaults.updated(options))
        kernel.extensions = self.extensions
        return kernel

    def __getitem__(self, configuration: Any) -> Launch:
        """Take `[blocks, threads, stream, shared_bytes]`, of which the last two are optional."""
        if type(configuration) is tuple and len(configuration) > 2:
            configuration = *configuration[:2], native_stream(configuration[2]), *configuration[3:]
        launch = self.kernel[configuration]
        return functools.partial(self.kernel.launch_and_wait, launch) if self._debug else launch

    def configure(self, griddim: Any, blockdim: Any, stream: Any = 0, sharedmem: int = 0) -> Launch:
        return self[griddim, blockdim, stream, sharedmem]

    def forall(self, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Launch:
        """Launch at least `ntasks` threads, in blocks of `tpb` or of a suitable size."""
        if ntasks < 0:
            raise ValueError(f"forall() cannot launch {ntasks} tasks")
        if tpb and ntasks:
            return self[-(-ntasks // tpb), tpb, stream, sharedmem]
        launch = self.kernel.over(ntasks, stream=native_stream(stream), shared_bytes=sharedmem)
        return functools.partial(self.kernel.launch_and_wait, launch) if self._debug else launch

    def specialize(self, *arguments: Any) -> Dispatcher:
        """Compile for some arguments, and return a function that has just their signature. It launches no faster."""
        self.kernel.compile(*arguments, arch=runtime.current_device().arch)
        special = object.__new__(Dispatcher)
        vars(special).update(vars(self), _specialization=tuple(types.typeof(wrap_arg(it).value) for it in arguments))
        return special

    @property
    def specialized(self) -> bool:
        """Whether there is one signature, and there can be no other."""
        return self._specialization is not None or len(self._declared) == 1

    def compile(self, sig: Any) -> Overload:
        return self.overloads[sig]

    @property
    def overloads(self) -> Overloads:
        """The compiled kernels, by their argument types."""
        if self._specialization is not None:
            return Overloads(self.kernel, [self._specialization])
        return Overloads(self.kernel, [signature.args for signature in self._declared])

    @property
    def signatures(self) -> list[tuple[types.Type, ...]]:
        return list(self.overloads)

    def _ask(self, question: Callable[[Overload], Any], signature: Any) -> Any:
        if signature is not None:
            return question(self.overloads[signature])
        return {key: question(overload) for key, overload in self.overloads.items()}

    def inspect_asm(self, signature: Any = None) -> Any:
        return self._ask(lambda overload: overload.listing.ptx, signature)

    def inspect_llvm(self, signature: Any = None) -> Any:
        return self._ask(lambda overload: overload.listing.llvm, signature)

    def inspect_types(self, file: Any = None) -> None:
        """Print the typed MIR of each signature."""
        print(*self._ask(lambda overload: overload.listing.mir, None).values(), sep="\n", file=file)

    def _resource(self, name: str, signature: Any) -> Any:
        """Return a number for the signature that is given or is the only possible one, and else a dict of them."""
        signature = self.signatures[0] if signature is None and self.specialized else signature
        return self._ask(lambda overload: getattr(overload.function.resources, name), signature)

    def get_regs_per_thread(self, signature: Any = None) -> Any:
        return self._resource("registers", signature)

    def get_shared_mem_per_block(self, signature: Any = None) -> Any:
        return self._resource("shared_bytes", signature)

    def get_local_mem_per_thread(self, signature: Any = None) -> Any:
        return self._resource("local_bytes", signature)

    def get_const_mem_size(self, signature: Any = None) -> Any:
        return self._resource("constant_bytes", signature)

    def get_max_threads_per_block(self, signature: Any = None) -> Any:
        return self._resource("max_threads", signature)


CUDADispatcher = Dispatcher


def _linking() -> Any:
    from bytewarp.cuda import linking  # Few programs need the C++ tools.

    return linking


def _restored(pickled: bytes, declared: Sequence[types.Signature], options: Mapping[str, Any]) -> Dispatcher:
    from bytewarp.core import pickling

    return Dispatcher(pickling.loads(pickled), declared, options)


def _converting(dispatcher: Dispatcher) -> FunctionType:
    """Return a function with the same parameters that calls the dispatcher.

    Arguments are thus converted on the device, and a launch costs the host no more than one without a signature.
    """
    original = dispatcher.py_func
    code = original.__code__
    names = ", ".join(code.co_varnames[: code.co_argcount])
    names = "*arguments" if code.co_flags & inspect.CO_VARARGS else names
    entry: FunctionType = eval(f"lambda _bw_target: lambda {names}: _bw_target({names})", globals())(dispatcher)
    place = {name: getattr(code, name) for name in ("co_name", "co_qualname", "co_filename", "co_firstlineno")}
    entry.__code__ = entry.__code__.replace(**place)
    for name in ("__name__", "__qualname__", "__module__", "__defaults__"):
        setattr(entry, name, getattr(original, name))
    return entry
