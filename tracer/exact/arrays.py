"""Traces steps on rows, slices and small vectors, and refuses those in which a kernel could differ from NumPy."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.decode import Instruction, Op
from bytewarp.tracer.decode.program import IN_PLACE
from bytewarp.tracer.exact import wrappers
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.ufunc_costs import COSTLY, cost_of
from bytewarp.tracer.semantics import array_values, broadcasting, gathers
from bytewarp.tracer.semantics.array_operators import UFUNCS
from bytewarp.tracer.semantics.elements import element, for_each_index, set_element
from bytewarp.tracer.semantics.rules import CAPACITY
from bytewarp.tracer.semantics.slicing import restrided, strides_of
from bytewarp.tracer.values.abstract import (
    Abstract,
    Array,
    Expression,
    List,
    Method,
    Mixed,
    NumberType,
    Static,
    Tuple,
    number_type,
)
from bytewarp.tracer.values.describe import class_of

_NAMES = {
    "map": "where clip round around copy array asarray flip transpose roll diff cumsum cross "
    "zeros_like ones_like empty_like",
    "reshape": "ravel reshape",
    "lookup": "searchsorted interp",
    "reduce": "sum prod min max amin amax mean median var std argmin argmax any all count_nonzero trace linalg.norm",
    "product": "dot vdot inner",
    "outer": "outer ufunc.outer",
    "create": "zeros ones empty full arange linspace eye",
    "matrix": "linalg.inv linalg.solve linalg.det linalg.cholesky",
    "join": "concatenate stack hstack vstack",
}
KINDS: dict[Any, str] = {sum: "reduce"} | dict.fromkeys((np.ndarray.astype, np.ndarray.flatten, np.ndarray.conj), "map")
KINDS |= {np.sort: "sort"} | {
    function: kind
    for kind, names in _NAMES.items()
    for name in names.split()
    for function in (operator.attrgetter(name)(np), *[vars(np.ndarray)[name] for _ in {name} & vars(np.ndarray).keys()])
}
"""The functions and methods of arrays that the dialect has besides ufuncs, by how their results' shapes arise."""
PROPERTIES = frozenset({"shape", "size", "ndim", "dtype", "T", "real", "imag"})
_KEYWORDS = frozenset({"axis", "keepdims", "dtype", "ddof", "ord", "side", "num", "endpoint"})
_NEVER_TRUNCATE = ("argmin", "argmax", "count_nonzero", "where", "_like", "searchsorted")
_MAX_CASES = 4
_PLAIN_ON_COMPLEX = (np.add, np.subtract, np.multiply, np.negative, np.conjugate, np.matmul)


def ufunc_of(function: Any) -> Any:
    """Return the ufunc behind an operator, and any other function as it is."""
    name = function.__name__
    if function is not abs and getattr(function, "__module__", "") != "_operator":
        return function
    return UFUNCS.get(getattr(operator, f"__{name[1:]}__").__name__ if name in IN_PLACE else name, function)


def type_of(value: Abstract) -> NumberType | None:
    return NumberType.of_dtype(value.dtype) if isinstance(value, Array) else number_type(value)


def applies(context: Context, function: Any, values: Sequence[Abstract]) -> bool:
    """Say whether NumPy makes a call one on arrays."""
    if function in (operator.getitem, operator.setitem, operator.contains):
        return function is not operator.contains and isinstance(values[0], Array)
    if any(isinstance(value, Array) for value in values) or (function in KINDS and function not in wrappers.FUNCTIONS):
        return True
    is_numpy = type(function) is np.ufunc or any(number and not number.weak for number in map(number_type, values))
    return is_numpy and any(array_values.is_sequence(context, value) for value in values)


def is_write_back(context: Any, step: Instruction, owner: Abstract, index: Abstract, value: Abstract) -> bool:
    """Recognise the store that ends `a[index] += b`, where the view has been updated already."""
    if not (isinstance(owner, Array) and isinstance(value, Array)) or gathers.has_index_arrays(context, index):
        return False
    made = {name: it for block in context.frame.program.blocks for it in block.instructions for name in it.targets}
    return ends_update(step, made) and isinstance(context.operate("getitem", owner, index), Array)


def ends_update(step: Instruction, made: Mapping[str, Instruction]) -> bool:
    """Say whether a store is the last step of `a[index] += b`, given the step that assigns each register."""
    update = made.get(step.arguments[2], step)
    item = made.get(update.arguments[0], step) if update.op is Op.OPERATOR and update.data in IN_PLACE else step
    return item.op is Op.ITEM and item.arguments == step.arguments[:2]


