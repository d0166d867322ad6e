"""Copies between the host and devices, for any strides."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices.cpu import cpu_device
from bytewarp.runtime.devices.gpu import Gpu
from bytewarp.runtime.devices.selection import DeviceLike
from bytewarp.runtime.exchange import autograd
from bytewarp.runtime.exchange.reading import is_array, read_view
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.allocation import Borrowed
from bytewarp.runtime.memory.layout import HostArray
from bytewarp.runtime.memory.pageable import Transfer
from bytewarp.runtime.memory.strided import copy_strided
from bytewarp.runtime.memory.view import View
from bytewarp.runtime.streams.stream import (
    Stream,
    allocation_stream,
    choose_stream,
    chosen_stream,
    default_stream,
    side_stream,
)


def duplicate(source: Any, device: DeviceLike, stream: object) -> View:
    """Return a new array on a device, by default the current one, with the elements of any array or nested list."""
    chosen, named = allocation_stream(device, stream)
    array = read_view(source, "the source", chosen) if is_array(source) else np.asarray(source)
    if isinstance(array, View):
        if not named and array.device is chosen.device:
            chosen = array.memory.producer or chosen
        result = View.allocate(array.shape, array.dtype, chosen)
        _copy(result, array, chosen, named)
        return result
    if chosen.capturing:
        # The new array has its values at once, whether or not the graph ever runs.
        result = duplicate(array, None, side_stream(chosen.device))
        chosen.device.wait_stream(result.memory.owner_stream.handle)
        return result
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    result = View.allocate(array.shape, layout.as_dtype(array.dtype), chosen, order)
    _upload(result, array, chosen, named)
    return result


def assign(destination: View, source: Any, stream: object) -> None:
    """Queue a copy into `destination` from a scalar or any array, which is broadcast."""
    if destination.readonly:
        raise LaunchError("cannot copy into a read-only array")
    chosen, named = choose_stream(stream, destination.device, destination.memory.producer)
    autograd.record("a copy into a DeviceArray", (destination, source), (destination,), chosen)
    if not is_array(source):
        try:
            source = np.array(int(source) if isinstance(source, np.integer) else source, destination.dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise LaunchError(f"cannot store this value in an array of {destination.dtype}: {error}") from None
        if not source.ndim and not any(source.tobytes()) and destination.size and destination.is_contiguous():
            destination.memory.use(chosen, named)
            chosen.device.clear(destination.pointer, destination.nbytes, chosen.handle)
            return
    array = read_view(source, "the source", chosen)
    while array.ndim > destination.ndim and array.shape[0] == 1:
        array = array[0, ...] if isinstance(array, np.ndarray) else _first_row(array)
    layout.broadcast_strides(array.shape, array.strides, destination.shape)
    if isinstance(array, np.ndarray):
        _upload(destination, array, chosen, named)
    elif array.dtype != destination.dtype:
        raise LaunchError(f"cannot copy a device array of {array.dtype} into one of {destination.dtype}")
    else:
        if not named and array.device is chosen.device:
            chosen = destination.memory.producer or array.memory.producer or chosen
        _copy(destination, array, chosen, named)


def to_host(source: View, out: HostArray | None, stream: object) -> HostArray:
    """Copy the elements to a NumPy array, new or `out`, and raise the error of any kernel before the copy."""
    chosen, named = choose_stream(stream, source.device, source.memory.producer)
    if out is None:
        order: Any = "F" if source.is_contiguous("F") and not source.is_contiguous() else "C"
        out = np.empty(source.shape, source.dtype, order)
    elif not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise LaunchError("`out` must be a writable NumPy array")
    elif out.shape != source.shape or layout.as_dtype(out.dtype) != source.dtype:
        raise LaunchError(f"`out` is {out.dtype} of shape {out.shape}, not {source.dtype} of shape {source.shape}")
    elif named and (pinned := map_pinned(out, chosen)) is not None:
        _copy(pinned, source, chosen, named)
        return out
    chosen.refuse_recording("to_host()")
    download(out, source, chosen, named)
    chosen.report()
    return out


def peek(source: View) -> HostArray:
    """Return the elements, leaving any kernel's error for the next synchronisation to raise."""
    stream = source.memory.producer or default_stream(source.device)
    for involved in (stream, chosen_stream.get() or stream):
        involved.refuse_recording("reading an array")
    out = np.empty(source.shape, source.dtype)
    download(out, source, stream, False)
    return out


def borrow_host(array: HostArray, stream: Stream, pointer: int | None = None) -> View:
    """Return a host array, which the stream's device can address at `pointer`, as a View."""
    memory = Borrowed(array, stream)
    address = layout.address_of(array) if pointer is None else pointer
    return View(memory, address, array.shape, array.strides, array.dtype, not array.flags.writeable)


def map_pinned(array: HostArray, stream: Stream) -> View | None:
    """Return a host array as a View, if the stream's device can use it where it is."""
    if not array.dtype.isnative:
        return None
    if not isinstance(stream.device, Gpu) or not array.size:
        return borrow_host(array, stream)
    pointer = layout.address_of(array)
    low, high = layout.byte_range(pointer, array.shape, array.strides, array.itemsize)
    mapped = stream.device.map_host(low, high)
    return None if mapped is None else borrow_host(array, stream, mapped + pointer - low)


