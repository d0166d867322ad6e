"""Buffers, ours and borrowed, with the record of streams that orders their uses and their release."""

from __future__ import annotations

from bytewarp.runtime.devices.device import Device, Resource
from bytewarp.runtime.streams.stream import Stream, default_stream

_MANY_VISITORS = 32


class Memory(Resource):
    """A buffer that work on any stream of its device may use.

    Work that names no stream follows all earlier work on the buffer, and makes its stream the buffer's `home`. Work on
    a stream that the user named follows what `home` had queued, but not other named streams, which are `visitors`:
    those may work on different parts of the buffer at once, and ordering them is the user's business.
    """

    __slots__ = ("device", "home", "producer", "settled", "visitors")

    def __init__(self, home: Stream) -> None:
        self.device = home.device
        self.home = home
        self.producer: Stream | None = None
        """The stream, if any, where the library that owns the buffer works."""
        self.visitors: dict[Stream, bool] = {}
        """For each visitor, whether it has followed everything that `home` queued."""
        self.settled: Stream | None = home
        """The stream, if there is one, on which work needs no call to `use`."""

    def use(self, stream: Stream, named: bool) -> None:
        """Call before queueing work that uses the buffer, unless `settled is stream`."""
        if named and self.visitors.get(stream):
            return
        if stream.capturing:
            stream.keep(self)
        elif not named:
            for other in (self.home, *self.visitors):
                stream.wait(other)
            self.home = self.settled = stream
            self.visitors = {}
        elif stream is self.home:
            self.visitors = dict.fromkeys(self.visitors, False)
        else:
            stream.wait(self.home)
            if len(self.visitors) >= _MANY_VISITORS:
                self.visitors = {other: seen for other, seen in self.visitors.copy().items() if not other.query()}
            self.visitors[stream] = True
            self.settled = None


class Allocation(Memory):
    """Memory from the device's pool. It returns there after the work that uses it, without blocking the host."""

    __slots__ = ("exported", "nbytes", "pointer")

    def __init__(self, nbytes: int, stream: Stream) -> None:
        self.pointer = 0
        self.nbytes = nbytes
        self.exported = False
        """Whether another library has seen the buffer, and so may be using it on streams that we do not know."""
        # Memory that a graph allocated would exist only while the graph runs.
        capturing = stream.capturing
        super().__init__(default_stream(stream.device) if capturing else stream)
        if not capturing:
            self.device.reclaim()
        if nbytes:
            self.pointer = self.device.allocate(nbytes, self.home.handle)
        if capturing:
            self.device.wait_stream(self.home.handle)

    def _release(self) -> None:
        if not self.pointer:
            return
        ordered = not (self.exported or self.home.capturing or [other for other in self.visitors if other.capturing])
        if ordered:
            for visitor in self.visitors:
                self.home.wait(visitor)
        self.device.free(self.pointer, self.nbytes, self.home.handle if ordered else None)


class Borrowed(Memory):
    """Memory that is valid while `owner` lives, which is until the work that we queued on it is done.

    The owner's library reuses `pooled` memory in the order of the `producer` stream, so work there needs nothing kept.
    """

    __slots__ = ("owner", "pooled")

    def __init__(self, owner: object, home: Stream, producer: Stream | None = None, pooled: bool = False) -> None:
        super().__init__(home)
        self.owner = owner
        self.producer = producer
        self.pooled = pooled
        if home.recorded is not None:
            home.keep(self)

    def _release(self) -> None:
        for stream in (self.home, *self.visitors):
            if not (self.pooled and stream is self.producer):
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
