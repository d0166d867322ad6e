"""The public algorithms, with their results' shapes."""

import math
from typing import Any

import numpy as np

from bytewarp.kernels.algorithms import functions
from bytewarp.kernels.algorithms.functions import result_dtype
from bytewarp.kernels.arrays import Shape
from bytewarp.kernels.declaration import declare
from bytewarp.kernels.repeats import repeatable


def _reduced(x: Any, axis: int | None) -> Shape:
    return () if axis is None else (*x.shape[:axis], *x.shape[axis:][1:])


def _lines(x: Any, axis: int | None) -> Shape:
    return (math.prod(x.shape),) if axis is None else tuple(x.shape)


reduce = declare(
    repeatable(functions.reduce),
    result=lambda function, x, axis, dtype: (_reduced(x, axis), result_dtype(function, x.dtype, dtype)),
)
segmented_reduce = declare(
    repeatable(functions.segmented_reduce),
    result=lambda function, x, offsets, dtype: ((offsets.shape[0] - 1,), result_dtype(function, x.dtype, dtype)),
)
scan = declare(
    repeatable(functions.scan),
    result=lambda function, x, axis, dtype: (_lines(x, axis), result_dtype(function, x.dtype, dtype)),
)
sort = declare(repeatable(functions.sort), result=lambda x, axis: (_lines(x, axis), x.dtype))
argsort = declare(repeatable(functions.argsort), result=lambda x, axis: (_lines(x, axis), np.int64))
select = declare(functions.select, result=lambda x: ((None,), x.dtype))
unique = declare(functions.unique, result=lambda x: ((None,), x.dtype))