def _upload(destination: View, source: HostArray, stream: Stream, named: bool) -> None:
    if not destination.size:
        return
    if source.dtype != destination.dtype:
        if not np.can_cast(source.dtype, destination.dtype, "same_kind"):
            raise LaunchError(f"cannot copy an array of {source.dtype} into one of {destination.dtype}")
        source = source.astype(destination.dtype)
    if (mapped := map_pinned(source, stream)) is not None:
        _copy(destination, mapped, stream, named)
        if not named and not stream.capturing:
            stream.device.wait_stream(stream.handle)  # The caller may now change the source.
    elif stream.capturing:
        _copy(destination, duplicate(source, None, stream), stream, named)
    else:
        if not (source.flags.c_contiguous or source.flags.f_contiguous):
            source = np.ascontiguousarray(source)
        target = destination
        if source.shape != target.shape or not layout.same_strides(source.shape, source.strides, target.strides):
            target = View.allocate(source.shape, source.dtype, stream, "C" if source.flags.c_contiguous else "F")
        target.memory.use(stream, named)
        Transfer(layout.address_of(source), target.pointer, source.nbytes, True, (source, target)).run(stream)
        if target is not destination:
            _copy(destination, target, stream, named)


def download(out: HostArray, source: View, stream: Stream, named: bool) -> None:
    """Copy the elements into `out`, and wait for that."""
    source.memory.use(stream, named)
    if not source.size:
        stream.device.wait_stream(stream.handle)
        return
    if source.device is cpu_device:
        out[...] = _as_numpy(source)
        return
    if not layout.is_dense(source.shape, source.strides, source.itemsize):
        dense = View.allocate(source.shape, source.dtype, stream)
        _copy(dense, source, stream, named)
        source = dense
    low, high = source.byte_range
    direct = out.dtype == source.dtype and layout.same_strides(source.shape, source.strides, out.strides)
    staging = out
    if not direct:
        staging = np.ndarray(
            source.shape, source.dtype, np.empty(high - low, "u1"), source.pointer - low, source.strides
        )
    Transfer(layout.address_of(staging) + low - source.pointer, low, high - low, False, (staging, source)).run(stream)
    stream.device.wait_stream(stream.handle)
    if not direct:
        out[...] = staging


def _copy(destination: View, source: View, stream: Stream, named: bool) -> None:
    """Queue a copy, on a stream of the destination's device, between arrays of one dtype."""
    if not destination.size:
        return
    if source.device is not destination.device:
        source = _copy_across_devices(source, stream, named)
    shape, device = destination.shape, destination.device
    strides = layout.broadcast_strides(source.shape, source.strides, shape)
    destination.memory.use(stream, named)
    source.memory.use(stream, named)
    (low, high), (source_low, source_high) = destination.byte_range, source.byte_range
    if not isinstance(device, Gpu):
        views = _as_numpy(destination), _as_numpy(source)
        cpu_device.submit(stream.handle, lambda: np.copyto(*views))
    elif low < source_high and source_low < high:
        temporary = View.allocate(source.shape, source.dtype, stream)
        _copy(temporary, source, stream, named)
        _copy(destination, temporary, stream, named)
    elif layout.same_strides(shape, strides, destination.strides) and layout.is_dense(shape, strides, source.itemsize):
        device.copy(low, source_low, high - low, stream.handle)
    else:
        to = (destination.pointer, destination.strides)
        copy_strided(device, stream, shape, source.itemsize, to, (source.pointer, strides))
    hand_back((destination, source), stream, named)


def _copy_across_devices(source: View, stream: Stream, named: bool) -> View:
    """Return a copy, on the stream's device, of an array on another device."""
    stream.refuse_recording("a copy between devices")
    if not (isinstance(source.device, Gpu) and isinstance(stream.device, Gpu)):
        return duplicate(to_host(source, None, None), None, stream)
    there = source.memory.producer or default_stream(source.device)
    dense = source if source.is_contiguous() else duplicate(source, None, there)
    dense.memory.use(there, named=False)
    result = View.allocate(dense.shape, dense.dtype, stream)
    stream.wait(there)
    stream.device.copy_from_peer(result.pointer, source.device, dense.pointer, dense.nbytes, stream.handle)
    there.wait(stream)
    return result


def hand_back(arrays: Iterable[View], stream: Stream, named: bool) -> None:
    """After work on a stream that the user did not choose, make the arrays' libraries wait for it."""
    for array in arrays:
        array.memory.hand_back(stream, named)


def _first_row(array: View) -> View:
    return View(array.memory, array.pointer, array.shape[1:], array.strides[1:], array.dtype, array.readonly)


def _as_numpy(array: View) -> HostArray:
    return layout.host_view(array.pointer, array.shape, array.strides, array.dtype, array.memory, array.readonly)
