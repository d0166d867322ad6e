"""Buffers, ours and borrowed, with the record of streams that orders their uses and their release."""

from __future__ import annotations

from collections.abc import Callable

from bytewarp.runtime.devices.device import Device, Resource
from bytewarp.runtime.streams.stream import Stream, side_stream

_MAX_OTHER_STREAMS = 32


class Memory(Resource):
    """A buffer that work on any stream of its device may use. It alone decides when a stream must wait.

    Work that names no stream follows all earlier work on the buffer, and its stream becomes the `owner_stream`. Work on
    a stream that the user named follows what the owner had queued, but not the work of `other_streams`: those may
    work on different parts of the buffer at once, and ordering them is the user's business.
    """

    __slots__ = (
        "device",
        "exported_streams",
        "first_producer",
        "other_streams",
        "owner_stream",
        "pool_stream",
        "synced_stream",
        "tensor",
    )

    def __init__(self, stream: Stream, producer: Stream | None = None) -> None:
        self.device = stream.device
        self.owner_stream = stream
        self.first_producer = producer
        """The `producer` when the buffer was borrowed."""
        self.pool_stream: Callable[[Device], Stream | None] | None = None
        """Gives the current stream of the library that owns the buffer, if that library has a memory pool."""
        self.other_streams: dict[Stream, bool] = {}
        """For each named stream that uses the buffer, whether it has followed all that the owner queued."""
        self.synced_stream: Stream | None = stream
        """The stream, if there is one, whose work needs no call to `use` or `hand_back`. The fast launch tests this."""
        self.exported_streams: set[Stream] | None = None
        """Once another library has seen the buffer: the streams whose handles it was given, which must stay valid."""
        self.tensor: object = None
        """The torch tensor, if any, through which autograd knows the buffer."""

    @property
    def producer(self) -> Stream | None:
        """The stream, if any, where the library that owns the buffer now works."""
        return self.first_producer if self.pool_stream is None else self.pool_stream(self.device)

    def use(self, stream: Stream, named: bool) -> None:
        """Order `stream`, which the user `named` or not, after the earlier work that its next use must follow."""
        if (stream is self.owner_stream and not self.other_streams) or (named and self.other_streams.get(stream)):
            return
        if stream.capturing:
            stream.keep(self)
        elif not named:
            self._wait_for_all(stream)
            self.owner_stream, self.other_streams = stream, {}
            self.synced_stream = stream if self.producer in (None, stream) else None
        elif stream is self.owner_stream:
            self.other_streams = dict.fromkeys(self.other_streams, False)
        else:
            stream.wait(self.owner_stream)
            if len(self.other_streams) >= _MAX_OTHER_STREAMS:
                others = self.other_streams.copy()
                self.other_streams = {other: synced for other, synced in others.items() if not other.query()}
            self.other_streams[stream] = True
            self.synced_stream = None

    def hand_back(self, stream: Stream, named: bool) -> None:
        """After work on a stream that the user did not choose, make the buffer's library wait for that work."""
        producer = None if named else self.producer
        if producer is not None and producer is not stream and not stream.capturing:
            self.use(producer, named=False)

    def export(self, consumer: Stream | None) -> None:
        """Give the buffer to another library, and order its stream, if it says which, after all earlier work."""
        if self.exported_streams is None:
            self.exported_streams = set()
            self.device.grant_peer_access()
        # The consumer may destroy its stream, so the buffer must not remember it.
        if consumer is not None and consumer.capturing:
            consumer.keep(self)
        elif consumer is not None:
            self._wait_for_all(consumer)

    def export_stream(self) -> Stream:
        """Give the buffer to another library, and return a stream for it to follow, which outlives the buffer."""
        self.export(None)
        self.use(self.owner_stream, named=False)
        self.exported_streams = {self.owner_stream, *(self.exported_streams or ())}
        return self.owner_stream

    def _wait_for_all(self, stream: Stream) -> None:
        for other in (self.owner_stream, *self.other_streams):
            stream.wait(other)


class Allocation(Memory):
    """Memory from the device's pool. It returns there after the work that uses it, without blocking the host."""

    __slots__ = ("__weakref__", "nbytes", "pointer")

    def __init__(self, nbytes: int, stream: Stream) -> None:
        self.pointer = 0
        self.nbytes = nbytes
        # Memory that a graph allocated would exist only while the graph runs.
        capturing = stream.capturing
        super().__init__(side_stream(stream.device) if capturing else stream)
        if not capturing:
            self.device.reclaim()
        if nbytes:
            self.pointer = self.device.allocate(nbytes, self.owner_stream.handle)
        if capturing:
            self.device.wait_stream(self.owner_stream.handle)

    def _release(self) -> None:
        if not self.pointer:
            return
        device, owner = self.device, self.owner_stream
        # Another library may be using an exported buffer on streams that we do not know.
        ordered = self.exported_streams is None
        if ordered and self.other_streams:
            ordered = all(device.is_live(stream.handle) for stream in (owner, *self.other_streams))
        if ordered:
            for other in self.other_streams:
                owner.wait(other, share_errors=False)
        device.free(self.pointer, self.nbytes, owner.handle if ordered else None)


class Borrowed(Memory):
    """Memory that is valid while `owner` lives, which is until the work that we queued on it is done.

    A library that has a `pool_stream` reuses memory in the order of `first_producer`, so work there needs nothing kept.
    """

    __slots__ = ("owner",)

    def __init__(
        self,
        owner: object,
        stream: Stream,
        producer: Stream | None = None,
        pool_stream: Callable[[Device], Stream | None] | None = None,
    ) -> None:
        super().__init__(stream, producer)
        self.owner = owner
        self.pool_stream = pool_stream
        if stream.recorded is not None:
            stream.keep(self)

    def _release(self) -> None:
        for stream in (self.owner_stream, *self.other_streams):
            if self.pool_stream is None or stream is not self.first_producer:
                stream.keep(self.owner)


class PinnedBuffer(Resource):
    """Page-locked host memory that every GPU can address, as the base of a NumPy array."""

    _pointer = 0

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device = device
        self._pointer = device.allocate_pinned(max(nbytes, 1))
        self.__array_interface__ = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (self._pointer, False)}

    def _release(self) -> None:
        if self._pointer:
            self._device.free_pinned(self._pointer)
