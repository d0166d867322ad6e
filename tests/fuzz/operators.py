"""The number types that random programs use, and each operation on them with the type that NumPy gives it.

A kind is a type, or a frozenset of types for a value that has one of them, depending on the path taken.

A template may wrap a part in `guard«...»`. The program itself has plain parentheses there. Its checked twin calls the
guard, which notes where a kernel may raise instead of answering, or rules out one of the documented differences.
"""

import functools
import itertools
import math
import re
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
BOOLS = frozenset({bool, np.bool_})
JOINS = ("min({}, {})", "max({}, {})", "({} and {})", "({} or {})")
"""Each gives one of its operands as it is."""
_MAX_BITS = 1000
"""Repeated powers would take Python too long beyond this."""


class Undefined(Exception):
    """Python and bytewarp differ here on purpose, or NumPy's answer depends on the processor."""


class Guards:
    """What the checked twin of a program has seen while it ran for one thread."""

    NAMES = ("fits", "nonzero", "exact", "widened", "rounded", *(f"within_{dtype.__name__}" for dtype in INTEGERS))

    def __init__(self):
        self.may_raise = False
        """The kernel must give Python's answer or else raise."""

    def namespace(self):
        casts = {f"within_{dtype.__name__}": functools.partial(self.within, dtype=dtype) for dtype in INTEGERS}
        return {name: casts.get(name) or getattr(self, name) for name in self.NAMES}

    def fits(self, value):
        """A Python int beyond 64 bits is right or raises."""
        if type(value) is int and not -(2**63) <= value < 2**63:
            if value.bit_length() > _MAX_BITS:
                raise Undefined
            self.may_raise = True
        return value

    def nonzero(self, value):
        """Dividing a Python float by zero gives inf or nan in a kernel."""
        if value == 0:
            raise Undefined
        return value

    def exact(self, value):
        """A division of huge Python ints rounds twice in a kernel."""
        if type(value) is int and abs(value) > 2**53:
            raise Undefined
        return value

    def widened(self, value):
        """Older releases of ml_dtypes give -2**63 as the `int` of a float that is nan or beyond 64 bits."""
        return float(value) if type(value) in NARROW else value

    def rounded(self, value):
        """Older releases of ml_dtypes refuse an int beyond 64 bits."""
        return float(value) if type(value) is int and not -(2**63) <= value < 2**63 else value

    def within(self, value, dtype):
        """A NumPy float outside an integer type has no defined conversion to it, so a kernel may raise."""
        limits = np.iinfo(dtype)
        if not (math.isfinite(value) and limits.min <= float(value) and math.ceil(float(value)) < limits.max):
            if type(value) in NARROW:  # Their casts follow no rule of NumPy's.
                raise Undefined
            self.may_raise = True
        return value


MODULES = {"np": np, "math": math, "ml_dtypes": ml_dtypes}


def members(kind):
    """Return the types that a value of this kind may have, in an order that no run changes."""
    return sorted(kind, key=(WEAK + DTYPES).index) if isinstance(kind, frozenset) else [kind]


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
            yield "int(widened«{}»)" if kind is int else f"{spelling(kind)}(within_{kind.__name__}«{{}}»)"
        elif source is int and kind in NARROW:
            yield f"{spelling(kind)}(rounded«{{}}»)"
        elif source is int and kind in INTEGERS:
            yield from (f"{spelling(kind)}({{}} & {np.iinfo(kind).max >> 1})",) * 3
            yield f"{spelling(kind)}({{}})"
        elif source not in NARROW or kind not in NARROW:
            yield f"{spelling(kind)}({{}})"


