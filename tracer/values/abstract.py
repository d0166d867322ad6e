"""Abstract values: a compile-time object, a typed SSA value, or an aggregate of both.

All are immutable. A mutable Python object is a `Reference` to an entry of the heap, which is part of the state that
the tracer carries along each path, so its fields change type and merge just as local variables do.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple, Self

import numpy as np

from bytewarp.errors import CompileError, Location
from bytewarp.tracer import types
from bytewarp.tracer.mir.ir import Constant, Value
from bytewarp.tracer.torch_names import in_numpy_terms
from bytewarp.tracer.types import Type

_PYTHON_NUMBERS = frozenset({bool, int, float, complex})
_HOLDS_REFERENCES = operator.attrgetter("holds_references")


class Abstract:
    """The base of all abstract values."""

    __slots__ = ()
    holds_references = False
    is_bare = False
    """It is a number or pointer of one type, with no methods of the user's. Most values are, so this is asked first."""


class Static(Abstract):
    """A Python object known at compile time. Build one with `lift`, which takes tuples apart."""

    __slots__ = ("is_bare", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.is_bare = type(value) in _PYTHON_NUMBERS

    def __repr__(self) -> str:
        return f"Static({self.value!r})"


class Scalar(Abstract):
    """A run-time real number or raw pointer. A weak one is a Python bool, int (i64) or float (f64)."""

    __slots__ = ("ssa", "weak")
    is_bare = True

    def __init__(self, ssa: Value, weak: bool = False) -> None:
        self.ssa = ssa
        self.weak = weak

    @property
    def type(self) -> Type:
        return self.ssa.type

    def __repr__(self) -> str:
        return f"Scalar({'weak ' * self.weak}{self.type})"


class Reference(Abstract):
    """A mutable object: the key of its entry in the heap."""

    __slots__ = ("key",)
    holds_references = True

    def __init__(self, key: int) -> None:
        self.key = key


class Conflict(Abstract):
    """What paths that disagree leave in a variable. Reading it is an error."""

    __slots__ = ("sides",)

    def __init__(self, sides: Sequence[tuple[str, Location | None]]) -> None:
        self.sides = tuple(sides)


class Aggregate(Abstract):
    """Items, and a hashable tag for the rest. Those of one class, tag and length merge item by item."""

    __slots__ = ("holds_references", "items", "tag")

    def __init__(self, items: Iterable[Abstract], tag: Any = None) -> None:
        self.items = tuple(items)
        self.tag = tag
        self.holds_references = any(map(_HOLDS_REFERENCES, self.items))

    def with_items(self, items: Iterable[Abstract]) -> Self:
        return type(self)(items, self.tag)

    def with_item(self, index: int, item: Abstract) -> Self:
        return self.with_items((*self.items[:index], item, *self.items[index + 1 :]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.items}, {self.tag})"


class Tuple(Aggregate):
    """A tuple. The tag is a named tuple's class, or None."""

    __slots__ = ()


class List(Aggregate):
    """The contents of a list."""

    __slots__ = ()


class Dict(Aggregate):
    """The values of a dict. The tag holds its compile-time keys."""

    __slots__ = ()


class Complex(Aggregate):
    """A run-time complex number: two Scalars of one type, both weak or both not."""

    __slots__ = ()
    is_bare = True


class Slice(Aggregate):
    """Start, stop and step."""

    __slots__ = ()


class Range(Aggregate):
    """Start, stop and step, as weak ints. The tag is true if a loop over it is unrolled."""

    __slots__ = ()


class Text(Aggregate):
    """A string with run-time numbers in it. The tag is a `str.format` template for the items."""

    __slots__ = ()


class Member(Aggregate):
    """An enum's member, chosen at run time. The tag is the class, and the item an index into `members(tag)`."""

    __slots__ = ()


class Method(Aggregate):
    """A callable and the first argument that is bound to it."""

    __slots__ = ()


class Partial(Aggregate):
    """A callable, positional arguments, then keyword arguments. The tag holds the names of the last."""

    __slots__ = ()


class Cell(Aggregate):
    """The contents of a closure cell: one item."""

    __slots__ = ()


class Maybe(Aggregate):
    """A run-time bool, and the value if that is true. Otherwise it stands for the tag: None or an `Absent`."""

    __slots__ = ()


class NumberOrArray(Aggregate):
    """`total = 0` in a loop that adds arrays to it: a run-time bool, the array if that is true, the number."""

    __slots__ = ()


class Mixed(Aggregate):
    """A number whose type depends on the path taken, or one of several functions or classes.

    The items are a code, the promoted value, and then each case: a constant, or a run-time number. The code is the
    position of the case that holds. The tag has each case's `NumberType`, which is None for a function.

    The promoted value is the number converted to the common type of all cases, or NONE if they have none. A run-time
    case of that machine type is NONE among the items, as it has the same bits.
    """

    __slots__ = ()

    @property
    def code(self) -> Value:
        code = self.items[0]
        assert isinstance(code, Scalar)
        return code.ssa

    @property
    def promoted(self) -> Abstract:
        return self.items[1]

    @property
    def cases(self) -> list[Abstract]:
        pairs = zip(self.items[2:], self.tag, strict=True)
        return [with_weakness(self.promoted, number.weak) if case is NONE else case for case, number in pairs]


class Iterator(Aggregate):
    """The state of a built-in iterator. The tag names its kind, and only the first item ever changes."""

    __slots__ = ()


class Struct(Aggregate):
    """An instance's fields. The tag is its class and their names. Unless it is in the heap, it is immutable."""

    __slots__ = ()

    @classmethod
    def of(cls, owner: type, fields: Mapping[str, Abstract]) -> Struct:
        return cls(fields.values(), (owner, tuple(fields)))

    @property
    def cls(self) -> type:
        owner: type = self.tag[0]
        return owner

    @property
    def fields(self) -> dict[str, Abstract]:
        return dict(zip(self.tag[1], self.items, strict=True))


class Identity:
    """Makes any object hashable, by identity."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


class Body(NamedTuple):
    """A code object and the globals that it runs in. Code objects that are equal may differ in file and lines."""

    code_identity: Identity
    globals_identity: Identity

    @classmethod
    def of(cls, code: CodeType, globals: dict[str, Any]) -> Body:
        return cls(Identity(code), Identity(globals))

    @property
    def code(self) -> CodeType:
        code: CodeType = self.code_identity.value
        return code

    @property
    def globals(self) -> dict[str, Any]:
        namespace: dict[str, Any] = self.globals_identity.value
        return namespace


class Closure(Aggregate):
    """A function: its defaults (a Tuple), keyword defaults (a Dict) and cells. The tag is a `Body`.

    A cell is a Reference, a Static host cell, or a `Cell` of its own when the closure was an argument.
    """

    __slots__ = ()


class Generator(Aggregate):
    """A suspended generator: the block at which it resumes, then a Dict of registers for each block that may be.

    The tag is its `Body` and those blocks.
    """

    __slots__ = ()


class Layout(NamedTuple):
    """What is known of an array at compile time, besides constant extents and strides."""

    dtype: np.dtype[Any]
    unit: int
    """The bytes that a stride of 1 stands for."""
    alignment: int
    """Every element's address is a multiple of this."""
    small: bool = True
    """The offset of every element, in units, fits i32."""
    writable: bool = True
    record: bool = False
    """It is one element of a structured array, which NumPy also makes a view."""
    repacked: bool = False
    """It is a C-ordered copy of a host array, whose own strides differ."""
    reordered: bool = False
    """It is a new array that NumPy may hold in another order than C. See `semantics/memory_order.py`."""
    swapped: np.dtype[Any] | None = None
    """The dtype of the argument that it views, if that is byte-swapped. The kernel works on a native copy.

    It has no bytes if paths that differ in this have merged.
    """
    cut: int = 0
    """A bit for each axis, from the last, after which a slice has probably left a gap. It only guides code choices."""

    @classmethod
    def dense(cls, dtype: np.dtype[Any], writable: bool = True) -> Layout:
        """Return the layout of aligned elements whose strides count whole elements."""
        return cls(dtype, dtype.itemsize, natural_alignment(dtype), writable=writable)


class Registers(Aggregate):
    """The numbers of a small array value, in C order. Unless it is in the heap, it is immutable."""

    __slots__ = ()


class Expression(Aggregate):
    """The elements of a lazy array value: a function of their index, and a token (see `interpret/hazards.py`).

    The tag is its site, which is the location that made it. Within another expression, the token is NONE.
    """

    __slots__ = ()


class Unfinished(Aggregate):
    """In place of an expression's function: an array, and a function that changes a copy of it, as sorting does.

    No element can be computed alone. The work is done in the view that it is assigned to, or else it must be kept.
    """

    __slots__ = ()


class Proxy(Aggregate):
    """Another array's elements, seen through two functions: `get(*index)` and `set(value, *index)`."""

    __slots__ = ()


class Choice(Aggregate):
    """One of several arrays whose sources differ in kind: a code, then the arrays. The tag has each one's kind."""

    __slots__ = ()


class Cursor(Aggregate):
    """What an array value has for a pointer: the source of its elements, then the index there of the first one.

    A source is `Registers` or a reference to them, an `Expression`, a `Proxy` or a `Choice`. If it has several axes,
    each of the array's strides is 0 or a Tuple with a step along each of those.
    """

    __slots__ = ()


class Array(Aggregate):
    """A strided view: a pointer, extents, then strides. The tag is a `Layout`. Extents and strides are weak ints.

    An *array value*, whose elements have no address, has a `Cursor` in place of the pointer.
    """

    __slots__ = ()

    @classmethod
    def of(cls, pointer: Value, shape: Iterable[Abstract], strides: Iterable[Abstract], layout: Layout) -> Array:
        return cls((Scalar(pointer), *shape, *strides), layout)

    @classmethod
    def contiguous(cls, pointer: Value, shape: Sequence[int], dtype: np.dtype[Any], writable: bool = True) -> Array:
        """Return a C-ordered view of constant shape at a pointer that is aligned for `dtype`."""
        strides = [int(np.prod(shape[axis + 1 :], dtype=object)) for axis in range(len(shape))]
        return cls.of(pointer, map(Static, shape), map(Static, strides), Layout.dense(dtype, writable))

    @classmethod
    def over(cls, source: Abstract, shape: Sequence[Abstract], dtype: np.dtype[Any]) -> Array:
        """Return the array value that has the same axes as its source."""
        axes = range(len(shape))
        strides: list[Abstract] = [Tuple(Static(int(other == axis)) for other in axes) for axis in axes]
        cursor = Cursor((source, *[Static(0)] * len(shape)))
        return cls((cursor, *shape, *([Static(1)] if len(shape) == 1 else strides)), Layout.dense(dtype))

    def permuted(self, axes: Sequence[int]) -> Array:
        return self.restrided([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def in_byte_order_of(self, original: Array) -> Array:
        """Return this copy of an array such that it shows the original's dtype."""
        return Array(self.items, self.layout._replace(swapped=original.layout.swapped))

    def restrided(self, shape: Iterable[Abstract], strides: Iterable[Abstract]) -> Array:
        """Return another view from the same first element."""
        return Array((self.items[0], *shape, *strides), self.tag)

    @property
    def source(self) -> Abstract | None:
        """The source of an array value's elements, or None for a view of memory."""
        base = self.items[0]
        return base.items[0] if isinstance(base, Cursor) else None

    @property
    def starts(self) -> tuple[Abstract, ...]:
        """The index of an array value's first element in its source."""
        base = self.items[0]
        return base.items[1:] if isinstance(base, Cursor) else ()

    @property
    def layout(self) -> Layout:
        layout: Layout = self.tag
        return layout

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @property
    def pointer(self) -> Value:
        pointer = self.items[0]
        if not isinstance(pointer, Scalar):
            raise CompileError(
                "this needs an array in memory, but a computed array has no address",
                "assign it to a `bw.local` or `bw.shared` array first",
            )
        return pointer.ssa

    @property
    def ndim(self) -> int:
        return len(self.items) // 2

    @property
    def shape(self) -> tuple[Abstract, ...]:
        return self.items[1 : 1 + self.ndim]

    @property
    def strides(self) -> tuple[Abstract, ...]:
        return self.items[1 + self.ndim :]


class Entry(NamedTuple):
    """A mutable object's contents."""

    content: Abstract
    ambiguous: frozenset[Hashable] = frozenset()
    """Labels the joins after which it may be the same object as another entry, depending on the path taken.

    Such an object must not change. `Registers` may: see `values/twins.py`.
    """


Heap = dict[int, Entry]


class Absent(enum.Enum):
    """Marks the lack of a value."""

    UNBOUND = enum.auto()
    EXHAUSTED = enum.auto()


NONE, TRUE, FALSE = Static(None), Static(True), Static(False)
UNBOUND, EXHAUSTED = Static(Absent.UNBOUND), Static(Absent.EXHAUSTED)


def natural_alignment(dtype: np.dtype[Any]) -> int:
    """Return the alignment at which one instruction can move a whole element, or each field of a record."""
    if dtype.names is None:
        return dtype.alignment if issubclass(dtype.type, np.flexible) else dtype.itemsize
    widest = max((natural_alignment(dtype[name].base) for name in dtype.names), default=1)
    return min(widest, dtype.itemsize & -dtype.itemsize or 1)


def nested(value: Abstract) -> list[Abstract]:
    """Return a value and all that it holds, without following references."""
    found = [value]
    for each in found:
        if isinstance(each, Aggregate):
            found += each.items
    return found


def members(cls: type[enum.Enum]) -> list[enum.Enum]:
    """Return an enum's members, without aliases."""
    return list(dict.fromkeys(cls.__members__.values()))


def lift(value: Any) -> Abstract:
    """Return the abstract value of a Python object. Abstract values pass through, also within tuples."""
    if isinstance(value, Abstract):
        return value
    if type(value) in _PYTHON_NUMBERS:
        return Static(value)
    if isinstance(value, tuple):
        return Tuple(map(lift, value), None if type(value) is tuple else type(value))
    if isinstance(value, slice):
        return Slice(map(lift, (value.start, value.stop, value.step)))
    if isinstance(value, range):
        return Range(map(Static, (value.start, value.stop, value.step)), False)
    return Static(in_numpy_terms(value))


def from_ssa(ssa: Value, weak: bool = False) -> Abstract:
    """Return the abstract value of an SSA value: a Static if it is a constant number."""
    if isinstance(ssa, Constant) and not ssa.type.is_pointer:
        return Static(ssa.value if weak else ssa.type.dtype.type(ssa.value))
    return Scalar(ssa, weak)


def constant_key(value: Any) -> Any:
    """Return a key under which constants are equal only in type and bits, and mutable objects only to themselves."""
    kind = type(value)
    if value is None or kind in (bool, int, str, bytes):
        return kind, value
    if kind in (float, complex):
        return kind, np.asarray(value).tobytes()
    if isinstance(value, np.generic) and not isinstance(value, np.void):
        return kind, value.tobytes()
    if isinstance(value, np.dtype):
        return np.dtype, value, value.isalignedstruct
    if isinstance(value, tuple):
        return kind, *map(constant_key, value)
    if kind is frozenset:
        return kind, *map(constant_key, value)
    if kind in (slice, range):
        return kind, *map(constant_key, (value.start, value.stop, value.step))
    return Identity(value)


class NumberType(NamedTuple):
    """The type of a number as Python and NumPy see it."""

    type: Type
    """For a complex number, the type of each part."""
    weak: bool = False
    complex: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"c{2 * self.type.size}") if self.complex else self.type.dtype

    @classmethod
    def of_dtype(cls, dtype: np.dtype[Any]) -> NumberType | None:
        part = types.complex_part(dtype)
        real = part or types.from_dtype(dtype)
        return None if real is None else cls(real, False, part is not None)

    def __str__(self) -> str:
        if not self.weak:
            return self.dtype.name
        return "complex" if self.complex else {"bool": "bool", "float": "float"}.get(self.type.kind, "int")


WEAK_BOOL, WEAK_INT, WEAK_FLOAT = (NumberType(type, True) for type in (types.BOOL, types.I64, types.F64))
WEAK_UINT = NumberType(types.U64, True)
"""A Python int that a 64-bit mask has left, and that may be too large for an i64."""
WEAK_COMPLEX = NumberType(types.F64, True, True)
WEAK_TYPES = {bool: WEAK_BOOL, int: WEAK_INT, float: WEAK_FLOAT, complex: WEAK_COMPLEX}


@functools.cache
def _run_time_type(type: Type, weak: bool, is_complex: bool) -> NumberType | None:
    return None if type.is_pointer else NumberType(type, weak, is_complex)


def number_type(value: Abstract) -> NumberType | None:
    """Return the type of a number, and None for any other value."""
    if isinstance(value, Scalar):
        return _run_time_type(value.ssa.type, value.weak, False)
    if isinstance(value, Static):
        if value.is_bare:
            return WEAK_TYPES[type(value.value)]
        if isinstance(value.value, np.generic):
            return NumberType.of_dtype(value.value.dtype)
        return next((weak for cls, weak in WEAK_TYPES.items() if isinstance(value.value, cls)), None)
    if isinstance(value, Complex):
        part = value.items[0]
        assert isinstance(part, Scalar)
        return _run_time_type(part.ssa.type, part.weak, True)
    return None


def with_weakness(number: Abstract, weak: bool) -> Abstract:
    """Return the Python number, or the NumPy number, with the same bits."""
    if isinstance(number, Scalar):
        return Scalar(number.ssa, weak)
    if isinstance(number, Complex):
        return Complex(with_weakness(part, weak) for part in number.items)
    assert isinstance(number, Static)
    typed = np.asarray(number.value)[()]
    return Static(typed.item() if weak else typed)


def parts(number: Abstract) -> tuple[Abstract, ...]:
    """Return the real and imaginary parts of a number."""
    if isinstance(number, Complex):
        return number.items
    if isinstance(number, Static) and isinstance(number.value, (complex, np.complexfloating)):
        return Static(number.value.real), Static(number.value.imag)
    return number, Static(0)
