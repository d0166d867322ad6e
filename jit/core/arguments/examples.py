"""Describes the example arguments of `Kernel.compile`, which need be on no device."""

from __future__ import annotations

import numpy as np

from bytewarp.core.arguments import packing
from bytewarp.core.arguments.facts import array_facts
from bytewarp.core.arguments.reader import Arguments, SomeArray
from bytewarp.runtime import borrow, read_array
from bytewarp.tracer.requests import ParameterValues
from bytewarp.tracer.signature import ArgumentType, ArrayType, BlobType


def describe_examples(arguments: Arguments) -> tuple[dict[str, ArrayType], list[tuple[int, int]], ParameterValues]:
    """Return each array's type and range of addresses, and the parameters' values as far as the examples tell them."""
    kinds, ranges = {}, []
    values: list[packing.Value | None] = []
    for kind, name, value in arguments.leaves:
        if isinstance(value, ArgumentType):
            values += [None] * len(value.parameters(name))
            if isinstance(value, ArrayType):
                kinds[name] = value
                ranges.append((0, 0))
        elif isinstance(kind, (SomeArray, BlobType)):
            array = read_array(arguments.arrays[name], f"argument {name!r}")
            if isinstance(array, np.ndarray):
                usable = array.dtype.isnative and array.flags.aligned
                array = borrow(array if usable else np.empty(array.shape, array.dtype.newbyteorder("=")))
            facts = array_facts(name, array)
            kinds[name] = facts.type
            ranges.append(array.byte_range)
            values += [array.pointer, *facts.dimensions] if isinstance(kind, SomeArray) else [None]
        else:
            values += packing.scalar_values(kind, value)
    return kinds, ranges, packing.integers(values)
