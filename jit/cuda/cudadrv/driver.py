"""Streams, events, devices and contexts. On the CPU target the processor stands in as device 0."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from bytewarp import runtime
from bytewarp.cuda.cudadrv.error import CudaDriverError as CudaDriverError
from bytewarp.cuda.cudadrv.error import CudaSupportError as CudaSupportError
from bytewarp.runtime.devices.driver import cuda
from bytewarp.runtime.devices.gpu import Gpu

CudaAPIError = CudaDriverError
_CUDA_OF_THE_CPU = (13, 0)


class Handle(ctypes.c_void_p):
    """An address that both ctypes and `int` take."""

    def __int__(self) -> int:
        return self.value or 0


class Stream:
    """A queue of work, which takes turns with the default stream. `native` is bytewarp's own object."""

    def __init__(self, native: runtime.Stream) -> None:
        self.native = native

    def __repr__(self) -> str:
        return repr(self.native)

    def __eq__(self, other: object) -> bool:
        return self.native is native_stream(other)

    def __hash__(self) -> int:
        return hash(self.native)

    def __int__(self) -> int:
        return self.native.handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return self.native.__cuda_stream__()

    @property
    def handle(self) -> Handle:
        return Handle(self.native.handle)

    def synchronize(self) -> None:
        self.native.synchronize()

    @contextlib.contextmanager
    def auto_synchronize(self) -> Iterator[Stream]:
        """Wait for the stream at the end of a `with` block."""
        yield self
        self.synchronize()

    def add_callback(self, callback: Callable[..., Any], arg: Any = None) -> NoReturn:
        raise NotImplementedError("bytewarp.cuda does not support Stream.add_callback; await async_done() instead")

    def async_done(self) -> Any:
        """Return a future that resolves to this stream when the work queued so far is done."""
        import asyncio

        async def wait(event: runtime.Event) -> Stream:
            await event
            return self

        return asyncio.ensure_future(wait(self.native.record()))


def native_stream(stream: Any) -> Any:
    """Return what bytewarp takes for a `stream` argument, in which 0 means none."""
    if isinstance(stream, Stream):
        return stream.native
    return None if isinstance(stream, int) and not stream else stream


class Event:
    """A point in a stream, to wait for or to time."""

    def __init__(self, timing: bool = True) -> None:
        self.native = runtime.Event(timing=timing)

    def record(self, stream: Any = 0) -> None:
        self.native.record(native_stream(stream))

    def wait(self, stream: Any = 0) -> None:
        """Make later work on a stream wait for this event."""
        runtime.as_stream(native_stream(stream) or runtime.current_stream()).wait(self.native)

    def query(self) -> bool:
        return self.native.query()

    def synchronize(self) -> None:
        self.native.synchronize()

    def elapsed_time(self, evtend: Event) -> float:
        """Return the milliseconds from this event to another."""
        return self.native.elapsed_time(evtend.native)


class MemoryInfo(NamedTuple):
    free: int
    total: int


class MemoryPointer:
    """An address on the device, which is valid while `owner` lives."""

    def __init__(self, context: Any, pointer: Any, size: int, owner: object = None) -> None:
        self.context, self.size, self.owner = context, size, owner
        self.device_pointer_value = int(getattr(pointer, "value", pointer) or 0)
        self.device_pointer = self.device_ctypes_pointer = Handle(self.device_pointer_value)


