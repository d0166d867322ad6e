"""Kernels compiled for the CPU, launched through their native entry point."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from typing import Any

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices.cpu import CpuDevice, cpu_device
from bytewarp.runtime.launch.function import Function, Launcher, LaunchShape, Resources, as_triple
from bytewarp.runtime.launch.pool import Runner, WorkerCode
from bytewarp.runtime.streams.stream import Stream

_BLOCK_SIZE = 256
_MAX_RESIDENT_THREADS = 1 << 19
"""More than any GPU holds. Each thread of a cooperative grid has a frame in memory for the whole launch."""


class CpuFunction(Function):
    """`void entry(const void *parameters, const uint32_t launch[8], int64_t first, int64_t last)` at `address`.

    `launch` holds the grid, the block, the bytes of dynamic shared memory and 1 for a cooperative grid. The entry
    runs the units [first, last), where a unit is a block, a cluster or a whole cooperative grid. `owner` keeps the code
    valid. Ctrl-C sets the 32-bit word at `abort_address` to 1 until the entry has returned on every thread. Small
    launches are cheaper if the kernel has no `loops` that depend on its data.
    """

    device: CpuDevice = cpu_device

    def __init__(
        self,
        name: str,
        address: int,
        owner: object = None,
        *,
        worker_code: WorkerCode,
        abort_address: int = 0,
        shared_bytes: int = 0,
        max_threads: int = 1024,
        loops: bool = True,
    ) -> None:
        self.name = name
        self.resources = Resources(0, shared_bytes, 0, 0, max_threads)
        self._owner = owner
        abort = ctypes.c_uint32.from_address(abort_address) if abort_address else ctypes.c_uint32()
        self._runner = Runner(address, abort, loops, worker_code)

    def occupancy(self, block: Any, shared_bytes: int = 0) -> int:
        threads = math.prod(as_triple(block, "block"))
        room = self.device.limits.shared_bytes - self.resources.shared_bytes
        return int(threads <= self.resources.max_threads and shared_bytes <= room)

    def best_block_size(self, shared_bytes: int = 0) -> int:
        return min(_BLOCK_SIZE, self.resources.max_threads)

    def resident_clusters(self, block: Any, cluster: Any, shared_bytes: int = 0) -> int:
        return self.device.multiprocessors * self.occupancy(block, shared_bytes)

    def _launcher(self, shape: LaunchShape, stream: Stream) -> Launcher:
        words = struct.pack("=8I", *shape.grid, *shape.block, shape.shared_bytes, shape.cooperative)
        blocks = math.prod(shape.grid)
        units = 1 if shape.cooperative else blocks // math.prod(shape.cluster or ())
        threads = blocks * math.prod(shape.block)
        if shape.cooperative and threads > _MAX_RESIDENT_THREADS:
            raise LaunchError(
                f"a cooperative grid must fit on the device at once: the CPU holds {_MAX_RESIDENT_THREADS} threads "
                f"of {self.name}, not {threads}"
            )

        def run(parameters: bytes) -> None:
            self._runner.run(words, units, threads, parameters)

        if stream.recorded is None:
            return run
        return lambda parameters: self.device.submit(stream.handle, functools.partial(run, bytes(parameters)))
