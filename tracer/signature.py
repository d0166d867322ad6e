"""Argument types: what a kernel is specialised on, and the flat parameters through which each argument arrives."""

from __future__ import annotations

import abc
import enum
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np

from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Parameter, Value
from bytewarp.tracer.semantics.list_arguments import CELL_BYTES, AnyRankArray, ListArgument, Tables
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, Body, NumberType, Scalar, Static
from bytewarp.tracer.values.describe import class_of


class ArgumentType(abc.ABC):
    """The hashable description of one argument."""

    def children(self) -> tuple[tuple[str, ArgumentType], ...]:
        """Return the types within it, each with the suffix that names it."""
        return ()

    def parameters(self, name: str) -> list[Parameter]:
        """Return its slots of the ABI, in order."""
        return [slot for suffix, child in self.children() for slot in child.parameters(name + suffix)]

    def leaves(self) -> list[ArgumentType]:
        """Return the types of its parts that are passed at run time, in the order of the ABI."""
        own: list[ArgumentType] = [self] if isinstance(self, (ScalarType, ArrayType, BlobType, EnumType)) else []
        return own + [leaf for _, child in self.children() for leaf in child.leaves()]

    def objects(self) -> list[Any]:
        """Return the host objects within it, in a fixed order. The tracer's reads start from these."""
        return [found for _, child in self.children() for found in child.objects()]

    @abc.abstractmethod
    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        """Return what the kernel sees, taking the SSA value of each parameter from `values`."""

    def _build_children(self, context: Context, values: Iterator[Value]) -> list[Abstract]:
        return [child.build(context, values) for _, child in self.children()]


@dataclass(frozen=True)
class ScalarType(ArgumentType):
    """A number: one parameter, or two for a complex one. A bool takes one byte."""

    number: NumberType
    small: bool = False
    """It is a Python int from 0 to 2^31 - 1, and is passed as an i32."""
    has_attributes: bool = False
    """It is an instance of a user's subclass, whose own attributes stay on the host."""

    def parameters(self, name: str) -> list[Parameter]:
        if self.small:
            return [Parameter(name, types.I32, nonnegative=True)]
        suffixes = (".real", ".imag") if self.number.complex else ("",)
        return [Parameter(name + suffix, self.number.type) for suffix in suffixes]

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        if self.small:
            parts = [Scalar(context.cast(next(values), types.I64), True)]
        else:
            parts = [Scalar(next(values), self.number.weak) for _ in range(1 + self.number.complex)]
        number = abstract.Complex(parts) if self.number.complex else parts[0]
        if self.has_attributes:
            context.stripped_classes.add(class_of(number, context.heap))
        return number


