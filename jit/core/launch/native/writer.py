"""Writes the plan that repeats one launch with other addresses and numbers.

A plan accepts only positional arguments of the same classes, and arrays of the same shapes, strides, alignment and
overlaps, on the same stream. So all that the binder concluded about that launch holds for the new one.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import itertools
import struct
import sys
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from bytewarp.core import reports
from bytewarp.core.arguments.constants import constants_of
from bytewarp.core.arguments.facts import VECTOR_BYTES
from bytewarp.core.arguments.packing import leaves_of
from bytewarp.core.arguments.reader import SomeArray
from bytewarp.core.configuration import Configuration
from bytewarp.core.launch.native.plan import WORD, Plan, Unplannable
from bytewarp.core.variants.variant import Variant
from bytewarp.lowering import status
from bytewarp.lowering.launcher import Register
from bytewarp.runtime import DeviceArray, Launcher, Stream, chosen_stream, current_device, read_array
from bytewarp.runtime.exchange import dlpack
from bytewarp.runtime.memory.allocation import Borrowed
from bytewarp.tracer import signature
from bytewarp.tracer.reads import MISSING, Guard
from bytewarp.tracer.values.abstract import constant_key

# The markers of cuLaunchKernelEx's `extra` list.
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0
_DLPACK_CUDA = 2


class Example(NamedTuple):
    """A launch that a binder has accepted."""

    configuration: Configuration
    values: tuple[Any, ...]
    stream: Stream
    parameters: bytes
    run: Launcher


class _ExchangeTable(ctypes.Structure):
    """DLPackExchangeAPI."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("read_tensor", ctypes.c_void_p),
        ("current_stream", ctypes.c_void_p),
    )


class _Array(NamedTuple):
    register: int
    """Holds its address."""
    pointer: int
    low: int
    high: int


def write_plan(
    variant: Variant,
    types: Sequence[signature.ArgumentType],
    example: Example,
    hits: ctypes.c_int64,
    fallback: Callable[..., None],
) -> Callable[..., None] | None:
    """Return the function that takes the launch's place, or None if the native launcher cannot."""
    if getattr(example.run, "native", None) is None:
        return None
    try:
        return _Writer(variant, example, fallback).write(types, hits)
    except Unplannable:
        return None


@functools.cache
def _exchange_table(cls: type) -> _ExchangeTable | None:
    capsule = getattr(cls, "__dlpack_c_exchange_api__", None)
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    try:
        address = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    except ValueError:
        return None
    table = _ExchangeTable.from_address(address)
    return table if table.major == 1 and table.read_tensor else None


