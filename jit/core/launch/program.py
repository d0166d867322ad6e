"""Assembles the steps that the native launcher runs, and loads that launcher."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import struct
import sys
import sysconfig
from collections.abc import Callable, Iterator
from typing import Any

from bytewarp.core.cache import keys
from bytewarp.core.cache.store import Entry, Store
from bytewarp.core.variants.table import compiler_lock
from bytewarp.lowering import launcher
from bytewarp.lowering.launcher import FRAME_ALIGNMENT, Context, Operation, Register

WORD = 8
_MAX_REGISTERS = 4096
_MAX_PLANS = 64
_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02


class Untraceable(Exception):
    """No plan can repeat this launch."""


class Plan(bytes):
    """An assembled program. It keeps alive whatever it holds the address of."""

    kept: list[Any]


class Program:
    """A plan under construction. Methods take and return the numbers of registers."""

    def __init__(self) -> None:
        self.kept: list[Any] = []
        self.bounds: dict[int, tuple[int, int]] = {}
        """The least and greatest value of a register, as far as the steps so far ensure them."""
        self._frame = bytearray(WORD * len(Register))
        self._temporaries = 0
        self._constants: dict[int, int] = {}
        self._computed: dict[tuple[int, ...], int] = {}
        self._steps: list[list[int]] = []

    def reserve(self, content: bytes, alignment: int = WORD) -> int:
        """Return the first of new registers that start every call with this content."""
        self._frame += bytes(-len(self._frame) % alignment)
        first = len(self._frame) // WORD
        self._frame += content + bytes(-len(content) % WORD)
        return first

    def constant(self, value: int) -> int:
        if value not in self._constants:
            self._constants[value] = self.reserve(value.to_bytes(WORD, "little", signed=True))
            self.bounds[self._constants[value]] = value, value
        return self._constants[value]

    def known(self, value: Any) -> int:
        """Return a register that holds this object."""
        self.kept.append(value)
        return self.constant(id(value))

    def temporary(self, count: int = 1) -> int:
        """Return the first of new registers that have no first value."""
        self._temporaries += count
        return -self._temporaries

    def emit(self, operation: Operation, *operands: int, target: int = 0, function: int = 0) -> int:
        self._steps.append([operation, target, *(*operands, 0, 0, 0, 0)[:4], function, 0])
        return target

    def guard(self, operation: Operation, left: int, right: int) -> None:
        if (operation, left, right) not in self._computed:
            self._computed[operation, left, right] = self.emit(operation, left, right)

    def compute(self, operation: Operation, *operands: int) -> int:
        """Return the result of an operation that gives the same each time, computing it only once."""
        if (operation, *operands) not in self._computed:
            self._computed[operation, *operands] = self.emit(operation, *operands, target=self.temporary())
        return self._computed[operation, *operands]

    def load(self, address: int, offset: int = 0) -> int:
        return self.compute(Operation.LOAD, address, self.constant(offset))

    def address(self, register: int, offset: int = 0) -> int:
        return self.compute(Operation.ADD, Register.FRAME, self.constant(WORD * register + offset))

    def store(self, register: int, offset: int, value: int, size: int = WORD) -> None:
        """Write the low `size` bytes of `value` at a byte offset from a register. A whole word must be there."""
        mask = self.constant(-1 if size == WORD else (1 << 8 * size) - 1)
        self.emit(Operation.STORE, value, mask, self.constant(WORD * register + offset))

    def words(self, registers: list[int], size: int = WORD) -> int:
        """Return the address of a C array of these registers' values, each of `size` bytes."""
        first = self.reserve(bytes(size * len(registers) + WORD))
        for index, register in enumerate(registers):
            low, high = self.bounds.get(register, (0, 1))
            if low == high:
                at = WORD * first + size * index
                self._frame[at : at + size] = low.to_bytes(WORD, "little", signed=True)[:size]
            else:
                self.store(first, size * index, register, size)
        return self.address(first)

    def call(self, function: str | int, *arguments: int) -> int:
        """Call a function of the C API by name, or any function by address."""
        entry = self.constant(_api(function) if isinstance(function, str) else function)
        if len(arguments) <= 4:
            return self.emit(Operation.CALL, *arguments, target=self.temporary(), function=entry)
        padded = [*arguments, *[self.constant(0)] * (launcher.WIDE_ARGUMENTS - len(arguments))]
        return self.emit(Operation.CALL_WIDE, self.words(padded), entry, target=self.temporary())

    def new(self, function: str, *arguments: int) -> int:
        """Call a function of the C API that returns a new reference. The plan misses if it raises."""
        return self.emit(Operation.OBJECT, *arguments, target=self.temporary(), function=self.constant(_api(function)))

    def expect(self, register: int, value: int) -> None:
        self.guard(Operation.EQUAL, register, self.constant(value))

    def expect_status(self, register: int, value: int) -> None:
        """Check a 32-bit result."""
        self.expect(self.compute(Operation.AND, register, self.constant(2**32 - 1)), value)

    @contextlib.contextmanager
    def unless_equal(self, left: int, right: int) -> Iterator[None]:
        """Make the steps of the `with` block run only if two registers differ. Their results end with the block."""
        self.emit(Operation.SKIP, left, right)
        start, computed, bounds = len(self._steps), self._computed.copy(), self.bounds.copy()
        yield
        self._steps[start - 1][1] = len(self._steps) - start
        self._computed = computed
        self.bounds = bounds | {register: (value, value) for value, register in self._constants.items()}

    def return_none_unless(self, status: int) -> None:
        """Make the plan return None here if a 32-bit status is 0."""
        failed = self.compute(Operation.AND, status, self.constant(2**32 - 1))
        self.call("Py_IncRef", none := self.known(None))
        self.emit(Operation.RETURN, none, failed)
        self.call("Py_DecRef", none)

    def finish(self, result: int) -> Plan:
        """End the plan, which returns the new reference in `result`."""
        self.emit(Operation.RETURN, result, self.constant(0))
        self.reserve(b"", FRAME_ALIGNMENT)
        self.temporary(-self._temporaries % (FRAME_ALIGNMENT // WORD))
        if len(self._frame) // WORD + self._temporaries > _MAX_REGISTERS:
            raise Untraceable
        header = launcher.HEADER.pack(len(self._frame), WORD * self._temporaries)
        plan = Plan(header + self._frame + b"".join(launcher.STEP.pack(*step) for step in self._steps))
        plan.kept = self.kept
        return plan


class Plans(list[Any]):
    """The plans of one function. `launch` runs the first that accepts its arguments, or else calls `fallback`.

    The items of the list are what the native launcher reads.
    """

    __slots__ = ("_state", "launch", "traced")

    def __init__(self, fallback: Callable[..., Any]) -> None:
        super().__init__((b"", (), fallback))
        self.launch: Callable[..., Any] = self._launch_early
        self.traced = False
        """Whether there is any plan yet."""
        self._state = (ctypes.c_int64 * 2)()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self[2].__self__, "_plans")

    @property
    def hits(self) -> int:
        return int(self._state[0])

    def add(self, plan: Plan) -> None:
        """Try this plan first from now on. The oldest makes room for it."""
        # The launcher may be running on another thread, so the tuple is replaced, and never by a shorter one.
        with compiler_lock:
            if plan not in self[1]:
                self[1] = (*self[1][1 - _MAX_PLANS :], plan)
                self._state[1] = len(self[1]) - 1
            if not self.traced:
                words = ctypes.addressof(self._state), id(Exception), *(_api(word.name) for word in list(Context)[2:])
                self[0] = struct.pack(f"={len(words)}Q", *words)
                self.launch, self.traced = _new_function()(_definition(), self, None), True

    def _launch_early(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Stand in for `launch` until there is a plan, so that a kernel that runs once never loads the launcher."""
        return (self.launch if self.traced else self[2])(*arguments, **keywords)


def is_available() -> bool:
    """Return whether the native launcher runs on this interpreter."""
    return bool(_definition())


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@functools.cache
def _api(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


@functools.cache
def _new_function() -> Any:
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return prototype(_api("PyCFunction_NewEx"))


@functools.cache
def _definition() -> int:
    """Return the address of the launcher's PyMethodDef, or 0 where it cannot run."""
    if sys.platform != "linux" or sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return 0
    if struct.calcsize("P") != WORD or sys.byteorder != "little":
        return 0
    store, key = Store.default(), keys.digest("launcher", keys.toolchain(), os.uname().machine)
    entry = store.load(key)
    if entry is None:
        with compiler_lock:
            store.save(key, entry := Entry(None, [launcher.machine_code() or b""]))
    if not (code := entry.blobs[0]):
        return 0
    memory = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
    memory[:] = code
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    protect = ctypes.CDLL(None).mprotect
    if protect(ctypes.c_void_p(address), ctypes.c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC):
        return 0
    definition = _MethodDefinition(b"launch", address, _FASTCALL_WITH_KEYWORDS)
    # Functions that use these may outlive this module, while the interpreter shuts down.
    ctypes.pythonapi["Py_IncRef"](ctypes.py_object((memory, definition)))
    return ctypes.addressof(definition)
