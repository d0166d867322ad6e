"""Assembles the steps of a plan, and makes a built-in function of it."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import struct
import sys
import sysconfig
from collections.abc import Callable
from typing import Any

from bytewarp.core.cache import keys
from bytewarp.core.cache.store import Entry, Store
from bytewarp.lowering import launcher
from bytewarp.lowering.launcher import Operation, Register

WORD = 8
ALL_BITS = 2**64 - 1
_MOST_REGISTERS = 2048
_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02
_EQUAL = 2
_BYTES_OFFSET = bytes.__basicsize__ - 1


class Unplannable(Exception):
    """The native launcher cannot repeat this call."""


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class _Program(bytes):
    """The bytes of a plan, which keep alive whatever they hold the address of."""

    kept: list[Any]


@functools.cache
def _api(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


@functools.cache
def _definition() -> int:
    """Return the address of the launcher's PyMethodDef, or 0 where it cannot run."""
    if sys.platform != "linux" or sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return 0
    probe = _Program(b"probe")
    content = ctypes.cast(ctypes.c_char_p(probe), ctypes.c_void_p).value
    if struct.calcsize("P") != WORD or sys.byteorder != "little" or content != id(probe) + _BYTES_OFFSET:
        return 0
    source = launcher.text(_BYTES_OFFSET)
    store, key = Store.default(), keys.digest("launcher", source, os.uname().machine)
    entry = store.load(key)
    if entry is None:
        store.save(key, entry := Entry(None, [launcher.machine_code(source) or b""]))
    if not (code := entry.blobs[0]):
        return 0
    memory = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
    memory[:] = code
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    if ctypes.CDLL(None).mprotect(
        ctypes.c_void_p(address), ctypes.c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC
    ):
        return 0
    definition = _MethodDefinition(b"launch", address, _FASTCALL_WITH_KEYWORDS)
    # Functions that use these may outlive this module, while the interpreter shuts down.
    ctypes.pythonapi["Py_IncRef"](ctypes.py_object((memory, definition)))
    return ctypes.addressof(definition)


class Plan:
    """Steps for the launcher. Methods take and return the numbers of registers."""

    def __init__(self, fallback: Callable[..., None]) -> None:
        if not _definition():
            raise Unplannable
        self._values = [0, 0, 0, 0, id(fallback), id(Exception)]
        self._values += [_api(register.name) for register in list(Register)[len(self._values) :]]
        self._constants: dict[int, int] = {}
        self._steps: list[bytes] = []
        self.kept: list[Any] = [fallback]

    def number(self, value: int) -> int:
        value &= ALL_BITS
        if value not in self._constants:
            self._constants[value] = self.reserve(value.to_bytes(WORD, "little"))
        return self._constants[value]

    def known(self, value: Any) -> int:
        """Return a register that holds this object."""
        self.kept.append(value)
        return self.number(id(value))

    def reserve(self, content: bytes) -> int:
        """Return the first of new registers that start every call with this content."""
        first, words = len(self._values), -(-len(content) // WORD)
        self._values += struct.unpack(f"={words}Q", content.ljust(words * WORD, b"\0"))
        if len(self._values) > _MOST_REGISTERS:
            raise Unplannable
        return first

    def _step(self, operation: Operation, *operands: int, target: int = 0, function: int = 0) -> int:
        self._steps.append(launcher.STEP.pack(operation, target, *(*operands, 0, 0, 0, 0)[:4], function, 0))
        return target

    def _result(self, operation: Operation, *operands: int, function: int = 0) -> int:
        return self._step(operation, *operands, target=self.reserve(bytes(WORD)), function=function)

    def load(self, address: int, offset: int = 0) -> int:
        return self._result(Operation.LOAD, address, self.number(offset))

    def store(self, address: int, offset: int, value: int, size: int = WORD) -> None:
        """Write the low `size` bytes of a register. A whole word must be there to read."""
        self._step(Operation.STORE, address, self.number(offset), value, self.number((1 << 8 * size) - 1))

    def subtract(self, left: int, right: int) -> int:
        return self._result(Operation.SUBTRACT, left, right)

    def add(self, register: int, amount: int) -> int:
        return self.subtract(register, self.number(-amount)) if amount else register

    def address(self, register: int) -> int:
        return self.add(Register.FRAME, WORD * register)

    def call(self, function: str | int, *arguments: int) -> int:
        """Call a function of the C API by name, or any by address."""
        address = _api(function) if isinstance(function, str) else function
        return self._result(Operation.CALL, *arguments, function=self.number(address))

    def new(self, function: str, *arguments: int) -> int:
        """Call a function of the C API that returns a new reference."""
        return self._result(Operation.OBJECT, *arguments, function=self.number(_api(function)))

    def attribute(self, holder: int, name: str) -> int:
        return self.new("PyObject_GetAttr", holder, self.known(sys.intern(name)))

    def invoke(self, function: Callable[..., Any], argument: int | None = None) -> int:
        if argument is None:
            return self.new("PyObject_CallNoArgs", self.known(function))
        return self.new("PyObject_CallOneArg", self.known(function), argument)

    def integer(self, value: int) -> int:
        """Return the value of a Python int."""
        result = self.call("PyLong_AsLongLong", value)
        self.expect(self.call("PyErr_Occurred"), 0)
        return result

    def expect(self, register: int, value: int, mask: int = ALL_BITS) -> None:
        self._step(Operation.EXPECT, register, self.number(mask), self.number(value & mask))

    def expect_status(self, register: int, value: int) -> None:
        """Check the result of a C function that returns an int."""
        self.expect(register, value, 2**32 - 1)

    def expect_below(self, left: int, right: int) -> None:
        self._step(Operation.BELOW, left, right)

    def expect_object(self, register: int, value: Any) -> None:
        self.kept.append(value)
        self.expect(register, id(value))

    def expect_type(self, register: int, cls: type) -> None:
        self.expect_object(self.new("PyObject_Type", register), cls)

    def expect_equal(self, register: int, value: Any) -> None:
        self.expect_status(self.call("PyObject_RichCompareBool", register, self.known(value), self.number(_EQUAL)), 1)

    def finish(self) -> Callable[..., None]:
        """End the plan, which returns None."""
        self.call("Py_IncRef", self.known(None))
        self._step(Operation.RETURN, self.known(None))
        count = len(self._values)
        program = _Program(struct.pack(f"={count + 1}Q", count, *self._values) + b"".join(self._steps))
        program.kept = self.kept
        function: Callable[..., None] = _new_function()(_definition(), program, None)
        return function


@functools.cache
def _new_function() -> Any:
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
        _api("PyCFunction_NewEx")
    )
