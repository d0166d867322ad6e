"""Passes a list of any length as tables in device memory: one for each run-time part of an item, with a row an item."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from bytewarp.core.arguments import packing
from bytewarp.core.arguments.facts import Strided
from bytewarp.core.arguments.parameters import Parameters
from bytewarp.core.arguments.reader import Arguments
from bytewarp.errors import CompileError, LaunchError
from bytewarp.runtime import DeviceArray, Stream, to_device
from bytewarp.runtime.memory.layout import dense_strides, same_strides
from bytewarp.tracer import types
from bytewarp.tracer.semantics.list_arguments import CELL_BYTES
from bytewarp.tracer.signature import AnyRankType, ArgumentType, ArrayType, ScalarType

_Result = TypeVar("_Result")
_ANYWHERE = 0, types.I64.maximum
_MAX_CACHED_TABLES = 64


def common_type(kinds: Iterable[ArrayType]) -> ArrayType:
    """Return the type under which all of these arrays, of one dtype, can be passed."""
    first, *others = distinct = list(dict.fromkeys(kinds))
    small, packed = all(kind.small for kind in distinct), any(kind.packed for kind in distinct)
    if isinstance(first, AnyRankType) or any(kind.ndim != first.ndim for kind in others):
        return AnyRankType(first.dtype, 1, 0, small=small, packed=packed)
    unit_axis = first.unit_axis if all(kind.unit_axis == first.unit_axis for kind in others) else None
    return dataclasses.replace(first, unit_axis=unit_axis, aligned=False, small=small, packed=packed)


def array_types(arguments: Arguments, kinds: Mapping[str, ArrayType]) -> dict[str, ArrayType]:
    """Return the type of each array among the leaves. One that heads a column gets the type of the whole column."""
    columns = arguments.columns
    return {
        name: common_type(kinds[leaf.name] for leaf in columns[name]) if name in columns else kinds[name]
        for _, name, _ in arguments.leaves
        if name in kinds
    }


def address_ranges(arguments: Arguments, ranges: Mapping[str, tuple[int, int]]) -> list[tuple[int, int]]:
    """Return where each array among the leaves lies. A list's may overlap anything, so no launch compares them."""
    return [
        _ANYWHERE if name in arguments.columns else ranges[name] for _, name, _ in arguments.leaves if name in ranges
    ]


def array_row(kind: ArrayType, layout: Strided) -> tuple[int, ...]:
    """Return the parameters of an array that is passed as `kind`. Plans trace this on symbolic integers."""
    pointer, shape, strides, dtype = layout
    if isinstance(kind, AnyRankType):
        if not (0 in shape or same_strides(shape, strides, dense_strides(shape, dtype.itemsize, "C"))):
            raise CompileError(
                "the arrays of a list differ in their number of axes, and one of them is not C-contiguous",
                "make it contiguous, or give the arrays one number of axes",
            )
        return pointer, math.prod(shape)
    unit = 1 if kind.packed else dtype.itemsize
    return pointer, *shape, *(stride // unit for axis, stride in enumerate(strides) if axis != kind.unit_axis)


def array_table(kind: ArrayType, arrays: Iterable[DeviceArray]) -> bytes:
    return np.array([array_row(kind, Strided.of(array)) for array in arrays], np.int64).tobytes()


def number_table(kind: ArgumentType, values: Iterable[Any]) -> bytes:
    """Return the table of some numbers, or of an enum's members."""
    signed = isinstance(kind, ScalarType) and kind.number.type.kind == "signed"
    return b"".join(
        cell.to_bytes(CELL_BYTES, "little", signed=signed) if isinstance(cell, int) else cell.ljust(CELL_BYTES, b"\0")
        for value in values
        for cell in packing.scalar_values(kind, value)
    )


def upload(content: bytes, stream: Stream) -> DeviceArray:
    """Return a table in device memory for work on a stream. A loop over the same arrays copies it only once."""
    if not stream.capturing:
        return _upload(content, stream)
    table = _upload.__wrapped__(content, stream)
    stream.keep(table)
    return table


@functools.lru_cache(maxsize=_MAX_CACHED_TABLES)
def _upload(content: bytes, stream: Stream) -> DeviceArray:
    return to_device(np.frombuffer(content, np.int64), stream=stream)


def unrolling_if_needed(
    parameters: Parameters, values: Sequence[Any], attempt: Callable[[Parameters], _Result]
) -> _Result:
    """Compile a call by `attempt`. If that fails and lists went as tables, pass them item by item, as tuples are.

    A kernel needs that to unpack or slice a list, for example, and then keeps to it.
    """
    try:
        return attempt(parameters)
    except CompileError as error:
        if not Arguments(parameters, values, examples=True).columns:
            raise
        first_error = error
    unrolling = copy.copy(parameters)
    unrolling.unrolls_lists = True
    try:
        result = attempt(unrolling)
    except (CompileError, LaunchError) as error:
        got_further = isinstance(error, CompileError) and _line_of(error) > _line_of(first_error)
        raise (error if got_further else first_error) from None
    parameters.unrolls_lists = True
    return result


def _line_of(error: CompileError) -> float:
    """Return the line of the kernel's own function at which compiling stopped."""
    return error.location.visible()[-1].line if error.location else math.inf
