"""The record of what one call ran where, which `explain` shows."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from bytewarp.core import replay
from bytewarp.core.kernel import Kernel
from bytewarp.errors import Location
from bytewarp.runtime import DeviceArray

_MAX_TAPE = 512


class Launch(NamedTuple):
    """A function that queues work on the device, its arguments, and what was given to `weigh` for it."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    work: list[tuple[int, int, float]]


def _launch(kernel: Kernel, shape: tuple[Any, ...], *arguments: Any) -> None:
    kernel[shape](*arguments)  # Looked up each time, because a shape that recurs gets a faster launcher.


class CallSite(NamedTuple):
    """One step of a function."""

    location: Location
    named: bool = False
    """The step's result goes to a variable, or to the caller."""
    ends: int | None = None
    """The identity of the function's code, if that returns the step's result at once."""
    is_operand: bool = False
    """The step's result may be a `LateNumber`."""


class CallReport:
    """Counts launches and bytes. With `lines`, it also keeps what happened on each line."""

    def __init__(self, place: str, lines: bool = False) -> None:
        self.place = place
        self.site = CallSite(Location("", 0))
        """The step that is running, in the user's own code."""
        self.launches = self.sent = self.fetched = self.operations = 0
        self.replayed = 0
        """The launches that repeated earlier ones, with no step followed."""
        self.waits = 0
        """How often the host has waited for elements from the device."""
        self.kernels: set[Kernel] = set()
        self.offloaded_work: dict[tuple[int, int], float] = {}
        """The weight of the kernels that the cost model has yet to count, by their number of elements and item size."""
        self.effects = 0
        """Counts what the host does that a later step could notice, and what makes the tape unfit to replay."""
        self.tape: list[Launch] = []
        """The launches since the last effect."""
        self.remark = ""
        self.keeps_lines = lines
        self._lines: dict[Location, Counter[str]] | None = {} if lines else None

    def note(self, text: str) -> None:
        if self._lines is not None:
            self._lines.setdefault(self.site.location, Counter())[text] += 1

    def deferred(self) -> None:
        self.operations += 1
        if self._lines is not None:
            self.note(f"{self.place}: fused into a kernel")

    def weigh(self, size: int, itemsize: int, weight: float) -> None:
        """Credit the latest launch with the work that it took from NumPy."""
        self.offloaded_work[size, itemsize] = self.offloaded_work.get((size, itemsize), 0) + weight
        if self.tape:
            self.tape[-1].work.append((size, itemsize, weight))

    def small(self) -> None:
        self.note("host: too few elements for a kernel")

    def launch(self, kernel: Kernel, shape: tuple[Any, ...], arguments: tuple[Any, ...], prepared: Any = None) -> None:
        """Launch a kernel, through the `Prepared` for these arguments if there is one."""
        if self._lines is not None:
            self.kernels.add(kernel)
        self.perform(*(prepared.run, ()) if prepared else (_launch, (kernel, shape, *arguments)))

    def perform(self, launch: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.launches += 1
        if len(self.tape) >= _MAX_TAPE:
            self.effect()
        self.tape.append(Launch(launch, arguments, []))
        launch(*arguments)

    def upload(self, destination: DeviceArray, source: Any) -> None:
        self.sent += source.nbytes
        replay.copy(destination, source)

    def effect(self) -> None:
        self.effects += 1
        self.tape.clear()

    def __str__(self) -> str:
        lines, heading = [], None
        order = {
            key: rank for rank, key in enumerate(dict.fromkeys((at.file, at.function) for at in self._lines or ()))
        }
        for at in sorted(self._lines or (), key=lambda at: (order[at.file, at.function], at.line)):
            if heading != (heading := (at.file, at.function)):
                lines.append(f"{at.function} ({at.file})")
            lines.append(f"{at.line:5}  {linecache.getline(at.file, at.line).strip()}")
            counts = (self._lines or {})[at]
            lines += [f"         {text}" + (f" (x{count})" if count > 1 else "") for text, count in counts.items()]
        lines += [self.remark] if self.remark else []
        lines.append(
            f"{self.launches} launches of {len(self.kernels)} kernels; "
            f"{self.sent:,} bytes to the device, {self.fetched:,} back"
        )
        return "\n".join(lines)
