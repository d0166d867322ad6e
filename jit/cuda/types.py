"""Numba's type objects and signatures: `float32`, `int64[:, ::1]`, `void(f8[:], i8)` and the same as strings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bytewarp import runtime


def _numba_classes(value: Any) -> list[str]:
    return [base.__name__ for base in type(value).__mro__ if base.__module__.startswith("numba.")]


class _TypeClass(type):
    def __instancecheck__(cls, value: Any) -> bool:
        """Count Numba's own type objects as instances of the class here that has the name of theirs."""
        is_shared = cls is not Type and cls.__module__ == __name__
        return super().__instancecheck__(value) or (is_shared and cls.__name__ in _numba_classes(value))


class Type(metaclass=_TypeClass):
    """Subscripting a type gives an array type, and calling it on types gives a signature."""

    __kernel_constant__ = True

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        with contextlib.suppress(NotImplementedError):
            return is_type(other) and self.name == as_type(other).name
        return False

    def __hash__(self) -> int:
        return hash(self.name)

    def __getitem__(self, axes: Any) -> Array:
        steps = [axis.step for axis in (axes if isinstance(axes, tuple) else (axes,))]
        return Array(self, len(steps), "C" if steps[-1:] == [1] else "F" if steps[:1] == [1] else "A")

    def __call__(self, *arguments: Any) -> Any:
        return Signature(self, tuple(map(as_type, arguments)))


class Element(Type):
    """What an array can hold. Called on a value, it casts."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        super().__init__(str(np.dtype((np.void, dtype)) if dtype.names else dtype))
        self.dtype, self.bitwidth = dtype, 8 * dtype.itemsize

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) == 1 and not is_type(arguments[0]):
            return np.asarray(arguments[0]).astype(self.dtype)[()]
        return super().__call__(*arguments)


class Boolean(Element):
    pass


class Record(Element):
    pass


class Number(Element):
    pass


class Float(Number):
    pass


class Complex(Number):
    pass


class Integer(Number):
    @property
    def signed(self) -> bool:
        return self.dtype.kind == "i"


class Literal(Type):
    """The type of one constant."""

    literal_value: Any


class IntegerLiteral(Literal, Integer):
    def __init__(self, value: int) -> None:
        super().__init__(np.dtype(np.int64))
        self.name, self.literal_value = f"Literal[int]({value})", value


class StringLiteral(Literal):
    def __init__(self, value: str) -> None:
        super().__init__(f"Literal[str]({value})")
        self.literal_value = value


class NumberClass(Type):
    """The type of a type, such as that of the argument `np.float32`."""

    def __init__(self, instance_type: Any) -> None:
        self.instance_type = as_type(instance_type)
        super().__init__(f"class({self.instance_type})")


class Array(Type):
    def __init__(self, dtype: Any, ndim: int, layout: str, readonly: bool = False) -> None:
        self.dtype: Any = as_type(dtype)
        self.ndim, self.layout, self.mutable = ndim, layout, not readonly
        super().__init__(f"array({self.dtype}, {ndim}d, {layout})")


class CPointer(Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype: Any = as_type(dtype)
        super().__init__(f"{self.dtype}*")


class BaseTuple(Type):
    def __init__(self, types: Iterable[Any]) -> None:
        self.types = tuple(map(as_type, types))
        self.count = len(self.types)
        super().__init__(f"Tuple({', '.join(map(str, self.types))})")

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Type]:
        return iter(self.types)

    def __getitem__(self, index: Any) -> Any:
        return self.types[index]

    @staticmethod
    def from_types(types: Iterable[Any], pyclass: type | None = None) -> BaseTuple:
        items = tuple(types)
        return UniTuple(items[0], len(items)) if len(set(items)) == 1 else Tuple(items)


class Tuple(BaseTuple):
    pass


class UniTuple(BaseTuple):
    def __init__(self, dtype: Any, count: int) -> None:
        super().__init__((dtype,) * count)
        self.dtype = as_type(dtype)


class NoneType(Type):
    pass


class Opaque(Type):
    """The type of any other value, such as a function."""


Void = NoneType


@dataclass(frozen=True, repr=False)
class Signature:
    return_type: Type | None
    """None leaves the result as it is."""
    args: tuple[Type, ...]

    def __repr__(self) -> str:
        return f"{self.args} -> {self.return_type}"


_BY_KIND = {"b": Boolean, "i": Integer, "u": Integer, "f": Float, "c": Complex}


def from_dtype(dtype: Any) -> Element:
    """Return the type of a NumPy dtype."""
    dtype = np.dtype(dtype)
    if dtype.kind == "V":
        return Float(dtype) if "float" in dtype.name else Record(dtype)
    return _BY_KIND.get(dtype.kind, Element)(dtype)


void = none = NoneType("none")
boolean = bool_ = b1 = from_dtype("?")
int8 = i1 = char = from_dtype("i1")
int16 = i2 = short = from_dtype("i2")
int32 = i4 = intc = from_dtype("i4")
int64 = i8 = intp = int_ = long_ = longlong = ssize_t = from_dtype("i8")
uint8 = u1 = byte = uchar = from_dtype("u1")
uint16 = u2 = ushort = from_dtype("u2")
uint32 = u4 = uintc = from_dtype("u4")
uint64 = u8 = uintp = uint = ulong = ulonglong = size_t = from_dtype("u8")
float16 = f2 = from_dtype("f2")
float32 = f4 = from_dtype("f4")
float64 = f8 = double = from_dtype("f8")
complex64 = c8 = from_dtype("c8")
complex128 = c16 = from_dtype("c16")

NAMES: dict[str, Any] = {name: value for name, value in globals().items() if isinstance(value, Type)}
"""The types that `numba` itself exports."""
_IN_STRINGS = {**NAMES, "bool": boolean, "Array": Array, "Tuple": Tuple, "UniTuple": UniTuple, "CPointer": CPointer}


def is_type(value: Any) -> bool:
    """Say whether a value is a type object, ours or Numba's own."""
    return isinstance(value, Type) or "Type" in _numba_classes(value)


