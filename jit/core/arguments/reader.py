"""Takes a call's arguments apart into argument types and the numbers and arrays that they hold."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bytewarp.core.arguments.annotations import constant_fields, constant_parameters
from bytewarp.core.arguments.constants import cell_contents, constant_type
from bytewarp.core.arguments.parameters import Parameters
from bytewarp.errors import LaunchError
from bytewarp.runtime import is_array
from bytewarp.tracer import signature, types
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.semantics import times
from bytewarp.tracer.signature import ArgumentType, ScalarType
from bytewarp.tracer.subclasses import is_erased, overridden_member
from bytewarp.tracer.torch_names import is_torch_dtype
from bytewarp.tracer.values import abstract

if TYPE_CHECKING:
    from bytewarp.tracer.context import Context

HOST_ONLY_PREFIX = "_bw_"
"""Instance attributes whose names start with this are not passed."""
_MAX_DEPTH = 32
_MAX_INSTANCES = _MAX_UNROLLED_ITEMS = 256
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_CONSTANTS = (type(None), type(...), str, bytes, type, np.dtype, np.finfo, np.iinfo, ModuleType, frozenset, Primitive)
_TOO_LONG = constant_type(object())
_HINTS = {
    dict: "pass a dataclass or a named tuple",
    set: "pass a frozenset",
    range: "pass its start, stop and step",
    slice: "slice the array before the launch",
}


@dataclasses.dataclass(frozen=True)
class SomeArray(ArgumentType):
    """Stands for an array until it is on a device, where its facts can be read."""

    record: bool = False
    swapped: np.dtype[Any] | None = None

    def build(self, context: Context, values: Iterator[Value]) -> abstract.Abstract:
        raise AssertionError("arrays get their types before tracing")


class Leaf(NamedTuple):
    """A part of an argument that is passed at run time: a number, an enum's member, an array or a blob."""

    type: ArgumentType
    name: str
    value: Any


