"""Keeps a number on the device if its only use is in array work, as in `x / x.sum()` or `y += w[k] * x`.

Reading it would wait for the device, and end a replay. A temporary holds a `LateNumber` in its place, which is settled
just before its one use, so the user's code never sees one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import DTYPES, Unsupported
from bytewarp.acceleration.operations.indexing import element_index, stores_by_kernel
from bytewarp.tracer.decode import Instruction, Op

_REDUCTIONS = {
    function.__name__: function
    for function in (np.sum, np.prod, np.max, np.min, np.mean, np.var, np.std, np.any, np.all, np.argmax, np.argmin)
} | {"norm": np.linalg.norm}
_ARITHMETIC = "add sub mul truediv floordiv mod".split()
_TAKING = ({*_ARITHMETIC, *"lt le gt ge eq ne".split()}, {f"i{name}" for name in _ARITHMETIC})
"""The operators that may take one on either side, and those that may only on the right."""


def operands_among(body: Sequence[Instruction], outliving: set[str]) -> set[str]:
    """Return a block's temporaries that may be an element or a reduction, and whose only use could take one late."""
    uses = Counter(name for step in body for name in step.arguments)
    makers = {name: step for step in body for name in step.targets if name[0] == "$"}

    def is_slice(name: str) -> bool:
        maker = makers.get(name)
        return maker is not None and (
            maker.op is Op.SLICE or maker.op is Op.TUPLE and any(map(is_slice, maker.arguments))
        )

    def may_be_number(maker: Instruction) -> bool:
        if maker.op is Op.CALL:
            return getattr(makers.get(maker.arguments[0]), "data", None) in [*_REDUCTIONS]
        return maker.op is Op.ITEM and not is_slice(maker.arguments[1])

    taken: list[str] = []
    for step in body:
        if step.op is Op.SET_ITEM or (step.op is Op.OPERATOR and step.data in _TAKING[1]):
            taken += step.arguments[-1:]
        elif step.op is Op.OPERATOR and step.data in _TAKING[0]:
            taken += step.arguments
    return {name for name in {*taken} & makers.keys() - outliving if uses[name] == 1 and may_be_number(makers[name])}


def reduced_whole(callee: Any, arguments: tuple[Any, ...]) -> Array | None:
    """Return the array of a call like `np.sum(array)` or `array.sum()`."""
    if type(callee) is BuiltinFunctionType and type(callee.__self__) is np.ndarray:
        callee, arguments = _REDUCTIONS.get(callee.__name__), (callee.__self__, *arguments)
    if len(arguments) != 1 or not any(callee is known for known in _REDUCTIONS.values()):
        return None
    return array if type(array := arguments[0]) is np.ndarray and array.ndim > 0 and array.dtype in DTYPES else None


class LateNumber:
    """A NumPy scalar, as an array with no axes that nothing else can write."""

    def __init__(self, engine: Engine, array: Array, source: Array | None = None) -> None:
        self._engine, self._array, self._source = engine, array, source

    @classmethod
    def element(cls, engine: Engine, array: Array, index: Any) -> LateNumber | None:
        """Return `array[index]`, if that is one element which the host lacks. It is copied only before a write."""
        items = element_index(index)
        if items is None or len(items) != array.ndim or array.dtype not in DTYPES or not engine.is_away(array):
            return None
        try:
            source = array[(*items, ...)]
            return cls(engine, engine.result(nodes.filled(engine.load(source), ())), source)
        except (LookupError, OverflowError, Unsupported):
            return None

    def beside(self, other: Any) -> Any:
        """Return the operand for an operator that also takes `other`."""
        if type(other) is np.ndarray and other.ndim and other.dtype in DTYPES:
            if other.size >= self._engine.smallest or self._engine.is_away(other):
                return self._array
        return self._read()

    def into(self, owner: Any, index: Any) -> Any:
        """Return the value for `owner[index] = value`. NumPy converts an array more leniently than a scalar."""
        fits = type(owner) is np.ndarray and np.can_cast(self._array.dtype, owner.dtype)
        return self.beside(owner if fits and stores_by_kernel(self._engine, owner, index) else None)

    def _read(self) -> Any:
        self._engine.commit()
        buffer = self._engine.find(self._array)
        if self._source is not None and buffer is not None and buffer.pending is not None:  # It has not changed.
            self._engine.expose_element(self._source)
            return self._source[()]
        self._engine.expose(self._array)
        return self._array[()]
