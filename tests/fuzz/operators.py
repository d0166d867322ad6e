"""The number types that random programs use, and each operation on them with the type that NumPy gives it.

A template may wrap a part in `guard«...»`. The program itself has plain parentheses there. Its checked twin calls the
guard, which rules out an input that reaches one of bytewarp's documented differences from Python.
"""

import functools
import itertools
import math
import warnings
from collections import defaultdict

import ml_dtypes
import numpy as np

WEAK = (int, float, bool)
SIGNED = (np.int32, np.int64, np.int8, np.int16)
UNSIGNED = (np.uint32, np.uint64, np.uint8, np.uint16)
INTEGERS = SIGNED + UNSIGNED
FLOATS = (np.float32, np.float64, np.float16)
NARROW = (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
DTYPES = (*INTEGERS, *FLOATS, np.bool_, *NARROW)


class Undefined(Exception):
    """Python and bytewarp differ here on purpose, or NumPy's answer depends on the processor."""


def fits(value):
    """A Python int has 64 bits in a kernel."""
    if not -(2**63) <= value < 2**63:
        raise Undefined
    return value


def nonzero(value):
    """Dividing a Python float by zero gives inf or nan in a kernel."""
    if value == 0:
        raise Undefined
    return value


def within(value, dtype):
    """A float outside an integer type has no defined conversion to it."""
    limits = np.iinfo(dtype)
    if not (math.isfinite(value) and limits.min <= float(value) and math.ceil(float(value)) < limits.max):
        raise Undefined
    return value


MODULES = {"np": np, "math": math, "ml_dtypes": ml_dtypes}
GUARDS = {"fits": fits, "nonzero": nonzero} | {
    f"within_{dtype.__name__}": functools.partial(within, dtype=dtype) for dtype in INTEGERS
}


def spelling(kind):
    if kind in WEAK:
        return kind.__name__
    return f"ml_dtypes.{kind.__name__}" if kind in NARROW else f"np.{kind.__name__}"


def is_float(kind):
    return kind is float or kind in FLOATS or kind in NARROW


def is_integer(kind):
    return kind is int or kind in INTEGERS


def _conversions(source):
    for kind in WEAK + DTYPES:
        if is_float(source) and is_integer(kind):
            yield f"{spelling(kind)}(within_{'int64' if kind is int else kind.__name__}«{{}}»)"
        elif source is int and kind in INTEGERS:
            yield from (f"{spelling(kind)}({{}} & {np.iinfo(kind).max >> 1})",) * 3
            yield f"{spelling(kind)}({{}})"
        elif source not in NARROW or kind not in NARROW:
            yield f"{spelling(kind)}({{}})"


def _unary(kind):
    yield from _conversions(kind)
    yield from ("(-{})", "abs({})", "(not {})")
    if is_integer(kind):
        yield from ("(~{})", "(+{})", "({} ** 2)", "({} ** 3)", "({} >> 3)", "({} << 5)", "({} // 7)", "({} % 8)")
    if kind is int:
        yield from ("({}).bit_length()", "({}).bit_count()", "({} // -4)", "({} % -3)", "({} & 255)", "({} * 65537)")
    if kind is float:
        yield from (f"{name}(within_int64«{{}}»)" for name in ("round", "math.floor", "math.ceil", "math.trunc"))
        yield from ("math.sqrt(abs({}))", "math.isnan({})", "math.isfinite({})")
    if kind in FLOATS:
        yield from (f"np.{name}({{}})" for name in ("sqrt", "floor", "ceil", "trunc", "rint", "isnan", "isinf"))


def _binary(left, right):
    kinds = {left, right}
    if kinds & set(NARROW) and left is not right:
        return  # ml_dtypes does not treat a Python number as weak, as bytewarp does.
    yield from (f"({{}} {symbol} {{}})" for symbol in ("<", "<=", "==", "!=", ">", ">="))
    if np.uint64 in kinds and kinds & set(SIGNED):
        return  # Refused, where NumPy turns to float64.
    weak = kinds <= set(WEAK)
    divisor = "nonzero«{}»" if weak else "{}"
    yield from ("({} + {})", "({} - {})", "({} * {})") * 2
    yield f"({{}} / {divisor})"
    if left in NARROW:
        return
    divisor = divisor if float in kinds else "{}"
    yield from (f"({{}} // {divisor})", f"({{}} % {divisor})", f"divmod({{}}, {divisor})[1]")
    yield from ("({} & {})", "({} | {})", "({} ^ {})")
    yield from ("({} << ({} % 67))", "({} >> ({} % 67))", "({} ** ({} & 3))")
    if not weak:
        yield from ("({} << {})", "({} >> {})")
    if left is right:
        yield from ("min({}, {})", "max({}, {})", "({} and {})", "({} or {})")
        if left in INTEGERS:
            yield from ("np.minimum({}, {})", "np.maximum({}, {})")


def render(text, checked):
    """Spell out the guards, or remove them."""
    if not checked:
        for name in sorted(GUARDS, key=len, reverse=True):
            text = text.replace(f"{name}«", "«")
    return text.replace("«", "(").replace("»", ")")


@functools.cache
def _rows(*kinds):
    rows = []
    for template in _unary(*kinds) if len(kinds) == 1 else _binary(*kinds):
        if "**" in template and any(map(is_float, kinds)):
            continue  # No library promises the last bit of pow.
        with warnings.catch_warnings(action="ignore"):
            try:
                example = render(template, checked=False).format(*(f"{spelling(kind)}(1)" for kind in kinds))
                result = type(eval(example, dict(MODULES)))
            except TypeError:
                continue
        rows.append((result, f"fits«{template}»" if result is int else template))
    return rows


@functools.cache
def operations(palette):
    """For each type and number of operands, the templates that give it from types of the palette."""
    table = defaultdict(list)
    for count in (1, 2):
        for kinds in itertools.product(palette, repeat=count):
            for result, template in _rows(*kinds):
                table[result, count].append((template, kinds))
    return table
