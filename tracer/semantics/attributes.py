"""Attribute lookup and assignment. Classes are known at compile time, so every method call is static."""

from __future__ import annotations

import difflib
import enum
import functools
from collections import namedtuple
from types import DynamicClassAttribute, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import torch_names
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import folding
from bytewarp.tracer.semantics.conversion import pick
from bytewarp.tracer.semantics.presence import bound
from bytewarp.tracer.subclasses import HEAP_TYPE
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, Member, Method, Reference, Static, Struct, Tuple
from bytewarp.tracer.values.describe import class_of, visible_class

_FIELD_OF_TUPLE = type(vars(namedtuple("Probe", "field"))["field"])
_INSTANCES = (Static, Reference, Struct, Tuple, Member)
_KNOWN_DESCRIPTORS = ("bytewarp", "enum", "functools", "types")
_PLAIN_CLASSES = frozenset({bool, int, float, complex, str, tuple, list, dict, type, type(None), FunctionType})


def special(context: Context, owner: Abstract, name: str) -> Abstract | None:
    if not isinstance(owner, _INSTANCES):
        return None
    cls = class_of(owner, context.heap)
    found = MISSING if cls in _PLAIN_CLASSES else context.reads.lookup(cls, name)
    if found is MISSING or cls.__module__ == "typing":
        return None
    if not isinstance(found, (FunctionType, Primitive)):
        is_decorated = isinstance(found, (staticmethod, classmethod)) or type(found).__flags__ & HEAP_TYPE
        return _bind(context, found, owner, cls, name) if is_decorated else None
    if isinstance(found, FunctionType) and (found.__module__ == "enum" or folding.is_foreign(found)):
        return None
    return Method((Static(found), owner))


def exists(context: Context, owner: Abstract, name: str) -> bool:
    """Return `hasattr(owner, name)`. It is also true of what Python has and kernels cannot use."""
    declared = context.reads.lookup(class_of(owner, context.heap), name)
    is_slot = isinstance(declared, MemberDescriptorType) and declared.__objclass__.__flags__ & HEAP_TYPE
    if declared is MISSING or is_slot or isinstance(declared, property) or _has_own_getter(declared):
        if find(context, owner, name) is not None:
            return True
        _refuse_lost_fields(context, owner, name)
        return False
    return True


def _refuse_lost_fields(context: Context, owner: Abstract, name: str) -> None:
    """A kernel holds a tuple's items, a number's value or a closure's cells, but no attributes that it has besides."""
    if isinstance(owner, Tuple) and owner.tag is not None and owner.tag.__dictoffset__:
        hint = "give its class `__slots__ = ()`"
    elif not isinstance(owner, Static) and class_of(owner, context.heap) in context.stripped_classes:
        hint = "read it on the host, or annotate the parameter with bytewarp.Const"
    else:
        return
    raise CompileError(f"a kernel cannot tell whether {context.describe(owner)} has the attribute '{name}'", hint)


def get(context: Context, owner: Abstract, name: str) -> Abstract:
    owner = context.plain(owner)
    result = find(context, owner, name)
    if result is not None:
        return result
    known = dir(owner.value if isinstance(owner, Static) else class_of(owner, context.heap))
    if name in known:
        has_items = isinstance(context.content(owner), (abstract.Array, abstract.List, Tuple, abstract.Range))
        hint = "write it as a loop, or with a built-in such as sum, min or max" if has_items else ""
        raise CompileError(f"kernels cannot use the attribute '{name}' of {context.describe(owner)}", hint)
    content = context.content(owner)
    if isinstance(content, Static) and isinstance(content.value, frozenset) and hasattr(set, name):
        raise CompileError("a kernel cannot change a set", "build a new one with `|` or `-`, or use an array of flags")
    close = difflib.get_close_matches(name, [*known, *(content.fields if isinstance(content, Struct) else ())], 1)
    hint = f"did you mean '{close[0]}'?" if close else ""
    if isinstance(content, abstract.Array) or abstract.number_type(content) is not None:
        hint = torch_names.spelling(name) or hint
    elif torch_names.is_torch_module(class_of(owner, context.heap)):
        hint = f"a module's parameters, buffers and submodules are no fields; write `{name} = self.{name}` on the host"
    raise CompileError(f"{context.describe(owner)} has no attribute '{name}'", hint)