class Device:
    """A GPU. It has each of the driver's attributes, such as `MAX_THREADS_PER_BLOCK`, and is current inside `with`."""

    def __init__(self, native: runtime.Device) -> None:
        self.native = native
        self.id = max(native.index, 0)
        self.name = native.name.encode()
        self.compute_capability = native.compute_capability if native.target == "cuda" else (9, 0)
        self.supports_float16 = True

    def __repr__(self) -> str:
        return f"<CUDA device {self.id} '{self.native.name}'>"

    def __enter__(self) -> None:
        self.native.__enter__()

    def __exit__(self, *exception: object) -> None:
        self.native.__exit__()

    def __getattr__(self, name: str) -> int:
        with contextlib.suppress(AttributeError, KeyError):
            if name.isupper():
                return self.native.attribute(name) if isinstance(self.native, Gpu) else self._of_the_cpu()[name]
        raise AttributeError(f"this device has no attribute {name!r}")

    def _of_the_cpu(self) -> dict[str, int]:
        limits = self.native.limits
        return {
            **{f"MAX_BLOCK_DIM_{axis}": extent for axis, extent in zip("XYZ", limits.block, strict=True)},
            **{f"MAX_GRID_DIM_{axis}": extent for axis, extent in zip("XYZ", limits.grid, strict=True)},
            **dict.fromkeys(("PCI_BUS_ID", "PCI_DEVICE_ID", "PCI_DOMAIN_ID", "KERNEL_EXEC_TIMEOUT", "TCC_DRIVER"), 0),
            **dict.fromkeys(("CAN_MAP_HOST_MEMORY", "COOPERATIVE_LAUNCH", "UNIFIED_ADDRESSING", "INTEGRATED"), 1),
            **dict.fromkeys(("MAX_REGISTERS_PER_BLOCK", "MAX_REGISTERS_PER_MULTIPROCESSOR"), 1 << 16),
            **dict.fromkeys(("MAX_THREADS_PER_MULTIPROCESSOR", "MAX_THREADS_PER_MULTI_PROCESSOR"), 2048),
            **dict.fromkeys(("ASYNC_ENGINE_COUNT", "CONCURRENT_KERNELS", "MANAGED_MEMORY"), 1),
            "MAX_BLOCKS_PER_MULTIPROCESSOR": 32,
            "COMPUTE_CAPABILITY_MAJOR": self.compute_capability[0],
            "COMPUTE_CAPABILITY_MINOR": self.compute_capability[1],
            "MAX_THREADS_PER_BLOCK": limits.threads_per_block,
            "MAX_SHARED_MEMORY_PER_BLOCK": 48 * 1024,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": limits.shared_bytes,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": limits.shared_bytes + 1024,
            "MULTIPROCESSOR_COUNT": self.native.multiprocessors,
            "TOTAL_CONSTANT_MEMORY": 64 * 1024,
            "WARP_SIZE": 32,
        }

    @property
    def MAX_THREADS_PER_MULTI_PROCESSOR(self) -> int:
        return self.MAX_THREADS_PER_MULTIPROCESSOR

    @property
    def _device(self) -> Device:
        """In Numba an item of `gpus` is a wrapper, which packages open by this name."""
        return self

    @property
    def uuid(self) -> str:
        raw = cuda.cuDeviceGetUuid(self.id).bytes if self.native.target == "cuda" else bytes(16)
        return f"GPU-{uuid.UUID(bytes=bytes(raw))}"

    def get_primary_context(self) -> Context:
        return Context(self)

    def reset(self) -> None:
        """Wait, and give unused memory back. Arrays stay valid, because other libraries share the context."""
        self.native.trim()


device_of = functools.cache(Device)


class _Deallocations:
    """Nothing is ever pending: memory returns to the pool in stream order."""

    def __len__(self) -> int:
        return 0

    def clear(self) -> None:
        pass

    def disable(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


class Context:
    """A device's primary context."""

    deallocations = _Deallocations()

    def __init__(self, device: Device) -> None:
        self.device = device

    @property
    def memory_manager(self) -> Context:
        return self

    def get_memory_info(self) -> MemoryInfo:
        """Return the free and total bytes. The pool is emptied first, or freed arrays would count as in use."""
        self.device.native.trim()
        return MemoryInfo(*self.device.native.memory_info()[:2])

    def synchronize(self) -> None:
        self.device.native.synchronize()

    def reset(self) -> None:
        self.device.reset()


def all_devices() -> list[Device]:
    return [device_of(native) for native in runtime.gpus() or (runtime.cpu_device,)]


class _Driver:
    def get_version(self) -> tuple[int, int]:
        return runtime.driver_version() if runtime.gpus() else _CUDA_OF_THE_CPU

    def get_device_count(self) -> int:
        return len(all_devices())

    def get_device(self, devnum: int = 0) -> Device:
        return all_devices()[devnum]


driver = _Driver()
get_version = driver.get_version


def profile_start() -> None:
    """Have an attached profiler start to collect."""
    _tell_profiler("cuProfilerStart")


def profile_stop() -> None:
    _tell_profiler("cuProfilerStop")


def _tell_profiler(function: str) -> None:
    if isinstance(device := runtime.current_device(), Gpu):
        with device.activated():
            getattr(cuda, function)()


@contextlib.contextmanager
def profiling() -> Iterator[None]:
    """Have an attached profiler collect during a `with` block."""
    profile_start()
    try:
        yield
    finally:
        profile_stop()


def device_pointer(obj: Any) -> int:
    return runtime.asarray(obj).pointer


def _raise_driver_not_found() -> NoReturn:
    """Private in Numba too, but packages call it where they find no GPU."""
    raise CudaSupportError("no GPU was found; set BYTEWARP_TARGET=cpu to run kernels on the CPU")
