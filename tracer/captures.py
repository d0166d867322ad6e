"""Device arrays that a kernel reads from a global, a cell or an attribute, where they are not arguments.

The layout of such an array is compiled in, and its address is an extra parameter. A helper is traced apart from the
kernel, so the trace leaves a marker for the address, which is then passed down through the calls.
"""

from __future__ import annotations

from typing import Any

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Module, Opcode, Operation, Parameter, Value, zero
from bytewarp.tracer.requests import CapturedArray
from bytewarp.tracer.values.abstract import Array, Layout, Static, natural_alignment

_ADDRESS = Opcode("captured", doc="The address of the captured array with this `number`.")
"""A marker that never leaves the tracer."""


def capture(context: Context, value: Any) -> Array | None:
    """Return the view of a device array of any library, or None if the value is not one."""
    if (found := context.reads.capture(value)) is None:
        return None
    number, (dtype, shape, strides, alignment) = found
    if not types.is_supported(dtype):
        raise CompileError(f"kernels cannot use a global array of {dtype}")
    unit = 1 if any(stride % dtype.itemsize for stride in strides) else dtype.itemsize
    reach = sum(abs(stride) * extent for stride, extent in zip(strides, shape, strict=True)) // unit
    small = max((reach, *shape)) <= types.I32.maximum
    layout = Layout(dtype, unit, min(alignment, natural_alignment(dtype)) if unit > 1 else 1, small)
    (pointer,) = context.emit(_ADDRESS, [], [types.GLOBAL], number=number, alignment=alignment)
    return Array.of(pointer, map(Static, shape), [Static(stride // unit) for stride in strides], layout)


def _markers(module: Module) -> list[Operation]:
    return [it for function in module.functions.values() for it in function.operations() if it.opcode is _ADDRESS]


def pass_addresses(module: Module) -> None:
    """Give every function a parameter for each captured array, in place of the markers."""
    markers = _markers(module)
    for number, alignment in sorted({(it.attributes["number"], it.attributes["alignment"]) for it in markers}):
        module.parameters.append(Parameter(f"<captured {number}>", types.GLOBAL, alignment))
        module.requests.extras.append(CapturedArray(number))
        for function in module.functions.values():
            function.parameters.append(Value(types.GLOBAL))
            for operation in function.operations():
                if operation.opcode is ops.CALL:
                    operation.operands.append(function.parameters[-1])
                elif operation.opcode is _ADDRESS and operation.attributes["number"] == number:
                    operation.opcode, operation.attributes = ops.OFFSET, {"scale": 1}
                    operation.operands = [function.parameters[-1], zero(types.I64)]


def refuse_captures(module: Module) -> None:
    """Raise if a function that no launch supplies with parameters has captured an array."""
    for marker in _markers(module):
        raise CompileError("only a kernel can use a global device array", "pass it as an argument", marker.location)