class Arguments:
    """The arguments of one call. `types` has `SomeArray` where each array is; `leaves` are in the order of the ABI.

    What cannot be passed is an error in an argument itself. Inside an instance or a closure it is a constant, since
    the kernel may well not use it.

    The leaves of a list whose items are alike are its length and then those of its first item, which head `columns`.
    """

    def __init__(self, parameters: Parameters, values: Sequence[Any], examples: bool = False) -> None:
        self._examples = examples
        self.disjoint = parameters.disjoint
        self._unrolls_lists = parameters.unrolls_lists or bool(parameters.disjoint)
        self._open: list[int] = []
        self._open_lists: list[int] = []
        # One flag for all the ints, so that their values select one of just two variants.
        for self.small in (True, False):
            self.leaves: list[Leaf] = []
            self.arrays: dict[str, Any] = {}
            self.columns: dict[str, tuple[Leaf, ...]] = {}
            """For each leaf of a list's first item, by its name: that leaf of every item."""
            self.counts: list[str] = []
            """The names of the ints that go as 32 bits if all lie in [0, 2^31). Those that an object holds never do."""
            self._instances, self._all_small = 0, True
            pairs = zip(parameters.names, values, strict=True)
            self.types = tuple(self._parameter(parameters, name, value) for name, value in pairs)
            if self._all_small:
                break

    def column_names(self, name: str) -> list[str]:
        """Return the names of all that a leaf stands for: its column, or else itself."""
        return [leaf.name for leaf in self.columns[name]] if name in self.columns else [name]

    def replacing(self, arrays: dict[str, Any]) -> Arguments:
        """Return the same arguments with other arrays, given by name. There must be no columns and no blobs."""
        other = copy.copy(self)
        other.arrays = arrays
        other.leaves = [leaf._replace(value=arrays.get(leaf.name, leaf.value)) for leaf in self.leaves]
        return other

    def _parameter(self, parameters: Parameters, name: str, value: Any) -> ArgumentType:
        constants = parameters.constants
        if name == parameters.keywords:
            items = self._each(value.items(), constants, "{}")
            return signature.StructType(dict, tuple(zip(value, items, strict=True)))
        if name == parameters.variadic and name not in constants:
            names = (*parameters.forwarded, *(f"{name}[{at}]" for at in range(len(parameters.forwarded), len(value))))
            return signature.TupleType(self._each(zip(names, value, strict=False), constants, "{}"))
        if name not in constants:
            return self._read(value, name)
        if is_array(value) and not isinstance(value, np.ndarray):
            raise LaunchError(
                f"argument {name!r} is Const, so it can be a NumPy array but not a {type(value).__name__}"
            )
        return constant_type(value)

    def _each(
        self, items: Iterable[tuple[Any, Any]], constants: Collection[str], name: str
    ) -> tuple[ArgumentType, ...]:
        return tuple(
            constant_type(value) if key in constants else self._read(value, name.replace("{}", str(key)))
            for key, value in items
        )

    def _read(self, value: Any, name: str) -> ArgumentType:
        if self._examples and isinstance(value, ArgumentType):
            return (
                self._array(value, name) if isinstance(value, signature.ArrayType) else self._leaf(value, name, value)
            )
        kind = type(value)
        if kind not in _methods:
            _methods[kind] = _method_for(value)
        return _methods[kind](self, value, name)

    def _leaf(self, kind: ArgumentType, name: str, value: Any) -> ArgumentType:
        self.leaves.append(Leaf(kind, name, value))
        return kind

    def _constant(self, value: Any, name: str) -> ArgumentType:
        return constant_type(value)

    def _refuse(self, value: Any, name: str, problem: str = "") -> ArgumentType:
        if self._open:
            return constant_type(value)
        if not problem:
            hint = _HINTS.get(type(value), "pass numbers, arrays, or tuples, lists and instances that hold them")
            problem = f"is a {type(value).__name__}, which a kernel cannot be given at run time; {hint}"
            problem += ", or annotate the parameter with bytewarp.Const"
        raise LaunchError(f"argument {name!r} {problem}")

    def _overriding_subclass(self, value: Any, name: str) -> ArgumentType:
        problem = f"is a {type(value).__name__}, whose own {overridden_member(type(value))} a kernel would not call"
        return self._refuse(value, name, f"{problem}; pass its plain value, as float(...) or np.asarray(...) gives it")

    def _jax_tracer(self, value: Any, name: str) -> ArgumentType:
        way_out = "write `result = bytewarp.jax.call(kernel.over(n), ...)`"
        raise LaunchError(f"argument {name!r} is being traced by JAX, and so has no memory for a launch; {way_out}")

    def _python_number(self, value: Any, name: str) -> ArgumentType:
        if isinstance(value, int) and not types.I64.minimum <= value <= types.I64.maximum:
            shown = value if value.bit_length() < 256 else f"an int of {value.bit_length()} bits"
            problem = f"is {shown}, which does not fit a signed 64-bit int; pass an np.uint64 or a float"
            return self._refuse(value, name, problem)
        number = next(weak for cls, weak in abstract.WEAK_TYPES.items() if isinstance(value, cls))
        is_subclass = type(value) not in abstract.WEAK_TYPES
        if number != abstract.WEAK_INT or self._open:
            return self._leaf(ScalarType(number, has_attributes=is_subclass), name, value)
        self.counts.append(name)
        self._all_small &= is_small(value)
        return self._leaf(ScalarType(number, self.small, is_subclass), name, value)

    def _numpy_number(self, value: Any, name: str) -> ArgumentType:
        number = abstract.NumberType.of_dtype(value.dtype)
        if number is None:
            return self._refuse(value, name)
        return self._leaf(ScalarType(number, has_attributes=is_erased(type(value))), name, value)

    def _time(self, value: Any, name: str) -> ArgumentType:
        ticks = self._numpy_number(value.view(np.int64), name)
        fields = ("_ticks", ticks), ("dtype", constant_type(value.dtype))
        return signature.StructType(times.class_for(value.dtype), fields)

    def _member(self, value: Any, name: str) -> ArgumentType:
        if type(value).__members__.get(value._name_) is not value:  # Several flags at once.
            return constant_type(value)
        return self._leaf(signature.EnumType(type(value)), name, value)

    def _array(self, value: Any, name: str) -> ArgumentType:
        if isinstance(value, np.ndarray) and not _is_supported(value.dtype):
            return self._refuse(value, name, f"has dtype {value.dtype}, which kernels cannot use")
        self.arrays[name] = value
        return self._leaf(SomeArray(swapped=_swapped_dtype(value)), name, value)

    def _record(self, value: Any, name: str) -> ArgumentType:
        if not _is_supported(value.dtype):
            return self._refuse(value, name, f"has dtype {value.dtype}, which kernels cannot use")
        element = getattr(value, "element", None)  # A record of a device array is a view of the device's memory.
        self.arrays[name] = np.asarray(value) if element is None else element
        return self._leaf(SomeArray(True, _swapped_dtype(value)), name, value)

    def _blob(self, value: Any, name: str) -> ArgumentType:
        self.arrays[name] = value.array
        return self._leaf(signature.BlobType(value.blob_size, value.blob_alignment), name, value)

    def _tuple(self, value: Any, name: str) -> ArgumentType:
        cls = type(value)
        if hasattr(cls, "_fields"):
            items = self._each(zip(cls._fields, value, strict=True), constant_fields(cls), name + ".{}")
        else:
            items = self._each(enumerate(value), (), name + "[{}]")
        return signature.TupleType(items, None if cls is tuple else cls)

    def _list(self, value: list[Any], name: str) -> ArgumentType:
        if type(value) is not list:
            return self._refuse(value, name)
        if self._open and self._open[-1] not in self._open_lists and not _holds_arrays(value):
            return constant_type(value)
        self._open_lists.append(id(value))
        kind = self._within(value, lambda: self._items(value, name))
        self._open_lists.pop()
        if kind == _TOO_LONG:
            problem = (
                f"is a list of {len(value)} items; it may have only {_MAX_UNROLLED_ITEMS} where they differ in type or "
                "dtype, or where the kernel needs its length at compile time"
            )
            return self._refuse(value, name, problem)
        return kind

    def _items(self, items: list[Any], name: str) -> ArgumentType:
        """Read a list as columns if its items are alike, and otherwise as a tuple is read."""
        start, columns_before, arrays_before = len(self.leaves), len(self.columns), len(self.arrays)
        instances, kinds = self._instances, []
        for position, item in enumerate(items):
            self._instances = instances if len(self._open) == 1 else self._instances
            kinds.append(self._read(item, f"{name}[{position}]"))
        leaves = self.leaves[start:]
        unrolled = self._unrolls_lists or len(self.columns) > columns_before or not leaves
        if not unrolled and kinds.count(kinds[0]) == len(kinds):
            width = len(leaves) // len(kinds)
            columns = {leaves[at].name: tuple(leaves[at::width]) for at in range(width)}
            if all(map(_is_uniform, columns.values())):
                self.columns |= columns
                self.leaves[start:] = Leaf(signature.LENGTH, f"len({name})", len(kinds)), *leaves[:width]
                return signature.ListType(kinds[0])
        if len(kinds) <= _MAX_UNROLLED_ITEMS:
            return signature.TupleType(tuple(kinds), list)
        del self.leaves[start:]
        self.columns = dict(itertools.islice(self.columns.items(), columns_before))
        self.arrays = dict(itertools.islice(self.arrays.items(), arrays_before))
        return _TOO_LONG

    def _within(self, value: Any, read: Callable[[], ArgumentType]) -> ArgumentType:
        """Read the inside of an object, unless it holds itself or is part of a whole web of objects."""
        self._instances += bool(self._open)
        if (
            id(value) in self._open
            or len(self._open) >= _MAX_DEPTH
            or (self._open and self._instances > _MAX_INSTANCES)
        ):
            return constant_type(value)
        self._open.append(id(value))
        kind = read()
        self._open.pop()
        return kind

    def _instance(self, value: Any, name: str) -> ArgumentType:
        if is_array(value):
            return self._array(value, name)

        def read() -> ArgumentType:
            fields = fields_of(value)
            items = self._each(fields.items(), constant_fields(type(value)), name + ".{}")
            return signature.StructType(type(value), tuple(zip(fields, items, strict=True)))

        return self._within(value, read)

    def _function(self, value: FunctionType, name: str) -> ArgumentType:
        code = value.__code__
        if is_constant_function(value):
            return constant_type(value)

        def read() -> ArgumentType:
            defaults, keywords = value.__defaults__ or (), value.__kwdefaults__ or {}
            constants = constant_parameters(value) if defaults or keywords else frozenset()
            names = code.co_varnames[: code.co_argcount][code.co_argcount - len(defaults) :]
            cells = zip(code.co_freevars, map(cell_contents, value.__closure__ or ()), strict=True)
            return signature.ClosureType(
                abstract.Body.of(code, value.__globals__),
                self._each(zip(names, defaults, strict=True), constants, name + ".{}"),
                tuple(zip(keywords, self._each(keywords.items(), constants, name + ".{}"), strict=True)),
                tuple(
                    constant_type(content)
                    if content is abstract.Absent.UNBOUND
                    else self._read(content, f"{name}.{key}")
                    for key, content in cells
                ),
                has_attributes=bool(value.__dict__),
            )

        return self._within(value, read)

    def _bound_method(self, value: MethodType, name: str) -> ArgumentType:
        function = self._read(value.__func__, f"{name}.__func__")
        return signature.MethodType(function, self._read(value.__self__, f"{name}.__self__"))

    def _partial(self, value: functools.partial[Any], name: str) -> ArgumentType:
        def read() -> ArgumentType:
            target = value.func
            constants: Collection[Any] = ()
            if isinstance(target, FunctionType) and (names := constant_parameters(target)):
                positional = target.__code__.co_varnames[: target.__code__.co_argcount]
                constants = {*names, *(at for at, parameter in enumerate(positional) if parameter in names)}
            return signature.PartialType(
                self._read(target, f"{name}.func"),
                self._each(enumerate(value.args), constants, name + ".args[{}]"),
                tuple(zip(value.keywords, self._each(value.keywords.items(), constants, name + ".{}"), strict=True)),
            )

        return self._within(value, read)


