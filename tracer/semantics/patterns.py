"""`isinstance` and the parts of a `match` statement."""

from __future__ import annotations

import abc
import typing
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, GeneratorType, UnionType
from typing import Any, Union, get_args, get_origin

from bytewarp.errors import CompileError
from bytewarp.tracer import sets, subclasses
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import Constant
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import attributes, containers, flags, folding
from bytewarp.tracer.semantics.conversion import choose
from bytewarp.tracer.semantics.presence import present
from bytewarp.tracer.values.abstract import NONE, Abstract, Array, Complex, Maybe, Scalar, Static, Tuple
from bytewarp.tracer.values.describe import class_of

_MATCH_THEMSELVES = (bool, int, float, str, bytes, tuple, list, dict, frozenset)
_PATTERN_FLAGS: dict[type, int] = {Sequence: 1 << 5, Mapping: 1 << 6}


def _by_class(context: Context, value: Abstract, test: Callable[[Abstract, type], bool]) -> Abstract:
    if isinstance(value, Maybe):
        answers = [_by_class(context, side, test) for side in (value.items[1], NONE)]
        return choose(context, context.truth(value.items[0]), *answers)
    cls = class_of(value := context.plain(value), context.heap)
    return Static(test(value, set if cls is sets.SetSnapshot else cls))


def _alternatives(classes: Any) -> list[Any]:
    if isinstance(classes, UnionType) or get_origin(classes) is Union:
        classes = get_args(classes)
    return [it for item in classes for it in _alternatives(item)] if isinstance(classes, tuple) else [classes]


def is_subclass(context: Context, cls: Any, classes: Any) -> bool:
    for base in _alternatives(classes):
        # Python's own test raises for what is not a class, and knows aliases such as `typing.Sequence`.
        origin = base if isinstance(base, type) else get_origin(base)
        if isinstance(cls, type) and isinstance(origin, type):
            context.reads.is_subclass(cls, origin)
        if issubclass(cls, base):
            return True
    return False


def is_instance(context: Context, value: Abstract, classes: Any) -> Abstract:
    for base in _alternatives(classes):
        check = getattr(type(base), "__instancecheck__", None)
        if isinstance(check, FunctionType) and check.__module__ not in (abc.__name__, "typing", "typing_extensions"):
            raise CompileError(f"kernels cannot use {check.__qualname__}", "call a function that makes the test")
    bases = _alternatives(classes)
    return _by_class(context, value, lambda it, cls: any(_is_instance(context, it, cls, base) for base in bases))


def _is_instance(context: Context, value: Abstract, cls: type, base: Any) -> bool:
    if getattr(base, "_is_protocol", False) and getattr(base, "_is_runtime_protocol", False):
        return _follows_protocol(context, value, cls, base)
    is_bare = isinstance(value, (Scalar, Complex, Array)) and isinstance(base, type)
    if is_bare:
        flags.refuse_if_erased(context, value, base)
    if is_bare and subclasses.is_erased(base) and issubclass(base, cls):
        raise CompileError(
            f"a kernel cannot tell whether {context.describe(value)} was passed as a {base.__name__}",
            "make the test on the host, and pass its result",
        )
    is_lazy = base in (map, filter, reversed) or getattr(base, "__module__", None) == "itertools"
    if is_lazy and cls in (GeneratorType, type(iter(()))):  # The library builds these from generators and sequences.
        raise CompileError(
            f"a kernel cannot tell whether {context.describe(value)} is a `{base.__name__}` object",
            "test for collections.abc.Iterator",
        )
    return bool(context.static(folding.evaluate(context, is_subclass, context, cls, base), "the answer"))


def _follows_protocol(context: Context, value: Abstract, cls: type, protocol: Any) -> bool:
    """A runtime protocol asks the instance for each of its members. A method that is None counts as absent."""
    names = sorted(getattr(protocol, "__protocol_attrs__", None) or vars(typing)["_get_protocol_attrs"](protocol))
    methods = [name for name in names if callable(getattr(protocol, name, None))]
    if protocol in cls.__mro__ or (methods == names and context.reads.is_subclass(cls, protocol)):
        return True
    if any(context.reads.lookup(cls, name) is None for name in methods):
        return False
    return all(attributes.exists(context, value, name) for name in names)


def fits_pattern(context: Context, value: Abstract, kind: type) -> Abstract:
    """Say whether a sequence or a mapping pattern can match. Whether an array is a sequence depends on NumPy."""

    def test(_: Abstract, cls: type) -> bool:
        if not cls.__flags__ & subclasses.IMMUTABLE_TYPE:
            context.reads.is_subclass(cls, kind)  # `register` sets the flag.
        return bool(cls.__flags__ & _PATTERN_FLAGS[kind])

    return _by_class(context, value, test)


def match_keys(context: Context, subject: Abstract, keys: Abstract) -> Abstract:
    entries, wanted = containers.entries(context, subject), context.static(keys, "a pattern's key")
    return Tuple(entries[key] for key in wanted) if all(key in entries for key in wanted) else NONE


def match_class(context: Context, count: int, subject: Abstract, pattern: Abstract, keywords: Abstract) -> Abstract:
    """Return the attributes that a class pattern binds, or None if the subject does not match."""
    cls = context.static(pattern, "a pattern's class")
    matches = context.truth(is_instance(context, subject, cls))
    if isinstance(matches, Constant) and not matches.value:
        return NONE
    subject = context.call(present, [subject])
    positional = context.reads.lookup(cls, "__match_args__")
    values: list[Abstract | None] = []
    if positional is MISSING:
        positional = ()
        if count and issubclass(cls, _MATCH_THEMSELVES):
            values, count = [subject], count - 1
    if count > len(positional):
        raise CompileError(f"{cls.__name__}() takes {len(positional)} positional patterns")
    names = (*positional[:count], *context.static(keywords, "a pattern's keyword"))
    if not isinstance(matches, Constant) and any(isinstance(context.reads.lookup(cls, n), property) for n in names):
        raise CompileError("cannot match a property of a value that may be None", "test for None in an `if` first")
    values += [attributes.find(context, subject, name) for name in names]
    found = [value for value in values if value is not None]
    return choose(context, matches, Tuple(found), NONE) if len(found) == len(values) else Static(None)
