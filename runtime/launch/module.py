"""GPU code: assembling PTX, loading a binary, and launching its kernels."""

from __future__ import annotations

import ctypes
import math
import re
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from bytewarp.errors import CompileError, LaunchError
from bytewarp.runtime.devices import driver
from bytewarp.runtime.devices.device import Device, Resource
from bytewarp.runtime.devices.driver import DriverError, cuda
from bytewarp.runtime.devices.gpu import Gpu
from bytewarp.runtime.launch.function import DriverCall, Function, Launcher, LaunchShape, Resources, as_triple
from bytewarp.runtime.streams.stream import Stream

_LOG_BYTES = 1 << 15
_PORTABLE_CLUSTER = 8
# CUlaunchConfig and CUlaunchAttribute, and the attributes' identifiers.
_CONFIGURATION = struct.Struct("=7I4xQQI4x")
_ATTRIBUTE = struct.Struct("=I4x3I52x")
_COOPERATIVE, _CLUSTER, _DEPENDENT = 2, 4, 6
# Only the driver's linker hands out a cubin, but it assembles relocatable code, which is slower where there are calls
# or registers move between warps. Such kernels stay PTX, whose machine code the driver keeps in a cache of its own.
_NEEDS_WHOLE_PROGRAM = re.compile(r"setmaxnreg|wgmma|\.func\b")
# The first driver that reads each PTX version.
_DRIVERS = {
    "8.0": 525, "8.1": 530, "8.2": 535, "8.3": 545, "8.4": 550, "8.5": 555,
    "8.6": 570, "8.7": 570, "8.8": 575, "9.0": 580, "9.1": 590,
}  # fmt: skip


class Binary(NamedTuple):
    """What `Module` loads without running ptxas, and what ptxas said. For some kernels, `cubin` is still PTX."""

    cubin: bytes
    log: str


def driver_entry(name: str) -> int | None:
    """Return the address of a function of the driver, if it is native code."""
    library = driver.library()
    return ctypes.cast(library[name], ctypes.c_void_p).value if isinstance(library, ctypes.CDLL) else None


def _as_gpu(device: Device) -> Gpu:
    if not isinstance(device, Gpu):
        raise LaunchError("GPU code cannot be loaded on the CPU")
    return device


def assemble(device: Device, ptx: str) -> Binary:
    """Prepare PTX for a GPU, with the assembler in its driver."""
    information, errors = bytearray(_LOG_BYTES), bytearray(_LOG_BYTES)
    options = {
        cuda.CUjit_option.CU_JIT_INFO_LOG_BUFFER: information,
        cuda.CUjit_option.CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES: _LOG_BYTES,
        cuda.CUjit_option.CU_JIT_ERROR_LOG_BUFFER: errors,
        cuda.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: _LOG_BYTES,
        cuda.CUjit_option.CU_JIT_LOG_VERBOSE: 1,
    }
    build = _whole_program if _NEEDS_WHOLE_PROGRAM.search(ptx) else _linked
    with _as_gpu(device).activated():
        try:
            image = build(ptx.encode() + b"\0", len(options), list(options), list(options.values()))
        except DriverError as error:
            raise _rejection(error, ptx, _logged(errors)) from None
    return Binary(image, _logged(information, errors))


def _linked(text: bytes, *options: Any) -> bytes:
    linker = cuda.cuLinkCreate(*options)
    try:
        cuda.cuLinkAddData(linker, cuda.CUjitInputType.CU_JIT_INPUT_PTX, text, len(text), b"kernel", 0, None, None)
        address, nbytes = cuda.cuLinkComplete(linker)
        return ctypes.string_at(int(address), nbytes)
    finally:
        cuda.cuLinkDestroy(linker)


def _whole_program(text: bytes, *options: Any) -> bytes:
    cuda.cuModuleUnload(cuda.cuModuleLoadDataEx(text, *options))
    return text


def _logged(*buffers: bytearray) -> str:
    return "\n".join(buffer.partition(b"\0")[0].decode(errors="replace") for buffer in buffers).strip()