class _Writer:
    def __init__(self, variant: Variant, example: Example, fallback: Callable[..., None]) -> None:
        self._variant = variant
        self._example = example
        self._plan = Plan(fallback)
        self._buffer = self._plan.reserve(example.parameters + bytes(WORD))
        self._leaves = leaves_of(variant.request.types)
        self._constants = constants_of(variant.request.types)
        self._position = 0
        self._arrays: list[_Array] = []
        self._libraries: set[str] = set()

    def write(self, types: Sequence[signature.ArgumentType], hits: ctypes.c_int64) -> Callable[..., None]:
        plan, example = self._plan, self._example
        plan.expect(Register.KEYWORDS, 0)
        plan.expect(Register.COUNT, len(types))
        for index, (kind, value) in enumerate(zip(types, example.values, strict=True)):
            self._argument(kind, value, plan.load(Register.ARGUMENTS, WORD * index))
        for guard in self._variant.guards:
            self._guard(guard)
        self._overlaps()
        self._stream()
        self._launch()
        plan.kept += [hits, example.run]
        counter = plan.number(ctypes.addressof(hits))
        plan.store(counter, 0, plan.add(plan.load(counter), 1))
        return plan.finish()

    def _launch(self) -> None:
        plan, example = self._plan, self._example
        entry, configuration, handle = example.run.native  # type: ignore[attr-defined]
        block = reports.shared_block(example.stream.device)
        plan.expect_status(plan.load(plan.number(block.address), status.FAILED), 0)
        extra = plan.number(0)
        if example.parameters:
            size = plan.number(len(example.parameters))
            extra = plan.address(plan.reserve(struct.pack("=5Q", _BUFFER_POINTER, 0, _BUFFER_SIZE, 0, _END)))
            plan.store(extra, WORD, plan.address(self._buffer))
            plan.store(extra, 3 * WORD, plan.address(size))
        settings = plan.address(plan.reserve(configuration))
        # A launch blocks when the driver's queue is full, and the work ahead of it may be waiting for Python.
        thread = plan.call("PyEval_SaveThread")
        result = plan.call(entry, settings, plan.number(handle), plan.number(0), extra)
        plan.call("PyEval_RestoreThread", thread)
        plan.expect_status(result, 0)

    def _guard(self, guard: Guard) -> None:
        plan = self._plan
        holder, key = plan.known(guard.holder), guard.key
        is_entry = guard.kind == "entry" and type(guard.holder) in (dict, MappingProxyType)
        if is_entry and guard.value is MISSING:
            plan.expect_status(plan.call("PySequence_Contains", holder, plan.known(key)), 0)
        elif is_entry or (guard.kind == "attribute" and guard.value is not MISSING):
            now = guard.holder.get(key, MISSING) if is_entry else getattr(guard.holder, key, MISSING)
            if constant_key(now) != constant_key(guard.value):
                raise Unplannable
            found = plan.new("PyObject_GetItem", holder, plan.known(key)) if is_entry else plan.attribute(holder, key)
            plan.expect_object(found, now)
        elif guard.kind == "class":
            plan.expect_type(holder, guard.value)
        else:
            plan.expect_object(plan.invoke(guard.holds), True)

    def _overlaps(self) -> None:
        """Two ranges overlap when the distance between their addresses lies in one interval."""
        plan = self._plan
        pairs = itertools.combinations(zip(self._arrays, self._variant.packing.written, strict=True), 2)
        for (first, first_written), (second, second_written) in pairs:
            if (first_written or second_written) and first.low < first.high and second.low < second.high:
                least, most = second.low - first.high + 1, second.high - first.low - 1
                distance = plan.add(plan.subtract(first.register, second.register), -least)
                if least <= first.pointer - second.pointer <= most:
                    plan.expect_below(distance, plan.number(most - least + 1))
                else:
                    plan.expect_below(plan.number(most - least), distance)

    def _stream(self) -> None:
        plan, stream = self._plan, self._example.stream
        if self._example.configuration.stream is None:
            plan.expect_object(plan.invoke(chosen_stream.get), chosen_stream.get())
        if self._named:
            plan.expect_object(plan.attribute(plan.known(stream), "recorded"), None)
        if not self._arrays:
            plan.expect_object(plan.invoke(current_device), stream.device)

    @property
    def _named(self) -> bool:
        return self._example.configuration.stream is not None or chosen_stream.get() is not None

    # Arguments.

    def _put(self, register: int | None) -> None:
        """Store the first parameter of the next number or array, unless it stays as it is, as the others do."""
        slot = self._variant.compiled.slots[self._position]
        if register is not None:
            self._plan.store(Register.FRAME, WORD * self._buffer + slot.offset, register, slot.size)
        self._position += len(next(self._leaves).parameters(""))

    def _argument(self, kind: signature.ArgumentType, value: Any, register: int) -> None:
        plan = self._plan
        plan.expect_type(register, type(value))
        if isinstance(kind, SomeArray):
            self._array(value, register)
        elif isinstance(kind, signature.ConstantType):
            self._constant(value, register)
        elif isinstance(value, (bool, enum.Enum)):
            plan.expect_object(register, value)
            self._put(None)
        elif isinstance(kind, signature.ScalarType):
            self._number(kind, value, register)
        elif isinstance(kind, signature.TupleType):
            plan.expect(plan.call("PyTuple_Size", register), len(value))
            for index, (item_kind, item) in enumerate(zip(kind.items, value, strict=True)):
                self._argument(item_kind, item, plan.call("PyTuple_GetItem", register, plan.number(index)))
        else:
            raise Unplannable

    def _constant(self, value: Any, register: int) -> None:
        compiled_for = next(self._constants)
        if type(value) in (int, str):
            self._plan.expect_equal(register, value)
        elif value is compiled_for.value or constant_key(value) == compiled_for.key:
            self._plan.expect_object(register, value)
        else:  # It is equal in content only, and no guard would notice it change.
            raise Unplannable

    def _number(self, kind: signature.ScalarType, value: Any, register: int) -> None:
        plan = self._plan
        if type(value) is int:
            number = plan.integer(register)
            if kind.small:
                plan.expect_below(number, plan.number(2**31))
            self._put(number)
            return
        # A float and a NumPy scalar hold their bits just after the object's header.
        header, content = object.__basicsize__, np.asarray(value).tobytes()
        if kind.number.complex or not isinstance(value, (float, np.generic)):
            raise Unplannable
        if ctypes.string_at(id(value) + header, len(content)) != content:
            raise Unplannable
        self._put(plan.load(register, header))

    def _array(self, value: Any, register: int) -> None:
        library = type(value).__module__.partition(".")[0]
        readers = {"bytewarp": self._own, "torch": self._torch, "cupy": self._cupy}
        if library not in readers:
            raise Unplannable
        array = read_array(value, "an array")
        if isinstance(array, DeviceArray):
            pointer, (low, high) = array.pointer, array.byte_range
        else:
            pointer, (low, high) = array.ctypes.data, np.lib.array_utils.byte_bounds(array)
        address = readers[library](value, register)
        self._libraries.add(library)
        self._plan.expect(address, pointer, VECTOR_BYTES - 1)
        self._arrays.append(_Array(address, pointer, low - pointer, high - pointer))
        self._put(address)

    def _same_layout(self, value: Any, register: int) -> None:
        for name in ("dtype", "shape", "strides"):
            self._plan.expect_equal(self._plan.attribute(register, name), getattr(value, name))

    def _own(self, array: DeviceArray, register: int) -> int:
        plan, stream = self._plan, self._example.stream
        self._same_layout(array, register)
        plan.expect_object(plan.attribute(register, "readonly"), array.readonly)
        memory = plan.attribute(register, "memory")
        if not self._named:
            plan.expect_type(memory, type(array.memory))
            if isinstance(array.memory, Borrowed):
                plan.expect_object(plan.attribute(memory, "producer"), array.memory.producer)
        if self._named and array.memory.settled is not stream:
            visit = plan.new("PyObject_GetItem", plan.attribute(memory, "visitors"), plan.known(stream))
            plan.expect_object(visit, True)
        else:
            plan.expect_object(plan.attribute(memory, "settled"), stream)
        return plan.integer(plan.attribute(register, "pointer"))

    def _cupy(self, array: Any, register: int) -> int:
        plan, stream = self._plan, self._example.stream
        self._same_layout(array, register)
        data = plan.attribute(register, "data")
        plan.expect_equal(plan.attribute(data, "device_id"), stream.device.index)
        if "cupy" not in self._libraries:
            current = plan.invoke(sys.modules["cupy"].cuda.get_current_stream, plan.known(stream.device.index))
            plan.expect_equal(plan.attribute(current, "ptr"), stream.handle)
        return plan.integer(plan.attribute(data, "ptr"))

    def _torch(self, tensor: Any, register: int) -> int:
        plan, stream, table = self._plan, self._example.stream, _exchange_table(tensor.__class__)
        if table is None:
            raise Unplannable
        seen = dlpack.Tensor()
        ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(table.read_tensor)(
            tensor, ctypes.byref(seen)
        )
        if seen.ndim and not seen.strides:
            raise Unplannable
        layout = tuple(seen.shape[: seen.ndim]), tuple(seen.strides[: seen.ndim])
        if (seen.data or 0) + seen.byte_offset != tensor.data_ptr() or layout != (tensor.shape, tensor.stride()):
            raise Unplannable

        # The registers are the fields of a DLTensor: data, device, rank and dtype, shape, strides and byte_offset.
        data = plan.reserve(bytes(ctypes.sizeof(seen)))
        plan.expect_status(plan.call(table.read_tensor, register, plan.address(data)), 0)
        words = struct.unpack("=6Q", bytes(seen))
        for field in (1, 2, 5):
            plan.expect(data + field, words[field])
        for field, numbers in zip((3, 4), layout, strict=True):
            for axis, number in enumerate(numbers):
                plan.expect(plan.load(data + field, WORD * axis), number)
        plan.expect_below(plan.number(0), data)
        for pending in ("is_neg", "is_conj")[: 1 + tensor.is_complex()]:
            plan.expect_object(plan.invoke(getattr(type(tensor), pending), register), False)
        if "torch" not in self._libraries and seen.device_type == _DLPACK_CUDA:
            handle, device = plan.reserve(bytes(WORD)), (plan.number(_DLPACK_CUDA), plan.number(seen.device_id))
            plan.expect_status(plan.call(table.current_stream, *device, plan.address(handle)), 0)
            plan.expect(handle, stream.handle)
        return plan.add(data, seen.byte_offset)
