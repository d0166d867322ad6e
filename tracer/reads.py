"""The record of everything that a trace read from the host: it guards launches, and replays to key the disk cache."""

from __future__ import annotations

import abc
import builtins
import contextlib
import enum
import functools
import hashlib
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import sets
from bytewarp.tracer.fingerprints import ATOMS, exported_name, fingerprint, is_opaque, is_shipped
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.subclasses import HEAP_TYPE, is_mutable_class
from bytewarp.tracer.values.abstract import constant_key


class _Missing(enum.Enum):
    MISSING = enum.auto()


MISSING: Any = _Missing.MISSING
_LEAVES = ATOMS | {_Missing, CodeType}
_SETTLED = frozenset("collections dataclasses enum functools ml_dtypes numbers numpy typing".split())
"""Packages whose classes no program rearranges, so that guards on them would only cost time."""


def _attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name, MISSING)
    except ValueError:  # An empty cell.
        return MISSING


def _contents(holder: Any, _: None) -> tuple[Any, ...]:
    return tuple(holder.items() if isinstance(holder, dict) else holder)


def _has_elements(array: Any, dtype: np.dtype[Any], shape: tuple[int, ...], data: bytes) -> bool:
    """Compare a read-only array too: it can change through an older view, or while its flag is lifted."""
    if array.dtype != dtype or array.shape != shape:
        return False
    # `startswith` compares in place, where `==` would need a copy.
    is_buffer = array.ndim and array.flags.c_contiguous
    return data.startswith(array if is_buffer else array.tobytes())


def _result(function: Callable[[], Any], _: None) -> Any:
    try:
        result = function()
    except Exception:  # The next trace reports it.
        return MISSING
    return tuple(result) if isinstance(result, list) else result


