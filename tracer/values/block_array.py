"""The protocol through which the library's functions also serve arrays that a whole block holds."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any


class BlockArray:
    """The base of a device class that stands for an array whose elements lie in several threads, as a tile's do.

    NumPy's functions reach one through `__array_ufunc__` and `__array_function__`. These methods do the rest:

    - `__kernel_map__(function, *operands)` is `broadcasting.map_elements`;
    - `__kernel_rearranged__(shape, locate)` is `array_values.rearranged`;
    - `__kernel_reduce__(reduction, axis, dtype, keepdims, initial, ddof)` runs a `Reduction`;
    - `__kernel_accumulate__(ufunc, axis, dtype)` is `ufunc.accumulate`;
    - `__kernel_gather__(array, index)` and `__kernel_scatter__(array, index, value)` read and write an array in memory,
      where the instance is the value or a part of the index.
    """

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __getitem__(self, index: Any) -> Any: ...
