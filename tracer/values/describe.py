"""The Python class of an abstract value, and its name in messages."""

from __future__ import annotations

import functools
from types import CellType, FunctionType, GeneratorType, MethodType, ModuleType

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import NeedsConstant
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Absent, Abstract, Array, Conflict, Heap, Maybe, Reference, Static
from bytewarp.tracer.values.block_array import BlockArray

_CLASSES: dict[type, type] = {
    abstract.List: list,
    abstract.Dict: dict,
    abstract.Slice: slice,
    abstract.Range: range,
    abstract.Text: str,
    abstract.Method: MethodType,
    abstract.Partial: functools.partial,
    abstract.Cell: CellType,
    abstract.Closure: FunctionType,
    abstract.Generator: GeneratorType,
    abstract.Iterator: type(iter(())),
}
_CONTAINERS = abstract.Tuple, abstract.List, abstract.Dict
_WEAK_CLASSES = {weak: cls for cls, weak in abstract.WEAK_TYPES.items()} | {abstract.WEAK_UINT: int}


class StandIn:
    """The base of a device class that stands for the built-in or NumPy class which is its last base."""

    __slots__ = ()


def visible_class(value: Abstract, heap: Heap) -> type:
    """Return `type(value)`."""
    cls = class_of(value, heap)
    return cls.__bases__[-1] if issubclass(cls, StandIn) else cls


def class_of(value: Abstract, heap: Heap) -> type:
    """Return the class in which a value's attributes are looked up."""
    if isinstance(value, Reference):
        value = heap[value.key].content
    if isinstance(value, Static):
        return type(value.value)
    if isinstance(value, abstract.Struct):
        return value.cls
    if isinstance(value, (abstract.Tuple, abstract.Member)):
        return value.tag or tuple
    if isinstance(value, Array):
        return np.void if value.layout.record else np.ndarray
    if isinstance(value, abstract.Iterator) and value.tag in ("zip", "enumerate"):
        return zip if value.tag == "zip" else enumerate
    number = abstract.number_type(value)
    if number is not None:
        return _WEAK_CLASSES[number] if number.weak else number.dtype.type
    return _CLASSES.get(type(value), object)


def is_block_array(value: Abstract, heap: Heap) -> bool:
    return isinstance(value, (Reference, abstract.Struct)) and issubclass(class_of(value, heap), BlockArray)


def describe(value: Abstract, heap: Heap) -> str:
    if is_block_array(value, heap):
        return "a tile"
    if isinstance(value, Reference):
        value = heap[value.key].content
    if isinstance(value, Conflict):
        return " or ".join(dict.fromkeys(text for text, _ in value.sides))
    if isinstance(value, abstract.Mixed):
        return " or ".join(dict.fromkeys(describe(case, heap) for case in value.cases))
    if isinstance(value, abstract.NumberOrArray):
        return " or ".join(describe(item, heap) for item in value.items[1:])
    if isinstance(value, Maybe):
        return describe(value.items[1], heap) + " or None" * (value.tag is None)
    if isinstance(value, Array):
        return "a record" if value.layout.record else f"a {value.ndim}-D {value.dtype} array"
    if isinstance(value, abstract.Scalar) and value.type.is_pointer:
        return f"a {value.type.space} pointer"
    if isinstance(value, abstract.Closure):
        return f"the function {value.tag.code.co_name}"
    if isinstance(value, Static):
        if value.value is None or isinstance(value.value, Absent):
            return "None"
        if hasattr(type(value.value), "__kernel_description__"):
            return str(value.value.__kernel_description__)
        if isinstance(value.value, str):
            return f"the string {value.value!r}"
        for kind, noun in ((type, "class"), (ModuleType, "module"), (object, "function")):
            if isinstance(value.value, kind) and hasattr(value.value, "__name__"):
                return f"the {noun} {value.value.__name__}"
    cls = visible_class(value, heap)
    if isinstance(value, Static) and cls is int and not types.I64.minimum <= value.value <= types.I64.maximum:
        return f"an int of {value.value.bit_length()} bits, which does not fit int64,"
    if abstract.number_type(value) is not None:
        return cls.__name__
    name = "iterator" if isinstance(value, abstract.Iterator) else cls.__name__
    size = f" of {len(value.items)}" if cls in (tuple, list, dict) and isinstance(value, _CONTAINERS) else ""
    return f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}{size}"


def conflict_error(conflict: Conflict, what: str = "this value") -> CompileError:
    """Explain why a value on which paths disagree cannot be used."""
    texts = list(dict.fromkeys(text for text, _ in conflict.sides))
    if len(texts) == 1:
        cause = f"{what} is {texts[0]} on each path, but they differ in what must be known at compile time"
    else:
        cause = f"{what} is {texts[0]} on one path and {texts[1]} on another"
    if all(text.startswith(("a list", "a dict", "a tuple")) for text in texts):
        hint = "a container's length is fixed at compile time; for a run-time count, fill a `bw.local` array"
    else:
        hint = "give it one type on every path, or finish using it inside each branch"
    related = [(f"it is {text} here", location) for text, location in conflict.sides if location is not None]
    return NeedsConstant(cause, hint, related=related)
