"""Reads an array symbolically: one of ours directly, and another library's by the expressions of its adapter."""

from __future__ import annotations

import copy
import ctypes
import functools
import sys
from types import MethodDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from bytewarp.core.arguments.facts import Strided
from bytewarp.core.launch.program import WORD
from bytewarp.core.launch.symbolic import Int, Ref, require
from bytewarp.lowering.launcher import VALUE_OFFSET, Operation
from bytewarp.runtime import Adapter, Device, DeviceArray, adapter_for
from bytewarp.runtime.exchange import dlpack
from bytewarp.runtime.memory.layout import byte_range, is_aligned


class TracedArray(NamedTuple):
    """An array argument of a traced launch."""

    reference: Ref
    layout: Strided
    """Its address, extents and strides are symbolic."""
    adapter: Adapter | None
    """None for one of ours."""


def read_array(array: Ref, device: Device, written: bool) -> TracedArray:
    """Read an array that `device` uses where it is. Its dtype and rank are pinned."""
    cls: type = type(array.value)
    array.expect_type(cls)
    adapter = None
    shape: Any
    strides: Any
    if isinstance(array.value, DeviceArray):
        if written:
            array.slot("readonly").expect_is(False)
        shape, strides = (tuple(item.integer() for item in array.slot(name).items()) for name in ("shape", "strides"))
        pointer: Any = array.slot("pointer").integer()
        dtype = _pinned(array.slot("dtype"))
    else:
        adapter = adapter_for(cls)
        require(adapter is not None and adapter.is_plain(cls))
        assert adapter is not None
        scope = {"array": _ExchangedTensor(array) if _exchange_table(cls) else _Proxy(array)}
        pointer, *key = (_evaluate(expression, scope) for expression in (adapter.pointer, *adapter.key))
        dtype, shape, strides, found_on, readonly = adapter.describe(*key)
        require(found_on is device and not (written and readonly))
        if adapter.storage_end is not None and (span := byte_range(0, shape, strides, dtype.itemsize)[1]):
            require(0 < pointer <= _evaluate(adapter.storage_end, scope) - span)
    require(dtype.isnative and is_aligned(pointer, shape, strides, dtype))
    return TracedArray(array, Strided(pointer, shape, strides, dtype), adapter)


def _evaluate(expression: str, scope: dict[str, Any]) -> Any:
    result = eval(expression.format("array"), scope)
    return _pinned(result._reference) if isinstance(result, _Proxy) else result


def _pinned(reference: Ref) -> Any:
    value = reference.value
    # The fields of a record dtype can be renamed in place.
    reference.expect_equal(copy.deepcopy(value) if isinstance(value, np.dtype) and value.names else value)
    return value


class _Proxy:
    """Lets an adapter's expressions read a symbolic object. Integers come out as `Int`s, and each read is made once."""

    def __init__(self, reference: Ref) -> None:
        self._reference = reference

    def __getattr__(self, name: str) -> Any:
        reference = self._reference
        method = getattr(type(reference.value), name, None)
        if isinstance(method, MethodDescriptorType):
            found = functools.cache(lambda: _unwrap(reference.apply(method)))
        else:
            found = _unwrap(reference.attribute(name))
        setattr(self, name, found)
        return found


def _unwrap(reference: Ref) -> Any:
    if type(reference.value) is int:
        return reference.integer()
    if isinstance(reference.value, tuple):
        return tuple(map(_unwrap, reference.items()))
    return _Proxy(reference)


class _ExchangeTable(ctypes.Structure):
    """The start of DLPackExchangeAPI."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("read_tensor", ctypes.c_void_p),
    )


@functools.cache
def _exchange_table(cls: type) -> _ExchangeTable | None:
    capsule = getattr(cls, "__dlpack_c_exchange_api__", None)
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    try:
        address = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    except ValueError:
        return None
    table = _ExchangeTable.from_address(address)
    return table if table.major == 1 and table.read_tensor and hasattr(cls, "data_ptr") else None


class _ExchangedTensor(_Proxy):
    """A torch tensor whose layout comes from one call to DLPack's C exchange table, in place of five to Python's."""

    def __init__(self, reference: Ref) -> None:
        super().__init__(reference)
        program, tensor, table = reference.program, reference.value, _exchange_table(reference.value.__class__)
        assert table is not None
        seen = dlpack.Tensor()
        read = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(table.read_tensor)
        read(tensor, ctypes.byref(seen))
        require(seen.strides or not seen.ndim)
        layout = tuple(seen.shape[: seen.ndim]), tuple(seen.strides[: seen.ndim])
        require((seen.data or 0) + seen.byte_offset == tensor.data_ptr() and layout == (tensor.shape, tensor.stride()))

        words = memoryview(bytes(seen)).cast("q")
        first = program.temporary(len(words))
        program.expect_status(program.call(table.read_tensor, reference.register, program.address(first)), 0)
        data, device, rank_and_dtype, shape, strides, offset = (
            Int(program, first + at, word) for at, word in enumerate(words)
        )
        require(device == device.value and rank_and_dtype == rank_and_dtype.value)
        extents, steps = (
            tuple(Int(program, program.load(vector.register, WORD * axis), value) for axis, value in enumerate(values))
            for vector, values in zip((shape, strides), layout, strict=True)
        )
        self.dtype, self.device, self.shape = tensor.dtype, tensor.device, extents
        self.stride, self.data_ptr = lambda: steps, lambda: data + offset
        if not tensor.is_complex():
            self.is_conj = lambda: False
        # Where the Python object starts with its at::Tensor, torch's stable C interface can read the storage.
        if _storage_getters() and reference.bits(0).value == tensor._cdata:
            handle = program.compute(Operation.ADD, reference.register, program.constant(VALUE_OFFSET))
            numbers = []
            known = tensor.storage_offset(), tensor.untyped_storage().nbytes()
            for getter, value in zip(_storage_getters(), known, strict=True):
                program.expect_status(program.call(getter, handle, program.address(result := program.temporary())), 0)
                numbers.append(Int(program, result, value))
            start = data + offset - numbers[0] * tensor.element_size()
            self.untyped_storage = lambda: SimpleNamespace(data_ptr=lambda: start, nbytes=lambda: numbers[1])


@functools.cache
def _storage_getters() -> list[int]:
    """Return the addresses of torch's functions for a tensor's storage offset and its storage's bytes, if found."""
    try:
        library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
        getters = library.aoti_torch_get_storage_offset, library.aoti_torch_get_storage_size
    except (AttributeError, OSError):
        return []
    return [ctypes.cast(getter, ctypes.c_void_p).value or 0 for getter in getters]
