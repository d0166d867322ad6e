"""`ufunc.at`. It is here, and not in the tracer's library, because it updates each element atomically."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.registry import METHODS, member
from bytewarp.tracer.semantics import elements, gathers
from bytewarp.tracer.semantics.array_values import to_array
from bytewarp.tracer.semantics.broadcasting import block_method
from bytewarp.tracer.values.abstract import Abstract, Array, Partial, Static, Tuple, lift


@member(METHODS, "at", np.ufunc)
@Primitive
def _at(context: Context, ufunc: Static, a: Abstract, indices: Abstract, *b: Abstract) -> None:
    name = f"np.{ufunc.value.__name__}.at()"
    if (ufunc.value.nin, ufunc.value.nout) != (1 + len(b), 1) or ufunc.value.signature:
        raise CompileError(f"{name} takes an array, indices, and a value if the ufunc has two operands and one result")
    array = context.array(a, f"what {name} updates")
    elements.require_writable(array)
    put = Partial(map(lift, (_update, ufunc)), ())
    value = b[0] if b else Static(0)
    if scatter := block_method(
        context, "scatter", [value, *(indices.items if isinstance(indices, Tuple) else [indices])]
    ):
        context.call(scatter, [array, indices, value, put])
    else:
        gathers.put_each(context, array, indices, to_array(context, value), put)


@Primitive
def _update(context: Context, ufunc: Static, view: Array, place: Abstract, value: Abstract) -> None:
    number, given = elements.element_type(view), context.dtype(context.attribute(value, "dtype"))
    combine = Partial(map(lift, (_combined, ufunc, value)), ())
    is_same_kind = np.can_cast(given, view.dtype, "same_kind") or (number.type.is_integer and given.kind == "i")
    is_sum = ufunc.value in (np.add, np.subtract) and is_same_kind
    if view.source is not None or view.pointer.type is types.LOCAL:
        context.operate("setitem", view, place, context.call(combine, [context.operate("getitem", view, place)]))
    elif number.type.bits < 16 or (number.complex and not is_sum):
        cause = f"np.{ufunc.value.__name__}.at() is atomic, which this operation on {view.dtype} cannot be"
        raise CompileError(cause, "use another dtype, or a loop if no other thread writes these elements")
    elif is_sum:
        change = atomic.add if ufunc.value is np.add else atomic.sub
        context.call(change, [view, place, context.call(view.dtype.type, [value])])
    else:
        context.call(atomic.update, [view, place, combine])


def _combined(ufunc: Any, value: Any, old: Any) -> Any:
    return old.dtype.type(ufunc(old, value) if ufunc.nin == 2 else ufunc(old))
