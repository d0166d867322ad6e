"""Exact conversions of the floats below 32 bits, in integer instructions that every machine has."""

from __future__ import annotations

from typing import NamedTuple

from bytewarp.lowering.llvm.builder import Builder, Operand
from bytewarp.tracer.types import BF16, E4M3, E5M2, E8M0, F16, F32, F64, Type


class _Format(NamedTuple):
    fraction: int
    bias: int
    overflow: int
    """The magnitude that a value too large becomes: infinity, or NaN where there is none."""
    nan: int


_FORMATS = {
    F16: _Format(10, 15, 0x7C00, 0x7E00),
    BF16: _Format(7, 127, 0x7F80, 0x7FC0),
    E5M2: _Format(2, 15, 0x7C, 0x7E),
    E4M3: _Format(3, 7, 0x7F, 0x7F),
    F32: _Format(23, 127, 0x7F80_0000, 0x7FC0_0000),
    F64: _Format(52, 1023, 0x7FF << 52, 0xFFF << 51),
}


def widen(builder: Builder, bits: Operand, source: Type) -> Operand:
    """Return the f32 with the same value."""
    word = builder.cast("zext", bits, "i32")
    if source is BF16:
        return builder.cast("bitcast", builder.binary("shl", word, 16), F32)
    if source is E8M0:
        return _widen_scale(builder, word)
    form, sign_bit = _FORMATS[source], 1 << source.bits - 1
    magnitude = builder.binary("and", word, sign_bit - 1)
    moved = builder.binary("shl", magnitude, 23 - form.fraction)
    normal = builder.binary("add", moved, 127 - form.bias << 23)
    unit = builder.constant(F32, 2.0 ** (1 - form.bias - form.fraction))
    subnormal = builder.cast("bitcast", builder.binary("fmul", builder.cast("sitofp", magnitude, F32), unit), "i32")
    result = builder.select(builder.compare("ult", magnitude, 1 << form.fraction), subnormal, normal)
    special = builder.binary("or", moved, _FORMATS[F32].overflow)
    result = builder.select(builder.compare("uge", magnitude, form.overflow), special, result)
    sign = builder.binary("shl", builder.binary("and", word, sign_bit), 32 - source.bits)
    return builder.cast("bitcast", builder.binary("or", result, sign), F32)


def narrow(builder: Builder, value: Operand, target: Type) -> Operand:
    """Round an f32 or f64 to nearest even."""
    source = F32 if value.type == "float" else F64
    if target is E8M0:
        return _narrow_to_scale(builder, value, source)
    wide, form, word = _FORMATS[source], _FORMATS[target], f"i{source.bits}"
    dropped = wide.fraction - form.fraction
    bits = builder.cast("bitcast", value, word)
    magnitude = builder.binary("and", bits, (1 << source.bits - 1) - 1)

    odd = builder.binary("and", builder.binary("lshr", magnitude, dropped), 1)
    rebased = builder.binary("add", magnitude, (1 << dropped - 1) - 1 - (wide.bias - form.bias << wide.fraction))
    result = builder.binary("lshr", builder.binary("add", rebased, odd), dropped)
    if form.bias != wide.bias:
        # Adding a power of two whose last place is the target's least subnormal makes the hardware do the rounding.
        anchor = builder.constant(source, 2.0 ** (1 - form.bias + dropped))
        total = builder.binary("fadd", builder.cast("bitcast", magnitude, source), anchor)
        subnormal = builder.binary("and", builder.cast("bitcast", total, word), (1 << wide.fraction) - 1)
        tiny = builder.compare("ult", magnitude, wide.bias - form.bias + 1 << wide.fraction)
        result = builder.select(tiny, subnormal, result)
        result = builder.select(
            builder.compare("ugt", result, form.overflow), Operand(word, str(form.overflow)), result
        )
    result = builder.select(builder.compare("ugt", magnitude, wide.overflow), Operand(word, str(form.nan)), result)
    sign = builder.binary("and", builder.binary("lshr", bits, source.bits - target.bits), 1 << target.bits - 1)
    return builder.cast("trunc", builder.binary("or", result, sign), target)


def _widen_scale(builder: Builder, word: Operand) -> Operand:
    """An e8m0 is an exponent alone. The least is a subnormal f32 and the greatest a NaN: both set one fraction bit."""
    is_extreme = builder.compare("uge", builder.binary("sub", word, 1), 254)
    fraction = builder.binary("shl", builder.cast("zext", is_extreme, "i32"), 22)
    return builder.cast("bitcast", builder.binary("or", builder.binary("shl", word, 23), fraction), F32)


def _narrow_to_scale(builder: Builder, value: Operand, source: Type) -> Operand:
    """Round to a power of two as ml_dtypes does: ties go up, and what is too large or not positive is NaN."""
    wide, word = _FORMATS[source], f"i{source.bits}"
    rounded = builder.binary("add", builder.cast("bitcast", value, word), 1 << wide.fraction - 1)
    exponent = builder.binary("sub", builder.binary("lshr", rounded, wide.fraction), wide.bias - 127)

    def below(limit: float) -> Operand:
        return builder.compare("olt", value, builder.constant(source, limit))

    exponent = builder.select(below(2.0**-126), Operand(word, "1"), exponent)
    exponent = builder.select(below(1.5 * 2.0**-127), Operand(word, "0"), exponent)
    is_positive = builder.compare("ogt", value, builder.constant(source, 0.0))
    in_range = builder.binary("and", is_positive, below(1.5 * 2.0**127))
    return builder.cast("trunc", builder.select(in_range, exponent, Operand(word, "255")), E8M0)
