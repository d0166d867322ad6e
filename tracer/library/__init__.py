"""What Python's and NumPy's own functions and methods do in a kernel."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.library import (  # noqa: F401  Each one fills the tables.
    array_creation,
    array_members,
    builtin_functions,
    complex_math,
    container_members,
    einsum,
    exception_members,
    iterables,
    linalg,
    numeric,
    products,
    real_math,
    reductions,
    selection,
    sequences,
    shapes,
    singular_values,
    sorting,
    summation,
    text_and_times,
    type_queries,
    ufuncs,
)
from bytewarp.tracer.library.registry import FUNCTIONS, METHODS, PROPERTIES
from bytewarp.tracer.options import UFUNC_EXTENSIONS
from bytewarp.tracer.values.abstract import Abstract, Method, Static
from bytewarp.tracer.values.describe import class_of


def implementation(callee: Any) -> Any:
    """Return the Primitive or device function that stands for a host callable, or None."""
    found = FUNCTIONS.get(id(callee))
    if found is None and isinstance(callee, type) and issubclass(callee, np.generic):
        concrete = callee.__module__ == "ml_dtypes" or callee in np.sctypeDict.values()
        if concrete and types.is_supported(np.dtype(callee)):
            return Method((Static(numeric.cast), Static(np.dtype(callee))))
    return found


def attribute(context: Context, owner: Abstract, name: str) -> Abstract | None:
    """Return an attribute of a number, array or built-in container, or None."""
    for cls in class_of(owner, context.heap).__mro__:
        if cls is np.ufunc and callable(vars(cls).get(name)) and (cls, name) not in METHODS:
            for module in UFUNC_EXTENSIONS:
                importlib.import_module(module)
        if (cls, name) in PROPERTIES:
            return context.call(PROPERTIES[cls, name], [owner])
        if (cls, name) in METHODS:
            return Method((Static(METHODS[cls, name]), owner))
    return None
