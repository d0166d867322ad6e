"""A kernel's compiled forms, looked up by Numba's argument types."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bytewarp import runtime
from bytewarp.core.kernel import Kernel
from bytewarp.core.variants.listing import CompiledKernel
from bytewarp.cuda import types
from bytewarp.tracer.signature import ArgumentType, ArrayType, ConstantType, ScalarType, TupleType
from bytewarp.tracer.values.abstract import NumberType

Key = tuple[types.Type, ...]


def example(declared: types.Type) -> Any:
    """Return what `Kernel.compile` takes for a type."""
    if isinstance(declared, types.Array):
        unit_axis = {"C": declared.ndim - 1, "F": 0}.get(declared.layout) if declared.ndim else None
        return ArrayType(declared.dtype.dtype, declared.ndim, unit_axis)
    if isinstance(declared, types.BaseTuple):
        return tuple(map(example, declared.types))
    if isinstance(declared, types.Element) and (number := NumberType.of_dtype(declared.dtype)):
        return ScalarType(number)
    if isinstance(declared, types.CPointer):
        return example(types.uintp)
    if isinstance(declared, types.NumberClass):
        return types.as_dtype(declared.instance_type).type
    if isinstance(declared, types.NoneType):
        return None
    raise NotImplementedError(f"bytewarp.cuda does not support compiling ahead of a launch for {declared}")


def _declared(kind: ArgumentType) -> types.Type:
    if isinstance(kind, ArrayType):
        layout = {0: "F", kind.ndim - 1: "C"}.get(-1 if kind.unit_axis is None else kind.unit_axis, "A")
        return types.Array(types.from_dtype(kind.dtype), kind.ndim, layout)
    if isinstance(kind, TupleType):
        return types.BaseTuple.from_types(map(_declared, kind.items))
    if isinstance(kind, ScalarType):
        return types.from_dtype(kind.number.dtype)
    return types.typeof(kind.value) if isinstance(kind, ConstantType) else types.Opaque(type(kind).__name__)


class Overload:
    """A kernel for one signature. It is compiled when it is asked about."""

    def __init__(self, kernel: Kernel, key: Key) -> None:
        self._kernel, self._key = kernel, key

    @functools.cached_property
    def listing(self) -> CompiledKernel:
        return self._kernel.compile(*map(example, self._key))

    @functools.cached_property
    def function(self) -> runtime.Function:
        device = runtime.current_device()
        listing = self._kernel.compile(*map(example, self._key), arch=device.arch)
        return self._kernel._load(listing._variant, device).function

    def inspect_asm(self, cc: Any = None) -> str:
        return self.listing.ptx

    def inspect_llvm(self) -> str:
        return self.listing.llvm

    def max_cooperative_grid_blocks(self, blockdim: Any, dynsmemsize: int = 0) -> int:
        """Return how many blocks fit the device at once."""
        threads, device = math.prod(runtime.as_triple(blockdim, "block")), runtime.current_device()
        # A launch may have used code that is more specialised, and takes more registers.
        launched = [it.loaded[device].function for it in self._kernel._table.variants() if device in it.loaded]
        blocks = min(function.occupancy(threads, dynsmemsize) for function in (self.function, *launched))
        return blocks * device.multiprocessors


class Overloads(Mapping[Any, Overload]):
    """Lists the declared signatures, or else those that have been launched. Any signature may be looked up."""

    def __init__(self, kernel: Kernel, declared: Sequence[Key]) -> None:
        self._kernel = kernel
        launched = (tuple(map(_declared, variant.request.types)) for variant in kernel._table.variants())
        self._keys = dict.fromkeys(declared or launched)

    def __getitem__(self, signature: Any) -> Overload:
        return Overload(self._kernel, types.as_signature(signature).args)

    def __contains__(self, signature: Any) -> bool:
        return types.as_signature(signature).args in self._keys

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