def find(context: Context, owner: Abstract, name: str) -> Abstract | None:
    """Return `owner.name`, or None if there is no such attribute."""
    reads, cls = context.reads, class_of(owner, context.heap)
    if isinstance(owner, Static) and isinstance(owner.value, ModuleType):
        value = reads.attribute(owner.value, name)
        return None if value is MISSING else context.adopt(value)
    if name == "__class__":
        return Static(visible_class(owner, context.heap))
    if isinstance(owner, Static) and isinstance(owner.value, type):
        return _of_class(context, owner.value, name)
    if isinstance(owner, Struct) and cls is super:
        start, instance = owner.items
        given = instance.value if isinstance(instance, Static) and isinstance(instance.value, type) else None
        cls = given or class_of(instance, context.heap)
        found = reads.lookup(cls, name, after=context.static(start, "a class"))
        return None if found is MISSING else _bind(context, found, None if given else instance, cls, name)
    is_numpy = (cls.__module__.startswith("numpy") and not issubclass(cls, Exception)) or issubclass(cls, np.dtype)
    if isinstance(owner, _INSTANCES) and cls not in _PLAIN_CLASSES and not is_numpy:
        result = _of_instance(context, owner, cls, name)
        if result is not None:
            return result
    result = context.builtin_attribute(owner, name)
    if result is None and isinstance(owner, Static) and type(owner.value) not in (list, dict, set):
        fixed = folding.is_immutable(owner.value)
        value = getattr(owner.value, name, MISSING) if fixed or callable(owner.value) else MISSING
        if value is not MISSING and not fixed:
            value = reads.attribute(owner.value, name) if folding.is_immutable(value) else MISSING
        return None if value is MISSING else abstract.lift(value)
    return result


def _of_class(context: Context, cls: type, name: str) -> Abstract | None:
    if issubclass(cls, enum.Enum) and name in cls.__members__:
        return Static(cls[name])
    if name in ("__name__", "__qualname__", "__module__"):
        return Static(context.reads.class_name(cls, name))
    found, meta = context.reads.lookup(cls, name), type(cls)
    inherited = MISSING if meta is type else context.reads.lookup(meta, name)
    if inherited is not MISSING and name not in vars(type) and (found is MISSING or _precedes_fields(inherited)):
        return _bind(context, inherited, Static(cls), meta, name)
    if found is not MISSING:
        return _bind(context, found, None, cls, name)
    fallback = special(context, Static(cls), "__getattr__")
    return None if fallback is None else context.call(fallback, [name])


def _of_instance(context: Context, owner: Abstract, cls: type, name: str) -> Abstract | None:
    if isinstance(cls.__getattribute__, FunctionType):
        raise CompileError(f"kernels cannot use {cls.__name__}.__getattribute__", "write a property, or __getattr__")
    found = context.reads.lookup(cls, name)
    if isinstance(found, functools.cached_property) and isinstance(owner, Reference):
        return context.call(_cached, [owner, name, context.reads.fixed(found, "func")])
    if not _precedes_fields(found):
        field = _field(context, owner, name, found)
        if field is not None:
            return field
    native = callable(found) and not isinstance(found, (FunctionType, Primitive, type)) and cls.__base__ is not object
    is_field = isinstance(found, (MemberDescriptorType, GetSetDescriptorType))
    if found is not MISSING and not is_field and not (native and _is_built_in(found)):
        return _bind(context, found, owner, cls, name)
    fallback = special(context, owner, "__getattr__")
    return None if fallback is None else context.call(fallback, [name])


def _cached(instance: Any, name: str, compute: Any) -> Any:
    """Device Python: a `cached_property` of an object that the kernel has built."""
    if not _has_field(instance, name):
        object.__setattr__(instance, name, compute(instance))
    return _own_field(instance, name)


_own_field = Primitive(lambda context, instance, name: _field(context, instance, name.value, None))


@Primitive
def _has_field(context: Context, instance: Abstract, name: Static) -> Abstract:
    content = context.content(instance)
    assert isinstance(content, Struct)
    field = content.fields.get(name.value, abstract.UNBOUND)
    if isinstance(field, abstract.Maybe) and field.tag is abstract.Absent.UNBOUND:
        return field.items[0]
    return Static(not (isinstance(field, Static) and field.value is abstract.Absent.UNBOUND))


def _recomputed(context: Context, compute: Any, instance: Abstract, name: str) -> Abstract:
    """Return a `cached_property` of an object that cannot keep it, if computing it at each use gives one value."""
    value = context.call(compute, [instance])
    if value.holds_references or (not isinstance(value, Static) and _may_change(instance)):
        raise CompileError(
            f"{context.describe(instance)} cannot keep its cached_property '{name}' in a kernel",
            "make it a property, or read it once on the host before the launch",
        )
    return value


def _may_change(value: Abstract) -> bool:
    if isinstance(value, abstract.Array):
        return value.layout.writable
    return value.holds_references or any(map(_may_change, getattr(value, "items", ())))


def _precedes_fields(found: Any) -> bool:
    """Say whether a class attribute is a data descriptor, which Python asks before the instance's own dict."""
    if isinstance(found, DynamicClassAttribute):  # An enum's `name` and `value`, which are read as fields.
        return False
    methods = (getattr(type(found), name, None) for name in ("__get__", "__set__"))
    return isinstance(found, property) or all(isinstance(method, FunctionType) for method in methods)


def _has_own_getter(found: Any) -> bool:
    """Say whether a class attribute is a descriptor whose `__get__` the user's code defines."""
    getter = getattr(type(found), "__get__", None)
    return isinstance(getter, FunctionType) and str(getter.__module__).partition(".")[0] not in _KNOWN_DESCRIPTORS


