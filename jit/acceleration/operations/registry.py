"""The tables of handlers, and what they share.

A handler takes the engine and then NumPy's own arguments. It returns the result, or HOST once the arrays are ready for
NumPy to do the work. If it raises, it has changed nothing, and NumPy does the work or raises the proper error.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import Unsupported

Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

HOST: Any = object()
FUNCTIONS: dict[int, Handler] = {}
"""The handlers of functions, by the function's identity."""
METHODS: dict[str, Handler] = {}
"""The handlers of methods, by name. A ufunc's methods have the prefix "ufunc."."""
_SCIPY: dict[str, Handler] = {}
"""The handlers of SciPy's functions, by names such as "ndimage.sobel". SciPy is never imported for them."""
NUMBERS: frozenset[type] = frozenset({bool, int, float, complex, *(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")})


def handles(*callees: Any) -> Callable[[H], H]:
    """Register a handler for functions, and for the methods that strings name."""

    def register(handler: H) -> H:
        for callee in callees:
            if isinstance(callee, str):
                METHODS[callee] = handler
            else:
                FUNCTIONS[id(callee)] = handler
        return handler

    return register


def handles_scipy(*names: str) -> Callable[[H], H]:
    def register(handler: H) -> H:
        _SCIPY.update(dict.fromkeys(names, handler))
        return handler

    return register


def is_scipy(callee: Any) -> bool:
    """Say whether a callable is a function that one of SciPy's subpackages exports. Those of `fft` have a class."""
    if type(callee).__name__ == "fortran":  # BLAS and LAPACK, whose routines are called "function dgemm" and the like.
        name = str(getattr(callee, "__name__", "")).rpartition(" ")[2]
        return any(getattr(sys.modules.get(f"scipy.linalg.{it}"), name, None) is callee for it in ("blas", "lapack"))
    if type(callee) is not FunctionType and type(callee).__module__ != "uarray":
        return False
    path = str(getattr(callee, "__module__", "")).split(".")[:2]
    return path[0] == "scipy" and getattr(sys.modules.get(".".join(path)), callee.__name__, None) is callee


def scipy_handler(callee: Any) -> Handler | None:
    if not is_scipy(callee):
        return None
    return _SCIPY.get(".".join([*getattr(callee, "__module__", "").split(".")[1:2], callee.__name__]))


def do(engine: Engine, function: Any, *arguments: Any, **keywords: Any) -> Any:
    """Call a NumPy function from within a handler."""
    result = FUNCTIONS[id(function)](engine, *arguments, **keywords)
    return function(*arguments, **keywords) if result is HOST else result


def on_host(engine: Engine, *operands: Any, written: Array | None = None) -> Any:
    """Leave to NumPy what it does best on the CPU, or what is not worth a copy."""
    for operand in operands:
        if type(operand) is np.ndarray:
            engine.expose(operand)
    if written is not None:
        engine.expose(written, written=True)
    engine.report.note("CPU: NumPy's own routine")
    return HOST


def is_for_numpy(engine: Engine, array: Array, *others: Any) -> bool:
    """Say whether to leave an operation that only gains on a GPU to NumPy, and if so make its arrays ready."""
    if engine.leaves_to_numpy(array.size if array.ndim else 0, [array]):
        for other in others:
            if type(other) is np.ndarray:
                engine.expose(other)
        return True
    return not engine.on_gpu and on_host(engine, array, *others) is HOST


def are_few(engine: Engine, arrays: Sequence[Array]) -> bool:
    """Say whether some arrays are on the host, and so small that even their outer product would stay there."""
    small = bool(arrays) and math.prod(array.size or 1 for array in arrays) < engine.smallest
    return small and not any(map(engine.is_away, arrays))


def operand(value: Any) -> Any:
    """Return a number or an array."""
    kind = type(value)
    if kind is np.ndarray or kind in NUMBERS:
        return value
    if kind is range and len(value):
        return np.arange(value.start, value.stop, value.step, dtype=np.int64)
    if _holds_only_numbers(value):
        return np.array(value)
    raise Unsupported(f"an operand is a {kind.__name__}")


def _holds_only_numbers(value: Any) -> bool:
    return type(value) in (list, tuple) and all(type(item) in NUMBERS or _holds_only_numbers(item) for item in value)


def array_operand(value: Any) -> Array:
    return np.asarray(operand(value))


def refuse(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise Unsupported(f"`{name}=` is not supported here")
