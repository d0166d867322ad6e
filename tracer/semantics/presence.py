"""Values that may be missing or in conflict: checked at the point where they are used."""

from __future__ import annotations

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context, Unreachable
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant
from bytewarp.tracer.semantics.mixed import TakesMixed
from bytewarp.tracer.sets import SetSnapshot
from bytewarp.tracer.torch_names import in_numpy_terms, items_in_numpy_terms
from bytewarp.tracer.types import BOOL
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Absent, Abstract, Conflict, Maybe, Reference, Static
from bytewarp.tracer.values.describe import conflict_error


def bound(context: Context, value: Abstract, name: str) -> Abstract:
    """Return the value of a variable or field, which some paths may not have assigned."""
    if isinstance(value, Maybe) and value.tag is Absent.UNBOUND:
        if context.rules.checks_unassigned:
            context.check(context.truth(value.items[0]), UnboundLocalError, f"`{name}` is read before it is assigned")
        value = value.items[1]
    if isinstance(value, Static) and value.value is Absent.UNBOUND:
        if context.rules.checks_unassigned:
            raise CompileError(f"`{name}` is read before it is assigned", "give it a value first")
        # Numba compiles such a read, and programs have them on paths that they never take.
        context.check(Constant(BOOL, False), UnboundLocalError, f"`{name}` is read before it is assigned")
        context.emit(ops.EXIT)
        raise Unreachable
    if isinstance(value, Conflict):
        raise conflict_error(value, "this value" if name.startswith("$") else f"`{name}`")
    return value


def plain(context: Context, value: Abstract) -> Abstract:
    while isinstance(value, Maybe):
        exception, message = (
            (TypeError, "this value is None") if value.tag is None else (StopIteration, "no more items")
        )
        context.check(context.truth(value.items[0]), exception, message)
        value = value.items[1]
    if isinstance(value, Conflict):
        raise conflict_error(value)
    return (
        context.adopt(value) if isinstance(value, Static) and isinstance(value.value, (np.ndarray, np.void)) else value
    )


def content(context: Context, value: Abstract) -> Abstract:
    value = plain(context, value)
    if isinstance(value, Reference):
        return plain(context, context.heap[value.key].content)
    if isinstance(value, Static) and type(value.value) in (list, dict, set):
        items = context.reads.contents(value.value)
        if isinstance(value.value, dict):
            keys = tuple(in_numpy_terms(key) for key, _ in items)
            return abstract.Dict([abstract.lift(item) for _, item in items], keys)
        if isinstance(value.value, set):
            return Static(SetSnapshot(items_in_numpy_terms(value.value)))
        return abstract.List(map(abstract.lift, items))
    return value


@TakesMixed
def present(context: Context, value: Abstract) -> Abstract:
    """Return an optional value where it is known not to be None."""
    return value.items[1] if isinstance(value, Maybe) else value
