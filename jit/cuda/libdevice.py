"""The functions of NVIDIA's libdevice, without their `__nv_` prefix. As in Numba, every integer is signed."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bytewarp.cuda.device import arithmetic
from bytewarp.cuda.semantics.functions import APPROXIMATE
from bytewarp.cuda.semantics.numbers import ROUNDINGS, cast, primitive
from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import intrinsic
from bytewarp.lowering.intrinsics.arithmetic import bits
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.library.numeric import fused
from bytewarp.tracer.mir.ir import Operation
from bytewarp.tracer.mir.operations import MATH_FUNCTIONS
from bytewarp.tracer.semantics.formulas import c_math, like
from bytewarp.tracer.values.abstract import Abstract, NumberType, Scalar

_TYPES = {"h": types.I16, "i": types.I32, "l": types.I64, "f": types.F32, "d": types.F64}

# Letters for the arguments, then for the results. A "*" stands for each rounding mode.
_REAL = {
    "x>x": "acos acosh asin asinh atan atanh cbrt ceil cos cosh cospi erf erfc erfcinv erfcx erfinv exp exp10 exp2 "
    "expm1 fabs floor j0 j1 lgamma log log10 log1p log2 logb nearbyint normcdf normcdfinv rcbrt rint round rsqrt sin "
    "sinh sinpi sqrt tan tanh tgamma trunc y0 y1",
    "xx>x": "atan2 copysign fdim fmax fmin fmod hypot nextafter pow remainder",
    "xxx>x": "fma",
    "xi>x": "ldexp powi scalbn",
    "ix>x": "jn yn",
    "x>i": "ilogb",
    "x>l": "llrint llround",
    "x>xx": "modf sincos sincospi",
    "x>xi": "frexp",
}
"""Those that take float64, and with the suffix "f" float32."""
_OTHERS = {
    "f>f": "fast_cosf fast_exp10f fast_expf fast_log10f fast_log2f fast_logf fast_sinf fast_tanf frcp_* frsqrt_rn "
    "fsqrt_* saturatef",
    "ff>f": "fadd_* fdiv_* fmul_* fsub_* fast_fdividef fast_powf",
    "fff>f": "fmaf_*",
    "f>ff": "fast_sincosf",
    "d>d": "drcp_* dsqrt_*",
    "dd>d": "dadd_* ddiv_* dmul_*",
    "ddd>d": "fma_*",
    "i>i": "abs brev clz ffs popc",
    "ii>i": "hadd max min mul24 mulhi rhadd uhadd umax umin umul24 umulhi urhadd",
    "iii>i": "byte_perm sad usad",
    "l>l": "brevll llabs",
    "ll>l": "llmax llmin mul64hi ullmax ullmin umul64hi",
    "l>i": "clzll ffsll popcll",
    "d>f": "double2float_*",
    "d>i": "double2hiint double2loint double2int_* double2uint_* isfinited isinfd isnand signbitd",
    "d>l": "double2ll_* double2ull_* double_as_longlong",
    "f>h": "float2half_rn",
    "f>i": "finitef float2int_* float2uint_* float_as_int isinff isnanf signbitf",
    "f>l": "float2ll_* float2ull_*",
    "h>f": "half2float",
    "i>d": "int2double_rn uint2double_rn",
    "ii>d": "hiloint2double",
    "i>f": "int2float_* int_as_float uint2float_*",
    "l>d": "ll2double_* longlong_as_double ull2double_*",
    "l>f": "ll2float_* ull2float_*",
}


def _unsigned(x: Any) -> Any:
    return x.view(np.uint32 if x.itemsize == 4 else np.uint64)


def _round_away(x: Any) -> Any:
    whole = c_math("trunc", x)
    return whole + c_math("copysign", like(x, 1), x) if abs(x - whole) >= 0.5 else whole


def _sine_of_turn(x: Any, quarters: int) -> Any:
    """Return `sin(pi * x + quarters * pi / 2)`, reducing the argument exactly."""
    rest = c_math("remainder", float(x), 2.0)
    if math.isnan(rest):
        return rest
    nearest = round(2 * rest)
    angle, quadrant = math.pi * (rest - nearest / 2), nearest + quarters
    return (math.cos(angle) if quadrant & 1 else math.sin(angle)) * (1 - (quadrant & 2))


def _rounding_to(dtype: Any, how: str) -> Any:
    return lambda x: dtype(c_math(how, np.float64(x)))


_BEHAVIOURS_BY_NAMES: dict[str, Any] = {
    "rsqrt frsqrt_rn": lambda x: 1 / math.sqrt(float(x)),
    "rcbrt": lambda x: 1 / math.cbrt(float(x)),
    "exp10 fast_exp10": lambda x: 10.0 ** float(x),
    "normcdf": lambda x: math.erfc(-float(x) / math.sqrt(2)) / 2,
    "sinpi": lambda x: _sine_of_turn(x, 0),
    "cospi": lambda x: _sine_of_turn(x, 1),
    "nearbyint llrint": lambda x: c_math("rint", x),
    "round llround": _round_away,
    "ilogb": lambda x: c_math("logb", x),
    "scalbn": lambda x, n: c_math("ldexp", x, n),
    "powi": lambda x, n: float(x) ** float(n),
    "fdim": lambda x, y: like(x, 0) if x <= y else x - y,
    "saturate": lambda x: c_math("fmin", c_math("fmax", x, 0), 1),
    "fma fma_rn fmaf_rn": fused,
    # Sums and products are spelt so that they cannot be fused with a neighbour.
    "fadd_rn dadd_rn": lambda x, y: fused(x, 1, y),
    "fsub_rn": lambda x, y: fused(x, 1, -y),
    "fmul_rn dmul_rn": lambda x, y: fused(x, y, -0.0),
    "fdiv_rn ddiv_rn fast_fdivide": lambda x, y: x / y,
    "frcp_rn drcp_rn": lambda x: 1 / x,
    "fsqrt_rn dsqrt_rn": math.sqrt,
    "isnan isnand": math.isnan,
    "isinf isinfd": math.isinf,
    "finite isfinited": math.isfinite,
    "signbit signbitd": lambda x: math.copysign(1, x) < 0,
    "abs llabs": abs,
    "max llmax": max,
    "min llmin": min,
    "umax ullmax": lambda x, y: max(_unsigned(x), _unsigned(y)),
    "umin ullmin": lambda x, y: min(_unsigned(x), _unsigned(y)),
    "brev brevll": bits.reverse,
    "clz clzll": bits.leading_zeros,
    "popc popcll": bits.popcount,
    "ffs ffsll": arithmetic.ffs,
    "mulhi mul64hi": bits.multiply_high,
    "umulhi umul64hi": lambda x, y: bits.multiply_high(_unsigned(x), _unsigned(y)),
    "mul24": lambda x, y: (x << 8 >> 8) * (y << 8 >> 8),
    "umul24": lambda x, y: (x & 0xFFFFFF) * (y & 0xFFFFFF),
    "hadd": lambda x, y: int(x) + int(y) >> 1,
    "rhadd": lambda x, y: int(x) + int(y) + 1 >> 1,
    "uhadd": lambda x, y: int(_unsigned(x)) + int(_unsigned(y)) >> 1,
    "urhadd": lambda x, y: int(_unsigned(x)) + int(_unsigned(y)) + 1 >> 1,
    "sad": lambda x, y, z: abs(int(x) - int(y)) + int(z),
    "usad": lambda x, y, z: abs(int(_unsigned(x)) - int(_unsigned(y))) + int(z),
    "byte_perm": lambda x, y, selector: bits.permute(y, x, selector & 0x7777),
    "float_as_int double_as_longlong double2loint": _unsigned,
    "double2hiint": lambda x: _unsigned(x) >> 32,
    "hiloint2double": lambda high, low: (np.int64(high) << 32 | _unsigned(low)).view(np.float64),
    "int_as_float": lambda x: x.view(np.float32),
    "longlong_as_double": lambda x: x.view(np.float64),
    "float2half_rn": lambda x: np.float16(x).view(np.int16),
    "half2float": lambda x: x.view(np.float16),
    "double2float_rn int2float_rn int2double_rn ll2float_rn ll2double_rn": lambda x: x,
    "uint2float_rn uint2double_rn ull2float_rn ull2double_rn": _unsigned,
}
_ON_CPU = {
    **{name: behaviour for names, behaviour in _BEHAVIOURS_BY_NAMES.items() for name in names.split()},
    **{f"fast_{name}": function for name, function in APPROXIMATE.items()},
    **{
        f"{source}2{target}_{mode}": _rounding_to(dtype, how)
        for source in ("float", "double")
        for target, dtype in {"int": np.int32, "uint": np.uint32, "ll": np.int64, "ull": np.uint64}.items()
        for mode, how in ROUNDINGS.items()
    },
}
"""Stand-ins by name, without the suffix "f"."""
_WITH_TWO_RESULTS: dict[str, Any] = {
    "modf": math.modf,
    "frexp": math.frexp,
    "sincos": lambda x: (math.sin(x), math.cos(x)),
    "sincospi": lambda x: (_sine_of_turn(x, 0), _sine_of_turn(x, 1)),
    "fast_sincos": lambda x: (APPROXIMATE["sin"](x), APPROXIMATE["cos"](x)),
}


def _emit_call(emitter: Any, operation: Operation, *operands: Operand) -> Any:
    return emitter.call(operation.result.type, f"__nv_{operation.attributes['function']}", *operands)


@intrinsic(name="libdevice_call", nvptx=_emit_call)
def _call(context: Context, function: Any, result: Any, *arguments: Abstract) -> Abstract:
    """Call a function of libdevice that has one result."""
    operands = [context.scalar(argument) for argument in arguments]
    return Scalar(context.emit(_call, operands, [_TYPES[result.value]], function=function.value)[0])


def _declare(name: str, stem: str, letters: str) -> Any:
    parameters, results = letters.split(">")

    def converted(context: Context, values: Any, kinds: str) -> list[Abstract]:
        return [cast(context, value, NumberType(_TYPES[kind])) for value, kind in zip(values, kinds, strict=True)]

    @primitive(f"libdevice.{name}")
    def rule(context: Context, *arguments: Abstract) -> Any:
        if len(arguments) != len(parameters):
            raise CompileError(f"libdevice.{name}() takes {len(parameters)} arguments, but got {len(arguments)}")
        values = converted(context, arguments, parameters)
        if len(results) == 2:
            return tuple(converted(context, context.unpack(context.call(_WITH_TWO_RESULTS[stem], values)), results))
        if stem in MATH_FUNCTIONS:
            return context.call(c_math, [stem, *values])
        if context.options.target == "cuda":
            return context.call(_call, [name, results, *values])
        if stem not in _ON_CPU:
            raise CompileError(f"libdevice.{name}() cannot run on the CPU target", "run the kernel on a GPU")
        return converted(context, [context.call(_ON_CPU[stem], values)], results)[0]

    return rule


_SIGNATURES = {
    **{
        stem + suffix: (stem, letters.replace("x", real))
        for letters, stems in _REAL.items()
        for stem in stems.split()
        for suffix, real in (("", "d"), ("f", "f"))
    },
    **{
        name: (name.removesuffix("f"), letters)
        for letters, patterns in _OTHERS.items()
        for pattern in patterns.split()
        for name in (pattern.replace("*", mode) for mode in ROUNDINGS)
    },
}
__all__ = sorted(_SIGNATURES)


def __getattr__(name: str) -> Any:
    # Not globals, because `abs`, `max`, `min` and `round` would hide the built-ins that the stand-ins use.
    if name not in _SIGNATURES:
        raise AttributeError(f"bytewarp.cuda does not support libdevice.{name}")
    if name not in _DECLARED:
        _DECLARED[name] = _declare(name, *_SIGNATURES[name])
    return _DECLARED[name]


_DECLARED: dict[str, Any] = {}
