"""What library functions need of `Mixed` values, which the tracer otherwise splits into cases before they see one."""

from __future__ import annotations

from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.values.abstract import Abstract


class TakesMixed(Primitive):
    """A primitive whose rule is given `Mixed` arguments as they are, instead of running once for each case."""


@TakesMixed
def unified(context: Context, value: Abstract) -> Abstract:
    """Return a copy of any value in which each number has one type on every path, so that threads can exchange it."""
    return context.map_scalars(value, lambda leaf: leaf)
