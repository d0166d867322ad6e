"""Finds the meaning of an operator from its operands, in the order that Python does."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context, NeedsConstant
from bytewarp.tracer.mir.ir import Constant, Value
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import arithmetic, array_operators, arrays, containers, flags, folding, slicing, text
from bytewarp.tracer.semantics.arithmetic import SYMBOLS
from bytewarp.tracer.semantics.broadcasting import block_method
from bytewarp.tracer.semantics.comparison import REFLECTED, compare
from bytewarp.tracer.semantics.conversion import ALWAYS, negation, pick
from bytewarp.tracer.semantics.presence import present
from bytewarp.tracer.semantics.sequence_view import SequenceView
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import (
    Abstract,
    Array,
    Dict,
    List,
    Maybe,
    Member,
    Reference,
    Scalar,
    Static,
    Tuple,
    from_ssa,
    number_type,
)
from bytewarp.tracer.values.block_array import BlockArray
from bytewarp.tracer.values.describe import class_of
from bytewarp.tracer.values.merge import member_index

_IN_PLACE = {f"i{name.rstrip('_')}": name for name in SYMBOLS if hasattr(operator, f"i{name.rstrip('_')}")}


def operate(context: Context, name: str, operands: Sequence[Abstract]) -> Abstract:
    if abstract.NumberOrArray in map(type, operands) and _takes_numbers(name, operands):
        function = Static(getattr(operator, name, divmod))
        updates_tile = name in _IN_PLACE and block_method(context, "map", operands[:1])
        updating = abstract.Method((Static(_update_view), function))
        return array_operators.by_rank(context, updating if updates_tile else function, operands)
    if name in flags.OPERATORS and (flag := flags.operate(context, name, operands)):
        return flag
    if name in _SPECIAL:
        return abstract.lift(_SPECIAL[name](context, *operands))
    if len(operands) == 1:
        return _unary(context, name, context.plain(operands[0]))
    left, right = operands
    if name in ("eq", "ne") and (isinstance(left, Maybe) or isinstance(right, Maybe)):
        return context.call(_compare_optional, [getattr(operator, name), left, right])
    left, right = context.plain(left), context.plain(right)
    result = _in_place(context, name, left, right) if name in _IN_PLACE else None
    name = _IN_PLACE.get(name, name)
    result = result or _overloaded(context, name, left, right) or _built_in(context, name, left, right)
    if result is None:
        described = f"{context.describe(left)} and {context.describe(right)}"
        raise CompileError(f"`{SYMBOLS[name]}` cannot be applied to {described}")
    return flags.mark_combined(context, (left, right), result) if name in flags.OPERATORS else result


def _update_view(function: Any, target: Any, value: Any) -> Any:
    """The result is a new object whether the target is a number or a tile, so the two paths merge into one."""
    return function(target[...] if isinstance(target, BlockArray) else target, value)


def _takes_numbers(name: str, operands: Sequence[Abstract]) -> bool:
    """Say whether an operator applies to a number wherever it applies to an array."""
    if name == "setitem":
        return isinstance(operands[0], Array)
    return _IN_PLACE.get(name, name) in SYMBOLS and "matmul" not in name


def _method(context: Context, name: str, owner: Abstract, *arguments: Abstract) -> Abstract | None:
    """Call a special method that is written in Python, unless there is none or it declines."""
    method = context.special(owner, f"__{name.rstrip('_')}__")
    result = None if method is None else context.call(method, arguments)
    return None if isinstance(result, Static) and result.value is NotImplemented else result


def _overloaded(context: Context, name: str, left: Abstract, right: Abstract) -> Abstract | None:
    if left.is_bare and right.is_bare:
        return None
    reflected = REFLECTED.get(name, f"r{name}")
    attempts = [(name, left, right), (reflected, right, left)]
    first, second = class_of(left, context.heap), class_of(right, context.heap)
    if first is not second and issubclass(second, first):
        method = f"__{reflected.rstrip('_')}__"
        if name in REFLECTED or context.reads.lookup(second, method) is not context.reads.lookup(first, method):
            attempts.reverse()
    for method, owner, other in attempts:
        result = _method(context, method, owner, other)
        if result is None and method == "ne" and (equal := _method(context, "eq", owner, other)) is not None:
            result = context.operate("not_", equal)
        if result is not None:
            return result
    return None


def _in_place(context: Context, name: str, left: Abstract, right: Abstract) -> Abstract | None:
    if left.is_bare:
        return None
    if isinstance(left, Array):
        return array_operators.in_place(context, _IN_PLACE[name], left, right)
    content = context.content(left)
    if isinstance(content, List) and name == "iadd":
        containers.extend(context, left, context.unpack(right))
    elif isinstance(content, (List, Dict)) and (made := containers.combine(context, _IN_PLACE[name], left, right)):
        changed = context.content(made)
        assert isinstance(changed, abstract.Aggregate)
        containers.replace(context, left, changed)
    else:
        return _method(context, name, left, right)
    return left


def _built_in(context: Context, name: str, left: Abstract, right: Abstract) -> Abstract | None:
    first, second = context.number(left), context.number(right)
    if number_type(first) is not None and number_type(second) is not None:
        return (compare if name in REFLECTED else arithmetic.binary)(context, name, first, second)
    if array_operators.applies_to(context, first) or array_operators.applies_to(context, second):
        return array_operators.apply(context, name, [left, right])
    if isinstance(left, Static) and isinstance(right, Static) and folding.is_immutable((left.value, right.value)):
        return folding.evaluate(context, getattr(operator, name, divmod), left.value, right.value)
    if isinstance(left, Member) != isinstance(right, Member) or _compares_by_value(context, left, right):
        for position, side in enumerate((left, right)):
            if isinstance(side, Member):
                cases = [(Static(m), right) if position == 0 else (left, Static(m)) for m in abstract.members(side.tag)]
                return pick(context, side.items[0], [context.operate(name, *case) for case in cases])
        return None
    kinds = {type(context.content(side)) for side in (left, right)}
    if name in REFLECTED and kinds in ({Tuple}, {List}):
        return context.call(containers.compare_sequences, [name, getattr(operator, name), left, right])
    if name in ("eq", "ne"):
        if kinds == {Dict}:
            return context.call(containers.compare_dicts, [name, left, right])
        if kinds in ({abstract.Range}, {abstract.Slice}) or abstract.Text in kinds:
            values = [context.static(side, "a value that is compared") for side in (left, right)]
            return folding.evaluate(context, getattr(operator, name), *values)
        return context.operate("is_" if name == "eq" else "is_not", left, right)
    return text.combine(context, name, left, right) or containers.combine(context, name, left, right)


def _compares_by_value(context: Context, *sides: Abstract) -> bool:
    """Say whether a side is a host object, or a string's or flag's enum, whose own `==` cannot be traced."""
    for side in map(context.content, sides):
        if isinstance(side, Member) and issubclass(side.tag, (str, enum.Flag)):
            return True
        if isinstance(side, Static) and not folding.is_immutable(side.value) and not callable(side.value):
            if (
                context.special(side, "__eq__") is None
                and context.reads.lookup(type(side.value), "__eq__") is not vars(object)["__eq__"]
            ):
                return True
    return False


def _unary(context: Context, name: str, operand: Abstract) -> Abstract:
    result = _method(context, name, operand)
    if result is None and number_type(operand := context.number(operand)) is not None:
        result = arithmetic.unary(context, name, operand)
    if result is None and array_operators.applies_to(context, operand):
        result = array_operators.apply(context, name, [operand])
    if result is None:
        raise CompileError(f"`{SYMBOLS[name]}` cannot be applied to {context.describe(operand)}")
    return result


def _compare_optional(comparison: Any, left: Any, right: Any) -> Any:
    if left is None or right is None:
        return comparison(left is None, right is None)
    return comparison(present(left), present(right))


def _optional_truth(value: Any) -> bool:
    return value is not None and bool(present(value))


def _optional_identity(left: Any, right: Any) -> bool:
    if left is None or right is None:
        return left is None and right is None
    return present(left) is present(right)


def truth(context: Context, value: Abstract) -> Value:
    if isinstance(value, Scalar) and not value.type.is_pointer:
        return context.cast(value.ssa, types.BOOL)
    if isinstance(value, Static) and value.is_bare:
        return Constant(types.BOOL, bool(value.value))
    if isinstance(value, Maybe) and value.tag is None:
        return truth(context, context.call(_optional_truth, [value]))
    result = _method(context, "bool", context.plain(value))
    value = context.number(value)
    result = result or _method(context, "len", value)
    if result is not None or isinstance(value, Scalar) and not value.type.is_pointer:
        return truth(context, result or value)
    content = context.content(value)
    if isinstance(content, Static):
        if folding.is_immutable(content.value):
            return Constant(types.BOOL, bool(content.value))
        if hasattr(type(content.value), "__bool__") or hasattr(type(content.value), "__len__"):
            raise CompileError(f"a kernel cannot test {context.describe(value)}", "test it on the host")
    if isinstance(content, Member):
        return truth(context, pick(context, content.items[0], [Static(bool(m)) for m in abstract.members(content.tag)]))
    if isinstance(content, abstract.Complex):
        return truth(context, context.operate("ne", content, 0))
    if isinstance(content, (Tuple, List, Dict, abstract.Range)):
        return truth(context, _length(context, value))
    if isinstance(content, Array):
        raise CompileError(f"the truth of {context.describe(value)} is ambiguous", "use .any(), .all() or len(...)")
    return ALWAYS


def _is(context: Context, left: Abstract, right: Abstract) -> Abstract:
    if isinstance(right, Maybe):
        left, right = right, left
    if isinstance(left, Maybe):
        if isinstance(right, Static) and right.value is left.tag:
            return context.operate("not_", left.items[0])
        return context.call(_optional_identity, [left, right])
    if isinstance(left, Static) and isinstance(right, Static):
        return Static(abstract.constant_key(left.value) == abstract.constant_key(right.value))
    left, right = context.plain(left), context.plain(right)
    cls = class_of(left, context.heap)
    is_view = any(issubclass(class_of(side, context.heap), SequenceView) for side in (left, right))
    if is_view and all(issubclass(class_of(side, context.heap), (list, tuple)) for side in (left, right)):
        raise NeedsConstant("a kernel cannot tell whether this is the same sequence as another", "compare their items")
    if left is right or cls is not class_of(right, context.heap):
        return Static(left is right)
    if isinstance(left, Member) or isinstance(right, Member):
        return context.operate("eq", member_index(left), member_index(right))
    if cls is bool:
        return context.operate("eq", left, right)
    if isinstance(left, Reference) and isinstance(right, Reference):
        if left.key == right.key or not (context.heap[left.key].ambiguous and context.heap[right.key].ambiguous):
            return Static(left.key == right.key)
    elif isinstance(left, Reference) or isinstance(right, Reference):
        return abstract.FALSE
    if context.location and context.location.internal and context.location.function == "__eq__":
        return abstract.FALSE  # A dataclass's `==` asks only as a shortcut.
    raise CompileError(
        f"a kernel cannot tell whether {context.describe(left)} is the same object as another", "compare their values"
    )


def _length(context: Context, value: Abstract) -> Abstract:
    value = context.plain(value)
    if isinstance(value, Array) and (value.ndim or value.layout.record):
        return arrays.shape_of(value)[0] if value.ndim else Static(len(value.dtype.names or ()))
    result = _method(context, "len", value)
    if result is not None:
        return context.call(int, [result])
    content = context.content(value)
    if isinstance(content, (Tuple, List, Dict)):
        return Static(len(content.items))
    if isinstance(content, abstract.Range):
        return context.call(slicing.count_steps, content.items)
    if isinstance(content, Static) and folding.is_immutable(content.value):
        return folding.evaluate(context, len, content.value)
    if isinstance(content, abstract.Text):
        raise CompileError("kernels cannot measure a string that holds run-time values")
    raise CompileError(f"{context.describe(value)} has no len()", _host_hint(value))


def _contains(context: Context, container: Abstract, item: Abstract) -> Abstract:
    container = context.plain(container)
    result = _method(context, "contains", container, item)
    values = MISSING if result else folding.constants(context, [container, item])
    if values is not MISSING:
        return folding.evaluate(context, operator.contains, *values)
    return context.operate("truth", result or context.call(containers.contains, [container, item]))


def _get_item(context: Context, owner: Abstract, index: Abstract) -> Abstract:
    owner = context.plain(owner)
    if isinstance(owner, Array):
        if gather := block_method(context, "gather", index.items if isinstance(index, Tuple) else [index]):
            return context.call(gather, [owner, index])
        return arrays.get(context, owner, index)
    _refuse_device_array(context, owner)
    result = _method(context, "getitem", owner, index)
    if result is not None:
        return result
    content = context.content(owner)
    if isinstance(content, (Tuple, List, Dict)):
        return containers.get(context, content, index)
    if isinstance(content, abstract.Range) and not isinstance(index, abstract.Slice):
        return context.call(containers.range_item, [content, index])
    if isinstance(content, Static) and isinstance(content.value, bytes) and isinstance(index, Scalar):
        return containers.get(context, Tuple(map(Static, content.value)), index)
    if isinstance(content, abstract.Range) or (isinstance(content, Static) and folding.is_immutable(content.value)):
        values = [context.static(value, f"an index into {context.describe(owner)}") for value in (content, index)]
        return folding.evaluate(context, operator.getitem, *values)
    if method := context.builtin_attribute(owner, "__getitem__"):
        return context.call(method, [index])
    raise CompileError(f"{context.describe(owner)} cannot be indexed", _host_hint(owner))


def _refuse_device_array(context: Context, owner: Abstract) -> None:
    """Another library's array that is a constant. Its own subscripts are host code."""
    if isinstance(owner, Static) and hasattr(type(owner.value), "__dlpack__") and not np.isscalar(owner.value):
        raise CompileError(
            f"{context.describe(owner)} cannot be indexed, because the kernel reaches it as a constant",
            "pass device arrays to the kernel as arguments, or in the closure of a function that is one",
        )


