"""Streams, ours and other libraries', and the events that mark points in them."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Generator, Set
from typing import Any, Self

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices.device import Device, Resource, StatusBlock
from bytewarp.runtime.devices.selection import DeviceLike, current_device, get_device
from bytewarp.runtime.scope import Scope

LEGACY_HANDLE = 1  # The driver's other name for the default stream, and the only one that array protocols allow.
# This handle means another stream in each thread. The default stream takes turns with all of those, so it stands in.
_PER_THREAD_HANDLE = 2


class Stream:
    """A queue of launches and copies on one device. Inside `with stream:`, work that names no stream goes to it.

    A lower `priority` runs sooner. A `blocking` stream also takes turns with the default stream.
    """

    __slots__ = ("__weakref__", "_keeps_handle", "_source_array", "device", "followed", "handle", "is_own", "recorded")

    device: Device
    handle: int
    is_own: bool
    """It was made as `Stream()`. Otherwise it wraps a default stream or another library's, and may be short-lived."""
    recorded: dict[int, object] | None
    """While a `Graph` records this stream: what the recorded work uses, by identity."""
    followed: set[StatusBlock]
    """The status blocks of other streams whose work this one has waited for since it last reported."""
    _keeps_handle: bool
    _source_array: object
    """The array whose CUDA array interface named the handle, which is valid while that array lives."""

    def __init__(self, device: DeviceLike = None, *, priority: int = 0, blocking: bool = False) -> None:
        chosen = get_device(device)
        self._adopt(chosen, chosen.create_stream(priority, blocking))
        self._keep_handle(None)
        self.is_own = True

    def _adopt(self, device: Device, handle: int) -> None:
        self.device = device
        self.handle = handle
        self.recorded = self._source_array = None
        self.followed = set()
        self.is_own = self._keeps_handle = False
        _streams[device, handle] = self

    def _keep_handle(self, owner: object) -> None:
        """Keep the handle, ours or `owner`'s, valid for a little longer than this object.

        The garbage collector may finalise a stream before the buffers that must still be freed on it.
        """
        self._keeps_handle = True
        with contextlib.suppress(IndexError):
            while True:
                device, handle, foreign = _retired.pop()
                if foreign is None:
                    device.retire_status_block(handle)
                    device.destroy_stream(handle)
        weakref.finalize(self, _retired.append, (self.device, self.handle, owner)).atexit = False

    def __repr__(self) -> str:
        return f"<Stream {self.handle:#x} on {self.device}>" if self.handle else f"<default Stream on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Stream belongs to one process, and cannot be pickled or copied")

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __enter__(self) -> Self:
        chosen_stream.enter(self)
        self.device.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self.device.__exit__()
        chosen_stream.exit()

    def __await__(self) -> Generator[Any, None, None]:
        self.refuse_recording("awaiting a stream")
        return self.record().__await__()

    @property
    def capturing(self) -> bool:
        """Whether work is being recorded into a graph, ours or another library's, in place of running."""
        return self.device.capturing(self.handle)

    def refuse_recording(self, action: str) -> None:
        if self.capturing:
            raise LaunchError(f"{action} waits for the device, which cannot be done while a graph is being recorded")

    def synchronize(self) -> None:
        """Wait for the work queued so far, and raise the error of any kernel in it, or before it, that failed."""
        self.refuse_recording("synchronizing")
        self.device.wait_stream(self.handle)
        self.report()

    def status_blocks(self) -> set[StatusBlock]:
        """Return the status blocks of this stream's kernels, and of the kernels that it has waited for."""
        own = self.device.stream_status.get(self.handle)
        return self.followed | ({own} if own else set())

    def report(self) -> None:
        """After a wait for this stream, pass on the text and errors of its kernels and of those before them."""
        blocks = self.status_blocks()
        try:
            self.device.report(blocks)
        finally:
            self.followed -= {block for block in blocks if block.is_empty}

    def query(self) -> bool:
        """Return whether the work queued so far is done."""
        return self.device.stream_done(self.handle)

    def record(self) -> Event:
        """Return a new event, recorded here."""
        return Event().record(self)

    def wait(self, other: object, *, share_errors: bool = True) -> None:
        """Make later work wait, without blocking the host, for an event or for what another stream has queued.

        With `share_errors`, the next wait for this stream also raises the errors of that work.
        """
        if not isinstance(other, Event):
            if (stream := as_stream(other)) is not self:
                self.wait(Event(timing=False).record(stream), share_errors=share_errors)
        elif other.device is not None and other.device.target != self.device.target:
            other.synchronize()
        elif other.device is not None:
            self.device.follow_event(self.handle, other.handle)
            if share_errors:
                self.followed |= other.status_blocks

    def keep(self, owner: object) -> None:
        """Keep `owner` alive for as long as the work queued or recorded so far may use it."""
        if self.recorded is not None:
            self.recorded[id(owner)] = owner
        elif self.capturing:
            _used_by_foreign_graphs[id(owner)] = owner
        else:
            self.device.hold(self.handle, owner)


