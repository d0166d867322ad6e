"""Graphs: launches and copies recorded once and replayed for the price of one launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from bytewarp.errors import Error, LaunchError
from bytewarp.runtime.devices.device import Device, Resource
from bytewarp.runtime.devices.selection import DeviceLike, get_device
from bytewarp.runtime.exchange import autograd
from bytewarp.runtime.memory.allocation import Memory
from bytewarp.runtime.streams.stream import Stream, choose_stream


class Graph(Resource):
    """Records the launches and copies of a `with` block, without running them. `launch` runs them, at any time.

    The graph keeps its arrays and kernels alive. Scalar arguments keep the values that they had when recorded.
    """

    _executable: Any = None

    def __init__(self, device: DeviceLike = None) -> None:
        self.device = get_device(device)
        self.stream = Stream(self.device)
        """The stream that records. Work of other libraries that is queued on it joins the graph."""
        self._entered = False
        self._used: list[object] = []
        self._memories: list[Memory] = []
        self._records: list[autograd.DeferredRecord] = []
        self._pool_stream: Callable[[Device], Stream | None] | None = None

    def _release(self) -> None:
        if self._executable is not None:
            self.device.destroy_graph(self._executable)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Graph belongs to one process, and cannot be pickled or copied")

    def __enter__(self) -> Self:
        if self._entered:
            raise LaunchError("a Graph records once; make a new one")
        self._entered = True
        self.device.begin_graph(self.stream.handle)
        self.stream.recorded = {}
        self.stream.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self.stream.__exit__()
        used, self.stream.recorded = self.stream.recorded or {}, None
        try:
            executable = self.device.end_graph(self.stream.handle)
        except Error:
            if kind is None:
                raise
            return  # The block's own exception is the cause.
        if kind is not None:
            self.device.destroy_graph(executable)
            return
        self._executable = executable
        self._used = list(used.values())
        self._memories = [item for item in self._used if isinstance(item, Memory)]
        self._records = [item for item in self._used if isinstance(item, autograd.DeferredRecord)]
        pools = (memory.pool_stream for memory in self._memories)
        self._pool_stream = next(filter(None, pools), None)

    def launch(self, stream: object = None) -> None:
        """Queue the recorded work on a stream, by default the one that a launch on its arrays would take."""
        if self._executable is None:
            raise LaunchError("this Graph has recorded nothing: launch it after a `with graph:` block that succeeded")
        producer = None if self._pool_stream is None else self._pool_stream(self.device)
        chosen, named = choose_stream(stream, self.device, producer)
        if not chosen.capturing:
            self.device.report(chosen.status_blocks())
        for record in self._records:
            autograd.record(*record, chosen)
        for memory in self._memories:
            memory.use(chosen, named)
        self.device.launch_graph(self._executable, chosen.handle)
        # The recorded kernels write to the status block of the stream that recorded them.
        chosen.followed |= self.stream.status_blocks()
        if chosen.recorded is not None:
            chosen.keep(self)
        elif self.device.target == "cpu":
            chosen.report()