@dataclass(frozen=True)
class ArrayType(ArgumentType):
    """An array: its pointer, each extent, then the stride of each axis but `unit_axis`."""

    dtype: np.dtype[Any]
    ndim: int
    unit_axis: int | None = None
    """The axis whose stride is one element."""
    aligned: bool = False
    """The pointer, and in bytes each stride that is passed, is a multiple of 16."""
    small: bool = True
    """Extents, strides and every element's offset fit i32, and are passed so. Otherwise they are i64."""
    packed: bool = False
    """Elements may lie at any address, and strides count bytes. Otherwise strides count elements, and the pointer
    is a multiple of `natural_alignment(dtype)`."""
    swapped: np.dtype[Any] | None = None
    """The argument's own dtype if it is byte-swapped, and so reaches the kernel as a copy."""

    def parameters(self, name: str) -> list[Parameter]:
        index = types.I32 if self.small else types.I64
        element = getattr(types.from_dtype(self.dtype), "name", "")
        return [
            Parameter(name, types.GLOBAL, 16 if self.aligned else self._layout().alignment, element=element),
            *(Parameter(f"{name}.shape[{axis}]", index, nonnegative=True) for axis in range(self.ndim)),
            *(Parameter(f"{name}.strides[{axis}]", index) for axis in range(self.ndim) if axis != self.unit_axis),
        ]

    def objects(self) -> list[Any]:
        return [self.dtype] if self.dtype.names else []

    def _layout(self) -> abstract.Layout:
        if self.packed:
            return abstract.Layout(self.dtype, 1, 1, self.small)
        return abstract.Layout(self.dtype, self.dtype.itemsize, abstract.natural_alignment(self.dtype), self.small)

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        layout = self._layout()._replace(swapped=self.swapped)
        multiple = 16 // int(np.gcd(16, layout.unit)) if self.aligned else 1

        def stride() -> Abstract:
            value = next(values)
            if multiple > 1:  # Changes nothing, but shows the optimiser that rows are aligned.
                value = context.compute(ops.AND, value, Constant(value.type, -multiple))
            return Scalar(context.cast(value, types.I64), True)

        pointer = next(values)
        shape = [Scalar(context.cast(next(values), types.I64), True) for _ in range(self.ndim)]
        one = Static(self.dtype.itemsize // layout.unit)
        strides = [one if axis == self.unit_axis else stride() for axis in range(self.ndim)]
        return abstract.Array.of(pointer, shape, strides, layout)


@dataclass(frozen=True)
class AnyRankType(ArrayType):
    """The C-contiguous arrays of a list, which differ in their number of axes. Each is passed as if it had one."""

    def objects(self) -> list[Any]:
        return [AnyRankArray, *super().objects()]

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        return abstract.Struct.of(AnyRankArray, {"_elements": super().build(context, values)})


@dataclass(frozen=True)
class BlobType(ArgumentType):
    """Bytes passed by value, such as a tensor map. The kernel sees a generic pointer to them."""

    size: int
    alignment: int

    def parameters(self, name: str) -> list[Parameter]:
        return [Parameter(name, types.GENERIC, self.alignment, blob_size=self.size)]

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        return Scalar(next(values))


@dataclass(frozen=True)
class EnumType(ArgumentType):
    """A member of an enum, passed as its i32 index in `members(cls)`."""

    cls: type[enum.Enum]

    def parameters(self, name: str) -> list[Parameter]:
        return [Parameter(name, types.I32, nonnegative=True)]

    def objects(self) -> list[Any]:
        return [self.cls]

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        return abstract.Member([Scalar(context.cast(next(values), types.I64), True)], self.cls)


@dataclass(frozen=True)
class ConstantType(ArgumentType):
    """A compile-time value."""

    value: Any = field(compare=False)
    key: Hashable = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", abstract.constant_key(self.value))

    def objects(self) -> list[Any]:
        return [self.value]

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        return abstract.lift(self.value)


@dataclass(frozen=True)
class TupleType(ArgumentType):
    """A tuple, or with `cls` a named tuple or a list that is passed item by item."""

    items: tuple[ArgumentType, ...]
    cls: type | None = None

    def children(self) -> tuple[tuple[str, ArgumentType], ...]:
        return tuple((f"[{index}]", item) for index, item in enumerate(self.items))

    def objects(self) -> list[Any]:
        return [self.cls, *super().objects()]

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        items = self._build_children(context, values)
        return abstract.List(items) if self.cls is list else abstract.Tuple(items, self.cls)


LENGTH = ScalarType(abstract.WEAK_INT, small=True)


@dataclass(frozen=True)
class ColumnType(ArgumentType):
    """One run-time part of all the items of a list: a pointer to a table, each row of which has its parameters."""

    leaf: ArgumentType

    def parameters(self, name: str) -> list[Parameter]:
        return [Parameter(name, types.GLOBAL, CELL_BYTES)]

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        return Scalar(next(values))


@dataclass(frozen=True)
class ListType(ArgumentType):
    """A list of any length, whose items have one type: the length, and then a column for each leaf of that type."""

    item: ArgumentType

    def children(self) -> tuple[tuple[str, ArgumentType], ...]:
        return (("[:]", self.item),)

    def leaves(self) -> list[ArgumentType]:
        return [LENGTH, *map(ColumnType, self.item.leaves())]

    def parameters(self, name: str) -> list[Parameter]:
        length, *columns = self.leaves()
        tables = (slot for at, column in enumerate(columns) for slot in column.parameters(f"{name}.table[{at}]"))
        return [*length.parameters(f"len({name})"), *tables]

    def objects(self) -> list[Any]:
        return [ListArgument, *super().objects()]

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        length, *columns = (leaf.build(context, values) for leaf in self.leaves())
        return abstract.Struct.of(ListArgument, {"_length": length, "_tables": Tables(columns, self.item)})


@dataclass(frozen=True)
class StructType(ArgumentType):
    """An instance of any other class, by its fields. The kernel cannot assign to them."""

    cls: type
    fields: tuple[tuple[str, ArgumentType], ...]

    def children(self) -> tuple[tuple[str, ArgumentType], ...]:
        return tuple((f".{name}", item) for name, item in self.fields)

    def objects(self) -> list[Any]:
        return [self.cls, *super().objects()]

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        names = tuple(name for name, _ in self.fields)
        return abstract.Struct(self._build_children(context, values), (self.cls, names))


@dataclass(frozen=True)
class ClosureType(ArgumentType):
    """A function whose defaults and cells are passed as arguments are."""

    body: Body
    defaults: tuple[ArgumentType, ...] = ()
    keyword_defaults: tuple[tuple[str, ArgumentType], ...] = ()
    cells: tuple[ArgumentType, ...] = ()
    has_attributes: bool = False
    """Its `__dict__`, which stays on the host, is not empty."""

    def children(self) -> tuple[tuple[str, ArgumentType], ...]:
        return (
            *((f".__defaults__[{index}]", item) for index, item in enumerate(self.defaults)),
            *((f".{name}", item) for name, item in self.keyword_defaults),
            *((f".{name}", item) for name, item in zip(self.body.code.co_freevars, self.cells, strict=True)),
        )

    def objects(self) -> list[Any]:
        return [self.body.code, self.body.globals, *super().objects()]

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        if self.has_attributes:
            context.stripped_classes.add(FunctionType)
        built = iter(self._build_children(context, values))
        defaults = abstract.Tuple([next(built) for _ in self.defaults])
        names = tuple(name for name, _ in self.keyword_defaults)
        keyword_defaults = abstract.Dict([next(built) for _ in names], names)
        return abstract.Closure((defaults, keyword_defaults, *(abstract.Cell([cell]) for cell in built)), self.body)


@dataclass(frozen=True)
class MethodType(ArgumentType):
    """A bound method."""

    function: ArgumentType
    owner: ArgumentType

    def children(self) -> tuple[tuple[str, ArgumentType], ...]:
        return (".__func__", self.function), (".__self__", self.owner)

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        return abstract.Method(self._build_children(context, values))


@dataclass(frozen=True)
class PartialType(ArgumentType):
    """A `functools.partial`."""

    function: ArgumentType
    arguments: tuple[ArgumentType, ...] = ()
    keywords: tuple[tuple[str, ArgumentType], ...] = ()

    def children(self) -> tuple[tuple[str, ArgumentType], ...]:
        positional = ((f".args[{index}]", item) for index, item in enumerate(self.arguments))
        return (".func", self.function), *positional, *((f".{name}", item) for name, item in self.keywords)

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        return abstract.Partial(self._build_children(context, values), tuple(name for name, _ in self.keywords))
