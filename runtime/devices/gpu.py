"""A GPU, used through its primary context, which torch, CuPy and JAX use too."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from bytewarp.runtime.devices import driver
from bytewarp.runtime.devices.device import Device, Limits, MemoryInfo
from bytewarp.runtime.devices.driver import DriverError, cuda

P = ParamSpec("P")
R = TypeVar("R")

_POOL_SHARE = 8  # After a synchronisation the pool keeps at most this fraction of the GPU's memory in reserve.
# How much dropped memory may wait for an idle device before an allocation forces one.
_MAX_UNORDERED_BYTES = 1 << 30
_MAX_UNORDERED_COUNT = 256
_RELAXED_CAPTURE = 2


class _Activation:
    """Makes a context current for a block, and lets calls through that another stream's capture would forbid."""

    __slots__ = ("_device", "_mode", "_pushed")

    def __init__(self, device: Gpu) -> None:
        self._device = device

    def __enter__(self) -> None:
        device = self._device
        current = int(cuda.cuCtxGetCurrent())
        self._pushed = False
        if not current and device.index == 0:
            # Every CUDA library takes "no context" to mean this one, and leaving it bound keeps launches cheap.
            cuda.cuCtxSetCurrent(device.context)
        elif current != int(device.context):
            cuda.cuCtxPushCurrent(device.context)
            self._pushed = True
        self._mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))
        self._swap_capture_mode()

    def __exit__(self, *exception: object) -> None:
        self._swap_capture_mode()
        if self._pushed:
            cuda.cuCtxPopCurrent()

    def _swap_capture_mode(self) -> None:
        if status := driver.library().cuThreadExchangeStreamCaptureMode(self._mode):
            raise driver.failure(status, "cuThreadExchangeStreamCaptureMode")


