"""The status block: host memory in which running kernels leave a failed check and what they print.

The block starts zeroed. It holds a header, one error record, and then a log of print records. A record is a run of
64-bit words: the kernel's token, the number of its site, the block and thread (in an error record), then the values.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bytewarp.errors import KernelError, Location
from bytewarp.tracer import types
from bytewarp.tracer.mir.messages import render

SIZE = 1 << 20
FAILED = 0
"""The offset of a u32 that is not 0 once a thread has claimed the error record."""
PRINTED = 4
"""The offset of a u32 that is not 0 once a thread has printed. So the u64 at 0 says whether there is any news."""
ABORT = 8
"""The offset of a u32 that makes waiting threads give up. A failed check sets it, and so may the host."""
CURSOR = 16
"""The offset of a u64: the bytes of the log that threads have asked for, which may be more than it has."""
ERROR = 64
LOG = 4096
MOST_VALUES = (LOG - ERROR) // 8 - 8
WIDENED = ">i64"
"""Follows the name of a type that carries a Python int in fewer bits."""
RELATED = "<related>"
"""The `exception` of a logged site that adds a line to the error, such as where another thread waits."""


class Site(NamedTuple):
    """A check or a print in a compiled kernel."""

    message: str
    """A template for the values, as `render` takes it."""
    types: tuple[str, ...]
    exception: str = ""
    location: Location | None = None

    def format(self, words: Sequence[int]) -> str:
        values = [_decode(name, word) for name, word in zip(self.types, words, strict=False)]
        try:
            return render(self.message, values)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            return f"{self.message} with {values} ({error})"

    def to_json(self) -> list[Any]:
        chain = [list(link._replace(caller=None)) for link in self.location.chain()] if self.location else []
        return [self.message, list(self.types), self.exception, chain]

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> Site:
        message, names, exception, chain = data
        location = None
        for link in reversed(chain):
            location = Location(*link)._replace(caller=location)
        return cls(message, tuple(names), exception, location)


def _decode(name: str, word: int) -> Any:
    type = types.named(name.removesuffix(WIDENED))
    if type.is_pointer:
        return word
    value = np.frombuffer(word.to_bytes(8, "little"), type.dtype, 1)[0]
    return value.item() if type in (types.BOOL, types.I64, types.F64) or name.endswith(WIDENED) else value


class Report(NamedTuple):
    """What kernels left in a status block."""

    printed: str
    error: KernelError | None


def has_failed(block: memoryview) -> bool:
    """Say whether a check has failed. Kernels may be running."""
    return bool(block[FAILED])


def has_news(block: memoryview) -> bool:
    """Say whether `drain` would find anything. Kernels may be running."""
    return bool(block[FAILED] or block[PRINTED])


def drain(block: memoryview, sites_of: Callable[[int], Sequence[Site] | None]) -> Report:
    """Read a block of bytes and reset it. `sites_of(token)` gives a kernel's sites, or None if it is gone.

    No kernel that uses the block may be running: its records could be half written, and its waiting threads would
    miss the abort flag.
    """

    def site_of(token: int, number: int) -> Site | None:
        sites = sites_of(token)
        return sites[number] if sites is not None and number < len(sites) else None

    (asked,) = struct.unpack_from("<Q", block, CURSOR)
    used = min(asked, SIZE - LOG)
    log = struct.unpack_from(f"<{used // 8}Q", block, LOG)
    printed, position = [], 0
    related: dict[Location, str] = {}
    while position + 2 <= len(log) and log[position + 1]:
        # The second word is the record's length in words, above the site's number.
        length, number = divmod(log[position + 1], 1 << 32)
        if site := site_of(log[position], number):
            text = site.format(log[position + 2 : position + length])
            if site.exception != RELATED:
                printed.append(text)
            elif site.location is not None:
                related.setdefault(site.location, text)
        position += max(length, 2)
    if asked > used:
        printed.append(f"[bytewarp: kernels printed more than the {SIZE >> 20} MiB buffer holds; the rest is lost]\n")

    error = None
    if has_failed(block):
        token, number, *words = struct.unpack_from(f"<{8 + MOST_VALUES}Q", block, ERROR)
        site = site_of(token, number) or Site("a check failed in a kernel that has since been unloaded", ())
        cause = ": ".join(filter(None, (site.exception, site.format(words[6:]))))
        others = [(label, location) for location, label in related.items()]
        error = KernelError(
            cause, site.location, (words[0], words[1], words[2]), (words[3], words[4], words[5]), others
        )
    block[: LOG + used] = bytes(LOG + used)
    return Report("".join(printed), error)
