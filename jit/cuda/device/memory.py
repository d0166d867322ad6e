"""`shared.array`, `local.array` and `const.array_like`, and arrays at an address."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from bytewarp.cuda.semantics.numbers import dtype_of, primitive, type_of
from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsics.memory import spaces
from bytewarp.tracer.context import Context, NeedsConstant
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Module, Operation, Value, zero
from bytewarp.tracer.types import I64, SHARED
from bytewarp.tracer.values.abstract import Abstract, Array, Layout, Static, Tuple, from_ssa, natural_alignment


def _shape(context: Context, shape: Abstract) -> Any:
    try:
        return context.static(shape, "the shape of a shared or local array")
    except NeedsConstant as error:
        error.hint = "use literals, globals or closure variables; cuda.shared.array(0, dtype) is sized by the launch"
        raise


@primitive("shared.array")
def _shared_array(context: Context, shape: Abstract, dtype: Abstract, alignment: Any = None) -> Abstract:
    """Return an array that a block shares. With the shape 0, it is the launch's dynamic shared memory."""
    if _shape(context, shape) in (0, (0,)):
        return context.call(spaces.dynamic_shared, [dtype_of(context, dtype)])
    boundary = max(context.static(alignment, "the alignment") or 0, 16)
    array = context.call(spaces.shared, [shape, dtype_of(context, dtype), boundary])
    rules, allocation = context.options.rules, context.block.operations[-1]
    if not getattr(rules, "inline", False) and context.location is not None:
        place = tuple(context.location._replace(caller=None))
        allocation.attributes["site"] = (getattr(rules, "instance", ""), *place, allocation.attributes["size"])
    return array


def instance_name(context: Context, function: object, arguments: Sequence[Abstract]) -> str:
    """Return a name for a device function and the types of its arguments, in which a constant is just a number."""

    def type_name(value: Abstract) -> str:
        if isinstance(value, Tuple):
            return f"({', '.join(map(type_name, value.items))})"
        return str(type_of(value) or context.describe(value))

    return f"{id(function)}{type_name(Tuple(arguments))}"


def unite_shared_arrays(module: Module) -> None:
    """Give all calls of a device function the same shared arrays, of which inlining has made copies."""
    first: dict[Hashable, Operation] = {}
    for block in module.kernel.blocks:
        for operation in block.operations:
            if operation.opcode is ops.SHARED and "site" in operation.attributes:
                site = operation.attributes.pop("site")
                if site not in first:
                    first[site] = Operation(ops.SHARED, [], [Value(SHARED)], operation.attributes, operation.location)
                operation.opcode, operation.attributes = ops.OFFSET, {"scale": 1}
                operation.operands = [first[site].result, zero(I64)]
    module.kernel.blocks[0].operations[:0] = first.values()


@primitive("local.array")
def _local_array(context: Context, shape: Abstract, dtype: Abstract, alignment: Any = None) -> Abstract:
    """Return an array of the thread's own."""
    if (context.static(alignment, "the alignment") or 0) > 16:
        raise CompileError("bytewarp.cuda does not support a local array's alignment above 16")
    return context.call(spaces.local, [_shape(context, shape), dtype_of(context, dtype)])


@primitive("const.array_like")
def _array_like(context: Context, ndarray: Abstract) -> Abstract:
    """Return a global NumPy array as a read-only array in constant memory."""
    array = context.array(ndarray, "the argument of const.array_like")
    if array.layout.writable:
        raise CompileError("const.array_like needs a global NumPy array, or one of the kernel's closure")
    try:
        return context.call(spaces.constant, [array])
    except CompileError:
        return array  # It is already a read-only table in global memory, which gives the same values.


def _at_pointer(name: str, step: int) -> Any:
    @primitive(name)
    def rule(context: Context, ptr: Abstract, shape: Abstract, dtype: Any = None) -> Array:
        """View the memory at a pointer as a contiguous array."""
        source, shape = context.array(ptr, f"the first argument of {name}"), context.plain(shape)
        element = source.dtype if isinstance(dtype, Static) and dtype.value is None else dtype_of(context, dtype)
        extents = [from_ssa(context.index(it), True) for it in (shape.items if isinstance(shape, Tuple) else [shape])]
        strides: list[Abstract] = [Static(1)]
        for extent in extents[::step][:-1]:
            strides.append(context.operate("mul", strides[-1], extent))
        layout = Layout(element, element.itemsize, natural_alignment(element), False, source.layout.writable)
        return Array.of(source.pointer, extents, strides[: len(extents)][::step], layout)

    return rule


carray, farray = _at_pointer("carray", -1), _at_pointer("farray", 1)


def allow_aliasing(module: Module) -> None:
    """Assume nothing about who else reaches an array, since an integer argument may be its address."""
    module.parameters[:] = [dataclasses.replace(parameter, exclusive=False) for parameter in module.parameters]


class shared:
    array = _shared_array


class local:
    array = _local_array


class const:
    array_like = _array_like
