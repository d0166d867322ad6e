"""Describes the example arguments of `Kernel.compile`, which need be on no device."""

from __future__ import annotations

import numpy as np

from bytewarp.core.arguments import lists, packing
from bytewarp.core.arguments.facts import array_facts
from bytewarp.core.arguments.reader import Arguments, SomeArray
from bytewarp.runtime import borrow, read_array
from bytewarp.tracer.requests import ParameterValues
from bytewarp.tracer.signature import ArgumentType, ArrayType, BlobType


def describe_examples(arguments: Arguments) -> tuple[dict[str, ArrayType], list[tuple[int, int]], ParameterValues]:
    """Return each array's type and range of addresses, and the parameters' values as far as the examples tell them."""
    kinds, ranges, parameters = {}, {}, {}
    for name, given in arguments.arrays.items():
        if isinstance(given, ArrayType):
            kinds[name], ranges[name] = given, (0, 0)
            continue
        array = read_array(given, f"argument {name!r}")
        if isinstance(array, np.ndarray):
            usable = array.dtype.isnative and array.flags.aligned
            array = borrow(array if usable else np.empty(array.shape, array.dtype.newbyteorder("=")))
        facts = array_facts(name, array)
        kinds[name], ranges[name], parameters[name] = facts.type, array.byte_range, (array.pointer, *facts.dimensions)
    values: list[packing.Value | None] = []
    for kind, name, value in arguments.leaves:
        if isinstance(value, ArgumentType):
            values += [None] * len(value.parameters(name))
        elif name in arguments.columns or isinstance(kind, BlobType):
            values.append(None)
        else:
            values += parameters[name] if isinstance(kind, SomeArray) else packing.scalar_values(kind, value)
    return lists.array_types(arguments, kinds), lists.address_ranges(arguments, ranges), packing.integers(values)
