"""A stand-in for the CUDA driver with two GPUs. As a pytest plugin, it takes the runtime's GPU paths with no GPU.

It is as hostile as the real one may be: work runs only when something waits for it, and freed memory is overwritten.
"""

import collections
import ctypes
import itertools
import re
import struct
import threading
import types

import numpy as np

from bytewarp.runtime.devices import driver
from tests.runtime import kernels

TOTAL_BYTES = 1 << 28
DEVICE_ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 4,
    "MAX_GRID_DIM_X": 2**31 - 1,
    "MAX_GRID_DIM_Y": 65535,
    "MAX_GRID_DIM_Z": 65535,
    "MAX_BLOCK_DIM_Z": 64,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 * 1024,
}
FUNCTION_ATTRIBUTES = {"NUM_REGS": 16, "MAX_THREADS_PER_BLOCK": 1024, "MAX_DYNAMIC_SHARED_SIZE_BYTES": 48 * 1024}


class Status(Exception):
    """A driver call's failure."""


class Names:
    """An enumeration whose members are their own names."""

    def __init__(self, prefix=""):
        self.prefix = prefix

    def __getattr__(self, name):
        return name.removeprefix(self.prefix)


class Queue:
    """A stream."""

    def __init__(self, context, blocking=False):
        self.context, self.blocking = context, blocking
        self.invalidated = False
        self.pending = collections.deque()
        self.queued = self.done = 0
        self.recording = None

    def add(self, work):
        if self.recording is not None:
            self.recording.append(work)
        else:
            self.pending.append(work)
            self.queued += 1

    def run(self, until=None):
        while self.pending and self.done < (self.queued if until is None else until):
            self.pending.popleft()()
            self.done += 1


def copy_in_python(plan, word):
    to, source, _, *axes = struct.unpack(f"=3Q{len(plan) // 8 - 3}q", plan)
    assert to % word == source % word == 0
    for index in np.ndindex(*axes[::3]):
        offsets = [int(np.dot(index, axes[side::3])) for side in (1, 2)]
        ctypes.memmove(to + offsets[0], source + offsets[1], word)