_Method = Callable[[Arguments, Any, str], ArgumentType]
_methods: weakref.WeakKeyDictionary[type, _Method] = weakref.WeakKeyDictionary()
# In order: a NumPy string is a str, an IntEnum is an int, and np.float64 is a float.
_METHODS_BY_BASE: tuple[tuple[Any, _Method], ...] = (
    (enum.Enum, Arguments._member),
    (_CONSTANTS, Arguments._constant),
    (np.void, Arguments._record),
    ((np.datetime64, np.timedelta64), Arguments._time),
    (np.generic, Arguments._numpy_number),
    ((int, float, complex), Arguments._python_number),
    (tuple, Arguments._tuple),
    (list, Arguments._list),
    (FunctionType, Arguments._function),
    (MethodType, Arguments._bound_method),
    (functools.partial, Arguments._partial),
    (np.ndarray, Arguments._array),
)


def _method_for(value: Any) -> _Method:
    kind = type(value)
    if hasattr(kind, "__kernel_blob__"):
        return Arguments._blob
    if getattr(kind, "__kernel_constant__", False) or is_torch_dtype(value):
        return Arguments._constant
    if issubclass(kind, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        return Arguments._jax_tracer
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())  # Its adapter refuses it, in better words.
    if not issubclass(kind, (enum.Enum, _CONSTANTS, masked)) and overridden_member(kind):
        return Arguments._overriding_subclass
    if issubclass(kind, functools.partial) and kind.__call__ is not functools.partial.__call__:
        return Arguments._constant
    for base, method in _METHODS_BY_BASE:
        if issubclass(kind, base):
            return method
    if all(is_written_in_python(base) or base is SimpleNamespace for base in kind.__mro__[:-1] or [object]):
        return Arguments._instance
    return Arguments._array if is_array(value) else Arguments._constant if callable(value) else Arguments._refuse


