"""`raise` and failed assertions. Kernels cannot catch, so raising ends the thread with an error record."""

from __future__ import annotations

from typing import NoReturn

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context, Unreachable
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.semantics import text
from bytewarp.tracer.semantics.conversion import NEVER
from bytewarp.tracer.values.abstract import Abstract, Static
from bytewarp.tracer.values.describe import class_of


def _class(context: Context, exception: Abstract) -> type:
    if isinstance(exception, Static) and isinstance(exception.value, type):
        return exception.value
    return class_of(exception, context.heap)


def is_stop(context: Context, exception: Abstract) -> bool:
    return issubclass(_class(context, exception), StopIteration)


def throw(context: Context, exception: Abstract) -> NoReturn:
    exception = context.plain(exception)
    cls = _class(context, exception)
    if not issubclass(cls, BaseException):
        raise CompileError(f"cannot raise {context.describe(exception)}, which is not an exception")
    if isinstance(exception, Static) and exception.value is cls:
        exception = context.call(cls)
    message = text.to_text(context, exception, "s")
    kind = "assert" if cls is AssertionError else "value"
    context.check(NEVER, cls, message.tag, *map(context.scalar, message.items), kind=kind)
    context.emit(ops.EXIT)
    raise Unreachable
