"""A dry run of host code that launches kernels, which yields those launches, packed, to be repeated."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from bytewarp.core import reports
from bytewarp.errors import LaunchError
from bytewarp.lowering import status
from bytewarp.runtime import Device, DeviceArray, Launcher, Stream, as_stream, chosen_stream
from bytewarp.tracer.reads import Guard


class Recording:
    """Launches that are right again for arrays at the same addresses, with the same layouts, on the same stream."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.launches: list[tuple[Launcher, bytes]] = []
        self.guards: list[Guard] = []
        self._status = reports.shared_block(stream.device).words

    def replay(self) -> bool:
        """Launch them all, or none if there is an error to raise, a graph to record into or code to compile."""
        if self._status[status.FAILED // 4] or self.stream.recorded is not None:
            return False
        for guard in self.guards:
            if not guard.holds():
                return False
        for run, parameters in self.launches:
            run(parameters)
        return True


class Rehearsal:
    """Stands in for the stream of code that runs only the library's own kernels.

    A binder notes its launch here and runs nothing. All else refuses this as not being a stream, so code that copies,
    allocates or needs the general path ends with a LaunchError, having queued no work.
    """

    __hash__ = None  # type: ignore[assignment]  # So that no kernel keeps a launch shape that names it.

    def __init__(self) -> None:
        self.recording: Recording | None = None
        self.memories: set[object] = set()

    def begin(self, stream: Stream, arrays: Iterable[DeviceArray]) -> Any:
        """Return the stand-in for `stream`. Launches may use these arrays, whose lifetimes the caller answers for."""
        memories = {array.memory for array in arrays}
        if self.recording is not None or any(
            memory.settled is not stream or memory.producer not in (None, stream) for memory in memories
        ):
            raise LaunchError("work that spans streams cannot be repeated")
        self.recording, self.memories = Recording(stream), set(memories)
        return self

    def stream_for(self, memories: Iterable[object]) -> Stream:
        if self.recording is None or not self.memories.issuperset(memories):
            raise LaunchError("a launch that uses other memory than the caller's cannot be repeated")
        return self.recording.stream

    def noting(self, run: Launcher, guards: Iterable[Guard]) -> Launcher:
        """Return what notes a launch in place of `run`."""
        assert self.recording is not None
        launches = self.recording.launches
        # The other guards watch the library's own globals.
        self.recording.guards += [guard for guard in guards if guard.holder is os.environ]
        return lambda parameters: launches.append((run, parameters))


current_rehearsal: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)
in_stream_block = chosen_stream.get
"""Gives the stream of an enclosing `with` block, inside which nothing is rehearsed or repeated."""


def rehearse(work: Callable[[], object]) -> Recording | None:
    """Return the launches of `work`, which hands its stream to `current_rehearsal`, or None if it does more."""
    rehearsal = Rehearsal()
    token = current_rehearsal.set(rehearsal)
    try:
        work()
    except LaunchError:
        return None
    finally:
        current_rehearsal.reset(token)
        rehearsal.memories.clear()  # A launcher may keep the stand-in alive.
    return rehearsal.recording


def resolve_stream(stream: Any, device: Device, *memories: object) -> Stream:
    """Do as `as_stream` does, for a binder whose arrays are in these memories. None stands for another library's."""
    return stream.stream_for(memories) if type(stream) is Rehearsal else as_stream(stream, device)
