"""Making streams and events."""

from __future__ import annotations

from bytewarp import runtime
from bytewarp.cuda.cudadrv.driver import Event, Stream

_PER_THREAD_HANDLE = 2


def stream() -> Stream:
    return Stream(runtime.Stream(blocking=True))


def default_stream() -> Stream:
    return Stream(runtime.default_stream())


legacy_default_stream = default_stream


def per_thread_default_stream() -> Stream:
    return external_stream(_PER_THREAD_HANDLE)


def external_stream(ptr: int) -> Stream:
    """Wrap another library's stream, which must outlive the arrays used on it."""
    return Stream(runtime.as_stream(ptr)) if runtime.gpus() else default_stream()


def event(timing: bool = True) -> Event:
    return Event(timing)


def event_elapsed_time(evtstart: Event, evtend: Event) -> float:
    return evtstart.elapsed_time(evtend)
