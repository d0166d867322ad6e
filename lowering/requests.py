"""How a transform or a pass makes requests to the launcher. `tracer.requests` has their data.

Each function names a parameter of the kernel by its SSA value, which may have been widened since. An array goes by its
pointer. A view that starts elsewhere, or a number that was computed, is no parameter.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.backends.protocol import Program
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Module, Parameter, Value
from bytewarp.tracer.requests import GRADIENT_ALIGNMENT, Coarsening, Extra, GradientOf, Question, Scratch, TensorMapOf

VECTOR_BYTES = 16
_TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT = 128, 64


def request_value(module: Module, value: Value, limit: int) -> int | None:
    """Return an integer parameter's value if it is from 0 to `limit`, and None if it is not or is declined."""
    if isinstance(value, Constant):
        return int(value.value)
    position = _position(module, value) if value.type.is_integer else None
    return None if position is None else module.requests.ask(Question("value", position, limit))


def request_alignment(module: Module, value: Value, limit: int) -> int:
    """Return a power of two up to `limit` that divides an address or an integer. Unless declined, the greatest."""
    if limit < 1 or limit.bit_count() != 1:
        raise CompileError(f"an alignment must be a power of two, not {limit}")
    position = _position(module, value)
    if position is None:
        return 1
    known = module.parameters[position].alignment
    return limit if known >= limit else module.requests.ask(Question("alignment", position, limit)) or known


def equal_parameters(module: Module) -> dict[Value, list[Value]]:
    """Return for each extent or count the others with its value in this launch. That is only a guess at what to ask."""
    groups: dict[int, list[Value]] = {}
    for parameter, known, value in zip(
        module.kernel.parameters, module.parameters, module.requests.values, strict=False
    ):
        if value is not None and known.nonnegative:
            groups.setdefault(value, []).append(parameter)
    return {each: [it for it in group if it is not each] for group in groups.values() if group[1:] for each in group}


def request_within(module: Module, lesser: Value, greater: Value) -> bool:
    """Say whether one integer parameter is at most another."""
    return bool(module.requests.ask(Question("within", *map(module.kernel.parameters.index, (lesser, greater)))))


def request_may_hold(module: Module, array: int, count: int) -> bool:
    """Say whether the array at this position may have `count` elements. It cannot if all its extents are short."""
    extras = dict(enumerate(module.requests.extras, len(module.parameters) - len(module.requests.extras)))
    extents = _parts(module, extra.array if isinstance(extra := extras.get(array), GradientOf) else array, "shape")
    return any(module.requests.ask(Question("large", it, round(count ** (1 / len(extents))))) for it in extents)


def request_coarsening(module: Module, axis: int, factor: int, min_threads: int) -> Value:
    """Return the user's number of blocks along an axis, and let the launcher start a `factor`th of them."""
    return _append(module, Coarsening(axis, factor, min_threads))


def request_scratch(
    module: Module, size: int, *factors: Value | Literal["blocks", "threads"], zeroed: bool = False, name: str = ""
) -> Value:
    """Return a pointer to `size` bytes times each factor, in global memory that only one launch uses.

    A factor is an integer parameter or constant, or else "blocks" or "threads", for their number in the grid.
    """
    varying: list[int | Literal["blocks", "threads"]] = []
    for factor in factors:
        if isinstance(factor, str) and factor in ("blocks", "threads"):
            varying.append(factor)
        elif not (isinstance(factor, Value) and factor.type.is_integer):
            raise CompileError(f'a factor of scratch memory is an integer value, "blocks" or "threads", not {factor!r}')
        elif isinstance(factor, Constant):
            size *= max(factor.value, 0)
        elif (position := _position(module, factor)) is not None:
            varying.append(position)
        else:
            raise CompileError("the size of scratch memory must follow from the launch, not from a computed number")
    if size < 0:
        raise CompileError(f"scratch memory cannot have {size} bytes")
    return _append(module, Scratch(size, tuple(varying), zeroed, name))


def request_tensor_map(
    module: Module, array: Value, box: Sequence[int], swizzle: int | None = None, axes: Sequence[int] | None = None
) -> Value | None:
    """Return the descriptor of a `TensorMap` of an array argument, or None if TMA cannot copy that array.

    With `axes`, the map is of `array.transpose(axes)`.
    """
    position = _position(module, array)
    if position is None or module.parameters[position].alignment < VECTOR_BYTES:
        return None
    name, dimensions = module.parameters[position].name, dimensions_of(module, array)
    if len(box) != len(dimensions):
        raise CompileError(f"a box of {name!r} must have {len(dimensions)} sides, not {len(box)}")
    if axes is not None and sorted(axes) != list(range(len(box))):
        raise CompileError(f"{tuple(axes)} is not an order of the axes of {name!r}")

    def reaches(value: Value, least: int) -> bool | None:
        answer = module.requests.ask(Question("at_least", module.kernel.parameters.index(value), least))
        return None if answer is None else bool(answer)

    if dimensions[axes[-1] if axes else -1].stride is not None:
        return None
    for extent, stride in dimensions:
        if extent.type is not types.I32 or not reaches(extent, 1):
            return None
        if stride is not None and not reaches(stride, 1) and reaches(extent, 2) is not False:
            return None
    return _append(module, TensorMapOf(position, tuple(box), swizzle, tuple(axes) if axes else None))


