"""Refuses a launch that breaks what the kernel states, or what its proof of safety assumes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bytewarp.errors import LaunchError
from bytewarp.lowering.safety.contracts import Shapes, extents_of

if TYPE_CHECKING:
    from bytewarp.core.arguments.facts import Facts
    from bytewarp.core.arguments.reader import Arguments
    from bytewarp.core.variants.variant import Variant
    from bytewarp.runtime import DeviceArray
    from bytewarp.tracer.signature import ArrayType

_MOST_ADMITTED = 4096
_MOST_WORK: Any = 1 << 20  # The stubs of some NumPy releases allow only -1 and 0.
"""Whether two strided views share a byte is a hard problem. Those that would take longer are refused."""


def _is_disjoint(name: str, arguments: Arguments) -> bool:
    return name.partition(".")[0].partition("[")[0] in arguments.disjoint


def annotated(kind: ArrayType, name: str, arguments: Arguments) -> ArrayType:
    """Return an array's type as the annotation of its parameter makes it."""
    if not (arguments.disjoint and _is_disjoint(name, arguments)):
        return kind
    from bytewarp.lowering.safety.ownership import DisjointType

    return DisjointType(**vars(kind))


def check_preconditions(
    variant: Variant,
    arguments: Arguments,
    arrays: Mapping[str, DeviceArray],
    facts: Mapping[str, Facts],
    written: list[str],
) -> None:
    """Check a call's arrays, and let the variant's binders take others of the same dimensions that do not overlap."""
    options = variant.request.options
    if options.safe or options.shapes or arguments.disjoint:
        _check_shapes(options.shapes, arrays)
        disjoint = [name for name in arrays if _is_disjoint(name, arguments)]
        for name in disjoint:
            # An unaligned or byte-swapped array reaches the device as a packed copy, which would hide its layout.
            given = arguments.arrays[name]
            _check_layout(name, given if isinstance(given, np.ndarray) else arrays[name])
        _check_overlaps(arrays, disjoint, written if options.safe else [])
        dimensions = tuple(known.dimensions for known in facts.values())
        variant.admitted.add(dimensions)
        if len(variant.admitted) > _MOST_ADMITTED:
            variant.admitted.intersection_update([dimensions])


def _check_shapes(shapes: Shapes, arrays: Mapping[str, DeviceArray]) -> None:
    names: dict[str, tuple[int, str]] = {}
    for argument, text in shapes:
        if argument not in arrays:
            raise LaunchError(f"the kernel states a shape for {argument!r}, which is not one of its arrays")
        shape, extents = tuple(arrays[argument].shape), extents_of(text)
        problem = f"the kernel states the shape {text!r} for argument {argument!r}, which has shape {shape}"
        if len(shape) != len(extents):
            raise LaunchError(f"{problem}: that is {len(shape)} axes, not {len(extents)}")
        for axis, (size, extent) in enumerate(zip(shape, extents, strict=True)):
            if not extent.factor:
                continue
            side, value, source = f"{argument}.shape[{axis}] is {size}", 0, ""
            if extent.name:
                value, rest = divmod(size - extent.offset, extent.factor)
                if rest and extent.name not in names:
                    raise LaunchError(f"{problem}: {side}, which is not {extent.text} for any whole {extent.name}")
                value, source = names.setdefault(extent.name, (value, f" because {side}"))
            if size != (wanted := extent.factor * value + extent.offset):
                raise LaunchError(
                    f"{problem}: {side}, but {f'{extent.text} is' if source else 'must be'} {wanted}{source}"
                )


def _check_layout(name: str, array: DeviceArray | np.ndarray[Any, Any]) -> None:
    if _overlaps_itself(array):
        raise LaunchError(
            f"argument {name!r} is a DisjointSlice, but may overlap itself: its shape is {tuple(array.shape)} and "
            f"its strides are {tuple(array.strides)}; pass a copy"
        )


def _check_overlaps(arrays: Mapping[str, DeviceArray], disjoint: list[str], updated: list[str]) -> None:
    """A `DisjointSlice` must share no byte with another argument, nor must what a safe kernel updates."""
    for name, other in itertools.product(dict.fromkeys([*disjoint, *updated]), arrays):
        if name != other and _share_memory(arrays[name], arrays[other]):
            role = "a DisjointSlice" if name in disjoint else "updated by a safe kernel"
            raise LaunchError(f"argument {name!r} is {role}, but overlaps argument {other!r}; pass a copy of one")


def _overlaps_itself(array: DeviceArray | np.ndarray[Any, Any]) -> bool:
    """Accept a layout in which each axis steps over all of the finer ones, as any slice or transpose does."""
    reach = array.dtype.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride < reach:
            return 0 not in array.shape
        reach += stride * max(extent - 1, 0)
    return False


class _Addresses:
    """Lets NumPy reason about the addresses of a device's array. It never reads them."""

    def __init__(self, array: DeviceArray) -> None:
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "data": (array.pointer, True),
            "shape": tuple(array.shape),
            "strides": tuple(array.strides),
            "typestr": f"|V{array.dtype.itemsize}",
        }


def _share_memory(one: DeviceArray, other: DeviceArray) -> bool:
    (low, high), (start, end) = one.byte_range, other.byte_range
    if max(low, start) >= min(high, end):
        return False
    return bool(np.may_share_memory(np.asarray(_Addresses(one)), np.asarray(_Addresses(other)), _MOST_WORK))