def as_type(given: Any) -> Type:
    """Return our equivalent of a type object. Numba's own are known by their attributes."""
    if isinstance(given, Type):
        return given
    if not is_type(given):
        raise TypeError(f"{given!r} is not a Numba type such as float32 or int64[:]")
    if hasattr(given, "layout"):
        return Array(given.dtype, given.ndim, given.layout)
    if type(given).__name__ == "CPointer":
        return CPointer(given.dtype)
    if hasattr(given, "instance_type"):
        return NumberClass(given.instance_type)
    if hasattr(given, "types"):
        return BaseTuple.from_types(given.types)
    if isinstance(getattr(given, "dtype", None), np.dtype):
        return from_dtype(given.dtype)
    if hasattr(given, "unit_code"):
        return from_dtype(given.name)
    if isinstance(found := _IN_STRINGS.get(given.name), Type):
        return found
    raise NotImplementedError(f"bytewarp.cuda does not support the type {given}")


def typeof(value: Any) -> Type:
    """Return the type that a value has as an argument."""
    if is_type(value) or isinstance(value, np.dtype) or isinstance(value, type) and issubclass(value, np.generic):
        return NumberClass(from_dtype(as_dtype(value)))
    if isinstance(value, tuple):
        return BaseTuple.from_types(map(typeof, value))
    if isinstance(value, np.generic | int | float | complex):
        return from_dtype(np.asarray(value).dtype)
    if runtime.is_array(value):
        array = runtime.read_array(value, "the argument of typeof")
        dense = [it for it in "CF" if (array.flags[it] if isinstance(array, np.ndarray) else array.is_contiguous(it))]  # type: ignore[index]
        return Array(from_dtype(array.dtype), array.ndim, next(iter(dense), "A"))
    return none if value is None else Opaque(type(value).__name__)


def as_dtype(given: Any) -> np.dtype[Any]:
    """Return the dtype that a type object, or anything that NumPy takes, names."""
    dtype: np.dtype[Any] = np.dtype(as_type(given) if is_type(given) else given)  # type: ignore[arg-type]
    return dtype


def as_signature(given: Any) -> Signature:
    """Read a signature object, a tuple of argument types, or either as a string."""
    if isinstance(given, str):
        try:
            given = eval(given.strip(), {"__builtins__": {}}, _IN_STRINGS)
        except (NameError, SyntaxError, AttributeError) as error:
            raise TypeError(f"the signature {given!r} cannot be read: {error}") from None
    if isinstance(given, tuple):
        return Signature(None, tuple(map(as_type, given)))
    if not hasattr(given, "return_type"):
        raise TypeError(f"{given!r} is not a signature such as 'void(float32[:])' or '(float32[:],)'")
    result = None if given.return_type is None else as_type(given.return_type)
    return Signature(result, tuple(map(as_type, given.args)))
