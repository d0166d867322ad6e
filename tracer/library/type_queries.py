"""NumPy's functions that ask about a value's type, and those that have nothing to do in a kernel."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.compile_time import static_assert
from bytewarp.tracer.library.registry import composite, implements
from bytewarp.tracer.semantics import folding
from bytewarp.tracer.semantics.array_values import asarray
from bytewarp.tracer.values.abstract import Abstract, Array, number_type
from bytewarp.tracer.values.describe import class_of, is_block_array


@composite(np.result_type)
@Primitive
def _result_type(context: Context, *arrays_and_dtypes: Abstract) -> Abstract:
    def example(value: Abstract) -> Any:
        if isinstance(value, Array) or is_block_array(value, context.heap):
            value = context.attribute(value, "dtype")
        if (number := number_type(value)) is not None:
            return class_of(value, context.heap)(0) if number.weak else number.dtype
        return context.static(value, "a dtype")

    return folding.evaluate(context, np.result_type, *(example(context.plain(it)) for it in arrays_and_dtypes))


implements(np.isscalar)(lambda element: isinstance(element, (int, float, complex, str, bytes, np.generic)))
composite(np.iscomplexobj)(lambda x: asarray(x).dtype.kind == "c")
composite(np.isrealobj)(lambda x: asarray(x).dtype.kind != "c")


@implements(np.errstate)
class _ErrorState:
    """A kernel's floats never warn or raise, so only a request for that can be met."""

    def __init__(self, **handlers: Any) -> None:
        is_quiet = all([handler in ("ignore", None) for handler in handlers.values()])
        static_assert(is_quiet, "in a kernel, np.errstate can only 'ignore': test the result with np.isfinite")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: None) -> None:
        pass