def _holds_arrays(value: Any, depth: int = 3) -> bool:
    """Return whether a list within an object is data for the launch. Any other is a constant, as a global list is."""
    if is_array(value) or not depth:
        return is_array(value)
    is_instance = is_written_in_python(type(value)) or type(value) is SimpleNamespace
    parts = value if isinstance(value, (list, tuple)) else fields_of(value).values() if is_instance else ()
    return any(_holds_arrays(part, depth - 1) for part in itertools.islice(parts, 16))


def _is_uniform(column: Sequence[Leaf]) -> bool:
    """Return whether some leaves of one type can share a table. Arrays must agree in their dtype."""
    kind, _, first = column[0]
    if isinstance(kind, signature.BlobType) or isinstance(first, ArgumentType):
        return False
    if not isinstance(kind, SomeArray):
        return True
    dtype = getattr(first, "dtype", None)
    others = (getattr(leaf.value, "dtype", None) for leaf in column)
    return dtype is not None and all(type(other) is type(dtype) and other == dtype for other in others)


def is_written_in_python(cls: type) -> bool:
    return cls.__module__ == "typing" or cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


@functools.lru_cache(maxsize=256)
def _is_supported(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize > 0 and types.is_supported(dtype if dtype.isnative else dtype.newbyteorder("="))


def _swapped_dtype(array: Any) -> np.dtype[Any] | None:
    return array.dtype if isinstance(array, (np.ndarray, np.void)) and not array.dtype.isnative else None


def is_small(count: int) -> bool:
    """Return whether an int argument can be passed as 32 bits."""
    return 0 <= count <= types.I32.maximum


def is_constant_function(function: FunctionType) -> bool:
    """Return whether a function is known by identity. One that may be made afresh for each launch goes by its code."""
    is_local = "<" in function.__code__.co_qualname
    return not function.__closure__ and (not is_local or bool(function.__dict__.keys() - {"__wrapped__"}))


def slot_names(cls: type) -> list[str]:
    """Return the names in the `__slots__` of a class and of its bases."""
    member = type(FunctionType.__globals__)
    bases = filter(is_written_in_python, reversed(cls.__mro__))
    return [name for base in bases for name, item in vars(base).items() if type(item) is member]


def fields_of(instance: Any) -> dict[str, Any]:
    """Return the attributes of an instance that a kernel sees."""
    fields = {name: getattr(instance, name) for name in slot_names(type(instance)) if hasattr(instance, name)}
    fields.update(getattr(instance, "__dict__", ()))
    return {name: value for name, value in fields.items() if not name.startswith(HOST_ONLY_PREFIX)}


def with_arrays(kinds: Any, arrays: Iterator[signature.ArrayType]) -> Any:
    """Return argument types, or a tuple of them, with the next of `arrays` in place of each `SomeArray`."""
    if isinstance(kinds, SomeArray):
        return dataclasses.replace(next(arrays), swapped=kinds.swapped)
    if type(kinds) is tuple:
        return tuple(with_arrays(item, arrays) for item in kinds)
    if isinstance(kinds, ArgumentType) and kinds.children():
        parts: Mapping[str, Any] = vars(kinds)
        return type(kinds)(**{name: with_arrays(part, arrays) for name, part in parts.items()})
    return kinds
