"""Symbolic values, by which ordinary Python code becomes the steps of a plan.

Each stands for a value that a later launch will have, and carries the one that the traced launch had. Arithmetic on an
`Int` emits steps. Whatever makes Python decide on one, such as a comparison, emits a guard that a later launch decides
the same. So a plan accepts exactly the launches for which the traced code would have taken the same branches.
"""

from __future__ import annotations

import ctypes
import operator
import sys
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any

from bytewarp.core.launch.program import WORD, Program, Untraceable
from bytewarp.lowering import launcher
from bytewarp.lowering.launcher import Operation

_LEAST, _GREATEST = -(2**63), 2**63 - 1
_PY_EQ = 2
_ARITHMETIC: dict[Operation, Callable[[int, int], int]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.AND: operator.and_,
    Operation.SHIFT: operator.rshift,
    Operation.DIVIDE: operator.floordiv,
}
_IDENTITIES = {Operation.ADD: 0, Operation.SUBTRACT: 0, Operation.MULTIPLY: 1, Operation.SHIFT: 0}


class Int:
    """A symbolic integer. It is no `int`, so C code can read it only through `__index__`, which pins its value."""

    __slots__ = ("program", "register", "value")

    def __init__(self, program: Program, register: int, value: int) -> None:
        require(_LEAST <= value <= _GREATEST)
        self.program, self.register, self.value = program, register, value

    def __index__(self) -> int:
        require(self == self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __add__(self, other: Number) -> Number:
        return self._compute(Operation.ADD, self, other)

    def __sub__(self, other: Number) -> Number:
        return self._compute(Operation.SUBTRACT, self, other)

    def __rsub__(self, other: Number) -> Number:
        return self._compute(Operation.SUBTRACT, other, self)

    def __mul__(self, other: Number) -> Number:
        return self._compute(Operation.MULTIPLY, self, other)

    def __and__(self, other: Number) -> Number:
        return self._compute(Operation.AND, self, other)

    __radd__, __rmul__, __rand__ = __add__, __mul__, __and__

    def __floordiv__(self, other: Number) -> Number:
        require((divisor := operator.index(other)) > 0)
        if divisor.bit_count() == 1:
            return self._compute(Operation.SHIFT, self, divisor.bit_length() - 1)
        return self._compute(Operation.DIVIDE, self, divisor)

    def __mod__(self, other: Number) -> Number:
        divisor = operator.index(other)
        return self & divisor - 1 if divisor > 0 and divisor.bit_count() == 1 else self - self // divisor * divisor

    def __divmod__(self, other: Number) -> tuple[Number, Number]:
        return self // other, self % other

    def __neg__(self) -> Number:
        return 0 - self

    def __abs__(self) -> Number:
        return -self if self < 0 else self

    def bit_length(self) -> int:
        length = self.value.bit_length()
        require((1 << length) // 2 <= self < 1 << length)
        return length

    def __bool__(self) -> bool:
        return self != 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Int | int):
            return NotImplemented
        equal, (low, high), (least, most) = self.value == value_of(other), self._bounds(self), self._bounds(other)
        if not (high < least or most < low or low == high == least == most):
            operation = Operation.EQUAL if equal else Operation.DIFFERENT
            self.program.guard(operation, self.register, register_of(self.program, other))
            if equal:
                self._narrow(self, least, most)
        return equal

    def __lt__(self, other: Number) -> bool:
        return self._less(self, other)

    def __gt__(self, other: Number) -> bool:
        return self._less(other, self)

    def __le__(self, other: Number) -> bool:
        return not self._less(other, self)

    def __ge__(self, other: Number) -> bool:
        return not self._less(self, other)

    def _less(self, left: Number, right: Number) -> bool:
        less = value_of(left) < value_of(right)
        if not less:
            left, right = right, left
        # What is to hold is left + less <= right.
        (low, high), (least, most) = self._bounds(left), self._bounds(right)
        if high + less > least:
            operation = Operation.LESS if less else Operation.AT_MOST
            self.program.guard(operation, register_of(self.program, left), register_of(self.program, right))
            self._narrow(left, low, most - less)
            self._narrow(right, low + less, most)
        return less

    def _bounds(self, number: Number) -> tuple[int, int]:
        if isinstance(number, Int):
            return self.program.bounds.get(number.register, (_LEAST, _GREATEST))
        return number, number

    def _narrow(self, number: Number, low: int, high: int) -> None:
        if isinstance(number, Int):
            least, most = self._bounds(number)
            self.program.bounds[number.register] = max(low, least), min(high, most)

    def _compute(self, operation: Operation, left: Number, right: Number) -> Number:
        value = _ARITHMETIC[operation](value_of(left), value_of(right))
        (low, high), (least, most) = self._bounds(left), self._bounds(right)
        if least == most and (low == high or (operation is Operation.AND and most == 0)):
            return value
        if least == most == _IDENTITIES.get(operation):
            return left
        operands = register_of(self.program, left), register_of(self.program, right)
        result = Int(self.program, self.program.compute(operation, *operands), value)
        if operation is not Operation.AND:  # The others are monotonic in each operand.
            corners = [_ARITHMETIC[operation](a, b) for a in (low, high) for b in (least, most)]
            self._narrow(result, min(corners), max(corners))
        return result


Number = Int | int


def value_of(number: Number) -> int:
    """Return what a number was in the traced launch, without pinning it."""
    return number.value if isinstance(number, Int) else number


def register_of(program: Program, number: Number) -> int:
    return number.register if isinstance(number, Int) else program.constant(number)


class Ref:
    """A symbolic Python object. The `expect` methods emit guards, which the traced launch must itself pass."""

    __slots__ = ("program", "register", "value")

    def __init__(self, program: Program, register: int, value: Any) -> None:
        self.program, self.register, self.value = program, register, value

    @classmethod
    def known(cls, program: Program, value: Any) -> Ref:
        return cls(program, program.known(value), value)

    def attribute(self, name: str) -> Ref:
        found = self.program.new("PyObject_GetAttr", self.register, self.program.known(sys.intern(name)))
        return Ref(self.program, found, getattr(self.value, name))

    def slot(self, name: str) -> Ref:
        """Borrow an attribute that is in `__slots__` and is always set, of an object whose class is known."""
        offset = _slot_offset(getattr(type(self.value), name))
        return Ref(self.program, self.program.load(self.register, offset), getattr(self.value, name))

    def item(self, key: Any) -> Ref:
        found = self.program.new("PyObject_GetItem", self.register, box(self.program, key))
        return Ref(self.program, found, self.value[key.value if isinstance(key, Ref) else key])

    def items(self) -> tuple[Ref, ...]:
        """Return the items of a tuple, and expect as many again."""
        program = self.program
        require(isinstance(self.value, tuple))
        self.expect_type(type(self.value))
        program.expect(program.load(self.register, launcher.SIZE_OFFSET), len(self.value))
        return tuple(
            Ref(program, program.load(self.register, launcher.TUPLE_OFFSET + WORD * index), item)
            for index, item in enumerate(self.value)
        )

    def integer(self) -> Int:
        """Return the object as `operator.index` gives it."""
        return Int(self.program, self.program.compute(Operation.UNBOX, self.register), operator.index(self.value))

    def bits(self, offset: int) -> Int:
        """Return the word at a byte offset into the value of a float, a complex number or a NumPy scalar."""
        offset += launcher.VALUE_OFFSET
        word = ctypes.c_int64.from_address(id(self.value) + offset).value
        return Int(self.program, self.program.load(self.register, offset), word)

    def expect_is(self, value: Any) -> None:
        require(self.value is value)
        self.program.guard(Operation.EQUAL, self.register, self.program.known(value))

    def expect_type(self, cls: type) -> None:
        Ref(self.program, self.program.load(self.register, launcher.TYPE_OFFSET), type(self.value)).expect_is(cls)

    def expect_equal(self, value: Any) -> None:
        require(self.value == value)
        program = self.program
        with program.unless_equal(self.register, known := program.known(value)):
            equal = program.call("PyObject_RichCompareBool", self.register, known, program.constant(_PY_EQ))
            program.expect_status(equal, 1)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Ref:
        """Return `function(self, *arguments)`, which is called now too."""
        result = invoke(self.program, function, self, *arguments)
        return Ref(self.program, result, function(self.value, *arguments))


def require(condition: object) -> None:
    """Give up on the plan unless the traced launch meets a condition. If it is symbolic, so must later launches."""
    if not condition:
        raise Untraceable


def evaluate(program: Program, function: Callable[[], Any]) -> Ref:
    """Return `function()`, which is called now too."""
    return Ref(program, invoke(program, function), function())


def invoke(program: Program, function: Callable[..., Any], *arguments: Any, last: bool = False) -> int:
    """Emit a call. The plan misses if it raises, unless it is the `last` step, whose result or error is the plan's."""
    boxed = [box(program, argument) for argument in arguments]
    call, callee = program.call if last else program.new, program.known(function)
    if len(boxed) < 2:
        return call("PyObject_CallOneArg" if boxed else "PyObject_CallNoArgs", callee, *boxed)
    return call("PyObject_Vectorcall", callee, program.words(boxed), program.constant(len(boxed)), program.constant(0))


def box(program: Program, value: Any) -> int:
    """Return a register with the Python object for a value that may be symbolic, or a tuple of such values."""
    if isinstance(value, Ref):
        return value.register
    if isinstance(value, Int):
        return program.new("PyLong_FromLongLong", value.register)
    if not _is_symbolic(value):
        return program.known(value)
    if len(value) > 3:
        return invoke(program, _as_tuple, *value)
    return program.new("PyTuple_Pack", program.constant(len(value)), *(box(program, item) for item in value))


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, Ref | Int) or (type(value) is tuple and any(map(_is_symbolic, value)))


def _as_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _slot_offset(member: Any) -> int:
    """Return `((PyMemberDescrObject *) member)->d_member->offset`."""
    require(type(member) is MemberDescriptorType)
    definition = ctypes.c_int64.from_address(id(member) + object.__basicsize__ + 3 * WORD).value
    return ctypes.c_int64.from_address(definition + 2 * WORD).value