def _host_hint(owner: Abstract) -> str:
    is_container = isinstance(owner, Static) and isinstance(owner.value, (Mapping, MutableSequence))
    return "convert it on the host to a plain dict, list or tuple" if is_container else ""


def _set_item(context: Context, owner: Abstract, index: Abstract, value: Abstract) -> None:
    owner = context.plain(owner)
    if isinstance(owner, Array):
        if scatter := block_method(
            context, "scatter", [value, *(index.items if isinstance(index, Tuple) else [index])]
        ):
            context.call(scatter, [owner, index, value])
            return None
        return arrays.assign(context, owner, index, value)
    _refuse_device_array(context, owner)
    if _method(context, "setitem", owner, index, value) is None:
        containers.assign(context, owner, _mutable(context, owner), index, value)


def _delete_item(context: Context, owner: Abstract, index: Abstract) -> None:
    if _method(context, "delitem", context.plain(owner), index) is None:
        containers.delete(context, owner, _mutable(context, owner), index)


def _mutable(context: Context, owner: Abstract) -> abstract.Aggregate:
    content = context.content(owner)
    if not isinstance(content, (List, Dict)):
        hint = "use a list" if isinstance(content, Tuple) else ""
        raise CompileError(f"the items of {context.describe(owner)} cannot be changed", hint)
    return content


_SPECIAL: dict[str, Callable[..., Any]] = {
    "getitem": _get_item,
    "setitem": _set_item,
    "delitem": _delete_item,
    "len": _length,
    "contains": _contains,
    "truth": lambda context, value: from_ssa(truth(context, value), True),
    "not_": lambda context, value: from_ssa(negation(context, truth(context, value)), True),
    "is_": _is,
    "is_not": lambda context, left, right: context.operate("not_", _is(context, left, right)),
}
