"""Refuses a launch that breaks what the kernel states, or what its proof of safety assumes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from bytewarp.core.arguments.facts import Strided, overlaps
from bytewarp.errors import LaunchError
from bytewarp.lowering.safety.contracts import Shapes, extents_of
from bytewarp.runtime.memory.layout import may_overlap, overlaps_itself

if TYPE_CHECKING:
    from bytewarp.core.arguments.reader import Arguments
    from bytewarp.core.variants.variant import Variant
    from bytewarp.tracer.signature import ArrayType

_MAX_WORK: Any = 1 << 20  # The stubs of some NumPy releases allow only -1 and 0.
"""Whether two strided views share a byte is a hard problem. Those that would take longer are refused."""


def _is_disjoint(name: str, arguments: Arguments) -> bool:
    return name.partition(".")[0].partition("[")[0] in arguments.disjoint


def annotated(kind: ArrayType, name: str, arguments: Arguments) -> ArrayType:
    """Return an array's type as the annotation of its parameter makes it."""
    if not (arguments.disjoint and _is_disjoint(name, arguments)):
        return kind
    from bytewarp.lowering.safety.ownership import DisjointType

    return DisjointType(**vars(kind))


def has_preconditions(variant: Variant, arguments: Arguments) -> bool:
    """Return whether `check_preconditions` has anything to check."""
    options = variant.request.options
    return bool(options.safe or options.shapes or arguments.disjoint or _embedded_arrays(variant))


def check_preconditions(
    variant: Variant, arguments: Arguments, arrays: Mapping[str, Strided], written: list[str]
) -> None:
    """Check a launch's arrays. Plans trace this on symbolic integers."""
    options = variant.request.options
    _check_shapes(options.shapes, arrays)
    disjoint = [name for name in arrays if _is_disjoint(name, arguments)]
    for name in disjoint:
        _check_layout(name, arrays[name])
    _check_overlaps(arrays, disjoint, written if options.safe else [])
    for name, embedded in itertools.product(written, _embedded_arrays(variant)):
        if _share_memory(arrays[name], Strided.of(embedded)):
            raise LaunchError(
                f"argument {name!r} is written, and shares memory with a global array that the kernel reads from a "
                "copy; read it through the argument"
            )


def _embedded_arrays(variant: Variant) -> list[Any]:
    """Return the host arrays whose elements are compiled into a variant."""
    return [guard.holder for guard in variant.guards if guard.kind == "array"]


def _check_shapes(shapes: Shapes, arrays: Mapping[str, Strided]) -> None:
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


def _check_layout(name: str, array: Strided) -> None:
    if overlaps_itself(array.shape, array.strides, array.dtype.itemsize):
        raise LaunchError(
            f"argument {name!r} is a DisjointSlice, but may overlap itself: its shape is {tuple(array.shape)} and "
            f"its strides are {tuple(array.strides)}; pass a copy"
        )


def _check_overlaps(arrays: Mapping[str, Strided], disjoint: list[str], updated: list[str]) -> None:
    """A `DisjointSlice` must share no byte with another argument, nor must what a safe kernel updates."""
    for name, other in itertools.product(dict.fromkeys([*disjoint, *updated]), arrays):
        if name != other and _share_memory(arrays[name], arrays[other]):
            role = "a DisjointSlice" if name in disjoint else "updated by a safe kernel"
            raise LaunchError(f"argument {name!r} is {role}, but overlaps argument {other!r}; pass a copy of one")


def _share_memory(one: Strided, other: Strided) -> bool:
    if not overlaps(one.byte_range, other.byte_range):
        return False
    first, second = ((tuple(map(int, it.shape)), tuple(map(int, it.strides)), it.dtype.itemsize) for it in (one, other))
    return may_overlap(int(one.pointer) - int(other.pointer), first, second, _MAX_WORK)
