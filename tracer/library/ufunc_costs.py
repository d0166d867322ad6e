"""What a ufunc costs for each element, which decides whether it is repeated, stored or left to NumPy."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np
from numpy.lib.introspect import opt_func_info

COSTLY = 20
"""The cost, in additions, of a function that takes a series or a loop."""
_COSTLY_NAMES = re.compile(
    r"(arc)?(sin|cos|tan)[h2]?|(log|exp)(?!ical).*|.*power|floor_divide|remainder|fmod|hypot|cbrt|gcd|lcm|matmul"
)
_VECTORISED = "expm1 log10 log1p tan sinh cosh arcsin arccos arctan arctan2 arcsinh arccosh arctanh cbrt power".split()
"""NumPy has AVX-512 loops for these, where kernels call the C library for each element."""
_VECTORISED_IN_FLOAT32 = ("sin", "cos")
_LIBM_NANOSECONDS = 9
"""The extra nanoseconds that the C library takes for each element of those, on one core."""
_NANOSECONDS_PER_BYTE = 0.2
"""The cost of storing an operand and a result that fusion would have kept in registers."""


def cost_of(function: Any, is_complex: bool = False) -> int:
    """Return the work for one element, counted in additions. A function that is not NumPy's is taken to be special."""
    if function is not getattr(np, name := function.__name__, None):
        return 2 * COSTLY
    if _COSTLY_NAMES.fullmatch(name):
        return COSTLY
    divides = function in (np.divide, np.reciprocal, np.sqrt) or (is_complex and function in (np.absolute, np.sign))
    return 5 if divides else 1


@functools.cache
def numpy_is_faster(ufunc: np.ufunc, dtype: np.dtype[Any], cores: int) -> bool:
    """Say whether NumPy's vector loop is so much faster than a CPU kernel that it pays not to fuse it."""
    name = ufunc.__name__
    if dtype not in (np.float32, np.float64) or _LIBM_NANOSECONDS / cores < _NANOSECONDS_PER_BYTE * dtype.itemsize:
        return False
    loops: Any = opt_func_info(f"^{name}$").get(name, {})
    target = loops.get(dtype.char * ufunc.nargs, {}).get("current", "baseline")
    if name in _VECTORISED_IN_FLOAT32:
        return dtype == np.float32 and not target.startswith("baseline")
    return name in _VECTORISED and ("AVX512" in target or "X86_V4" in target)
