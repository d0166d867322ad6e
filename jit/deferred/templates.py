"""Splits a value into the leaves that a framework traces, and a template that rebuilds it from new leaves.

Dynamo traces `Splitter`, so its methods keep to simple Python.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from bytewarp.core.arguments.constants import cell_contents, key_of
from bytewarp.core.arguments.reader import HOST_ONLY_PREFIX, is_constant_function, is_written_in_python, slot_names
from bytewarp.core.interception import constant_under_dynamo
from bytewarp.core.tensor_map import TensorMap
from bytewarp.runtime import Stream
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.torch_names import MODULE_REGISTRIES, is_torch_module

Template = tuple[Any, ...]
"""`("leaf", position)`, `("constant", handle)`, or `("call", function, *arguments)` of further templates."""
Builder = Callable[[Sequence[Any]], Any]
FunctionParts = tuple[Any, ...]
"""The handle of a `FunctionBody`, the defaults, the keyword defaults, and then what each cell holds."""

_KINDS: tuple[tuple[Any, str], ...] = (
    ((enum.Enum, int, float, complex, np.generic, type, ModuleType, Primitive), "constant"),
    (tuple, "tuple"),
    (FunctionType, "function"),
    (MethodType, "method"),
    (functools.partial, "partial"),
    (TensorMap, "tensor map"),
    (SimpleNamespace, "instance"),
    (Stream, "foreign"),
)

# A compiled graph names these objects by handle, and nothing tells us when the graph is dropped.
_constants: list[Any] = []
_handles: dict[Any, int] = {}
_lock = threading.Lock()


def handle_of(value: Any) -> int:
    """Return the number by which a compiled graph names a value. Equal constants share one."""
    key = key_of(value)
    with _lock:
        if key not in _handles:
            _handles[key] = len(_constants)
            _constants.append(value)
        return _handles[key]


class Splitter:
    """Walks what a kernel can be given: tuples, instances, closures and so on. A subclass says what is a leaf."""

    def __init__(self) -> None:
        self.leaves: list[Any] = []
        self.foreign: list[str] = []
        """The types of the arrays and streams that were met, of which the framework knows nothing."""
        self._open: list[int] = []

    def split(self, value: Any) -> Template:
        """Return the template of a value, and add its leaves to `leaves`."""
        kind = _kind_of(type(value))
        if kind == "foreign":
            self.foreign.append(type(value).__name__)
            return self.constant(None)
        parts = None if kind == "constant" or self.identity(value) in self._open else self._take_apart(kind, value)
        if parts is None:
            return self.constant(value)
        self._open.append(self.identity(value))
        template = ("call", self.constant(parts[0]), *[self.split(part) for part in parts[1:]])
        self._open.pop()
        return template

    def identity(self, value: Any) -> int:
        return id(value)

    def leaf(self, value: Any) -> Template:
        """Return the template of a leaf. An array that is met twice is one leaf."""
        for position, known in enumerate(self.leaves):
            if known is value:
                return "leaf", position
        self.leaves.append(value)
        return "leaf", len(self.leaves) - 1

    def constant(self, value: Any) -> Template:
        return "constant", handle_of(value)

    def attribute_names(self, instance: Any) -> tuple[str, ...]:
        return tuple(getattr(instance, "__dict__", ()))

    def function_parts(self, function: FunctionType) -> FunctionParts | None:
        """Return a function's parts, or None if it is known by identity."""
        if is_constant_function(function):
            return None
        cells = [cell_contents(cell) for cell in function.__closure__ or ()]
        return handle_of(FunctionBody.of(function)), function.__defaults__, function.__kwdefaults__, *cells

    def _take_apart(self, kind: str, value: Any) -> tuple[Any, ...] | None:
        """Return a function that makes the value, and then that function's arguments."""
        if kind == "tuple":
            return (_tuple, *value) if type(value) is tuple else (_named_tuple, type(value), *value)
        if kind == "list":
            return _list, *value
        if kind == "dict":
            return _dict, tuple(value.keys()), *value.values()
        if kind == "method":
            return MethodType, value.__func__, value.__self__
        if kind == "partial":
            return _partial, value.func, value.args, value.keywords
        if kind == "tensor map":
            return TensorMap, value.descriptor.array, value.box, value.swizzle
        if kind == "function":
            parts = self.function_parts(value)
            return None if parts is None else (_function, *parts)
        fields = (*_slots_of(type(value)), *self.attribute_names(value))
        names = tuple([name for name in fields if hasattr(value, name) and not _is_host_only(type(value), name)])
        return _instance, type(value), names, *[getattr(value, name) for name in names]


