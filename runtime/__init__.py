"""Devices, memory, streams, array exchange, module loading and launch."""

from bytewarp.runtime.devices.cpu import cpu_device
from bytewarp.runtime.devices.device import Device, StatusBlock, set_status_hook
from bytewarp.runtime.devices.driver import version as driver_version
from bytewarp.runtime.devices.selection import current_device, get_device, gpus, set_device, synchronize, target
from bytewarp.runtime.exchange import autograd
from bytewarp.runtime.exchange.adapters import Adapter, ArrayLayout, TorchAdapter, adapter_for
from bytewarp.runtime.exchange.reading import is_array
from bytewarp.runtime.launch.call import Call
from bytewarp.runtime.launch.function import Function, Launcher, as_triple
from bytewarp.runtime.launch.module import Binary, Module, assemble
from bytewarp.runtime.launch.native import CpuFunction
from bytewarp.runtime.launch.tensor_map import encode_tensor_map
from bytewarp.runtime.memory.array import DeviceArray, asarray, borrow, read_array, to_device
from bytewarp.runtime.memory.creation import empty, pin, pinned, zeros
from bytewarp.runtime.streams.graph import Graph
from bytewarp.runtime.streams.stream import Event, Stream, as_stream, chosen_stream, current_stream, default_stream

__all__ = [
    "Adapter", "ArrayLayout", "Binary", "Call", "CpuFunction", "Device", "DeviceArray", "Event", "Function", "Graph",
    "Launcher", "Module", "StatusBlock", "Stream", "TorchAdapter", "adapter_for", "as_stream", "as_triple", "asarray",
    "assemble", "autograd", "borrow", "chosen_stream", "cpu_device", "current_device", "current_stream",
    "default_stream", "driver_version", "empty", "encode_tensor_map", "get_device", "gpus", "is_array", "pin", "pinned",
    "read_array", "set_device", "set_status_hook", "synchronize", "target", "to_device", "zeros",
]  # fmt: skip
