"""`reduce`: a whole array combined by a function of two numbers."""

from __future__ import annotations

from typing import Any

from bytewarp import runtime
from bytewarp.core.decorator import kernel
from bytewarp.cuda.cudadrv.devicearray import auto_device
from bytewarp.cuda.cudadrv.driver import native_stream
from bytewarp.cuda.dispatcher import jit
from bytewarp.lowering.intrinsics.collectives import block
from bytewarp.lowering.intrinsics.position import block_idx, global_id, global_size, thread_idx

_THREADS, _MAX_BLOCKS = 256, 1024


@kernel(boundscheck=False)
def _reduce_blocks(function: Any, values: Any, initial: Any, results: Any) -> None:
    def combine(left: Any, right: Any) -> Any:
        return values.dtype.type(function(left, right))

    if global_id() < len(values):
        total = values[global_id()]
        for i in range(global_id() + global_size(), len(values), global_size()):
            total = combine(total, values[i])
        total = block.reduce(total, combine)
        if thread_idx.x == 0:
            results[block_idx.x] = total if initial is None else combine(total, initial)


class Reduce:
    """Makes a reduction of a function that is associative and commutative."""

    def __init__(self, functor: Any) -> None:
        self._function = jit(functor, device=True)

    def __call__(self, arr: Any, size: int | None = None, res: Any = None, init: Any = 0, stream: Any = 0) -> Any:
        """Combine `init` and the first `size` elements. Return the result, or put it in the device array `res`."""
        if arr.ndim != 1:
            raise TypeError("a reduction takes a 1-D array")
        values, initial, native = auto_device(arr[:size], stream)[0], arr.dtype.type(init), native_stream(stream)
        partial = runtime.empty(min(-(-len(values) // _THREADS), _MAX_BLOCKS), values.dtype, stream=native)
        result = runtime.empty(1, values.dtype, stream=native) if res is None else auto_device(res)[0]
        if len(values):
            _reduce_blocks[len(partial), _THREADS, native](self._function, values, None, partial)
            _reduce_blocks[1, _THREADS, native](self._function, partial, initial, result)
        else:
            result[0] = initial
        return result[0] if res is None else None
