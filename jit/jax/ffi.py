"""The handler that XLA calls through its foreign function interface, as `xla/ffi/api/c_api.h` declares it."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import functools
import traceback
from collections.abc import Hashable, Iterable, Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any, Self

import jax

from bytewarp import runtime
from bytewarp.deferred import templates
from bytewarp.deferred.assumptions import Assumptions
from bytewarp.errors import LaunchError
from bytewarp.runtime import Device, DeviceArray, Stream
from bytewarp.runtime.memory.allocation import Borrowed
from bytewarp.runtime.memory.layout import dense_strides
from bytewarp.runtime.scope import Scope

_NAME = "bytewarp"
_API_VERSION = 0, 3
_METADATA_EXTENSION = 1
_UNKNOWN_ERROR = 2


def _structure(**fields: Any) -> Any:
    """Return a structure of the interface, or as much of its start as is used here. Each begins with its size."""
    return type("Structure", (ctypes.Structure,), {"_fields_": [("struct_size", c_size_t), *fields.items()]})


def _extensible(**fields: Any) -> Any:
    return _structure(extension_start=c_void_p, **fields)


_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)
_Version = _extensible(major=c_int, minor=c_int)
_Metadata = _structure(api_version=_Version, traits=c_uint32)
_Extension = _structure(type=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_Buffer = _extensible(dtype=c_int, data=c_void_p)
_Buffers = _extensible(size=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_ErrorArguments = _extensible(message=c_char_p, code=c_int)
_StreamArguments = _extensible(context=c_void_p, stream=c_void_p)
_OrdinalArguments = _extensible(context=c_void_p, ordinal=c_int32)
_Api = _extensible(
    api_version=_Version,
    internal_api=c_void_p,
    create_error=_Function,
    before_stream=c_void_p * 3,
    get_stream=_Function,
    before_ordinal=c_void_p * 12,
    get_device_ordinal=_Function,
)


class _Scalar(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("value", POINTER(c_int64)))


_Attributes = _extensible(size=c_int64, types=c_void_p, names=c_void_p, items=POINTER(POINTER(_Scalar)))
_CallFrame = _extensible(
    api=POINTER(_Api), context=c_void_p, stage=c_int, operands=_Buffers, results=_Buffers, attributes=_Attributes
)


class Target(abc.ABC):
    """What XLA calls for one kind of work. As in JAX's own code, globals belong to the trace.

    XLA makes the call at a time of its choice, so a global that has changed by then is an error.
    """

    name: str
    assumptions: Assumptions

    @classmethod
    def of(cls, *arguments: Hashable) -> Self:
        """Return the target that these arguments make: the same as last time, while its assumptions hold."""
        known = _targets.get((cls, arguments))
        if not (isinstance(known, cls) and known.assumptions.hold()):
            known = _targets[cls, arguments] = cls(*arguments)
        return known

    @abc.abstractmethod
    def run(self, stream: Stream, operands: Sequence[int], results: Sequence[int]) -> None:
        """Take XLA's stream, and the addresses of the operands and of the results."""


_targets: dict[Hashable, Target] = {}
_forward: Scope[Target] = Scope("forward target")


@contextlib.contextmanager
def backward_of(forward: Target) -> Iterator[None]:
    """Make the calls of a `with` block depend on the assumptions of an earlier one too."""
    forward.assumptions.require(forward.name)
    _forward.enter(forward)
    try:
        yield
    finally:
        _forward.exit()


def call(target: Target, operands: Sequence[Any], results: Sequence[Any], aliases: dict[int, int]) -> Sequence[Any]:
    """Have XLA call `target`. `aliases` gives the result whose buffer starts with each of some operands' values."""

    def refuse(primals: Any, tangents: Any) -> Any:
        raise LaunchError(f"{target.name} has no second derivative")

    _register()
    function = jax.ffi.ffi_call(_NAME, results, input_output_aliases=aliases, vmap_method="sequential")
    handle = templates.handle_of((target, *filter(None, [_forward.get()])))
    opaque = jax.custom_jvp(lambda *arrays: function(*arrays, target=handle))
    opaque.defjvp(refuse)
    made: Sequence[Any] = opaque(*operands)
    if jax.default_backend() == "cpu":  # Otherwise the launch races with the program's next assignment to a global.
        jax.block_until_ready([it for it in made if not isinstance(it, jax.core.Tracer)])
    return made


def array_type(shape: Sequence[int], dtype: Any) -> Any:
    """Return the type that JAX gives such an array: by default, it has no 64-bit numbers."""
    return jax.ShapeDtypeStruct(tuple(shape), jax.dtypes.canonicalize_dtype(dtype))


def borrow(stream: Stream, addresses: Iterable[int], types: Sequence[Any]) -> list[DeviceArray]:
    """Return XLA's buffers as arrays."""
    memory = Borrowed(None, stream, stream, lambda device: stream)  # XLA reuses it in the order of this stream.
    return [
        DeviceArray(memory, address, it.shape, dense_strides(it.shape, it.dtype.itemsize, "C"), it.dtype)
        for address, it in zip(addresses, types, strict=True)
    ]


@functools.cache
def _register() -> list[Any]:
    """Register a handler for each platform, and keep them alive."""
    handlers = []
    for platform in ("cpu", "CUDA"):
        handlers.append(_Function(functools.partial(_handle, platform != "cpu")))
        jax.ffi.register_ffi_target(_NAME, jax.ffi.pycapsule(handlers[-1]), platform=platform)
    return handlers


def _handle(on_gpu: bool, address: int) -> int | None:
    """Answer one call from XLA. Return None, or the address of an error."""
    frame = _CallFrame.from_address(address)
    if (
        frame.extension_start
        and (extension := _Extension.from_address(frame.extension_start)).type == _METADATA_EXTENSION
    ):
        metadata = extension.metadata[0]
        metadata.api_version.major, metadata.api_version.minor = _API_VERSION
        metadata.traits = 0
        return None
    try:
        stream = _gpu_stream(frame) if on_gpu else runtime.default_stream(runtime.cpu_device)
        operands, results = (
            [it.items[at][0].data or 0 for at in range(it.size)] for it in (frame.operands, frame.results)
        )
        targets = templates.constant_at(frame.attributes.items[0][0].value[0])
        for target in reversed(targets):
            target.assumptions.require(target.name)
        targets[0].run(stream, operands, results)
    except BaseException as error:  # ctypes would print it, and tell XLA that all went well.
        message = "".join(traceback.format_exception_only(error)).encode(errors="replace")
        arguments = _ErrorArguments(ctypes.sizeof(_ErrorArguments), None, message, _UNKNOWN_ERROR)
        return int(frame.api[0].create_error(ctypes.byref(arguments)))
    return None


def _gpu_stream(frame: Any) -> Stream:
    api = frame.api[0]
    stream, ordinal = (kind(ctypes.sizeof(kind), None, frame.context) for kind in (_StreamArguments, _OrdinalArguments))
    if api.get_stream(ctypes.byref(stream)) or api.get_device_ordinal(ctypes.byref(ordinal)):
        raise RuntimeError("XLA did not say which stream and device the call is on")
    return _stream(runtime.get_device(ordinal.ordinal), stream.stream or 0)


@functools.cache
def _stream(device: Device, handle: int) -> Stream:
    return runtime.as_stream(handle, device)
