"""Tensor maps: the host's description of an array and of the boxes that TMA copies from or to it."""

from __future__ import annotations

import collections
import contextlib
import operator
from collections.abc import Iterable
from typing import Any, cast

from bytewarp.core.arguments.annotations import Const
from bytewarp.core.arguments.facts import Strided
from bytewarp.core.descriptors import Descriptor, Shape, Tiling, check_map, refuse
from bytewarp.core.interception import interceptor
from bytewarp.core.launch import arrays, program, symbolic
from bytewarp.lowering.intrinsics.tensor import tiles
from bytewarp.lowering.launcher import Register
from bytewarp.runtime import Device, cpu_device, read_array

_TRACED_AT = 4, 64, 1024
"""Maps of one kind get a plan when this many have missed the plans."""
_MAX_KINDS = 1024

_misses: collections.Counter[tuple[Any, ...]] = collections.Counter()


class TensorMap:
    """An array of 1 to 5 axes, as a kernel argument that `tma.load` and `tma.store` copy boxes of.

    `box` is the shape of one copy, in the array's own order of axes. `swizzle` is that of the tiles at the other end.
    A kernel can read `shape`, and the constants `box`, `dtype` and `swizzle`.
    """

    box: Const[Shape]
    swizzle: Const[int | None]

    def __init__(self, array: Any, box: int | Iterable[int], swizzle: int | None = None) -> None:
        if interceptor() is not None:  # The array has no memory yet. The map is made again when the launch runs.
            self.shape, self.box, self.swizzle = array.shape, cast(Shape, box), swizzle
            self.descriptor = Descriptor(array, cast(Tiling, None))
            return
        self.shape, self.dtype, tiling = _plans.launch(array, box, swizzle)
        self.box, self.swizzle, self.descriptor = tiling.box, swizzle, Descriptor(array, tiling)

    def __repr__(self) -> str:
        return f"TensorMap(shape={self.shape}, dtype={self.dtype}, box={self.box}, swizzle={self.swizzle})"


def _check(array: Any, box: Any, swizzle: int | None) -> tuple[Shape, Any, Tiling]:
    """Check the arguments of `TensorMap`, and return its shape, dtype and tiling."""
    view = read_array(array, "a tensor map's array")
    try:
        sides = tuple(map(operator.index, box if isinstance(box, Iterable) else (box,)))
    except TypeError:
        raise refuse(f"the box must be integers, not {box!r}") from None
    if not isinstance(swizzle, int | None) or swizzle not in tiles.SWIZZLES:
        raise refuse(f"the swizzle must be one of {tiles.SWIZZLES}, not {swizzle!r}")
    tiling, device = check_map(Strided.of(view), sides, swizzle), view.device
    if len(_misses) >= _MAX_KINDS:
        _misses.clear()
    _misses[kind := (type(array), device, view.dtype, sides, swizzle)] += 1
    if _misses[kind] in _TRACED_AT:
        with contextlib.suppress(Exception):  # Maps of this kind stay with this function.
            symbolic.require(program.is_available())
            _plans.add(_trace((array, box, swizzle), device if isinstance(device, Device) else cpu_device))
    return view.shape, view.dtype, tiling


def _trace(arguments: tuple[Any, ...], device: Device) -> program.Plan:
    """Return a plan that does as `_check` does, for the same box and any array of this class and dtype."""
    steps = program.Program()
    array, box, swizzle = (
        symbolic.Ref(steps, steps.load(Register.ARGUMENTS, program.WORD * index), value)
        for index, value in enumerate(arguments)
    )
    swizzle.expect_is(swizzle.value)
    sides = tuple(int(side.integer()) for side in (box.items() if isinstance(box.value, Iterable) else (box,)))
    layout = arrays.read_array(array, device, written=False).layout
    result = symbolic.box(steps, (layout.shape, layout.dtype, check_map(layout, sides, swizzle.value)))
    steps.call("Py_IncRef", result)
    return steps.finish(result)


_plans = program.Plans(_check)
