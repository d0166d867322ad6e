"""What each decoded instruction, other than a terminator, does to abstract values."""

from __future__ import annotations

import builtins
import difflib
import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.decode.program import Instruction, Op
from bytewarp.tracer.interpret import cases, iteration
from bytewarp.tracer.interpret.frame import Frame
from bytewarp.tracer.intrinsic import WithOnly
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import containers, patterns, text
from bytewarp.tracer.semantics.presence import bound
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import UNBOUND, Abstract, Cell, Reference, Static, Tuple


def execute(frame: Frame, instruction: Instruction, arguments: list[Abstract]) -> Sequence[Abstract]:
    """Return the values of the instruction's targets."""
    op = instruction.op
    if op in _WITH_CONTEXT:
        return (_WITH_CONTEXT[op](frame.tracer, instruction.data, *arguments),)
    if op in _WITH_FRAME:
        return (_WITH_FRAME[op](frame, instruction.data, *arguments),)
    assert op is Op.UNPACK
    return _unpack(frame.tracer, arguments[0], len(instruction.targets), instruction.data)


def _global(frame: Frame, name: str) -> Abstract:
    reads, namespace = frame.tracer.reads, frame.body.globals
    value = reads.entry(namespace, name)
    if value is MISSING:
        value = vars(builtins).get(name, MISSING) if frame.internal else reads.entry(vars(builtins), name)
    if value is MISSING:
        known = [*frame.body.code.co_varnames, *map(str, namespace), *vars(builtins)]
        close = difflib.get_close_matches(name, known, 1, 0.75)
        hint = f"did you mean `{close[0]}`?" if close else "define it before the launch, or pass it as an argument"
        if hasattr(math, name) and len(name) > 1 and not close:
            hint = f"did you mean `math.{name}`?"
        raise CompileError(f"name '{name}' is not defined", hint)
    return frame.tracer.adopt(value)


def _function(frame: Frame, code: Any, defaults: Abstract, keywords: Abstract, cells: Abstract) -> Abstract:
    context = frame.tracer
    given = [
        None if isinstance(value, Static) and value.value is None else value for value in (defaults, keywords, cells)
    ]
    return abstract.Closure(
        (
            Tuple(context.unpack(defaults) if given[0] else ()),
            context.content(keywords) if given[1] else abstract.Dict((), ()),
            *(cells.items if isinstance(cells, Tuple) else ()),
        ),
        abstract.Body.of(code, frame.body.globals),
    )


def _import(frame: Frame, name: str, level: Abstract, names: Abstract) -> Abstract:
    context = frame.tracer
    try:
        module = importlib.__import__(
            name, frame.body.globals, None, context.static(names, "names") or (), context.static(level, "a level")
        )
    except ImportError as error:
        raise CompileError(str(error)) from None
    return Static(context.reads.module(module.__name__))


def load_cell(context: Context, name: str, cell: Abstract) -> Abstract:
    if isinstance(cell, Static):
        value = context.reads.attribute(cell.value, "cell_contents")
        return bound(context, UNBOUND if value is MISSING else context.adopt(value), name)
    content = context.content(cell)
    assert isinstance(content, Cell)
    return bound(context, content.items[0], name)


def _store_cell(context: Context, name: str, cell: Abstract, value: Abstract) -> None:
    if not isinstance(cell, Reference):
        raise CompileError(
            f"a kernel cannot assign to `{name}`, which belongs to the host", "write to an array instead"
        )
    context.mutate(cell, Cell([value]))


def _special(context: Context, name: str, owner: Abstract) -> Abstract:
    method = context.special(context.plain(owner), name)
    if method is None:
        raise CompileError(
            f"{context.describe(owner)} cannot be used in a kernel's `with` statement",
            "use a class whose __enter__ and __exit__ are written in Python",
        )
    assert isinstance(method, abstract.Method)
    function = method.items[0]
    if isinstance(function, Static) and isinstance(function.value, WithOnly):
        return method.with_item(0, Static(function.value.in_with))
    return method


