"""Which target the process uses, and which device is current."""

from __future__ import annotations

import copyreg
import operator
import os
import re
import threading
import warnings
from typing import Any

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices import driver
from bytewarp.runtime.devices.cpu import CpuDevice, cpu_device
from bytewarp.runtime.devices.device import Device, Target, chosen_device
from bytewarp.runtime.devices.driver import DriverError, cuda
from bytewarp.runtime.devices.gpu import Gpu

DeviceLike = Device | int | str | None

_OLDEST_CAPABILITY = (7, 5)

_lock = threading.RLock()
_gpus: tuple[Gpu, ...] | None = None
_why_no_gpu = "BYTEWARP_TARGET is 'cpu'"


def gpus() -> tuple[Gpu, ...]:
    """Return the GPUs in use: none on the CPU target. The first call reads BYTEWARP_TARGET and starts the driver."""
    global _gpus
    if _gpus is None:
        with _lock:
            if _gpus is None:
                _gpus = _find_gpus(os.environ.get("BYTEWARP_TARGET", "").strip().lower())
    return _gpus


def _find_gpus(requested: str) -> tuple[Gpu, ...]:
    global _why_no_gpu
    if requested not in ("", "cuda", "cpu"):
        raise LaunchError(f"BYTEWARP_TARGET must be 'cuda' or 'cpu', not {requested!r}")
    if requested == "cpu":
        return ()
    try:
        found = tuple(Gpu(index) for index in range(driver.start()))
        if not any(map(_is_supported, found)):
            raise DriverError(f"{found[0].name} is {found[0].arch}, and bytewarp needs sm_75 or newer")
        return found
    except DriverError as error:
        if error.status == driver.NOT_INITIALIZED:
            raise
        if requested == "cuda":
            raise LaunchError(f"BYTEWARP_TARGET is 'cuda', but there is no usable GPU: {error}") from None
        if error.status not in (driver.NO_DEVICE, driver.STUB_LIBRARY):
            warnings.warn(f"the GPU is unusable, so kernels run on the CPU: {error}", RuntimeWarning, stacklevel=2)
        _why_no_gpu = str(error)
        return ()


def _is_supported(gpu: Gpu) -> bool:
    return gpu.compute_capability >= _OLDEST_CAPABILITY


def target() -> Target:
    """Return where kernels run by default: "cuda" or "cpu"."""
    return "cuda" if gpus() else "cpu"


def current_device() -> Device:
    """Return the device of the enclosing `with device:`, else that of the thread's CUDA context, else the first."""
    if (chosen := chosen_device.get()) is not None:
        return chosen
    found = gpus()
    if len(found) > 1:
        if int(cuda.cuCtxGetCurrent()):
            return found[int(cuda.cuCtxGetDevice())]
        return next(filter(_is_supported, found))
    return found[0] if found else cpu_device


def get_device(which: DeviceLike = None) -> Device:
    """Return the device named by a GPU's index, "cuda", "cuda:1" or "cpu"; by default, the current one."""
    if which is None:
        return current_device()
    if isinstance(which, Device):
        return which
    if which == "cpu":
        return cpu_device
    if which == "cuda":
        current = current_device()
        return current if current.target == "cuda" else get_gpu(0)
    if isinstance(which, str) and (match := re.fullmatch(r"cuda:(\d+)", which)):
        return get_gpu(int(match[1]))
    return get_gpu(which)


def get_gpu(which: Any) -> Gpu:
    """Return the GPU with this index."""
    try:
        index = operator.index(which)
    except TypeError:
        raise LaunchError(f"a device is a GPU's index, 'cuda', 'cuda:N' or 'cpu', not {which!r}") from None
    found = gpus()
    if not 0 <= index < len(found):
        reason = f"there are {len(found)}" if found else _why_no_gpu
        raise LaunchError(f"GPU {index} cannot be used: {reason}")
    return found[index]


def set_device(which: DeviceLike) -> Device:
    """Make a device current in this thread, for other CUDA libraries too, and return it."""
    device = get_device(which)
    if isinstance(device, Gpu):
        cuda.cuCtxSetCurrent(device.context)
    chosen_device.set(device)
    return device


def synchronize(device: DeviceLike = None) -> None:
    """Wait for all work on a device, by default the current one, and raise the error of any kernel that failed."""
    get_device(device).synchronize()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


def _reduce_device(device: Device) -> tuple[Any, ...]:
    return get_device, (str(device),)


copyreg.pickle(CpuDevice, _reduce_device)
copyreg.pickle(Gpu, _reduce_device)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