def _key_relations(keys: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """Return each key's hash, and the position of the first key that equals it."""
    first: dict[Any, int] = {}
    return tuple((hash(key), first.setdefault(key, position)) for position, key in enumerate(keys))


_READERS: dict[str, Callable[[Any, Any], Any]] = {
    "entry": lambda holder, key: holder.get(key, MISSING),
    "member": lambda holder, key: vars(holder).get(key, MISSING),
    "attribute": _attribute,
    "fixed": _attribute,
    "contents": _contents,
    "array": lambda holder, _: (holder.dtype, holder.shape, holder.tobytes()),
    "layout": lambda holder, _: (holder.dtype, holder.shape, holder.strides),
    "call": _result,
    "class": lambda holder, _: type(holder),
    "subclass": issubclass,
    "capture": lambda holder, _: None,
}


class DeviceLayout(NamedTuple):
    """What is compiled in of a captured device array. Strides are in bytes, and `alignment` divides its address."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int


def set_device_array_reader(reader: Callable[[Any], DeviceLayout | None]) -> None:
    """Say how to read a device array's layout, which only the runtime knows. It gives None for any other object."""
    _READERS["capture"] = lambda holder, _: (layout := reader(holder)) and tuple(layout)


@dataclass(slots=True)
class Guard:
    """One read, and the value that it gave."""

    kind: str
    holder: Any
    key: Any
    value: Any

    def holds(self) -> bool:
        if self.kind == "array":
            return _has_elements(self.holder, *self.value)
        now = _READERS[self.kind](self.holder, self.key)
        if self.kind in ("layout", "capture"):
            return bool(now == self.value)
        return now is self.value or constant_key(now) == constant_key(self.value)


def _call_guard(function: Callable[[], Any]) -> Guard:
    return Guard("call", function, None, _result(function, None))


def _is_own(holder: Any) -> bool:
    """Say whether this module, namespace or class is part of the compiler, which the cache key covers as a whole."""
    if isinstance(holder, type):
        name = holder.__module__
    elif isinstance(holder, ModuleType):
        name = holder.__name__
    elif isinstance(holder, dict) and "__spec__" in holder:
        name = holder.get("__name__", "")
    else:
        return False
    compiler = "bytewarp.tracer", "bytewarp.lowering", "bytewarp.cuda", "bytewarp.tiles"
    return name == "bytewarp" or str(name).startswith(compiler)


def _class_guard(value: Any) -> Guard | None:
    """Return what notices an assignment to an instance's `__class__` or a class's `__bases__`, if Python allows one."""
    cls = value if isinstance(value, type) else type(value)
    if not is_mutable_class(cls) or is_shipped(cls):
        return None
    if issubclass(cls, (enum.Enum, type)) or str(cls.__module__).partition(".")[0] in _SETTLED:
        return None
    if cls is not value:
        return Guard("class", value, "__class__", cls)
    return None if cls.__bases__ == (object,) else Guard("attribute", cls, "__bases__", cls.__bases__)


def dtype_guards(dtype: np.dtype[Any]) -> list[Guard]:
    """Return what notices that fields of a record type have been renamed, which NumPy allows in place."""
    record = dtype.base
    if record.names is None:
        return []
    nested = [guard for name in record.names for guard in dtype_guards(record[name])]
    return [Guard("attribute", record, "names", record.names), *nested]


def _named_class(name: str) -> Any:
    module, _, path = name.partition(":")
    return operator.attrgetter(path)(sys.modules[module])


OVERLOADS: dict[str, tuple[tuple[Any, Any], ...]] = {}
"""What `teach` has registered: pairs of a function and its device implementation, by the function's name. It is a root
of every trace's reads, so both caches notice a change."""


class _Argument(Protocol):
    def objects(self) -> Iterable[Any]: ...


def roots(function: Callable[..., Any], arguments: Iterable[_Argument]) -> list[Any]:
    """Return the objects from which all of a kernel's reads start."""
    given = [found for argument in arguments for found in argument.objects()]
    return [function, vars(builtins), sys.modules, OVERLOADS, *given]


class Reads:
    """Reads host objects for the tracer, and remembers how each was reached from the roots."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._objects: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._own: dict[int, Any] = {}
        self._reads: dict[tuple[str, int, Any], Guard] = {}
        self._implied: dict[Any, Guard] = {}
        """Guards that no step repeats: a fingerprint covers what they watch, or else the reads have no recipe."""
        self._keys: dict[int, Any] = {}
        self._tables: dict[int, tuple[Any, bytes]] = {}
        self._steps: list[list[Any]] = []
        self._replayable = True
        self._roots = tuple(roots)
        self._register(self._roots)

    def entry(self, namespace: dict[str, Any], name: str) -> Any:
        return self._read("entry", namespace, name)

    def module(self, name: str) -> Any:
        return self._read("entry", sys.modules, name)

    def attribute(self, holder: Any, name: str) -> Any:
        return self._read("attribute", holder, name)

    def fixed(self, holder: Any, name: str) -> Any:
        """Read an attribute that cannot be reassigned, and so needs no guard."""
        return self._read("fixed", holder, name)

    def contents(self, holder: Any) -> tuple[Any, ...]:
        """Return the items of a list or set, or the pairs of a dict."""
        is_new = ("contents", id(holder), None) not in self._reads
        if is_new and not isinstance(holder, list) and not all(key in holder for key in holder):
            raise CompileError(f"a key of this {type(holder).__name__} has changed since it was added", "rebuild it")
        items: tuple[Any, ...] = self._read("contents", holder, None)
        return items

    def in_order(self, iterable: Iterable[Any]) -> tuple[Any, ...]:
        """Return the items of an immutable iterable. The order of a set of strings holds only in this process."""
        if isinstance(iterable, frozenset) and not (
            type(iterable) in (frozenset, sets.SetSnapshot) and sets.has_stable_order(iterable)
        ):
            self.forbid_replay()
        return tuple(sets.original(iterable))

    def array(self, array: np.ndarray[Any, Any]) -> bytes:
        """Read an array's layout, and return its elements in C order. Only `use_elements` guards those."""
        self._read("layout", array, None)
        if id(array) not in self._tables:
            self._tables[id(array)] = array, array.tobytes()
        return self._tables[id(array)][1]

    def use_elements(self, data: bytes) -> None:
        """Note that the kernel depends on these bytes, which `array` returned."""
        for array, elements in self._tables.values():
            if elements is data:
                self._read("array", array, None)

    def capture(self, value: Any) -> tuple[int, DeviceLayout] | None:
        """Return a device array's place in `captured` and its layout, or None if the value is no device array."""
        if _READERS["capture"](value, None) is None:
            return None
        if id(value) not in self._numbers:
            self.forbid_replay()
            self._register(value)
        layout = DeviceLayout(*self._read("capture", value, None))
        return [*map(id, self.captured)].index(id(value)), layout

    @property
    def captured(self) -> list[Any]:
        """The device arrays that have been read, which each launch must supply."""
        return [read.holder for read in self._reads.values() if read.kind == "capture"]

    def class_name(self, cls: type, kind: str = "__name__") -> str:
        """Return a class's `__name__`, `__qualname__` or `__module__`."""
        name: str = getattr(cls, kind)
        if cls.__flags__ & HEAP_TYPE and not is_shipped(cls):
            self._implied[id(cls), kind] = Guard("attribute", cls, kind, name)
        return name

    def repeat_call(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        """Guard a call that ran the user's code on the host. Nothing records what that read, so launches repeat it."""
        self.forbid_replay()
        key = constant_key((function, *arguments, *keywords.items()))
        if key not in self._implied:
            self._implied[key] = _call_guard(functools.partial(function, *arguments, **keywords))

    def watch_key(self, key: Any) -> None:
        """Guard the hash of a mutable object that served as a key, and which other such keys it equals."""
        self.forbid_replay()
        self._keys[id(key)] = key

    def lookup(self, cls: type, name: str, after: type | None = None) -> Any:
        """Find a name in a class or its bases, as it was defined. With `after`, search only the bases past that."""
        order = cls.__mro__
        for base in order[order.index(after) + 1 if after else 0 :]:
            is_native = not base.__flags__ & HEAP_TYPE or base.__module__ == "ml_dtypes"
            found = vars(base).get(name, MISSING) if is_native else self._read("member", base, name)
            if found is not MISSING:
                return found
        return MISSING

    def is_subclass(self, cls: type, base: type) -> bool:
        """Answer `issubclass`. An abstract base class can change its answer, through `register`."""
        if type(base).__subclasscheck__ is type.__subclasscheck__:
            return issubclass(cls, base)
        key = "subclass", id(cls), id(base)
        if key not in self._reads:
            self._reads[key] = Guard("subclass", cls, base, issubclass(cls, base))
            self._steps.append(["subclass", self._reference(cls), self._reference(base)])
        return bool(self._reads[key].value)

    def forbid_replay(self) -> None:
        """Note that the trace depends on more of some object than these reads describe, so only identity tells."""
        self._replayable = False

    def guards(self) -> list[Guard]:
        guards = list(self._implied.values())
        if self._keys:
            guards.append(_call_guard(functools.partial(_key_relations, tuple(self._keys.values()))))
        for read in self._reads.values():
            if read.kind == "member":
                guards.append(Guard("entry", vars(read.holder), read.key, read.value))
            elif read.kind == "subclass" and read.value and type(read.key) is abc.ABCMeta:
                continue  # Nothing undoes a `register`.
            elif read.kind != "fixed":
                guards.append(read)
        return guards

    def recipe(self) -> list[list[Any]] | None:
        """Return the steps that repeat these reads from the roots, or None if some object was reached another way."""
        return self._steps if self._replayable else None

    def digest(self) -> str:
        values = (self._roots, *(read.value for read in self._reads.values()))
        parts = [(fingerprint(value), self._identities(value)) for value in values]
        return hashlib.sha256(repr((self._steps, parts)).encode()).hexdigest()

    @classmethod
    def replay(cls, roots: Sequence[Any], recipe: Sequence[Sequence[Any]]) -> Reads | None:
        reads = cls(roots)
        try:
            for kind, number, key in recipe:
                if kind == "subclass":
                    reads.is_subclass(
                        *(reads._objects[it] if type(it) is int else _named_class(it) for it in (number, key))
                    )
                else:
                    reads._read(kind, reads._objects[number], key)
        except (LookupError, AttributeError, TypeError, ValueError):  # The objects no longer have that shape.
            return None
        return reads

    def _read(self, kind: str, holder: Any, key: Any) -> Any:
        known = self._reads.get((kind, id(holder), key))
        if known is not None:
            return known.value
        value = _READERS[kind](holder, key)
        number = self._numbers.get(id(holder))
        if _is_own(holder) or (number is None and (id(holder) in self._own or is_shipped(holder))):
            self._own.update((id(found), found) for found in _holders(value))
            return value
        self._replayable &= number is not None
        self._reads[kind, id(holder), key] = Guard(kind, holder, key, value)
        self._steps.append([kind, number, key])
        self._register(value)
        return value

    def _reference(self, cls: type) -> int | str:
        """Return how a replay finds a class: by its number if a read has reached it, and otherwise by name."""
        if id(cls) in self._numbers:
            return self._numbers[id(cls)]
        name = f"{cls.__module__}:{cls.__qualname__}"
        with contextlib.suppress(KeyError, AttributeError):
            if _named_class(name) is cls:
                return name
        self._replayable = False
        return name

    def _register(self, value: Any) -> None:
        for dtype in _dtypes(value):
            self._implied.update((id(guard.holder), guard) for guard in dtype_guards(dtype))
        for found in _holders(value):
            if id(found) not in self._numbers:
                self._numbers[id(found)] = len(self._objects)
                self._objects.append(found)
                if guard := _class_guard(found):
                    self._implied[id(found)] = guard
                if isinstance(found, Primitive) and not found.rule.__module__.startswith("bytewarp."):
                    self._replayable = False  # It runs at compile time, so what it reads is not recorded.
                if is_opaque(found) and exported_name(found) is None:
                    self._replayable = False

    def _identities(self, value: Any) -> list[int]:
        return [self._numbers[id(found)] for found in _holders(value)]


def _dtypes(value: Any) -> list[np.dtype[Any]]:
    if isinstance(value, tuple):
        return [dtype for item in value for dtype in _dtypes(item)]
    return [value] if isinstance(value, np.dtype) else []


def _holders(value: Any) -> list[Any]:
    """Return the objects that the tracer may go on to read, once it has `value`."""
    kind = type(value)
    if kind in _LEAVES or (isinstance(value, (np.generic, np.dtype)) and kind is not np.void):
        return []
    if isinstance(value, type):
        members = value.__members__.values() if issubclass(value, enum.Enum) else ()
        return [*value.__mro__, *members, *(meta for meta in kind.__mro__ if meta.__flags__ & HEAP_TYPE)]
    classes = _holders(kind) if kind.__flags__ & HEAP_TYPE else []
    if isinstance(value, tuple):
        return [found for item in value for found in _holders(item)] + classes
    return [value, *classes]