def _unary(kind):
    yield from _conversions(kind)
    yield from ("(-{})", "abs({})", "(not {})", "isinstance({}, np.generic)", "(type({}) is int)", "({} is True)")
    if is_integer(kind):
        yield from ("(~{})", "(+{})", "({} ** 2)", "({} ** 3)", "({} >> 3)", "({} << 5)", "({} // 7)", "({} % 8)")
    if kind is int:
        yield from ("({}).bit_length()", "({}).bit_count()", "({} // -4)", "({} % -3)", "({} & 255)", "({} * 65537)")
        yield from ("({} * 3037000500)", "({} & 0xFFFFFFFF)", "({} % 2**32)", "({} % 1000003)")
    if kind is float:
        yield from (f"{name}({{}})" for name in ("round", "math.floor", "math.ceil", "math.trunc"))
        yield from ("math.sqrt(abs({}))", "math.isnan({})", "math.isfinite({})")
    if kind in FLOATS:
        yield from (f"np.{name}({{}})" for name in ("sqrt", "floor", "ceil", "trunc", "rint", "isnan", "isinf"))


def _binary(left, right):
    kinds = {left, right}
    if kinds & set(NARROW) and left is not right:
        return  # ml_dtypes does not treat a Python number as weak, as bytewarp does.
    yield from (f"({{}} {symbol} {{}})" for symbol in ("<", "<=", "==", "!=", ">", ">="))
    yield from JOINS
    if np.uint64 in kinds and kinds & set(SIGNED):
        return  # Refused, where NumPy turns to float64.
    weak = kinds <= set(WEAK)
    divisor = "nonzero«{}»" if weak else "{}"
    yield from ("({} + {})", "({} - {})", "({} * {})") * 2
    yield "(exact«{}» / nonzero«exact«{}»»)" if kinds <= {int, bool} else f"({{}} / {divisor})"
    if left in NARROW:
        return
    divisor = divisor if float in kinds else "{}"
    yield from (f"({{}} // {divisor})", f"({{}} % {divisor})", f"divmod({{}}, {divisor})[1]")
    yield from ("({} & {})", "({} | {})", "({} ^ {})")
    yield from ("({} << ({} % 67))", "({} >> ({} % 67))", "({} ** ({} & 3))")
    if not weak:
        yield from ("({} << {})", "({} >> {})")
    if left is right and left in INTEGERS:
        yield from ("np.minimum({}, {})", "np.maximum({}, {})")


def render(text, checked):
    """Spell out the guards, or remove them."""
    if not checked:
        for name in sorted(Guards.NAMES, key=len, reverse=True):
            text = text.replace(f"{name}«", "«")
    return text.replace("«", "(").replace("»", ")")


@functools.cache
def _rows(*types):
    """Return each template for operands of these types, with the types that its result may have."""
    rows = []
    for template in _unary(*types) if len(types) == 1 else _binary(*types):
        if "**" in template and any(map(is_float, types)):
            continue  # No library promises the last bit of pow.
        with warnings.catch_warnings(action="ignore"):
            try:
                example = render(template, checked=False).format(*(f"{spelling(kind)}(1)" for kind in types))
                result = type(eval(example, dict(MODULES)))
            except TypeError:
                continue
        rows.append((frozenset(types if template in JOINS else [result]), template))
    return rows


@functools.cache
def _common_rows(*kinds):
    """Return the rows that suit every type that operands of these kinds may have, each with its strictest guards."""
    tables = [_rows(*types) for types in itertools.product(*map(members, kinds))]
    by_text = [{_unguarded(template): (results, template) for results, template in rows} for rows in tables]
    rows = []
    for _, example in tables[0]:
        found = [table.get(_unguarded(example)) for table in by_text]
        if None not in found:
            results = frozenset().union(*(results for results, _ in found))
            template = max((template for _, template in found), key=len)
            rows.append((results, f"fits«{template}»" if int in results else template))
    return rows


@functools.cache
def _unguarded(template):
    return re.sub(r"\w+«|»", "", template)


def operations(palette):
    """For each kind and number of operands, the templates that give it from kinds of the palette."""
    table = defaultdict(list)
    mixed = [kind for kind in palette if isinstance(kind, frozenset)]
    for count in (1, 2):
        for kinds in itertools.product(palette, repeat=count):
            for results, template in _common_rows(*kinds):
                for result in results if len(results) == 1 else [kind for kind in mixed if results <= kind]:
                    table[result, count].append((template, kinds))
    return table
