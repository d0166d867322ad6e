"""Numba's type objects and signatures: `float32`, `int64[:, ::1]`, `void(f8[:], i8)` and the same as strings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


class Type:
    """Subscripting a type gives an array type, and calling it on types gives a signature."""

    __kernel_constant__ = True

    def __getitem__(self, axes: Any) -> Array:
        steps = [axis.step for axis in (axes if isinstance(axes, tuple) else (axes,))]
        return Array(self, len(steps), "C" if steps[-1:] == [1] else "F" if steps[:1] == [1] else "A")

    def __call__(self, *arguments: Any) -> Any:
        return Signature(self, tuple(map(as_type, arguments)))


@dataclass(frozen=True, repr=False)
class Number(Type):
    """A number or a record. Called on a value, it casts."""

    dtype: np.dtype[Any]

    def __repr__(self) -> str:
        return str(self.dtype)

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) == 1 and not is_type(arguments[0]):
            return np.asarray(arguments[0]).astype(self.dtype)[()]
        return super().__call__(*arguments)

    @property
    def name(self) -> str:
        return str(self.dtype)

    @property
    def bitwidth(self) -> int:
        return 8 * self.dtype.itemsize


@dataclass(frozen=True, repr=False)
class Array(Type):
    dtype: Any
    ndim: int
    layout: str
    readonly: bool = False

    def __repr__(self) -> str:
        return f"array({self.dtype}, {self.ndim}d, {self.layout})"


@dataclass(frozen=True)
class Tuple(Type):
    types: tuple[Type, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "types", tuple(map(as_type, self.types)))


def UniTuple(dtype: Any, count: int) -> Tuple:
    return Tuple((dtype,) * count)


@dataclass(frozen=True)
class CPointer(Type):
    dtype: Any


@dataclass(frozen=True, repr=False)
class Void(Type):
    def __repr__(self) -> str:
        return "none"


@dataclass(frozen=True, repr=False)
class Signature:
    return_type: Type | None
    """None leaves the result as it is."""
    args: tuple[Type, ...]

    def __repr__(self) -> str:
        return f"{self.args} -> {self.return_type}"


def from_dtype(dtype: Any) -> Number:
    """Return the type of a NumPy dtype."""
    return Number(np.dtype(dtype))


void = none = Void()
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
    return isinstance(value, Type) or any(
        base.__name__ == "Type" and base.__module__.startswith("numba.") for base in type(value).__mro__
    )


def as_type(given: Any) -> Type:
    """Return our equivalent of a type object. Numba's own are known by their attributes."""
    if is_type(given):
        if hasattr(given, "layout"):
            return Array(as_type(given.dtype), given.ndim, given.layout)
        if type(given).__name__ == "CPointer":
            return CPointer(as_type(given.dtype))
        if isinstance(given, Type):
            return given
        if hasattr(given, "types"):
            return Tuple(given.types)
        if isinstance(getattr(given, "dtype", None), np.dtype):
            return Number(given.dtype)
        if isinstance(found := _IN_STRINGS.get(given.name), Type):
            return found
        raise NotImplementedError(f"bytewarp.cuda does not support the type {given}")
    raise TypeError(f"{given!r} is not a Numba type such as float32 or int64[:]")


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
