"""The types that cross between Python and C++: how an annotation names one, and how it lies in memory."""

from __future__ import annotations

import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.types import Type
from bytewarp.tracer.values.abstract import NumberType

_Element = TypeVar("_Element")
_C_NAMES = {
    "bool": "bool",
    **{"int8": "signed char", "int16": "short", "int32": "int", "int64": "long long"},
    **{"uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned int", "uint64": "unsigned long long"},
    **{"float32": "float", "float64": "double", "complex64": "float2", "complex128": "double2"},
    **{"float16": "__half", "bfloat16": "__nv_bfloat16"},
    **{"float8_e4m3fn": "__nv_fp8_e4m3", "float8_e5m2": "__nv_fp8_e5m2"},
}
_HEADERS = {"__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h"}
_HEADERS |= dict.fromkeys(("__nv_fp8_e4m3", "__nv_fp8_e5m2"), "cuda_fp8.h")
_KEYWORDS = frozenset(
    "asm auto bool case catch char const default delete do double enum explicit export extern false float friend goto "
    "inline int long namespace new operator private protected public register short signed sizeof static struct switch "
    "template this throw true typedef typename union unsigned using virtual void volatile".split()
)


class Pointer(Generic[_Element]):
    """`Pointer[np.float32]` is `float*`. In Python it is a contiguous array."""


class ConstPointer(Generic[_Element]):
    """`ConstPointer[np.float32]` is `const float*`, through which nothing is written."""


class Member(NamedTuple):
    name: str
    offset: int
    type: CType


class CType(NamedTuple):
    """A C++ type."""

    kind: Literal["number", "pointer", "struct", "array"]
    name: str
    """A number's or a struct's name in C++. For a pointer, "const " or nothing."""
    dtype: np.dtype[Any]
    alignment: int
    members: tuple[Member, ...] = ()
    """A struct's fields, an array's items, or what a pointer points to."""
    cls: Any = None
    """The Python class of a struct."""

    @property
    def element(self) -> CType:
        return self.members[0].type

    @property
    def number(self) -> NumberType:
        number = NumberType.of_dtype(self.dtype)
        assert number is not None
        return number

    def leaves(self, start: int = 0) -> Iterator[tuple[int, Type, bool]]:
        """Yield each scalar's offset and type, and whether it is a pointer that may be written through."""
        if self.kind == "pointer":
            yield start, types.GENERIC, not self.name
        elif self.kind == "number":
            part = self.number.type
            yield from ((start + offset, part, False) for offset in range(0, self.dtype.itemsize, part.size))
        else:
            yield from (leaf for member in self.members for leaf in member.type.leaves(start + member.offset))

    def declare(self, name: str) -> str:
        """Return the C++ that declares a variable of this type."""
        if self.kind == "pointer":
            return f"{self.name}{self.element.name}* {name}"
        if self.kind == "array":
            return self.element.declare(f"{name}[{len(self.members)}]")
        return f"{self.name} {name}"


def identifier(name: str) -> str:
    """Return a name that C++ allows."""
    plain = "_".join(re.findall(r"\w+", name.encode("ascii", "backslashreplace").decode()))
    return f"{plain}_" if plain in _KEYWORDS else plain if plain.isidentifier() else f"_{plain}"


def number(dtype: np.dtype[Any]) -> CType:
    return CType("number", _C_NAMES[dtype.name], dtype, dtype.itemsize)


def pointer(element: CType, qualifier: str) -> CType:
    return CType("pointer", qualifier, np.dtype(np.uint64), 8, (Member("", 0, element),))


def struct(name: str, fields: Iterable[tuple[str, CType]], cls: Any = None) -> CType:
    """Lay fields out as C++ does."""
    members, end = [], 0
    for field, type in fields:
        members.append(Member(field, end + -end % type.alignment, type))
        end = members[-1].offset + type.dtype.itemsize
    alignment = max((member.type.alignment for member in members), default=1)
    layout: Any = {
        "names": [member.name for member in members],
        "offsets": [member.offset for member in members],
        "formats": [member.type.dtype for member in members],
        "itemsize": end + -end % alignment,
    }
    return CType("struct", identifier(name), np.dtype(layout), alignment, tuple(members), cls)