class Dimension(NamedTuple):
    """The parameters that describe one axis of an array argument. The contiguous axis has no stride."""

    extent: Value
    stride: Value | None


def dimensions_of(module: Module, array: Value) -> list[Dimension]:
    """Return the axes of an array argument, and none for any other value."""
    if (position := _position(module, array)) is None:
        return []
    name, rank = module.parameters[position].name, len(_parts(module, position, "shape"))
    values = {it.name: value for it, value in zip(module.parameters, module.kernel.parameters, strict=True)}
    return [Dimension(values[f"{name}.shape[{axis}]"], values.get(f"{name}.strides[{axis}]")) for axis in range(rank)]


def request_gradient(module: Module, array: Value, dtype: Any, **promises: Any) -> Value:
    """Return a pointer to the gradient of an array argument: a C-ordered array of its shape, which the caller gives."""
    position = _position(module, array)
    if position is None or array.type is not types.GLOBAL:
        raise CompileError("only an array argument has a gradient array")
    return _append(module, GradientOf(position, np.dtype(dtype).name, **promises))


def _parts(module: Module, array: int, attribute: str) -> list[int]:
    """Return the positions of the parameters that hold an array's "shape" or its "strides"."""
    prefix = f"{module.parameters[array].name}.{attribute}["
    return [position for position, parameter in enumerate(module.parameters) if parameter.name.startswith(prefix)]


def _position(module: Module, value: Value) -> int | None:
    parameters = module.kernel.parameters
    if value.type is types.I64 and value not in parameters:
        widenings = (it for it in module.kernel.operations() if it.opcode is ops.CONVERT and it.result is value)
        value = next((it.operands[0] for it in widenings if it.operands[0].type is types.I32), value)
    return parameters.index(value) if value in parameters else None


def _append(module: Module, extra: Extra) -> Value:
    """Return the kernel's parameter for an extra. Equal requests share one, unless they are for scratch memory."""
    extras = module.requests.extras
    if extra not in extras or isinstance(extra, Scratch):
        module.parameters.append(_parameter(extra, len(extras)))
        module.kernel.parameters.append(Value(module.parameters[-1].type))
        extras.append(extra)
        return module.kernel.parameters[-1]
    return module.kernel.parameters[extras.index(extra) - len(extras)]


def _parameter(extra: Extra, number: int) -> Parameter:
    if isinstance(extra, TensorMapOf):
        return Parameter(f"<tensor map {number}>", types.GENERIC, _TENSOR_MAP_ALIGNMENT, blob_size=_TENSOR_MAP_BYTES)
    if isinstance(extra, Coarsening):
        return Parameter("<blocks>", types.I64)
    if isinstance(extra, Scratch):
        return Parameter(f"<scratch {number}>", types.GLOBAL, VECTOR_BYTES)
    assert isinstance(extra, GradientOf), "only the tracer captures arrays"
    return Parameter(f"<gradient {number}>", types.GLOBAL, GRADIENT_ALIGNMENT, exclusive=True)


@contextlib.contextmanager
def parameters_kept(module: Module, culprit: str) -> Iterator[None]:
    """Refuse any change to the kernel's parameters but a request, since launches would not follow it."""
    expected, extras = list(module.parameters), module.requests.extras
    known = len(extras)
    yield
    expected += [_parameter(extra, number) for number, extra in enumerate(extras[known:], known)]
    # Giving up the promise that nothing else reaches an array is harmless.
    pairs = zip(module.parameters, expected, strict=False)
    kept = all(now in (before, dataclasses.replace(before, exclusive=False)) for now, before in pairs)
    if not (kept and len(module.parameters) == len(module.kernel.parameters) == len(expected)):
        raise CompileError(
            f"{culprit} changed the kernel's parameters, which every launch packs from its arguments",
            "to add one, call extend.request_scratch or another request",
        )


def apply_requests(program: Program) -> None:
    """Tell the back end the alignments that were granted, and which arrays are also reached through a tensor map."""
    parameters, requests = program.module.parameters, program.module.requests
    for question in requests.questions:
        parameter = parameters[question.position]
        if question.kind == "alignment" and parameter.type is types.GLOBAL:
            alignment = max(parameter.alignment, requests.ask(question) or 1)
            parameters[question.position] = dataclasses.replace(parameter, alignment=alignment)
    for position, extra in enumerate(requests.extras, len(parameters) - len(requests.extras)):
        if isinstance(extra, TensorMapOf):
            parameters[extra.array] = dataclasses.replace(parameters[extra.array], exclusive=False)
            if position in program.written:
                program.written = tuple(sorted({*program.written, extra.array}))