def _rejection(error: DriverError, ptx: str, log: str) -> Exception:
    if error.status == driver.UNSUPPORTED_PTX_VERSION and (match := re.search(r"\.version\s+(\S+)", ptx)):
        needed = f"driver {_DRIVERS[match[1]]} or newer" if match[1] in _DRIVERS else "a newer driver"
        supported = "{}.{}".format(*driver.version())
        return LaunchError(f"the kernel uses PTX {match[1]}, which needs {needed}; this one supports CUDA {supported}")
    return CompileError(f"the driver's assembler rejected the kernel: {error}\n{log}") if log else error


class Module(Resource):
    """A cubin, or PTX text, loaded on one GPU. It is unloaded when it and its functions are gone."""

    handle: Any = None

    def __init__(self, device: Device, code: bytes | str) -> None:
        self.device = _as_gpu(device)
        self.cubin, self.log = assemble(device, code) if isinstance(code, str) else (code, "")
        with self.device.activated():
            self.handle = cuda.cuModuleLoadData(self.cubin)

    def _release(self) -> None:
        if self.handle is not None:
            with self.device.activated():
                cuda.cuModuleUnload(self.handle)

    def function(self, name: str, offsets: Sequence[int], nbytes: int, *, stack_bytes: int = 0) -> GpuFunction:
        """Return a kernel whose parameters lie at `offsets` in a packed buffer of `nbytes`.

        `stack_bytes` is the stack that each thread of a recursive kernel needs.
        """
        if stack_bytes:
            self.device.reserve_stack(stack_bytes)
        return GpuFunction(self, name, offsets, nbytes)

    def variable(self, name: str) -> tuple[int, int]:
        """Return the address and size of a global or constant variable."""
        with self.device.activated():
            address, nbytes = cuda.cuModuleGetGlobal(self.handle, name.encode())
        return int(address), nbytes