def _is_built_in(method: Any) -> bool:
    return getattr(method, "__objclass__", object) is not object


def _field(context: Context, owner: Abstract, name: str, declared: Any) -> Abstract | None:
    """Return what the instance itself holds under a name."""
    reads, content = context.reads, context.content(owner)
    if isinstance(content, Struct):
        fields = content.fields
        return context.adopt(bound(context, fields[name], name)) if name in fields else None
    if isinstance(content, Tuple) and isinstance(declared, _FIELD_OF_TUPLE):
        return context.adopt(content.items[reads.lookup(content.tag, "_fields").index(name)])
    if isinstance(content, Tuple) and isinstance(declared, MemberDescriptorType):  # As in `sys.float_info`.
        return dict(zip(getattr(content.tag, "__match_args__", ()), content.items, strict=False)).get(name)
    if isinstance(content, Member):
        values = [_field(context, Static(member), name, declared) for member in abstract.members(content.tag)]
        found = [value for value in values if value is not None]
        return pick(context, content.items[0], found) if len(found) == len(values) else None
    if not isinstance(content, Static):
        return None
    if isinstance(content.value, enum.Enum) and name in ("value", "name"):
        return context.adopt(reads.fixed(content.value, name))
    if isinstance(declared, MemberDescriptorType):
        value = reads.attribute(content.value, name)
    else:
        namespace = reads.attribute(content.value, "__dict__")
        value = MISSING if namespace is MISSING else reads.entry(namespace, name)
    return None if value is MISSING else context.adopt(value)


def _bind(context: Context, found: Any, instance: Abstract | None, cls: type, name: str) -> Abstract:
    """Apply the descriptor protocol to a class attribute."""
    reads = context.reads
    if isinstance(found, staticmethod):
        return Static(reads.fixed(found, "__func__"))
    if isinstance(found, classmethod):
        return Method((Static(reads.fixed(found, "__func__")), Static(cls)))
    is_custom = _has_own_getter(found)
    if instance is not None and isinstance(found, property) and not is_custom:
        return context.call(reads.fixed(found, "fget"), [instance])
    if instance is not None and isinstance(found, functools.cached_property):
        return _recomputed(context, reads.fixed(found, "func"), instance, name)
    if callable(found) and hasattr(type(found), "__get__") and not (is_custom or isinstance(found, functools.partial)):
        return Static(found) if instance is None else Method((Static(found), instance))
    getter = special(context, Static(found), "__get__") if is_custom or instance is not None else None
    return context.adopt(found) if getter is None else context.call(getter, [instance, cls])


def is_frozen(context: Context, cls: type) -> bool:
    parameters = context.reads.lookup(cls, "__dataclass_params__")
    return parameters is not MISSING and bool(context.reads.fixed(parameters, "frozen"))


def assign(context: Context, owner: Abstract, name: str, value: Abstract) -> None:
    owner = context.plain(owner)
    cls = class_of(owner, context.heap)
    if is_frozen(context, cls):
        raise CompileError(f"cannot assign to '{name}' of the frozen {cls.__name__}", "use dataclasses.replace")
    custom = special(context, owner, "__setattr__")
    if custom is None:
        store(context, owner, name, value)
    else:
        context.call(custom, [name, value])


def store(context: Context, owner: Abstract, name: str, value: Abstract) -> None:
    """Do what `object.__setattr__` does."""
    cls, content = class_of(owner, context.heap), context.content(owner)
    found = context.reads.lookup(cls, name)
    setter = None if found is MISSING else special(context, Static(found), "__set__")
    if isinstance(found, property) and setter is None:
        if found.fset is None:
            raise CompileError(f"the property '{name}' of {cls.__name__} has no setter")
        context.call(context.reads.fixed(found, "fset"), [owner, value])
    elif setter is not None:
        context.call(setter, [owner, value])
    elif isinstance(content, abstract.Array) and name in (content.dtype.names or ()):
        context.operate("setitem", owner, name, value)
    elif isinstance(content, abstract.Array) and (name == "real" or name == "imag" and content.dtype.kind == "c"):
        context.operate("setitem", context.call(getattr, [owner, name]), ..., value)
    elif isinstance(owner, Reference) and isinstance(content, Struct):
        if name in ("__class__", "__dict__"):
            raise CompileError(f"a kernel cannot assign to an object's {name}", "build a new object")
        if found is MISSING and not cls.__dictoffset__:
            raise CompileError(f"{context.describe(owner)} has no slot '{name}'")
        context.mutate(owner, Struct.of(cls, content.fields | {name: value}))
    elif isinstance(content, (Struct, Static)) and abstract.number_type(content) is None:
        raise CompileError(
            f"a kernel cannot assign to '{name}' of {context.describe(owner)} that belongs to the host",
            "the host would never see the change: keep the value in an array, or build a new object in the kernel",
        )
    else:
        raise CompileError(f"cannot assign to the attribute '{name}' of {context.describe(owner)}")