def apply(context: Context, function: Any, values: Sequence[Abstract], keywords: dict[str, Abstract]) -> Abstract:
    """Trace a subscript of an array, or an operator or function on arrays."""
    if function is operator.setitem:
        return _assign(context, *values)
    if function is operator.getitem:
        result = context.operate("getitem", *values)
        if isinstance(result, Array) and not result.ndim:
            raise CompileError("it makes an array with no axes")
        return _evaluated(context, result, True) if gathers.has_index_arrays(context, values[1]) else result
    if function in (min, max, sum) and len(values) == 1 and isinstance(values[0], Array) and values[0].ndim == 1:
        return context.call(function, values, keywords)
    if KINDS.get(function) == "reshape" and (keywords or not isinstance(values[0], Array)):
        raise CompileError(f"it calls {function.__name__} with these arguments")
    return _call(context, function, values, keywords)


def _call(context: Context, function: Any, values: Sequence[Abstract], keywords: dict[str, Abstract]) -> Abstract:
    ufunc, name, kind = ufunc_of(function), function.__name__, KINDS.get(function)
    is_ufunc = type(ufunc) is np.ufunc
    count = ufunc.nin if is_ufunc else 3 if kind in ("map", "create", "lookup") or function is np.ufunc.outer else 2
    count = len(values) if kind == "reshape" else count
    outputs = [*values[count:], *[keywords[key] for key in keywords if is_ufunc or key not in _KEYWORDS]]
    has_order = any(isinstance(it, Static) and type(it.value) is str and it.value in ("F", "K", "A") for it in values)
    if not (is_ufunc or kind) or has_order or len(outputs) > is_ufunc or (is_ufunc and keywords.keys() - {"out"}):
        raise CompileError(f"it calls {name} with these arguments")
    expected, values = _host_result(context, function, values, keywords), values[:count]
    numbers = [number for number in map(type_of, values) if number is not None]
    kinds = {number.dtype.kind for number in numbers[:1]}
    if (name == "conj" and kinds != {"c"}) or (name.endswith("round") and not kinds & {"f", "c"}):
        raise CompileError(f"NumPy's {name} may give the same array again")
    if kind in ("lookup", "sort"):
        table = values[function is np.interp]
        is_odd = any(it.complex or it.dtype == np.uint64 for it in numbers)
        if is_odd or not isinstance(table, Array) or len(numbers) < len(values) - 1:
            raise CompileError(f"it calls {name} with these arguments")
        context.call(wrappers.assert_sortable if kind == "sort" else wrappers.assert_ascending, [table])
    if is_ufunc and type(expected) is tuple and expected[0].kind in "iu":
        for value in values:  # A Python int must fit even if no element is ever read.
            if class_of(value, context.heap) is int:
                context.call(expected[0].type, [value])
    if (is_ufunc or name == "clip") and (wrapper := _wrapper(ufunc, values, numbers)) is not None:
        wrapped = Method((Static(wrapper), Static(ufunc if is_ufunc else np.clip)))
        result = broadcasting.map_elements(context, wrapped, values)
    elif name == "astype" and kinds == {"f"} and not keywords and type(expected) is tuple and expected[0].kind == "i":
        return broadcasting.map_elements(context, expected[0].type, values[:1])  # Each element must fit.
    else:
        rules: Any = context.options.rules
        total, wrapper = rules.reduction(context, function, values, keywords), None
        result = total or context.call(function, values, {} if is_ufunc else keywords)
    for target in [values[0]] if name in IN_PLACE else outputs:
        if not isinstance(target, Array) or any(getattr(value, "ndim", 0) > target.ndim for value in values):
            raise CompileError(f"the result of {name} does not fit its output")
        if wrapper is None and not outputs:
            return result
        context.operate("setitem", target, ..., result)
        return target
    found = (result.dtype, result.ndim) if isinstance(result, Array) else class_of(result, context.heap)
    is_integer = (number := type_of(result)) is not None and number.type.is_integer
    truncates = is_integer and any(it.type.is_float for it in numbers) and not name.endswith(_NEVER_TRUNCATE)
    if truncates or (expected is not None and found != expected) or getattr(result, "ndim", 1) == 0:
        raise CompileError(f"{name} would give {context.describe(result)}, which may differ from NumPy's")
    is_square = _is_square(ufunc, values)
    if kind in ("reduce", "product", "lookup") or (is_ufunc and cost_of(ufunc) >= COSTLY and not is_square):
        return _evaluated(context, result, ufunc is np.power and is_integer)
    return result


def sum_of_rows(
    context: Context, function: Any, values: Sequence[Abstract], keywords: dict[str, Abstract]
) -> Abstract | None:
    """Trace a sum that leaves the last axis as NumPy runs it, a row at a time, if there is room for the totals."""
    array, axis = values[0], keywords.get("axis", values[-1])
    if (
        function not in (np.sum, np.ndarray.sum)
        or not isinstance(array, Array)
        or axis is array
        or {*keywords} - {"axis"}
    ):
        return None
    axes = broadcasting.normalised_axes(context, axis, array.ndim)
    if array.ndim - 1 in axes or array.dtype.kind != "f" or context.options.rules.capacity <= CAPACITY:
        return None
    return context.call(_add_rows, [array, tuple(axes)])