class Driver:
    """Answers for both `cuda.bindings.driver` and the shared library."""

    CUdevice_attribute = Names("CU_DEVICE_ATTRIBUTE_")
    CUfunction_attribute = Names("CU_FUNC_ATTRIBUTE_")
    CUjit_option = CUjitInputType = CUmemAllocationType = CUmemLocationType = CUmemPool_attribute = Names()
    CUstreamCaptureMode = CUpointer_attribute = CUmemAccess_flags = Names()
    CUstream_flags = types.SimpleNamespace(CU_STREAM_NON_BLOCKING=1)
    CUevent_flags = types.SimpleNamespace(CU_EVENT_DISABLE_TIMING=2)
    CU_MEMHOSTALLOC_PORTABLE = CU_MEMHOSTREGISTER_PORTABLE = 1
    CU_MEMHOSTALLOC_DEVICEMAP = CU_MEMHOSTREGISTER_DEVICEMAP = 2
    cuuint64_t = int

    def __init__(self, start_status=0, version=13000, newest_ptx=9.0, majors=(9, 9)):
        self.majors, self.pool_access = majors, []
        self.start_status, self.version, self.newest_ptx = start_status, version, newest_ptx
        self.lock = threading.RLock()
        self.thread = threading.local()
        self.handles = itertools.count(1 << 16)
        self.objects = {}
        self.defaults = {1: Queue(1), 2: Queue(2)}
        self.streams = {}
        self.retired = []
        self.memory = {}
        self.pinned = {}

    def install(self):
        driver.bindings = lambda: Facade(self, lambda status, *results: (status, *results))
        driver.library = lambda: Facade(self, lambda status, *results: status)

    def new(self, value):
        handle = next(self.handles)
        self.objects[handle] = value
        return handle

    def forget(self, handle):
        del self.objects[handle]

    def ignore(self, *arguments):
        return None

    cuEventDestroy = cuLinkDestroy = cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = forget
    cuMemPoolSetAttribute = cuMemPoolTrimTo = cuThreadExchangeStreamCaptureMode = cuFuncSetAttribute = ignore

    # Devices and contexts. The context of GPU n is the number n + 1.

    def cuInit(self, flags):
        if self.start_status:
            raise Status(self.start_status)

    def cuDriverGetVersion(self, result):
        result._obj.value = self.version

    def cuGetErrorName(self, status, result):
        result._obj.value = f"CUDA_ERROR_{status}".encode()

    def cuDeviceGetCount(self):
        return 2

    def cuDeviceGet(self, index):
        return index

    def cuDeviceGetName(self, length, device):
        return b"Simulated GPU\0  "

    def cuDeviceGetAttribute(self, name, device):
        return self.majors[device] if name == "COMPUTE_CAPABILITY_MAJOR" else DEVICE_ATTRIBUTES.get(name, 1024)

    def cuDeviceCanAccessPeer(self, device, peer):
        return 1

    def cuDeviceTotalMem(self, device):
        return TOTAL_BYTES

    def cuDevicePrimaryCtxRetain(self, device):
        return device + 1

    @property
    def contexts(self):
        return vars(self.thread).setdefault("contexts", [0])

    @property
    def context(self):
        if not self.contexts[-1]:
            raise Status(201)
        return self.contexts[-1]

    def cuCtxGetCurrent(self):
        return self.contexts[-1]

    def cuCtxGetDevice(self):
        return self.context - 1

    def cuCtxSetCurrent(self, context):
        self.contexts[-1] = context

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self):
        return self.contexts.pop()

    def cuCtxSynchronize(self):
        for queue in (*self.retired, *self.streams.values(), *self.defaults.values()):
            if queue.context == self.context:
                if queue.recording is not None:
                    raise Status(900)
                queue.run()

    # Streams, events and graphs.

    def queue(self, handle):
        queue = self.streams[handle] if handle else self.defaults[self.context]
        if queue.context != self.context:
            raise Status(400)
        if not handle and (captures := self.blocking_captures()):
            for capture in captures:
                capture.invalidated = True
            raise Status(906)
        return queue

    def blocking_captures(self):
        return [queue for queue in self.streams.values() if queue.blocking and queue.recording is not None]

    def cuStreamCreateWithPriority(self, flags, priority):
        handle = next(self.handles)
        self.streams[handle] = Queue(self.context, blocking=not flags)
        return handle

    def cuStreamDestroy(self, handle):
        self.retired.append(self.streams.pop(handle))

    def cuStreamSynchronize(self, handle):
        self.queue(handle).run()

    def cuStreamQuery(self, handle):
        queue = self.queue(handle)
        if queue.pending:
            queue.run(queue.done + 1)
            raise Status(600)

    def cuStreamIsCapturing(self, handle):
        if not handle and self.blocking_captures():
            raise Status(906)
        return self.queue(handle).recording is not None

    def cuStreamWaitEvent(self, handle, event, flags):
        queue, position = self.objects[event]
        if self.cuStreamIsCapturing(handle):
            raise Status(905)
        self.queue(handle).add(lambda: queue.run(position))

    def cuEventCreate(self, flags):
        return self.new(None)

    def cuEventRecord(self, event, handle):
        queue = self.queue(handle)
        self.objects[event] = queue, queue.queued

    def cuEventQuery(self, event):
        queue, position = self.objects[event]
        if queue.done < position:
            queue.run(queue.done + 1)
            raise Status(600)

    def cuEventSynchronize(self, event):
        queue, position = self.objects[event]
        queue.run(position)

    def cuEventElapsedTime(self, result, start, end):
        result._obj.value = self.objects[end.value][1] - self.objects[start.value][1]

    def cuStreamBeginCapture(self, handle, mode):
        self.queue(handle).recording = []

    def cuStreamEndCapture(self, handle):
        queue = self.queue(handle)
        recording, queue.recording = queue.recording, None
        if queue.invalidated:
            raise Status(901)
        return self.new(recording)

    def cuGraphInstantiate(self, graph, flags):
        return self.new(self.objects[graph])

    def cuGraphLaunch(self, graph, handle):
        for work in self.objects[graph]:
            self.queue(handle).add(work)

    # Memory.

    def CUmemPoolProps(self):
        return types.SimpleNamespace(location=types.SimpleNamespace())

    CUmemAccessDesc = CUmemPoolProps

    def cuMemPoolSetAccess(self, pool, descriptions, count):
        self.pool_access += [(self.objects[pool].location.id, access.location.id) for access in descriptions]

    def cuMemPoolCreate(self, properties):
        return self.new(properties)

    def cuMemGetInfo(self):
        used = sum(size for size, context, _ in self.memory.values() if context == self.context)
        return TOTAL_BYTES - used, TOTAL_BYTES

    def reserve(self, table, nbytes):
        buffer = np.full(nbytes + 256, 0xAB, np.uint8)
        pointer = buffer.ctypes.data + -buffer.ctypes.data % 256
        table[pointer] = nbytes, self.context, buffer
        return pointer

    def release(self, table, pointer):
        nbytes, _, buffer = table.pop(pointer)
        buffer.fill(0xEE)
        if nbytes < 1 << 16:
            self.objects[next(self.handles)] = buffer  # So that a late use reads the poison.

    def find(self, table, pointer):
        return next((entry for start, entry in table.items() if start <= pointer < start + entry[0]), None)

    def cuMemAllocFromPoolAsync(self, nbytes, pool, handle):
        assert self.queue(handle).recording is None
        if nbytes > self.cuMemGetInfo()[0]:
            raise Status(2)
        return self.reserve(self.memory, nbytes)

    def cuMemFreeAsync(self, pointer, handle):
        assert self.queue(handle).recording is None
        self.queue(handle).run()
        self.release(self.memory, pointer)

    def cuMemHostAlloc(self, nbytes, flags):
        return self.reserve(self.pinned, nbytes)

    def cuMemFreeHost(self, pointer):
        self.release(self.pinned, pointer)

    def cuMemHostRegister(self, pointer, nbytes, flags):
        self.pinned[pointer] = (nbytes,)

    def cuMemHostUnregister(self, pointer):
        del self.pinned[pointer]

    def cuMemHostGetDevicePointer_v2(self, result, pointer, flags):
        if not self.find(self.pinned, pointer.value):
            raise Status(1)
        result._obj.value = pointer.value

    def cuPointerGetAttribute(self, attribute, pointer):
        if not (entry := self.find(self.memory, pointer)):
            raise Status(1)
        return entry[1] - 1

    def cuMemcpyAsync(self, to, source, nbytes, handle):
        queue = self.queue(handle)
        pageable = [not (self.find(self.memory, end) or self.find(self.pinned, end)) for end in (to, source)]
        if pageable[1]:
            source = ctypes.string_at(source, nbytes)
        queue.add(lambda: ctypes.memmove(to, source, nbytes))
        if pageable[0]:
            queue.run()

    def cuMemcpyPeerAsync(self, to, to_context, source, source_context, nbytes, handle):
        assert (self.find(self.memory, to)[1], self.find(self.memory, source)[1]) == (to_context, source_context)
        self.cuMemcpyAsync(to, source, nbytes, handle)

    def cuMemsetD8Async(self, pointer, value, nbytes, handle):
        self.queue(handle).add(lambda: ctypes.memset(pointer, value, nbytes))

    # Code. A kernel runs as its twin in Python.

    def cuLinkCreate(self, count, options, values):
        return self.new(None)

    def cuLinkAddData(self, linker, kind, text, *rest):
        if float(re.search(rb"\.version (\S+)", text)[1]) > self.newest_ptx:
            raise Status(222)
        self.objects[linker] = ctypes.create_string_buffer(text)

    def cuLinkComplete(self, linker):
        return ctypes.addressof(self.objects[linker]), len(self.objects[linker])

    def cuModuleLoadData(self, image):
        return self.new(self.context)

    def cuModuleGetFunction(self, module, name):
        return self.new((module, name.decode()))

    def cuFuncGetAttribute(self, name, function):
        return FUNCTION_ATTRIBUTES.get(name, 0)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        return min(2048 // threads, 32)

    def cuLaunchKernelEx(self, configuration, function, table, extra):
        module, name = self.objects[ctypes.cast(function, ctypes.c_void_p).value]
        if self.objects[module] != self.context:
            raise Status(400)
        blocks, _, _, threads, _, _, _, handle = struct.unpack_from("=7I4xQ", configuration)
        if name == "axpy":
            parameters = ctypes.string_at(table._obj[0], kernels.AXPY_LAYOUT.size)
            self.queue(handle).add(lambda: kernels.axpy_in_python(parameters, 0, blocks * threads))
        else:
            rank, word = map(int, name.split("_")[-2:])
            plan = ctypes.string_at(table._obj[0], 24 * (rank + 1))
            self.queue(handle).add(lambda: copy_in_python(plan, word))


class Facade:
    """Gives the driver's methods a calling convention."""

    def __init__(self, simulated, convention):
        self.simulated, self.convention = simulated, convention

    def __getattr__(self, name):
        member = getattr(self.simulated, name)
        if not re.match("cu[A-Z]", name):
            return member

        def call(*arguments):
            with self.simulated.lock:
                try:
                    result = member(*arguments)
                except Status as status:
                    return self.convention(status.args[0])
            return self.convention(0, *(result if isinstance(result, tuple) else (result,)))

        return call


def pytest_configure():
    Driver().install()