class Event(Resource):
    """A point in a stream, to wait for or to time."""

    device: Device | None = None
    handle: Any = None
    status_blocks: Set[StatusBlock] = frozenset()
    """Those of the kernels before the event."""

    def __init__(self, *, timing: bool = True) -> None:
        self.timing = timing

    def _release(self) -> None:
        if self.device is not None:
            self.device.destroy_event(self.handle)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an Event belongs to one process, and cannot be pickled or copied")

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio

        # Polling keeps a cancelled task from leaving a thread blocked in the driver.
        delay = 5e-5
        while not self.query():
            yield from asyncio.sleep(delay).__await__()
            delay = min(delay * 2, 2e-3)
        self.synchronize()

    def record(self, stream: object = None) -> Self:
        """Mark the point that a stream, by default the current one, has reached."""
        chosen = current_stream() if stream is None else as_stream(stream)
        if self.device is not chosen.device:
            handle = chosen.device.create_event(self.timing)
            self._release()
            self.device, self.handle = chosen.device, handle
        chosen.device.record_event(self.handle, chosen.handle)
        self.status_blocks = chosen.status_blocks()
        return self

    def query(self) -> bool:
        """Return whether the work before the event is done."""
        return self.device is None or self.device.event_done(self.handle)

    def synchronize(self) -> None:
        """Wait for the work before the event, and raise the error of any kernel that failed."""
        if self.device is not None:
            self.device.wait_event(self.handle)
            self.device.report(self.status_blocks)

    def elapsed_time(self, end: Event) -> float:
        """Wait for both events, and return the milliseconds from this one to `end`."""
        if self.device is None or self.device is not end.device:
            raise LaunchError("elapsed_time needs two events that were recorded on one device")
        if not (self.timing and end.timing):
            raise LaunchError("elapsed_time needs events made with timing=True")
        self.synchronize()
        end.synchronize()
        return self.device.elapsed_milliseconds(self.handle, end.handle)


chosen_stream: Scope[Stream] = Scope("stream")
# One object for each stream, so that the launch path can compare streams by identity.
_streams: weakref.WeakValueDictionary[tuple[Device, int], Stream] = weakref.WeakValueDictionary()
_defaults: dict[Device, Stream] = {}
_retired: list[tuple[Device, int, object]] = []
_lock = threading.RLock()
# Nothing tells us when another library destroys its graph.
_used_by_foreign_graphs: dict[int, object] = {}


def stream_from_handle(device: Device, handle: int, owner: object = None, source_array: object = None) -> Stream:
    """Return the Stream for a handle that belongs to the stream object `owner`, or that `source_array` named."""
    if handle in (LEGACY_HANDLE, _PER_THREAD_HANDLE) or device.target == "cpu":
        handle = 0
    stream = _streams.get((device, handle))
    if stream is None:
        with _lock:
            stream = _streams.get((device, handle))
            if stream is None:
                stream = Stream.__new__(Stream)
                stream._adopt(device, handle)
    if not handle:
        _defaults[device] = stream
    elif not stream._keeps_handle:
        stream._source_array = source_array if stream._source_array is None else stream._source_array
        if owner is not None:
            stream._keep_handle(owner)
    return stream


def default_stream(device: DeviceLike = None) -> Stream:
    """Return a device's default stream, which is also torch's and CuPy's."""
    chosen = get_device(device)
    return _defaults.get(chosen) or stream_from_handle(chosen, 0)


@functools.cache
def side_stream(device: Device) -> Stream:
    """Return a stream for work that must run during a capture, which work on the default stream may invalidate."""
    return Stream(device)


def current_stream(device: DeviceLike = None) -> Stream:
    """Return the stream of the enclosing `with stream:` or `with graph:`, else the device's default stream."""
    chosen = get_device(device)
    stream = chosen_stream.get()
    return stream if stream is not None and stream.device is chosen else default_stream(chosen)


def as_stream(stream: Any, device: Device | None = None) -> Stream:
    """Return the Stream for one of ours, torch's or CuPy's, for a `__cuda_stream__` object, or for a handle.

    `device` serves for a stream that does not say where it is.
    """
    if isinstance(stream, Stream):
        return stream
    if isinstance(stream, int) and not isinstance(stream, bool):
        # No stream lives in the first page: a small number here is another argument in the wrong place.
        if not 0 <= stream <= 2 and not 4096 <= stream < 2**64:
            raise LaunchError(f"{stream} is not a stream handle")
        return stream_from_handle(device or current_device(), stream)
    if hasattr(stream, "cuda_stream"):
        handle, index = stream.cuda_stream, getattr(stream, "device_index", -1)
    elif hasattr(stream, "ptr") and hasattr(stream, "device_id"):
        handle, index = stream.ptr, stream.device_id
    elif hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        handle, index = (protocol() if callable(protocol) else protocol)[1], -1
    else:
        raise LaunchError(f"expected a stream of bytewarp, torch or CuPy, not {type(stream).__name__}")
    return stream_from_handle(get_device(index if index >= 0 else device or "cuda"), int(handle), stream)


def choose_stream(stream: object, device: Device, producer: Stream | None = None) -> tuple[Stream, bool]:
    """Return the stream for a piece of work on `device`, and whether the user named it.

    That is `stream`, else the enclosing `with` block's, else the one where its arrays' library works, else the default.
    Naming the default stream counts as naming none.
    """
    if stream is None:
        scoped = chosen_stream.get()
        if scoped is None or (scoped.device is not device and scoped.recorded is None):
            return producer or _defaults.get(device) or default_stream(device), False
        stream = scoped
    named = as_stream(stream, device)
    if named.device is not device:
        raise LaunchError(f"the stream is on {named.device}, but the arrays are on {device}")
    return named, named.handle != 0


def allocation_stream(device: DeviceLike, stream: object) -> tuple[Stream, bool]:
    """Return the stream for new memory, and whether the user named it. A stream alone also chooses the device."""
    if device is None and stream is not None:
        device = as_stream(stream).device
    return choose_stream(stream, get_device(device))
