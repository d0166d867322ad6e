"""The list of devices, and which one is current."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from bytewarp import runtime
from bytewarp.cuda.cudadrv.driver import Context, Device, all_devices, device_of
from bytewarp.errors import LaunchError


def is_available() -> bool:
    """Say whether there is a GPU, or the CPU target was asked for."""
    asked = os.environ.get("BYTEWARP_TARGET", "").strip().lower() == "cpu"
    try:
        return bool(runtime.gpus()) or asked or os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
    except LaunchError:
        return False


class _DeviceList:
    """The devices. `with gpus[1]:` makes one current for a block."""

    @property
    def lst(self) -> list[Device]:
        return all_devices() if is_available() else []

    @property
    def current(self) -> Device:
        return get_current_device()

    def __getitem__(self, devnum: Any) -> Any:
        return all_devices()[devnum]

    def __len__(self) -> int:
        return len(self.lst)

    def __iter__(self) -> Iterator[Device]:
        return iter(self.lst)

    def __str__(self) -> str:
        return ", ".join(map(str, self))


gpus = _DeviceList()


def list_devices() -> _DeviceList:
    return gpus


def get_current_device() -> Device:
    return device_of(runtime.current_device())


def select_device(device_id: int) -> Device:
    """Make a device current in this thread, and return it."""
    return device_of(runtime.set_device("cpu" if device_id == 0 and not runtime.gpus() else device_id))


def get_context(devnum: int | None = None) -> Context:
    return Context(get_current_device() if devnum is None else select_device(devnum))


def require_context(function: Any) -> Any:
    """Return the function: a context is made when one is needed."""
    return function


def reset() -> None:
    """Wait for the current device, and give its unused memory back."""
    get_current_device().reset()


def detect() -> bool:
    """Print the devices, and say whether there is one."""
    print(f"Found {len(gpus)} CUDA devices")
    for device in gpus:
        print("id {}  {}  compute capability {}.{}".format(device.id, device.native.name, *device.compute_capability))
    return len(gpus) > 0