def _call(context: Context, names: tuple[str, ...] | None, callee: Abstract, *arguments: Abstract) -> Abstract:
    count = len(arguments) - len(names or ())
    return context.call(callee, arguments[:count], dict(zip(names or (), arguments[count:], strict=True)))


def _call_unpacked(context: Context, _: None, callee: Abstract, items: Abstract, *mapping: Abstract) -> Abstract:
    return context.call(callee, context.unpack(items), containers.entries(context, mapping[0]) if mapping else {})


def _unpack(context: Context, iterable: Abstract, count: int, starred: int | None) -> list[Abstract]:
    if starred is None:
        return iteration.unpack_exactly(context, iterable, count)
    items = context.unpack(iterable)
    if len(items) < count - 1:
        raise CompileError(f"cannot unpack {len(items)} values into {count - 1} variables and a starred one")
    end = len(items) - (count - 1 - starred)
    return [*items[:starred], context.allocate(abstract.List(items[starred:end])), *items[end:]]


_WITH_FRAME: dict[Op, Callable[..., Any]] = {Op.GLOBAL: _global, Op.FUNCTION: _function, Op.IMPORT: _import}
_WITH_CONTEXT: dict[Op, Callable[..., Any]] = {
    Op.CONSTANT: lambda context, value: abstract.lift(value),
    Op.MOVE: lambda context, _, value: value,
    Op.LOAD: lambda context, name, value: bound(context, value, name),
    Op.CLEAR: lambda context, _: UNBOUND,
    Op.NEW_CELL: lambda context, _, value: context.allocate(Cell([value])),
    Op.LOAD_CELL: load_cell,
    Op.STORE_CELL: _store_cell,
    Op.ATTRIBUTE: lambda context, name, owner: context.attribute(owner, name),
    Op.SPECIAL: _special,
    Op.SET_ATTRIBUTE: lambda context, name, owner, value: context.set_attribute(owner, name, value),
    Op.ITEM: lambda context, _, *operands: context.operate("getitem", *operands),
    Op.SET_ITEM: lambda context, _, *operands: context.operate("setitem", *operands),
    Op.DELETE_ITEM: lambda context, _, *operands: context.operate("delitem", *operands),
    Op.OPERATOR: lambda context, name, *operands: context.operate(name, *operands),
    Op.CALL: _call,
    Op.CALL_UNPACKED: _call_unpacked,
    Op.TUPLE: lambda context, _, *items: Tuple(items),
    Op.LIST: lambda context, _, *items: context.allocate(abstract.List(items)),
    Op.SET: lambda context, _, *items: containers.new_set(context, items),
    Op.DICT: lambda context, _, *items: containers.new_dict(context, zip(items[::2], items[1::2], strict=True)),
    Op.SLICE: lambda context, _, *items: abstract.Slice(items),
    Op.APPEND: lambda context, _, owner, item: containers.extend(context, owner, [item]),
    Op.EXTEND: lambda context, _, owner, items: containers.extend(context, owner, context.unpack(items)),
    Op.UPDATE: lambda context, strict, owner, mapping: containers.update(context, owner, mapping, strict),
    Op.TO_TUPLE: lambda context, _, items: Tuple(context.unpack(items)),
    Op.FORMAT: lambda context, conversion, value, spec: text.formatted(context, value, spec, conversion),
    Op.CONCATENATE: lambda context, _, *pieces: text.concatenate(context, pieces),
    Op.ITERATE: lambda context, _, iterable: iteration.iterate(context, iterable),
    Op.LENGTH: lambda context, _, subject: context.operate("len", subject),
    Op.IS_SEQUENCE: lambda context, _, subject: patterns.fits_pattern(context, subject, Sequence),
    Op.IS_MAPPING: lambda context, _, subject: patterns.fits_pattern(context, subject, Mapping),
    Op.MATCH_KEYS: lambda context, _, subject, keys: patterns.match_keys(context, subject, keys),
    Op.MATCH_CLASS: lambda context, count, *operands: cases.by_cases(
        context, operands, functools.partial(patterns.match_class, context, count)
    ),
}
