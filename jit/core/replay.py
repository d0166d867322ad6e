"""Record and replay: the launches that some host code made, as a list that runs again on other arrays.

A `Capture` notes each launch as it runs. A `Recording` holds those launches with every address as an offset into a
block: an argument, a result, or one block of temporaries. It keeps no array alive, so threads may share it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from bytewarp.runtime import DeviceArray, Launcher, Stream
from bytewarp.tracer.reads import Guard

Bind = Callable[[Stream], Launcher]
Encode = Callable[[int], bytes]

capturing: ContextVar[Capture | None] = ContextVar("capturing", default=None)
"""While this is set, launches take the general path, which reports them to the capture."""

_MAX_LAUNCHES = 1 << 14


class Pointer(NamedTuple):
    """Where an array's address lies in a launch's parameters."""

    offset: int
    array: DeviceArray
    written: bool
    encode: Encode | None = None
    """Gives the bytes that stand for an address, if they are not just that address: a tensor map, say."""


class Capture:
    """Notes the launches of a `with` block. Aborting it changes nothing about how the block runs."""

    def __init__(self) -> None:
        self.launches: list[tuple[Bind, bytes, Sequence[Pointer]]] = []
        self.abort_reason: str | None = None

    def abort(self, reason: str) -> None:
        self.abort_reason = self.abort_reason or reason
        self.launches.clear()

    def add_launch(self, bind: Bind, parameters: bytes, pointers: Sequence[Pointer], guards: Iterable[Guard]) -> None:
        self.launches.append((bind, parameters, pointers))