def c_type(annotation: Any, what: str, within: tuple[Any, ...] = ()) -> CType:
    """Return the type that an annotation names."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (Pointer, ConstPointer):
        element = c_type(arguments[0], f"what {what} points to", within)
        if element.kind not in ("number", "struct"):
            raise CompileError(f"{what} must point to numbers or structs")
        return pointer(element, "const " * (origin is ConstPointer))
    if origin is tuple and within and arguments and len(set(arguments)) == 1:
        item = c_type(arguments[0], what, within)
        items = tuple(Member("", index * item.dtype.itemsize, item) for index in range(len(arguments)))
        return CType("array", "", np.dtype((item.dtype, len(items))), item.alignment, items)
    if isinstance(annotation, type) and (dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields")):
        if annotation in within:
            raise CompileError(f"{what} leads back to {annotation.__name__}", "refer to other structs by their index")
        hints = _hints(annotation)
        names = getattr(annotation, "_fields", None) or [field.name for field in dataclasses.fields(annotation)]
        title, inside = annotation.__name__, (*within, annotation)
        if names:
            return struct(
                title, [(name, c_type(hints.get(name), f"{title}.{name}", inside)) for name in names], annotation
            )
    if annotation in (bool, np.bool_) or (isinstance(annotation, type) and annotation.__name__ in _C_NAMES):
        return number(np.dtype(annotation))
    hint = (
        "annotate it with a type of fixed size such as np.int32, a Pointer[...], or a named tuple or dataclass of these"
    )
    raise CompileError(f"{what} has no C++ type: its annotation is {annotation!r}", hint)


def dtype(cls: type) -> np.dtype[Any]:
    """Return the dtype of an array of a named tuple or dataclass, laid out as C++ lays out that struct."""
    return c_type(cls, "the argument of dtype()").dtype


def _hints(owner: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner)
    except (NameError, AttributeError, TypeError) as error:
        raise CompileError(f"the annotations of {owner.__name__} cannot be evaluated: {error}") from None


class Prototype(NamedTuple):
    """The types of a function."""

    parameters: tuple[tuple[str, CType], ...]
    result: CType | None

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Prototype:
        title, hints, parameters = function.__name__, _hints(function), []
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                raise CompileError(f"the parameter {name!r} of {title}() must be an ordinary positional one")
            parameters.append((name, c_type(hints.get(name), f"the parameter {name!r} of {title}()")))
        result = hints.get("return", type(None))
        return cls(tuple(parameters), None if result is type(None) else c_type(result, f"the result of {title}()"))

    def frame(self, alignment: int = 16) -> CType:
        """Return a struct of the arguments and then the result, each at this alignment."""
        fields = [*self.parameters, *([("return", self.result)] if self.result else [])]
        return struct("", [(name, type._replace(alignment=alignment)) for name, type in fields])

    def head(self, name: str) -> str:
        """Return the C++ that comes before the function's body."""
        call = f"{name}({', '.join(type.declare(identifier(title)) for title, type in self.parameters)})"
        return self.result.declare(call) if self.result else f"void {call}"

    def definitions(self) -> list[str]:
        return [text for member in self.frame().members for text in definitions(member.type)]


def definitions(type: CType) -> Iterator[str]:
    """Yield the C++ that must come before a use of a type, with repeats."""
    for member in type.members:
        yield from definitions(member.type)
    if type.kind == "number" and type.name in _HEADERS:
        yield f"#include <{_HEADERS[type.name]}>\n"
    elif type.kind == "struct":
        fields = "".join(f"    {member.type.declare(identifier(member.name))};\n" for member in type.members)
        guard = f"BYTEWARP_STRUCT_{type.name}"
        size = f'static_assert(sizeof({type.name}) == {type.dtype.itemsize}, "{type.name} differs from Python\'s");\n'
        yield f"#ifndef {guard}\n#define {guard}\nstruct {type.name} {{\n{fields}}};\n#endif\n{size}"