def _add_rows(array: Any, axes: tuple[int, ...]) -> Any:
    left = tuple([axis for axis, _ in enumerate(array.shape) if axis not in axes])
    totals = _local_zeros(tuple([array.shape[axis] for axis in left]))
    strides = [0 if axis in axes else strides_of(totals)[left.index(axis)] for axis, _ in enumerate(array.shape)]
    for_each_index(array.shape, _add_element, restrided(totals, array.shape, strides), array)
    return totals.astype(array.dtype)


_local_zeros = Primitive(lambda context, shape: array_values.in_local_memory(context, context.call(np.zeros, [shape])))


def _add_element(index: tuple[int, ...], totals: Any, array: Any) -> None:
    set_element(totals, index, element(totals, index) + element(array, index))


def _is_square(ufunc: Any, values: Sequence[Abstract]) -> bool:
    return ufunc is np.power and isinstance(values[1], Static) and repr(values[1].value) == "2"


def _wrapper(ufunc: Any, values: Sequence[Abstract], numbers: list[NumberType]) -> Any:
    """Return what must be applied to each element in the ufunc's place, if anything."""
    if ufunc is np.power and numbers and numbers[0].type.kind == "bool":
        raise CompileError("it takes a power of booleans")
    if any(number.complex for number in numbers):
        return None if ufunc in _PLAIN_ON_COMPLEX else wrappers.complex_ufunc
    if ufunc is np.power and not _is_square(ufunc, values) and any(number.type.is_float for number in numbers):
        return wrappers.array_power
    return wrappers.clipping if ufunc.__name__ == "clip" else wrappers.WRAPPERS.get(ufunc)


def _evaluated(context: Context, result: Abstract, may_fail: bool) -> Abstract:
    """Compute a costly expression once if there is room. One that can raise must do so even if it is never read."""
    if not isinstance(result, Array) or not isinstance(result.source, Expression):
        return result
    if context.options.rules.capacity > CAPACITY:
        return array_values.kept(context, result)
    if may_fail:
        context.call(for_each_index, [result.shape, _read, result])
    return result


def kept_if_reused(context: Any, step: Instruction, result: Abstract) -> Abstract:
    """Compute an operator's result once if a variable holds it for several uses within one iteration."""
    if not isinstance(result, Array) or step.data in IN_PLACE or step.targets[0].startswith("$"):
        return result
    program, (name,) = context.frame.program, step.targets
    uses = sum(name in it.arguments for block in program.blocks for it in block.instructions)
    is_carried = any(name in loop.assigned & program.blocks[header].live for header, loop in program.loops.items())
    return _evaluated(context, result, False) if uses > 1 and not is_carried else result


def _read(index: tuple[int, ...], array: Any) -> None:
    element(array, index)


def _assign(context: Context, array: Abstract, index: Abstract, value: Abstract) -> Abstract:
    if broadcasting.is_array_like(context, value):
        kinds = array_values.to_array(context, value).dtype.kind + context.array(array, "this").dtype.kind
        if kinds in ("fi", "fu", "ci", "cu", "cf"):
            raise CompileError(f"it assigns {context.describe(value)} to {context.describe(array)}")
    if isinstance(value, Array) and value.source is None and not gathers.has_index_arrays(context, index):
        view = context.operate("getitem", array, index)
        if isinstance(view, Array) and view.ndim == 1 and view.source is None:
            before = context.call(np.copy, [value])
            context.operate("setitem", view, ..., before)
            return context.call(wrappers.assert_unchanged, [view, value, before])
    return context.operate("setitem", array, index, value)


def _host_result(context: Context, function: Any, values: Sequence[Abstract], keywords: dict[str, Abstract]) -> Any:
    """Return the class of NumPy's result, or its dtype and axes, or None if the samples' shapes do not suit it."""

    def sample(value: Abstract, case: int) -> Any:
        content = value.cases[case % len(value.tag)] if isinstance(value, Mixed) else context.content(value)
        if isinstance(content, (Tuple, List)):
            return (tuple if isinstance(content, Tuple) else list)(sample(item, case) for item in content.items)
        if isinstance(content, Array):
            return np.ones((3,) * content.ndim, content.dtype)
        if isinstance(content, Static) or (number := number_type(content)) is None:
            return getattr(content, "value", None)
        return number.dtype.type(1).item() if number.weak else number.dtype.type(1)

    results = []
    for case in range(_MAX_CASES):
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
                result = function(
                    *[sample(it, case) for it in values], **{k: sample(v, case) for k, v in keywords.items()}
                )
        except ValueError:
            return None
        except (TypeError, OverflowError, Warning) as error:
            raise CompileError(f"NumPy objects to {function.__name__}: {error}") from None
        results.append((result.dtype, result.ndim) if type(result) is np.ndarray else type(result))
    if len(set(results)) > 1:
        raise CompileError(f"the type of {function.__name__}'s result depends on the path taken")
    return results[0]
