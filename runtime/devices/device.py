"""What every device offers. Streams, events and graphs appear here as the plain handles that their classes wrap."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, Self

from bytewarp.errors import Error
from bytewarp.runtime.devices.driver import cuda
from bytewarp.runtime.scope import Scope

Target = Literal["cuda", "cpu"]
Triple = tuple[int, int, int]


class Limits(NamedTuple):
    """The largest launch that a device accepts. The defaults, which the CPU uses, are Hopper's."""

    threads_per_block: int = 1024
    block: Triple = (1024, 1024, 64)
    grid: Triple = (2**31 - 1, 65535, 65535)
    shared_bytes: int = 227 * 1024


class MemoryInfo(NamedTuple):
    """Bytes of a device's memory: `allocated` counts bytewarp's own live arrays."""

    free: int
    total: int
    allocated: int


class StatusBlock:
    """Zeroed host memory, never freed, that kernels write at `address` and the host reads at any time."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.device = device
        self.address = address = device.allocate_pinned(nbytes)
        self.bytes = memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")
        self.words = self.bytes.cast("I")
        ctypes.memset(address, 0, nbytes)

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to report. A kernel that writes anything also sets one of the first two words."""
        return not (self.words[0] or self.words[1])


class Device(ABC):
    """A GPU, or the CPU. Inside `with device:`, new arrays and launches on NumPy arrays go to it."""

    target: Target
    index: int
    name: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    limits: Limits

    def __init__(self) -> None:
        self.stream_status: dict[int, StatusBlock] = {}
        """The status block of each stream that has one, so that an error reaches those who wait for its stream."""
        self._retired_status: list[tuple[Any, StatusBlock]] = []
        """The blocks of destroyed streams, each with the event after which no kernel writes to it."""
        self._lock = threading.RLock()
        self._held: deque[tuple[Any, object]] = deque()
        self._held_until_idle: list[object] = []

    def __repr__(self) -> str:
        return f"<Device {self}: {self.name}>"

    def __str__(self) -> str:
        return "cpu" if self.target == "cpu" else f"cuda:{self.index}"

    def __enter__(self) -> Self:
        chosen_device.enter(self)
        return self

    def __exit__(self, *exception: object) -> None:
        chosen_device.exit()

    @property
    def arch(self) -> str:
        """The architecture to compile for: "sm_90", say, or "cpu"."""
        return "cpu" if self.target == "cpu" else "sm_{}{}".format(*self.compute_capability)

    def synchronize(self) -> None:
        """Wait for all work on this device, and raise the error of any kernel that failed."""
        self.wait_idle()
        with self._lock:
            blocks = [*self.stream_status.values(), *(block for _, block in self._retired_status)]
        self.report(blocks)

    def status_block(self, stream: int, nbytes: int) -> StatusBlock:
        """Return the status block of a stream's kernels. Every call gives the same size."""
        with self._lock:
            if stream not in self.stream_status:
                self.stream_status[stream] = self._reuse_status_block() or StatusBlock(self, nbytes)
                _reporting.add(self)
            return self.stream_status[stream]

    def retire_status_block(self, stream: int) -> None:
        """Let another stream have the block of one that is about to be destroyed, once it has been reported."""
        with self._lock:
            if stream in self.stream_status:
                self._retired_status.append((self._mark(stream), self.stream_status.pop(stream)))

    def _reuse_status_block(self) -> StatusBlock | None:
        for event, block in self._retired_status:
            if self.event_done(event) and block.is_empty:
                self._retired_status.remove((event, block))
                self.destroy_event(event)
                return block
        return None

    def report(self, blocks: Iterable[StatusBlock]) -> None:
        """Let go of what finished work was using, and pass on what kernels wrote to these status blocks."""
        if self._held:
            self._drop_finished()
        for block in blocks:
            if not block.is_empty and _status_hook is not None:
                _status_hook(block)

    def hold(self, stream: int, owner: object) -> None:
        """Keep `owner` alive until the work now queued on `stream` is done."""
        self._drop_finished()
        if self.is_live(stream):
            self._held.append((self._mark(stream), owner))
        else:
            self._held_until_idle.append(owner)

    def _mark(self, stream: int) -> Any:
        event = self.create_event(timing=False)
        self.record_event(event, stream)
        return event

    def _drop_finished(self) -> None:
        # Finalisers come here from any thread and in the middle of this loop, so an entry is taken before it is read.
        with contextlib.suppress(IndexError):
            while True:
                entry = self._held.popleft()
                if not self.event_done(entry[0]):
                    self._held.appendleft(entry)
                    return
                self.destroy_event(entry[0])

    @abstractmethod
    def memory_info(self) -> MemoryInfo:
        """Return how much memory the device has, and how much of it is in use."""

    @abstractmethod
    def trim(self) -> None:
        """Wait for the device, then give the memory pool's unused memory back to the driver."""

    @abstractmethod
    def wait_idle(self) -> None: ...

    @abstractmethod
    def allocate(self, nbytes: int, stream: int) -> int: ...

    @abstractmethod
    def free(self, pointer: int, nbytes: int, stream: int | None) -> None:
        """Free in the order of `stream`; with None, or if that is not live, once the whole device has been idle."""

    @abstractmethod
    def reclaim(self) -> None:
        """Wait for the device if much memory can be freed in no other way."""

    @abstractmethod
    def grant_peer_access(self) -> None:
        """Let other GPUs use this device's arrays, as other libraries expect of memory that they are given."""

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> int: ...

    @abstractmethod
    def free_pinned(self, pointer: int) -> None: ...

    @abstractmethod
    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def clear(self, pointer: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def create_stream(self, priority: int, blocking: bool) -> int: ...

    @abstractmethod
    def destroy_stream(self, stream: int) -> None: ...

    @abstractmethod
    def stream_done(self, stream: int) -> bool: ...

    @abstractmethod
    def wait_stream(self, stream: int) -> None: ...

    @abstractmethod
    def capturing(self, stream: int) -> bool: ...

    @abstractmethod
    def is_live(self, stream: int) -> bool:
        """Return whether work on `stream` would run, and would neither join nor invalidate a graph's capture."""

    @abstractmethod
    def create_event(self, timing: bool) -> Any: ...

    @abstractmethod
    def destroy_event(self, event: Any) -> None: ...

    @abstractmethod
    def record_event(self, event: Any, stream: int) -> None: ...

    @abstractmethod
    def follow_event(self, stream: int, event: Any) -> None: ...

    @abstractmethod
    def event_done(self, event: Any) -> bool: ...

    @abstractmethod
    def wait_event(self, event: Any) -> None: ...

    @abstractmethod
    def elapsed_milliseconds(self, start: Any, end: Any) -> float: ...

    @abstractmethod
    def begin_graph(self, stream: int) -> None: ...

    @abstractmethod
    def end_graph(self, stream: int) -> Any: ...

    @abstractmethod
    def launch_graph(self, graph: Any, stream: int) -> None: ...

    @abstractmethod
    def destroy_graph(self, graph: Any) -> None: ...


class Resource(ABC):
    """Something that a device gets back when the last reference to it goes."""

    __slots__ = ()

    @abstractmethod
    def _release(self) -> None: ...

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, after a fork and once a context is lost there is nothing to give back; other calls report those.
        if not finalizing():
            with contextlib.suppress(Error):
                self._release()


chosen_device: Scope[Device] = Scope("device")
_status_hook: Callable[[StatusBlock], None] | None = None
_reporting: set[Device] = set()


def set_status_hook(hook: Callable[[StatusBlock], None] | None) -> Callable[[StatusBlock], None] | None:
    """Have `hook` called with each status block that a wait finds written. Returns the hook that it replaces."""
    global _status_hook
    previous, _status_hook = _status_hook, hook
    return previous


class _FailingExit:
    """Stands in for `sys.stderr`, to make the exit status 120: Python's answer when the last flush fails.

    An `atexit` function has no other way to set the status, short of `os._exit`, which loses unflushed files.
    """

    def __init__(self, stream: object) -> None:
        self._stream = stream

    def __getattr__(self, name: str, finalizing: Callable[[], bool] = sys.is_finalizing) -> Any:
        if name == "flush" and finalizing():
            raise OSError("a kernel failed")
        return getattr(self._stream, name)


@atexit.register
def _report_at_exit() -> None:
    for device in _reporting:
        if device.target == "cuda" and cuda.forked:
            continue
        try:
            device.synchronize()
        except Error as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
            sys.stderr = _FailingExit(sys.stderr)