class Snapshot(Splitter):
    """Copies functions and what they capture, so that later assignments leave the copies alone. Arrays are `leaves`."""

    def copy(self, value: Any) -> Any:
        kind, known = _kind_of(type(value)), len(self.leaves)
        if kind == "foreign":
            self.leaves.append(value)
        if kind in ("foreign", "constant") or id(value) in self._open:
            return value
        self._open.append(id(value))
        make, *parts = self._take_apart(kind, value) or (lambda: value,)
        parts = [*map(self.copy, parts)]
        self._open.pop()
        # A kernel knows a dict, or a list with no array, by its identity. A copy's `__del__` could harm the original.
        is_kept = kind == "dict" or (kind == "list" and len(self.leaves) == known) or hasattr(type(value), "__del__")
        return value if is_kept else make(*parts)


@dataclasses.dataclass(frozen=True)
class FunctionBody:
    """What all the functions that one `def` makes have in common. The annotations say what is `Const`."""

    code: CodeType
    namespace: dict[str, Any]
    annotations: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, function: FunctionType) -> FunctionBody:
        return cls(function.__code__, function.__globals__, tuple(function.__annotations__.items()))


def build(template: Template, leaves: Sequence[Any]) -> Any:
    """Return the value that a template describes, with these leaves."""
    return builder(template)(leaves)


@functools.cache
def builder(template: Template) -> Builder:
    """Return the function from leaves to the value. Parts with no leaves are made once, so they keep their identity."""
    tag, *parts = template
    if tag == "leaf":
        return operator.itemgetter(parts[0])
    if tag == "constant":
        return functools.partial(_given, _constants[parts[0]])
    function, arguments = build(parts[0], ()), [builder(part) for part in parts[1:]]

    def call(leaves: Sequence[Any]) -> Any:
        return function(*[argument(leaves) for argument in arguments])

    return call if _has_leaves(template) else functools.partial(_given, call(()))


def constant_at(handle: int) -> Any:
    return _constants[handle]


def _has_leaves(template: Template) -> bool:
    return template[0] == "leaf" or (template[0] == "call" and any(map(_has_leaves, template[1:])))


@constant_under_dynamo
def _kind_of(cls: type) -> str:
    if cls in (list, dict):
        return cls.__name__
    if getattr(cls, "__kernel_constant__", False):
        return "constant"
    for bases, kind in _KINDS:
        if issubclass(cls, bases):
            return kind
    if hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__"):
        return "foreign"
    return "instance" if cls is not object and all(map(is_written_in_python, cls.__mro__[:-1])) else "constant"


@constant_under_dynamo
def _is_host_only(cls: type, name: str) -> bool:
    """Kernels cannot read what a torch module has registered, so its other fields come without all its weights."""
    return name.startswith(HOST_ONLY_PREFIX) or (is_torch_module(cls) and name in MODULE_REGISTRIES)


@constant_under_dynamo
def _slots_of(cls: type) -> tuple[str, ...]:
    return tuple(slot_names(cls))


def _given(value: Any, leaves: Sequence[Any]) -> Any:
    return value


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _named_tuple(cls: Any, *items: Any) -> Any:
    return cls(*items) if hasattr(cls, "_fields") else cls(items)


def _list(*items: Any) -> list[Any]:
    return list(items)


def _dict(keys: Sequence[Any], *values: Any) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _partial(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *arguments, **keywords)


def _instance(cls: Any, names: Sequence[str], *values: Any) -> Any:
    instance = SimpleNamespace.__new__(cls) if issubclass(cls, SimpleNamespace) else object.__new__(cls)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance


def _function(handle: int, defaults: Any, keyword_defaults: Any, *cells: Any) -> FunctionType:
    body: FunctionBody = _constants[handle]
    function = FunctionType(body.code, body.namespace, None, defaults, tuple(map(CellType, cells)))
    function.__kwdefaults__, function.__annotations__ = keyword_defaults, dict(body.annotations)
    return function