def _activated(method: Callable[Concatenate[Gpu, P], R]) -> Callable[..., R]:
    @functools.wraps(method)
    def call(device: Gpu, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        with _Activation(device):
            return method(device, *arguments, **keywords)

    return call


def _is_done(query: Callable[[Any], object], handle: Any) -> bool:
    try:
        query(handle)
    except DriverError as error:
        if error.status != driver.NOT_READY:
            raise
        return False
    return True


def _is_live(stream: int) -> bool:
    try:
        return not int(cuda.cuStreamIsCapturing(stream))
    except DriverError as error:
        # The default stream is unusable while any blocking stream is being captured.
        if error.status != driver.CAPTURE_IMPLICIT:
            raise
        return False


class Gpu(Device):
    """One CUDA device. Its context is created when it is first needed."""

    target = "cuda"

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self._handle = cuda.cuDeviceGet(index)
        self.name = cuda.cuDeviceGetName(256, self._handle).split(b"\0")[0].decode()
        read = self.attribute
        self.compute_capability = (read("COMPUTE_CAPABILITY_MAJOR"), read("COMPUTE_CAPABILITY_MINOR"))
        self.multiprocessors = read("MULTIPROCESSOR_COUNT")
        self.limits = Limits(
            read("MAX_THREADS_PER_BLOCK"),
            (read("MAX_BLOCK_DIM_X"), read("MAX_BLOCK_DIM_Y"), read("MAX_BLOCK_DIM_Z")),
            (read("MAX_GRID_DIM_X"), read("MAX_GRID_DIM_Y"), read("MAX_GRID_DIM_Z")),
            read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._pooled = bool(read("MEMORY_POOLS_SUPPORTED"))
        self._pool: Any = None
        self._peers_have_access = False
        self._sizes: dict[int, int] = {}
        self._unordered: list[tuple[int, int]] = []

    def attribute(self, name: str) -> int:
        """Return the driver's `CU_DEVICE_ATTRIBUTE_<name>`."""
        member = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name.upper()}")
        return int(cuda.cuDeviceGetAttribute(member, self._handle))

    @functools.cached_property
    def context(self) -> Any:
        return cuda.cuDevicePrimaryCtxRetain(self._handle)

    def activated(self) -> _Activation:
        """Return a context manager inside which driver calls act on this GPU."""
        return _Activation(self)

    @_activated
    def reserve_stack(self, nbytes: int) -> None:
        """Make every thread's stack at least this large."""
        limit = cuda.CUlimit.CU_LIMIT_STACK_SIZE
        if cuda.cuCtxGetLimit(limit) < nbytes:
            cuda.cuCtxSetLimit(limit, nbytes)

    @_activated
    def wait_idle(self) -> None:
        # What other threads drop during the wait may still be in use afterwards.
        dropped, self._unordered = self._unordered, []
        held, self._held_until_idle = self._held_until_idle, []
        try:
            cuda.cuCtxSynchronize()
        except BaseException:
            self._unordered += dropped
            self._held_until_idle += held
            raise
        for pointer, nbytes in dropped:
            self.free(pointer, nbytes, 0)

    # Memory.

    @_activated
    def memory_info(self) -> MemoryInfo:
        free, total = cuda.cuMemGetInfo()
        return MemoryInfo(free, total, sum(self._sizes.copy().values()))

    @_activated
    def trim(self) -> None:
        self.wait_idle()
        self._drop_finished()
        cuda.cuCtxSynchronize()
        if self._pool is not None:
            cuda.cuMemPoolTrimTo(self._pool, 0)

    @_activated
    def allocate(self, nbytes: int, stream: int) -> int:
        pointer = self._try_allocate(nbytes, stream)
        if not pointer:
            gc.collect()
            self.trim()
            pointer = self._try_allocate(nbytes, stream)
        if not pointer:
            free, total, allocated = self.memory_info()
            raise DriverError(
                f"{self} is out of memory: cannot allocate {nbytes:,} bytes; "
                f"{free:,} of {total:,} are free, and bytewarp's arrays hold {allocated:,}",
                driver.OUT_OF_MEMORY,
            )
        self._sizes[pointer] = nbytes
        return pointer

    def reclaim(self) -> None:
        waiting = self._unordered
        excessive = len(waiting) > _MAX_UNORDERED_COUNT or sum(size for _, size in waiting) > _MAX_UNORDERED_BYTES
        if excessive and self.is_live(0):
            self.wait_idle()

    def _try_allocate(self, nbytes: int, stream: int) -> int:
        if nbytes > self._total_bytes:
            return 0
        try:
            if not self._pooled:
                return int(cuda.cuMemAlloc(nbytes))
            return int(
                cuda.cuMemAllocFromPoolAsync(nbytes, self._memory_pool() if self._pool is None else self._pool, stream)
            )
        except DriverError as error:
            if error.status != driver.OUT_OF_MEMORY:
                raise
            return 0

    @functools.cached_property
    def _total_bytes(self) -> int:
        return int(cuda.cuDeviceTotalMem(self._handle))

    def _memory_pool(self) -> Any:
        # A pool of our own, because the default pool's settings belong to whoever else uses it.
        with self._lock:
            if self._pool is None:
                properties = cuda.CUmemPoolProps()
                properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
                properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
                properties.location.id = self.index
                pool = cuda.cuMemPoolCreate(properties)
                threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
                cuda.cuMemPoolSetAttribute(pool, threshold, cuda.cuuint64_t(self._total_bytes // _POOL_SHARE))
                self._pool = pool
            return self._pool

    def grant_peer_access(self) -> None:
        # Enabling peer access between contexts, as other libraries do, does not extend to a memory pool.
        if self._peers_have_access or self._pool is None:
            return
        self._peers_have_access = True
        for peer in range(cuda.cuDeviceGetCount()):
            if peer != self.index and cuda.cuDeviceCanAccessPeer(cuda.cuDeviceGet(peer), self._handle):
                access = cuda.CUmemAccessDesc()
                access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
                access.location.id = peer
                access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                # A GPU can have only so many peers, and the export must still work on this one.
                with self.activated(), contextlib.suppress(DriverError):
                    cuda.cuMemPoolSetAccess(self._pool, [access], 1)

    @_activated
    def free(self, pointer: int, nbytes: int, stream: int | None) -> None:
        self._sizes.pop(pointer, None)
        if stream is None or not _is_live(stream):
            self._unordered.append((pointer, nbytes))
        elif self._pooled:
            cuda.cuMemFreeAsync(pointer, stream)
        else:
            cuda.cuStreamSynchronize(stream)
            cuda.cuMemFree(pointer)

    @_activated
    def allocate_pinned(self, nbytes: int) -> int:
        return int(cuda.cuMemHostAlloc(nbytes, cuda.CU_MEMHOSTALLOC_PORTABLE | cuda.CU_MEMHOSTALLOC_DEVICEMAP))

    @_activated
    def free_pinned(self, pointer: int) -> None:
        cuda.cuMemFreeHost(pointer)

    @_activated
    def map_host(self, low: int, high: int) -> int | None:
        """Return the device's address for the host bytes [low, high), or None unless they are pinned."""
        first, last = ctypes.c_void_p(), ctypes.c_void_p()
        translate = driver.library().cuMemHostGetDevicePointer_v2
        for result, address in ((first, low), (last, high - 1)):
            status = translate(ctypes.byref(result), ctypes.c_void_p(address), 0)
            if status == driver.INVALID_VALUE:
                return None
            if status:
                raise driver.failure(status, "cuMemHostGetDevicePointer")
        return first.value

    @_activated
    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        cuda.cuMemcpyAsync(destination, source, nbytes, stream)

    @_activated
    def copy_from_peer(self, destination: int, peer: Gpu, source: int, nbytes: int, stream: int) -> None:
        cuda.cuMemcpyPeerAsync(destination, self.context, source, peer.context, nbytes, stream)

    @_activated
    def clear(self, pointer: int, nbytes: int, stream: int) -> None:
        cuda.cuMemsetD8Async(pointer, 0, nbytes, stream)

    # Streams and events.

    @_activated
    def create_stream(self, priority: int, blocking: bool) -> int:
        flags = 0 if blocking else int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(cuda.cuStreamCreateWithPriority(flags, priority))

    @_activated
    def destroy_stream(self, stream: int) -> None:
        cuda.cuStreamDestroy(stream)

    @_activated
    def stream_done(self, stream: int) -> bool:
        return _is_done(cuda.cuStreamQuery, stream)

    @_activated
    def wait_stream(self, stream: int) -> None:
        cuda.cuStreamSynchronize(stream)

    def capturing(self, stream: int) -> bool:
        if not stream:
            return False  # The default stream cannot be captured.
        with _Activation(self):
            return bool(int(cuda.cuStreamIsCapturing(stream)))

    @_activated
    def is_live(self, stream: int) -> bool:
        return _is_live(stream)

    @_activated
    def create_event(self, timing: bool) -> Any:
        return cuda.cuEventCreate(0 if timing else int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    @_activated
    def destroy_event(self, event: Any) -> None:
        cuda.cuEventDestroy(event)

    @_activated
    def record_event(self, event: Any, stream: int) -> None:
        cuda.cuEventRecord(event, stream)

    @_activated
    def follow_event(self, stream: int, event: Any) -> None:
        cuda.cuStreamWaitEvent(stream, event, 0)

    @_activated
    def event_done(self, event: Any) -> bool:
        return _is_done(cuda.cuEventQuery, event)

    @_activated
    def wait_event(self, event: Any) -> None:
        cuda.cuEventSynchronize(event)

    @_activated
    def elapsed_milliseconds(self, start: Any, end: Any) -> float:
        # cuda-bindings 13 calls a second version of this function, which drivers before 570 lack.
        milliseconds = ctypes.c_float()
        events = ctypes.c_void_p(int(start)), ctypes.c_void_p(int(end))
        if status := driver.library().cuEventElapsedTime(ctypes.byref(milliseconds), *events):
            raise driver.failure(status, "cuEventElapsedTime")
        return milliseconds.value

    # Graphs.

    @_activated
    def begin_graph(self, stream: int) -> None:
        cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)

    @_activated
    def end_graph(self, stream: int) -> Any:
        graph = cuda.cuStreamEndCapture(stream)
        try:
            return cuda.cuGraphInstantiate(graph, 0)
        finally:
            cuda.cuGraphDestroy(graph)

    @_activated
    def launch_graph(self, graph: Any, stream: int) -> None:
        cuda.cuGraphLaunch(graph, stream)

    @_activated
    def destroy_graph(self, graph: Any) -> None:
        cuda.cuGraphExecDestroy(graph)
