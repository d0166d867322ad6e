"""Calls: finds what a callable stands for, and binds its arguments."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any, get_origin

from bytewarp.errors import CompileError
from bytewarp.tracer import overloads
from bytewarp.tracer.context import Context
from bytewarp.tracer.interpret import cases, generators
from bytewarp.tracer.interpret.frame import Interpreter
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir.ir import Opcode
from bytewarp.tracer.semantics import array_protocols, array_values, classes, folding, memory_order
from bytewarp.tracer.semantics.mixed import TakesMixed
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, Body, Closure, Dict, Static, Tuple

_CACHED = type(functools.cache(len))
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def call(
    tracer: Interpreter, callee: Abstract, arguments: Sequence[Abstract], keywords: Mapping[str, Abstract]
) -> Abstract:
    callee = tracer.plain(callee)
    if isinstance(callee, Static):
        result = _call_host(tracer, callee.value, arguments, keywords)
        if result is not None:
            return result
    elif isinstance(callee, abstract.Mixed):
        return cases.by_cases(tracer, [callee], lambda case: call(tracer, case, arguments, keywords))
    elif isinstance(callee, Closure):
        return _call_closure(tracer, callee, arguments, keywords)
    elif isinstance(callee, abstract.Method):
        result = call(tracer, callee.items[0], (callee.items[1], *arguments), keywords)
        result = array_values.with_callers_site(tracer, result, (callee, *arguments, *keywords.values()))
        function, owner = callee.items
        if isinstance(function, Static) and isinstance(owner, abstract.Array):
            return memory_order.after_call(tracer, function.value, result, (owner, *arguments, *keywords.values()))
        return result
    elif isinstance(callee, abstract.Partial):
        count = len(callee.items) - len(callee.tag)
        preset = dict(zip(callee.tag, callee.items[count:], strict=True))
        return call(tracer, callee.items[0], (*callee.items[1:count], *arguments), {**preset, **keywords})
    method = tracer.special(callee, "__call__")
    if method is not None:
        return call(tracer, method, arguments, keywords)
    if isinstance(callee, Static) and callable(callee.value):
        raise folding.unsupported(callee.value)
    is_count = abstract.number_type(callee) == abstract.WEAK_INT
    hint = "if this is torch's `x.size(axis)`, write `x.shape[axis]`" if is_count else ""
    raise CompileError(f"{tracer.describe(callee)} cannot be called", hint)


def _call_host(
    tracer: Interpreter, callee: Any, arguments: Sequence[Abstract], keywords: Mapping[str, Abstract]
) -> Abstract | None:
    reads = tracer.reads
    if (overridden := array_protocols.call(tracer, callee, arguments, keywords)) is not None:
        return overridden
    built_in = callee if isinstance(callee, Primitive) else tracer.dialect.implementation(callee)
    if built_in is not None:
        result, given = _call_built_in(tracer, built_in, arguments, keywords), (*arguments, *keywords.values())
        return memory_order.after_call(tracer, callee, array_values.with_callers_site(tracer, result, given), given)
    implementation = overloads.lookup(reads, callee)
    if implementation is not None:
        return tracer.call(implementation, arguments, keywords)
    folded = folding.call(tracer, callee, arguments, keywords)
    if folded is not None:
        return folded
    if isinstance(callee, FunctionType):
        if folding.is_foreign(callee):
            raise folding.unsupported(callee)
        _refuse_host_api(callee)
        return _call_closure(tracer, closure_of(tracer, callee, len(arguments)), arguments, keywords)
    if isinstance(callee, MethodType):
        owner = tracer.adopt(reads.fixed(callee, "__self__"))
        return tracer.call(reads.fixed(callee, "__func__"), (owner, *arguments), keywords)
    if isinstance(callee, functools.partial) and type(callee).__call__ is functools.partial.__call__:
        preset = {name: tracer.adopt(value) for name, value in reads.contents(reads.fixed(callee, "keywords"))}
        leading = [tracer.adopt(value) for value in reads.fixed(callee, "args")]
        return tracer.call(reads.fixed(callee, "func"), (*leading, *arguments), {**preset, **keywords})
    if isinstance(callee, (operator.itemgetter, operator.attrgetter)):
        return tracer.call(tracer.call(type(callee), callee.__reduce__()[1]), arguments, keywords)
    if isinstance(callee, (_CACHED, staticmethod)):
        return tracer.call(reads.attribute(callee, "__wrapped__"), arguments, keywords)
    if isinstance(get_origin(callee), type):  # As in `Pair[float](...)`.
        return tracer.call(reads.fixed(callee, "__origin__"), arguments, keywords)
    if isinstance(callee, type):
        return classes.construct(tracer, callee, arguments, keywords)
    return None


def _call_built_in(
    tracer: Interpreter, function: Any, arguments: Sequence[Abstract], keywords: Mapping[str, Abstract]
) -> Abstract:
    """Call a primitive or a function of the library, which is written for arguments of one type each."""

    def work(*values: Abstract) -> Abstract:
        named = dict(zip(keywords, values[len(arguments) :], strict=True))
        if isinstance(function, Primitive):
            return function.apply(tracer, values[: len(arguments)], named)
        return tracer.call(function, values[: len(arguments)], named)

    values = [*arguments, *keywords.values()]
    if isinstance(function, Opcode) and function.convergent:
        return work(*[cases.unify(tracer, value) for value in values])
    return work(*values) if isinstance(function, TakesMixed) else cases.by_cases(tracer, values, work)


def _refuse_host_api(function: FunctionType) -> None:
    module, name = str(function.__module__), function.__qualname__
    if module == "bytewarp.core.kernel" and name in ("Kernel.__getitem__", "Kernel.over"):
        raise CompileError("a kernel cannot launch a kernel", "call its `.function`, or launch both from the host")
    if module.startswith("bytewarp.runtime.") and "." not in name:
        hint = "call it before the launch; inside a kernel there are bw.local, bw.shared and bw.sync_threads"
        raise CompileError(f"bw.{name}() runs only on the host", hint)


def closure_of(context: Context, function: Any, given: int) -> Closure:
    """Read a host function. Its defaults are read only if `given` positional arguments may not be enough."""
    reads = context.reads
    code = reads.attribute(function, "__code__")
    defaults = reads.attribute(function, "__defaults__") if given < code.co_argcount else None
    keywords = reads.attribute(function, "__kwdefaults__") if code.co_kwonlyargcount else None
    cells = reads.fixed(function, "__closure__") if code.co_freevars else ()
    keyword_defaults = context.content(Static(keywords)) if keywords else Dict((), ())
    body = Body.of(code, reads.fixed(function, "__globals__"))
    return Closure((abstract.lift(defaults or ()), keyword_defaults, *map(Static, cells)), body)


def _call_closure(
    tracer: Interpreter, closure: Closure, arguments: Sequence[Abstract], keywords: Mapping[str, Abstract]
) -> Abstract:
    code = closure.tag.code
    if code.co_flags & _ASYNCHRONOUS:
        raise CompileError(f"kernels cannot call the async function {code.co_name}", "make it a plain function")
    registers = _bind(tracer, closure, arguments, keywords)
    registers.update(zip(code.co_freevars, closure.items[2:], strict=True))
    if code.co_flags & inspect.CO_GENERATOR:
        return generators.start(tracer, closure.tag, registers)
    return tracer.enter(closure.tag, registers)


def _bind(
    context: Context, closure: Closure, arguments: Sequence[Abstract], keywords: Mapping[str, Abstract]
) -> dict[str, Abstract]:
    """Return the value of each parameter, in order."""
    code: CodeType = closure.tag.code
    count = code.co_argcount
    names = code.co_varnames[: count + code.co_kwonlyargcount]
    values = dict(zip(names[:count], arguments, strict=False))
    rest = {}
    title = code.co_name
    if title.startswith("_") and str(closure.tag.globals.get("__name__")).startswith("bytewarp.tracer.library"):
        title = f"in a kernel, {title.strip('_')}"
    if len(arguments) > count and not code.co_flags & inspect.CO_VARARGS:
        wanted = f"{count} positional argument{'s' * (count != 1)}"
        raise CompileError(f"{title}() takes {wanted}, but got {len(arguments)}")
    for name, value in keywords.items():
        if name in names[code.co_posonlyargcount :]:
            if name in values:
                raise CompileError(f"{title}() got two values for the argument '{name}'")
            values[name] = value
        elif code.co_flags & inspect.CO_VARKEYWORDS:
            rest[name] = value
        else:
            raise CompileError(f"{title}() got an unexpected keyword argument '{name}'")
    if len(values) < len(names):
        defaults, keyword_defaults = closure.items[:2]
        assert isinstance(defaults, Tuple) and isinstance(keyword_defaults, Dict)
        values = {
            **dict(zip(reversed(names[:count]), reversed(defaults.items), strict=False)),
            **dict(zip(keyword_defaults.tag, keyword_defaults.items, strict=True)),
            **values,
        }
    for name in names:
        if name not in values:
            raise CompileError(f"{title}() is missing the argument '{name}'")
    registers = {name: values[name] for name in names}
    if code.co_flags & inspect.CO_VARARGS:
        registers[code.co_varnames[len(registers)]] = Tuple(arguments[count:])
    if code.co_flags & inspect.CO_VARKEYWORDS:
        registers[code.co_varnames[len(registers)]] = context.allocate(Dict(rest.values(), tuple(rest)))
    return registers
