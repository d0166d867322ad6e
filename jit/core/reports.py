"""Brings what kernels leave in status blocks to the host: printed text to stdout, and failed checks as KernelError.

Asynchronous launches share their stream's block. A launch that is waited for borrows a block of its own, so that its
error reaches the thread that made it, and stops no other thread's kernel.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence

from bytewarp.lowering import status
from bytewarp.runtime import Device, StatusBlock, Stream, set_status_hook

_MAX_RETIRED = 64

_tokens = itertools.count(1)
_sites: dict[int, Sequence[status.Site]] = {}
_retired: collections.deque[int] = collections.deque()
_spare_blocks: collections.defaultdict[Device, list[StatusBlock]] = collections.defaultdict(list)
_lock = threading.RLock()


def register(owner: object, sites: Sequence[status.Site]) -> int:
    """Return the token by which a loaded kernel's records name it."""
    token = next(_tokens)
    _sites[token] = sites
    weakref.finalize(owner, _retire, token).atexit = False
    return token


def _retire(token: int) -> None:
    # A kernel can be dropped before its last launch has reported.
    _retired.append(token)
    if len(_retired) > _MAX_RETIRED:
        del _sites[_retired.popleft()]


def stream_block(stream: Stream) -> StatusBlock:
    """Return the block of the asynchronous launches on a stream."""
    return stream.device.stream_status.get(stream.handle) or stream.device.status_block(stream.handle, status.SIZE)


def take_block(device: Device) -> StatusBlock:
    """Return a block that nothing else uses until it goes to `give_back`."""
    try:
        return _spare_blocks[device].pop()
    except IndexError:
        return StatusBlock(device, status.SIZE)


def give_back(block: StatusBlock, device: Device) -> None:
    """Deliver what a finished launch left in its own block."""
    try:
        if status.has_news(block.bytes):
            deliver(block)
    finally:
        _spare_blocks[device].append(block)


def abandon(block: StatusBlock, stream: Stream) -> None:
    """Give back the block of a launch that was interrupted, once its kernel can no longer write there."""
    stream.device.wait_stream(stream.handle)
    status.drain(block.bytes, lambda token: None)
    _spare_blocks[stream.device].append(block)


@contextlib.contextmanager
def borrowed_block(stream: Stream) -> Iterator[StatusBlock]:
    """Lend a block to launches on `stream` that have finished when the `with` block ends."""
    block = take_block(stream.device)
    try:
        yield block
    except BaseException:
        abandon(block, stream)
        raise
    give_back(block, stream.device)


def deliver(block: StatusBlock, quiet: bool = False) -> None:
    """Print and raise what is in a block that no running kernel uses, and reset it."""
    with _lock:
        printed, error = status.drain(block.bytes, _sites.get)
    if printed and not quiet and sys.stdout is not None:
        sys.stdout.write(printed)
    if error is not None:
        raise error


def raise_pending(stream: Stream) -> None:
    """Raise the error of an earlier asynchronous launch that this stream follows, if one has failed by now."""
    for block in stream.status_blocks():
        if status.has_failed(block.bytes) and not stream.capturing:
            _report(block)


def _report(block: StatusBlock) -> None:
    block.device.wait_idle()
    deliver(block)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


set_status_hook(_report)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
