"""The types of SSA values, and their relation to NumPy's dtypes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Kind = Literal["bool", "signed", "unsigned", "float", "pointer"]


@dataclass(frozen=True, eq=False, repr=False)
class Type:
    """A machine type. There is one instance of each, so compare with `is`."""

    name: str
    kind: Kind
    bits: int
    dtype_name: str = ""
    space: str = ""
    """A pointer's address space."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)

    @functools.cached_property
    def size(self) -> int:
        """The bytes that it takes in memory."""
        return (self.bits + 7) // 8

    @functools.cached_property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @functools.cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @functools.cached_property
    def is_pointer(self) -> bool:
        return self.kind == "pointer"

    @functools.cached_property
    def minimum(self) -> int:
        return -(1 << self.bits - 1) if self.kind == "signed" else 0

    @functools.cached_property
    def maximum(self) -> int:
        return (1 << self.bits - (self.kind == "signed")) - 1

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        if self.is_float and self.bits < 32 and self is not F16:
            import ml_dtypes  # Slow to import, and most programs never need it.

            small: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.dtype_name))
            return small
        return np.dtype(self.dtype_name)


BOOL = Type("bool", "bool", 1, "bool")
I8, I16, I32, I64 = (Type(f"i{bits}", "signed", bits, f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type(f"u{bits}", "unsigned", bits, f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type(f"f{bits}", "float", bits, f"float{bits}") for bits in (16, 32, 64))
BF16 = Type("bf16", "float", 16, "bfloat16")
E4M3 = Type("e4m3", "float", 8, "float8_e4m3fn")
E5M2 = Type("e5m2", "float", 8, "float8_e5m2")
E8M0 = Type("e8m0", "float", 8, "float8_e8m0fnu")
GENERIC, GLOBAL, SHARED, LOCAL, CONSTANT = (
    Type(f"ptr.{space}", "pointer", 64, space=space) for space in ("generic", "global", "shared", "local", "constant")
)

NUMBERS = (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, BF16, E4M3, E5M2, E8M0)
POINTERS = (GENERIC, GLOBAL, SHARED, LOCAL, CONSTANT)
_BY_NAME = {type.name: type for type in NUMBERS + POINTERS}
_BY_DTYPE_NAME = {type.dtype_name: type for type in NUMBERS}


def named(name: str) -> Type:
    """Return the type that prints as `name`."""
    return _BY_NAME[name]


def integer(bits: int, signed: bool) -> Type:
    return _BY_NAME[f"{'i' if signed else 'u'}{bits}"]


@functools.cache
def from_dtype(dtype: np.dtype[Any]) -> Type | None:
    """Return the type of a real, native-endian dtype, and None for any other."""
    return _BY_DTYPE_NAME.get(dtype.name) if dtype.isnative else None


def complex_part(dtype: np.dtype[Any]) -> Type | None:
    """Return the type of each half of complex64 or complex128, and None for any other dtype."""
    return {8: F32, 16: F64}.get(dtype.itemsize) if dtype.kind == "c" and dtype.isnative else None


def is_supported(dtype: np.dtype[Any]) -> bool:
    """Say whether kernels can use arrays of this dtype: a number, a time, text, or a record of any plain data."""
    if dtype.names is not None:
        fields = [dtype[name].base for name in dtype.names]
        return all(is_supported(field) if field.names else field.isnative and not field.hasobject for field in fields)
    if dtype.kind in "mMSU":
        return dtype.isnative and (
            np.datetime_data(dtype)[0] != "generic" if dtype.kind in "mM" else dtype.itemsize > 0
        )
    return from_dtype(dtype) is not None or complex_part(dtype) is not None
