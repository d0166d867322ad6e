"""`isinstance` and the parts of a `match` statement."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import Constant
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import attributes, containers, folding
from bytewarp.tracer.semantics.conversion import choose
from bytewarp.tracer.semantics.presence import present
from bytewarp.tracer.values.abstract import NONE, Abstract, Maybe, Static, Tuple
from bytewarp.tracer.values.describe import class_of

_MATCH_THEMSELVES = (bool, int, float, str, bytes, tuple, list, dict, frozenset)
_SEQUENCE_FLAG = 1 << 5
SEQUENCES = tuple(cls for cls in (tuple, list, range, np.ndarray) if cls.__flags__ & _SEQUENCE_FLAG)
"""What a sequence pattern matches. Whether an array does depends on NumPy's version."""


def is_instance(context: Context, value: Abstract, classes: Any) -> Abstract:
    if isinstance(value, Maybe):
        answers = [is_instance(context, side, classes) for side in (value.items[1], NONE)]
        return choose(context, context.truth(value.items[0]), *answers)
    return folding.evaluate(context, issubclass, class_of(context.plain(value), context.heap), classes)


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