class GpuFunction(Function):
    """A kernel of a loaded module."""

    device: Gpu

    def __init__(self, module: Module, name: str, offsets: Sequence[int], nbytes: int) -> None:
        self.module = module
        self.device = module.device
        self.name = name
        self._offsets = tuple(offsets)
        self._nbytes = nbytes
        self._spare_buffers: list[tuple[memoryview, object]] = []
        self._lock = threading.Lock()
        with self.device.activated():
            self.handle = cuda.cuModuleGetFunction(module.handle, name.encode())
            names = ("NUM_REGS", "SHARED_SIZE_BYTES", "LOCAL_SIZE_BYTES", "CONST_SIZE_BYTES", "MAX_THREADS_PER_BLOCK")
            self.resources = Resources(*map(self._get, names))
            self._allowed = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": self._get("MAX_DYNAMIC_SHARED_SIZE_BYTES")}

    def _get(self, name: str) -> int:
        return int(
            cuda.cuFuncGetAttribute(getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"), self.handle)
        )

    def _allow(self, name: str, value: int) -> None:
        """Raise one of the kernel's limits. None is ever lowered, because older launchers rely on it."""
        with self._lock:
            if value > self._allowed.get(name, 0):
                attribute = getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                with self.device.activated():
                    cuda.cuFuncSetAttribute(self.handle, attribute, value)
                self._allowed[name] = value

    def occupancy(self, block: Any, shared_bytes: int = 0) -> int:
        if self.resources.shared_bytes + shared_bytes > self.device.limits.shared_bytes:
            return 0
        self._allow("MAX_DYNAMIC_SHARED_SIZE_BYTES", shared_bytes)
        threads = math.prod(as_triple(block, "block"))
        with self.device.activated():
            return int(cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(self.handle, threads, shared_bytes))

    def best_block_size(self, shared_bytes: int = 0) -> int:
        sizes = range(self.resources.max_threads // 32 * 32, 0, -32) or [self.resources.max_threads]
        return max(sizes, key=lambda threads: threads * self.occupancy(threads, shared_bytes))

    def resident_clusters(self, block: Any, cluster: Any, shared_bytes: int = 0) -> int:
        extents = as_triple(cluster, "cluster")
        shape = LaunchShape(extents, as_triple(block, "block"), shared_bytes, extents, False, False)
        self.check(shape)
        configuration, _attributes = self._configure(shape, 0)
        count = ctypes.c_int()
        with self.device.activated():
            query = driver.library().cuOccupancyMaxActiveClusters
            if status := query(ctypes.byref(count), ctypes.c_void_p(int(self.handle)), configuration):
                raise driver.failure(status, "cuOccupancyMaxActiveClusters")
        return count.value

    def _configure(self, shape: LaunchShape, stream: int) -> tuple[bytes, object]:
        """Return a CUlaunchConfig, and the list of attributes that it points to."""
        self._allow("MAX_DYNAMIC_SHARED_SIZE_BYTES", shape.shared_bytes)
        attributes = []
        if shape.cluster is not None:
            self._allow("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", int(math.prod(shape.cluster) > _PORTABLE_CLUSTER))
            attributes.append(_ATTRIBUTE.pack(_CLUSTER, *shape.cluster))
        if shape.cooperative:
            attributes.append(_ATTRIBUTE.pack(_COOPERATIVE, 1, 0, 0))
        if shape.dependent and self.device.compute_capability >= (9, 0):
            attributes.append(_ATTRIBUTE.pack(_DEPENDENT, 1, 0, 0))
        packed = ctypes.create_string_buffer(b"".join(attributes)) if attributes else None
        address = 0 if packed is None else ctypes.addressof(packed)
        return _CONFIGURATION.pack(
            *shape.grid, *shape.block, shape.shared_bytes, stream, address, len(attributes)
        ), packed

    def _new_buffer(self) -> tuple[memoryview, object]:
        """Return room for the packed parameters, and the table of pointers into it that the driver reads."""
        memory = (ctypes.c_char * self._nbytes)()
        table = (ctypes.c_void_p * len(self._offsets))(*(ctypes.addressof(memory) + at for at in self._offsets))
        return memoryview(memory).cast("B"), ctypes.byref(table)

    def _launcher(self, shape: LaunchShape, stream: Stream) -> Launcher:
        if shape.cooperative:
            resident = self.occupancy(shape.block, shape.shared_bytes) * self.device.multiprocessors
            if math.prod(shape.grid) > resident:
                raise LaunchError(
                    f"a cooperative grid must fit on the GPU at once: {self.device} holds {resident} such blocks of "
                    f"{self.name}, not {math.prod(shape.grid)}"
                )
        configuration, attributes = self._configure(shape, stream.handle)
        # The argument forms that ctypes converts fastest are bytes, None and the results of from_param and byref.
        handle = ctypes.c_void_p.from_param(int(self.handle))
        launch_kernel = driver.library().cuLaunchKernelEx
        take, give_back = self._spare_buffers.pop, self._spare_buffers.append

        def launch_activated(table: object, keep: object = (stream, attributes)) -> None:
            with self.device.activated():
                if status := launch_kernel(configuration, handle, table, None):
                    raise driver.failure(status, f"the launch of {self.name}")

        def launch(parameters: bytes) -> None:
            # A buffer is off the list while in use, which makes this safe for threads and signal handlers.
            try:
                buffer = take()
            except IndexError:
                buffer = self._new_buffer()
            memory, table = buffer
            memory[:] = parameters
            # The driver refuses a function of another context, so the usual launch need not ask which is current.
            if launch_kernel(configuration, handle, table, None):
                launch_activated(table)
            give_back(buffer)

        def record(parameters: bytes) -> None:
            # A refused launch would spoil the recording.
            memory, table = self._new_buffer()
            memory[:] = parameters
            launch_activated(table)

        if not shape.cooperative and (entry := driver_entry("cuLaunchKernelEx")):
            allowed = self._allowed["MAX_DYNAMIC_SHARED_SIZE_BYTES"]
            vars(launch)["native"] = DriverCall(entry, configuration, int(self.handle), allowed)
        return launch if stream.recorded is None else record
