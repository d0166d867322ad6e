"""The CUDA driver, imported on first use, with every status turned into an error that names the cause."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from bytewarp.errors import LaunchError

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
STUB_LIBRARY = 34
NO_DEVICE = 100
UNSUPPORTED_PTX_VERSION = 222
NOT_READY = 600
CAPTURE_IMPLICIT = 906

_OLDEST_VERSION = (12, 0)
_FORKED = (
    "CUDA was started before this process was forked, and cannot be used in it; "
    "start workers with multiprocessing's 'spawn' or 'forkserver' method"
)
_LOST = "the CUDA context is lost, and only a new process can use this GPU"
_ADVICE = {
    OUT_OF_MEMORY: "the GPU is out of memory",
    35: "the NVIDIA driver is older than the installed cuda-python needs; update the driver",
    46: "the GPU is busy, or reserved for another process",
    NO_DEVICE: "no GPU is visible; see CUDA_VISIBLE_DEVICES",
    209: "the binary was compiled for another GPU architecture",
    701: "the block needs more registers or shared memory than the GPU has; use fewer threads",
    702: f"a kernel ran past the display's time limit; {_LOST}",
    720: "a cooperative grid must fit on the GPU at once; use fewer blocks",
    803: "the driver's library and kernel module have different versions; reboot or reinstall the driver",
    **dict.fromkeys((214, 709, 710, 714, 715, 719), _LOST),
    **dict.fromkeys((700, 716, 717, 718), f"a kernel used a bad address (is boundscheck off?); {_LOST}"),
    **dict.fromkeys(range(900, 909), "this cannot be done while a graph is being recorded"),
}


class DriverError(LaunchError):
    """A call into the CUDA driver failed with `status`."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class _Driver:
    """`cuda.bindings.driver`, whose functions here raise on failure and return only their results."""

    started = False
    forked = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(bindings(), name)
        if name.startswith("cu") and name[2].isupper():
            member = _checked(member, name)
        setattr(self, name, member)
        return member


cuda = _Driver()


def _checked(function: Callable[..., tuple[Any, ...]], name: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        if cuda.forked:
            raise DriverError(_FORKED, NOT_INITIALIZED)
        results = function(*arguments)
        if results[0]:
            raise failure(int(results[0]), name)
        return results[1] if len(results) == 2 else results[1:]

    return call


def failure(status: int, action: str) -> DriverError:
    """Return the error for a driver status other than success."""
    if status == NOT_INITIALIZED or cuda.forked:
        # Once cuInit has been tried, the driver gives this status only in a forked child.
        return DriverError(_FORKED, status)
    name = ctypes.c_char_p()
    library().cuGetErrorName(status, ctypes.byref(name))
    message = f"{action} failed with {name.value.decode() if name.value else f'status {status}'}"
    return DriverError(f"{message}: {_ADVICE[status]}" if status in _ADVICE else message, status)


@functools.cache
def bindings() -> Any:
    return importlib.import_module("cuda.bindings.driver")


@functools.cache
def library() -> ctypes.CDLL:
    """Return the driver's shared library, whose functions cost a fraction of the bindings' time to call."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DriverError(f"the NVIDIA driver is not installed ({error})", NO_DEVICE) from None


def version() -> tuple[int, int]:
    """Return the newest CUDA version that the driver supports."""
    number = ctypes.c_int()
    if status := library().cuDriverGetVersion(ctypes.byref(number)):
        raise failure(status, "cuDriverGetVersion")
    return number.value // 1000, number.value % 1000 // 10


def start() -> int:
    """Initialise the driver and return the number of GPUs."""
    if status := library().cuInit(0):
        raise failure(status, "cuInit")
    cuda.started = True
    major, minor = version()
    if (major, minor) < _OLDEST_VERSION:
        raise DriverError(f"the NVIDIA driver supports CUDA {major}.{minor}; bytewarp needs driver 525 or newer")
    try:
        count: int = cuda.cuDeviceGetCount()
    except (ImportError, RuntimeError) as error:
        raise DriverError(f"cuda-python cannot use the driver, which supports CUDA {major}.{minor}: {error}") from None
    if not count:
        raise failure(NO_DEVICE, "cuDeviceGetCount")
    return count


def _note_fork() -> None:
    cuda.forked = cuda.started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
