"""`reduce`: a whole array combined by a function of two numbers."""

from __future__ import annotations

from typing import Any

from bytewarp import runtime
from bytewarp.cuda.cudadrv.devicearray import auto_device
from bytewarp.cuda.cudadrv.driver import native_stream
from bytewarp.cuda.dispatcher import jit
from bytewarp.kernels.algorithms.elements import Operator
from bytewarp.kernels.algorithms.lines import Queue, as_lines
from bytewarp.kernels.algorithms.reduction import reduce_lines
from bytewarp.runtime import DeviceArray


class Reduce:
    """Makes a reduction of a function that is associative."""

    def __init__(self, functor: Any) -> None:
        function = jit(functor, device=True)
        self._combine = lambda left, right: left.dtype.type(function(left, right))

    def __call__(self, arr: Any, size: int | None = None, res: Any = None, init: Any = 0, stream: Any = 0) -> Any:
        """Combine `init` and the first `size` elements. Return the result, or put it in the device array `res`."""
        if arr.ndim != 1:
            raise TypeError("a reduction takes a 1-D array")
        values, initial = DeviceArray.of(auto_device(arr[:size], stream)[0]), arr.dtype.type(init)
        queue = Queue(runtime.as_stream(native_stream(stream) or values.stream))
        result = queue.empty((1,), values.dtype) if res is None else DeviceArray.of(auto_device(res)[0])
        if len(values):
            lines, out = as_lines(0, values, result[:1])
            reduce_lines(queue, Operator(self._combine, values.dtype), lines, out, initial)
        else:
            result[0] = initial
        return result[0] if res is None else None
