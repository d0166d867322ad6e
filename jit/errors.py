"""The exceptions that bytewarp raises, and the source locations that they show."""

from __future__ import annotations

import itertools
import linecache
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class Location(NamedTuple):
    """A span of one source line, and the call through which it was reached."""

    file: str
    line: int
    function: str = ""
    column: int | None = None
    end_column: int | None = None
    caller: Location | None = None
    internal: bool = False
    """The line is bytewarp's own device code, which messages leave out."""

    def called_from(self, caller: Location | None) -> Location:
        """Return this location with `caller` appended to its chain of calls."""
        file, line, function, column, end_column, own, internal = self
        return Location(file, line, function, column, end_column, own.called_from(caller) if own else caller, internal)

    def chain(self) -> Iterator[Location]:
        """Yield this location and then its callers, ending in the kernel."""
        location: Location | None = self
        while location is not None:
            yield location
            location = location.caller

    def visible(self) -> list[Location]:
        """Return the user's part of the chain, innermost first."""
        return [location for location in self.chain() if not location.internal] or list(self.chain())

    @property
    def shown(self) -> Location:
        """The first of `visible`: the innermost line that the user wrote, if there is one."""
        location: Location | None = self
        while location is not None and location.internal:
            location = location.caller
        return location or self

    def render(self) -> str:
        """Format the chain of calls as Python formats a traceback."""
        lines = []
        for text, group in itertools.groupby(location._render_line() for location in reversed(self.visible())):
            repeats = len(list(group)) - 1
            lines += [text, f"  [the same call {repeats} more times]"] if repeats > 1 else [text] * (repeats + 1)
        return "\n".join(lines)

    def _render_line(self) -> str:
        heading = f'  File "{self.file}", line {self.line}' + (f", in {self.function}" if self.function else "")
        source = linecache.getline(self.file, self.line).rstrip()
        text = source.lstrip()
        if not text:
            return heading
        indent = len(source) - len(text)
        # CPython counts columns in UTF-8 bytes.
        start, end = (
            default if column is None else len(source.encode()[:column].decode(errors="ignore"))
            for column, default in ((self.column, indent), (self.end_column, len(source)))
        )
        start = max(start, indent)
        return f"{heading}\n    {text}\n    {' ' * (start - indent)}{'^' * max(end - start, 1)}"


class Error(Exception):
    """The base of every exception that bytewarp raises."""


class CompileError(Error):
    """A kernel cannot be compiled. Shows the line, the calls that led there, the cause and a way out."""

    def __init__(
        self,
        cause: str,
        hint: str = "",
        location: Location | None = None,
        related: Sequence[tuple[str, Location]] = (),
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.hint = hint
        self.location = location
        self.related = tuple(related)

    def __str__(self) -> str:
        parts = [self.cause]
        if self.location is not None:
            parts.append(self.location.render())
        parts.extend(f"{label}:\n{location.render()}" for label, location in self.related)
        if self.hint:
            parts.append(f"hint: {self.hint}")
        return "\n".join(parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.hint, self.location, self.related)


class SafetyError(CompileError):
    """A kernel declared `safe=True` may race, stray out of bounds or diverge at a collective."""


class LaunchError(Error):
    """A launch or a memory operation cannot be carried out: a wrong argument or shape, or a fault of the device."""


class KernelError(Error):
    """A running kernel failed a check, an `assert` or a `raise`."""

    def __init__(
        self,
        cause: str,
        location: Location | None = None,
        block: tuple[int, int, int] | None = None,
        thread: tuple[int, int, int] | None = None,
        related: Sequence[tuple[str, Location]] = (),
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.location = location
        self.block = block
        self.thread = thread
        self.related = tuple(related)

    def __str__(self) -> str:
        parts = [self.cause]
        if self.location is not None:
            parts.append(self.location.render())
        if self.thread is not None:
            parts.append(f"in thread {self.thread} of block {self.block}")
        parts.extend(f"{label}:\n{location.render()}" for label, location in self.related)
        return "\n".join(parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.location, self.block, self.thread, self.related)


class PerformanceWarning(UserWarning):
    """A kernel compiles and is right, but something in it costs speed."""


class PrecisionWarning(UserWarning):
    """A kernel computes in fewer bits than its author is likely to expect."""
