"""Runs an instrumented kernel under a monitor, and leaves a fault where the host looks for failed checks."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bytewarp.lowering import status
from bytewarp.lowering.sanitizer.events import OBSERVER
from bytewarp.lowering.sanitizer.monitor import Monitor
from bytewarp.lowering.sanitizer.problems import Fault

if TYPE_CHECKING:
    from bytewarp.lowering.compiled import Compiled

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint32), ctypes.c_int64, ctypes.c_int64)
_Observer = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)


class _Launch:
    def __init__(self, block: int, token: int, safe: bool) -> None:
        self._block = (ctypes.c_char * status.SIZE).from_address(block)
        self._token = token
        self._has_failed = functools.partial(status.has_failed, memoryview(self._block).cast("B"))
        self.monitor: Monitor | None = Monitor(self._has_failed, may_read_zeros=safe)

    def observe(self, event: int, site: int, thread: int, first: int, second: int) -> None:
        monitor = self.monitor
        try:
            if monitor is not None and event:
                monitor.handlers[event](site, monitor.threads[thread], first, second)
            elif monitor is not None:
                monitor.start(thread, first)
        except Fault as fault:
            if self._has_failed() and monitor is not None and monitor.memory.unwritten is None:
                self.monitor = None  # The failed check came first.
            else:
                self.report(fault)

    def finish(self) -> None:
        try:
            if self.monitor is not None:
                self.monitor.end_unit()
        except Fault as fault:
            self.report(fault)

    def report(self, fault: Fault) -> None:
        """Stop the launch. The fault replaces any later failed check, which it may well have caused."""
        self.monitor, block, other = None, self._block, fault.other or fault.thread
        place, values = (*fault.thread.block.position, *fault.thread.position), (*other.position, *other.block.position)
        struct.pack_into("<14Q", block, status.ERROR, self._token, fault.site, *place, *values)
        (cursor,) = struct.unpack_from("<Q", block, status.CURSOR)
        if fault.other is not None and status.LOG + cursor + 64 <= status.SIZE:
            struct.pack_into("<8Q", block, status.LOG + cursor, self._token, 8 << 32 | fault.other_site, *values)
            struct.pack_into("<Q", block, status.CURSOR, cursor + 64)
        for flag in (status.FAILED, status.ABORT):
            struct.pack_into("<I", block, flag, 1)


class Sanitized:
    """Stands in for a kernel's entry. The call that is given the first work unit runs them all, in order."""

    def __init__(self, compiled: Compiled, link: Callable[[dict[str, int]], Any]) -> None:
        running = threading.local()

        def entry(parameters: int, launch: Any, first: int, last: int) -> None:
            if first:
                return
            together = launch[7] or "cooperative" in compiled.traits
            units = 1 if together else math.prod(launch[:3]) // math.prod(compiled.cluster or ())
            block, token = (ctypes.c_uint64.from_address(parameters + it.offset).value for it in compiled.slots[-2:])
            run = running.launch = _Launch(block, token, compiled.details["safe"])
            _Entry(native.address)(parameters, launch, 0, units)
            run.finish()
            del running.launch

        self._callbacks = _Entry(entry), _Observer(lambda *event: running.launch.observe(*event))
        self.address, observer = (ctypes.cast(callback, ctypes.c_void_p).value or 0 for callback in self._callbacks)
        native = link({OBSERVER: observer})
