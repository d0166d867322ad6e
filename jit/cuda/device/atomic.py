"""`cuda.atomic`. Each function takes an array, an index and a value, and returns the element's old value."""

from __future__ import annotations

from typing import Any

from bytewarp.cuda.semantics.numbers import primitive, typed
from bytewarp.lowering.intrinsics.arguments import bits_of
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.tracer.context import Context
from bytewarp.tracer.values.abstract import Abstract


def _updating(name: str, operation: Any) -> Any:
    @primitive(f"atomic.{name}")
    def rule(context: Context, ary: Abstract, idx: Abstract, val: Abstract) -> Abstract:
        context.array(ary, f"the first argument of atomic.{name}")
        return context.call(operation, [ary, idx, typed(val)])

    return rule


def _extreme(name: str, of_integers: Any, replaces: Any) -> Any:
    """Declare an atomic minimum or maximum. For floats it is a loop that writes only when the value wins."""

    def operation(array: Any, index: Any, value: Any) -> Any:
        if array.dtype.kind != "f":
            return of_integers(array, index, value)
        value, old = array.dtype.type(value), atomic.load(array, index)
        while replaces(value, old):
            found = atomic.compare_and_swap(array, index, old, value)
            if bits_of(found) == bits_of(old):
                break
            old = found
        return old

    return _updating(name, operation)


add, sub, and_, or_, xor, inc, dec = (
    _updating(name, getattr(atomic, name)) for name in ("add", "sub", "and_", "or_", "xor", "inc", "dec")
)
exch = _updating("exch", atomic.exchange)
max = _extreme("max", atomic.max, lambda value, old: value > old)
min = _extreme("min", atomic.min, lambda value, old: value < old)
nanmax = _extreme("nanmax", atomic.max, lambda value, old: value == value and not value <= old)
nanmin = _extreme("nanmin", atomic.min, lambda value, old: value == value and not value >= old)


@primitive("atomic.cas")
def cas(context: Context, ary: Abstract, idx: Abstract, old: Abstract, val: Abstract) -> Abstract:
    """Write `val` if the element is `old`."""
    return context.call(atomic.compare_and_swap, [ary, idx, typed(old), typed(val)])


def compare_and_swap(ary: Any, old: Any, val: Any) -> Any:
    """Write `val` to the first element if that is `old`."""
    return cas(ary, (0,) * ary.ndim, old, val)
