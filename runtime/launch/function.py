"""A kernel that is ready to launch on one device, and the rules for a launch's shape."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices.device import Device, Triple
from bytewarp.runtime.streams.stream import Stream

Launcher = Callable[[bytes], None]
"""Queues one launch with a packed parameter buffer. Any thread may call it."""

_MAX_CLUSTER = 16


class DriverCall(NamedTuple):
    """How native code repeats a launch, while it keeps alive the `Launcher` whose attribute `native` this is."""

    entry: int
    """The address of cuLaunchKernelEx."""
    configuration: bytes
    """A CUlaunchConfig."""
    function: int
    max_shared_bytes: int
    """The most dynamic shared memory that the driver has been asked to allow."""


class Resources(NamedTuple):
    """What a kernel takes from the device. Registers and local memory are for each thread."""

    registers: int
    shared_bytes: int
    local_bytes: int
    constant_bytes: int
    max_threads: int


class LaunchShape(NamedTuple):
    """All that the driver is told about a launch, apart from its kernel, stream and parameters."""

    grid: Triple
    block: Triple
    shared_bytes: int
    cluster: Triple | None
    cooperative: bool
    dependent: bool


def as_triple(value: Any, what: str, index: Callable[[Any], int] = operator.index) -> Triple:
    """Return an integer, or a sequence of up to three, as x, y and z."""
    try:
        extents = [index(item) for item in (value if isinstance(value, tuple | list) else (value,))]
    except TypeError:
        extents = []
    if not 1 <= len(extents) <= 3:
        raise LaunchError(f"the {what} must be an integer or a tuple of up to three integers, not {value!r}")
    x, y, z, *_ = *extents, 1, 1
    return x, y, z


class Function(ABC):
    """Loaded code for one signature of a kernel."""

    device: Device
    name: str
    resources: Resources

    def bind(
        self,
        grid: Any,
        block: Any,
        stream: Stream,
        shared_bytes: int = 0,
        *,
        cluster: Any = None,
        cooperative: bool = False,
        dependent: bool = False,
    ) -> Launcher:
        """Check a launch's shape, and return the function that launches it. An empty grid launches nothing.

        All blocks of a `cooperative` grid run at once. A `dependent` launch may start before the previous one ends.
        """
        if not hasattr(shared_bytes, "__index__") or shared_bytes < 0:
            raise LaunchError(f"dynamic shared memory must be a number of bytes, not {shared_bytes!r}")
        clustered = None if cluster is None else as_triple(cluster, "cluster")
        shape = LaunchShape(
            as_triple(grid, "grid"), as_triple(block, "block"), int(shared_bytes), clustered, cooperative, dependent
        )
        return self.launcher(shape, stream)

    def launcher(self, shape: LaunchShape, stream: Stream) -> Launcher:
        """Do as `bind` does, for a shape of plain integers."""
        if stream.device is not self.device:
            raise LaunchError(f"the stream is on {stream.device}, but {self.name} is loaded on {self.device}")
        self.check(shape)
        if 0 in shape.grid:
            return lambda parameters: None
        if stream.capturing:
            stream.keep(self)
        return self._launcher(shape, stream)

    def check(self, shape: LaunchShape) -> None:
        """Refuse a shape that the device or the kernel cannot run. Plans trace this on symbolic integers."""
        limits = self.device.limits
        for what, extents, least, most in (
            ("grid", shape.grid, 0, limits.grid),
            ("block", shape.block, 1, limits.block),
        ):
            for axis, extent, limit in zip("xyz", extents, most, strict=True):
                if not least <= extent <= limit:
                    raise LaunchError(f"the {what}'s {axis} extent is {extent}; it must be from {least} to {limit}")
        threads = math.prod(shape.block)
        if threads > limits.threads_per_block:
            raise LaunchError(
                f"a block of {shape.block} has {threads} threads; the limit is {limits.threads_per_block}"
            )
        if threads > self.resources.max_threads:
            raise LaunchError(
                f"a block of {shape.block} has {threads} threads, but {self.name} allows {self.resources.max_threads}, "
                f"by its launch bounds or its {self.resources.registers} registers for each thread"
            )
        if self.resources.shared_bytes + shape.shared_bytes > limits.shared_bytes:
            raise LaunchError(
                f"{self.name} needs {self.resources.shared_bytes} bytes of static and {shape.shared_bytes} of dynamic "
                f"shared memory, but a block on {self.device} can have {limits.shared_bytes}"
            )
        if shape.cluster is not None:
            if self.device.compute_capability < (9, 0):
                raise LaunchError(f"clusters need sm_90, and {self.device} is {self.device.arch}")
            if min(shape.cluster) < 1 or math.prod(shape.cluster) > _MAX_CLUSTER:
                raise LaunchError(f"a cluster has from 1 to {_MAX_CLUSTER} blocks, not {shape.cluster}")
            if any(map(operator.mod, shape.grid, shape.cluster)):
                raise LaunchError(f"a grid of {shape.grid} does not divide into clusters of {shape.cluster}")

    @abstractmethod
    def _launcher(self, shape: LaunchShape, stream: Stream) -> Launcher: ...

    @abstractmethod
    def occupancy(self, block: Any, shared_bytes: int = 0) -> int:
        """Return how many such blocks one multiprocessor holds at once."""

    @abstractmethod
    def best_block_size(self, shared_bytes: int = 0) -> int:
        """Return the largest number of threads for each block that keeps the device fullest."""

    @abstractmethod
    def resident_clusters(self, block: Any, cluster: Any, shared_bytes: int = 0) -> int:
        """Return how many such clusters the whole device holds at once."""
