"""The MIR's core operations. Everything else is an intrinsic.

Arithmetic takes operands of one type, an integer, f32 or f64, and signedness comes from that type. Floats below 32
bits are only converted, selected, loaded and stored. Python's meaning of `//`, `%`, `>>` and so on is spelt out in
these operations by the tracer, so that no back end repeats it.
"""

from __future__ import annotations

from bytewarp.tracer.mir.ir import Effect, Opcode

_WRAPS = """Integers wrap, unless the attribute `exact` promises that they need not. `small` promises that the result
is an element's offset, which fits i32 whenever memory is accessed through it. On i64, `overflow` says what
happens instead of wrapping: "fail", unless only low bits are used, or for `add` "saturate". It is spelt out in other
operations before the passes run. Floats round once."""

ADD = Opcode("add", doc=f"a + b. {_WRAPS}")
SUBTRACT = Opcode("subtract", doc=f"a - b. {_WRAPS}")
MULTIPLY = Opcode("multiply", doc=f"a * b. {_WRAPS}")
NEGATE = Opcode("negate", doc="-a, for floats.")
DIVIDE = Opcode("divide", doc="a / b. Integers truncate; b is not 0, and the quotient fits.")
REMAINDER = Opcode("remainder", doc="What integer `divide` leaves, under the same conditions.")
FMA = Opcode("fma", doc="a * b + c for floats, rounded once.")
AND = Opcode("and", doc="a & b, for integers and bools.")
OR = Opcode("or", doc="a | b, for integers and bools.")
XOR = Opcode("xor", doc="a ^ b, for integers and bools.")
SHIFT_LEFT = Opcode("shift_left", doc="a << b, unspecified unless 0 <= b < bits. It takes `overflow` as `add` does.")
SHIFT_RIGHT = Opcode("shift_right", doc="a >> b. The result is unspecified unless 0 <= b < bits.")
MINIMUM = Opcode(
    "minimum",
    doc="""The lesser of a and b. `saturates` marks the clamp before a range's step. A NaN wins, or with `skips_nan`
    loses. Of 0.0 and -0.0, it may be either.""",
)
MAXIMUM = Opcode("maximum", doc="The greater of a and b. It takes the attributes of `minimum`.")
POPCOUNT = Opcode("popcount", doc="The number of set bits, in the operand's type.")
LEADING_ZEROS = Opcode(
    "leading_zeros", doc="The number of clear bits above the highest set one, in the operand's type."
)
MATH = Opcode("math", doc="The C library's function `name`, one of MATH_FUNCTIONS, on f32 or f64.")
"""A back end may take the attribute `absolute` to mean that a result near 0 need be no closer than one near 1."""

EQUAL = Opcode("equal", doc="a == b, as a bool. Also for bools.")
NOT_EQUAL = Opcode("not_equal", doc="a != b, as a bool: true for NaN. Also for bools.")
LESS = Opcode("less", doc="a < b, as a bool.")
LESS_EQUAL = Opcode("less_equal", doc="a <= b, as a bool.")
FITS = Opcode("fits", doc="Whether the operation named `of`, one of OVERFLOWING, does not wrap on these two i64.")
SELECT = Opcode("select", doc="b if a else c, for any type.")

CONVERT = Opcode(
    "convert",
    doc="""The operand in the result's type, which is never bool. Integers extend by their own sign, or wrap. A float
    becomes an integer by truncation, saturating, with NaN as 0. Rounding to a float is to nearest even; fp8 overflows
    as in ml_dtypes. A float below 32 bits converts only to and from f32, and f16 also from f64. Pointers convert to
    and from the generic space, and to and from u64, which holds the address within the pointer's own space. Between i64
    and u64 it takes `overflow` as `add` does.""",
)
BITCAST = Opcode("bitcast", doc="The operand's bits as another number type of the same width.")

OFFSET = Opcode(
    "offset",
    doc="""pointer + index * `scale` bytes, for a signed integer index, without overflow. The attribute `small`
    promises that the index fits i32 whenever memory is accessed through the result.""",
)
LOAD = Opcode("load", Effect.READ, doc="Consecutive elements of one type, a result each, from an `alignment` address.")
STORE = Opcode(
    "store", Effect.WRITE, doc="Writes the operands after the pointer as `load` reads them. A bool is a byte."
)
SHARED = Opcode("shared", Effect.ALLOCATE, doc="A pointer to `size` bytes at `alignment`, for each block.")
LOCAL = Opcode("local", Effect.ALLOCATE, doc="A pointer to `size` bytes at `alignment`, for each thread.")
TABLE = Opcode("table", doc="A global or constant pointer to the read-only bytes `data`, at `alignment`.")

CALL = Opcode(
    "call",
    Effect.READ | Effect.WRITE | Effect.ORDER | Effect.FAIL,
    convergent=True,
    doc="Calls the function named `callee`. The locations of the callee's operations do not include this call's.",
)
CHECK = Opcode(
    "check",
    Effect.FAIL,
    doc="""Ends the thread with an error record unless the first operand is true. `message` is a `str.format`
    template for the other operands, `exception` names the Python exception that it stands for, and `kind` is "index",
    "fit", "alignment", "assert" or "value".""",
)
PRINT = Opcode("print", Effect.ORDER, doc="Has the host write `message`, a `str.format` template for the operands.")
BREAKPOINT = Opcode("breakpoint", Effect.ORDER, doc="Stops the thread in a debugger, if the target has one.")
ASSUME = Opcode("assume", Effect.ALLOCATE, doc="Promises that the operand is true here. It may be dropped.")

JUMP = Opcode("jump", Effect.ORDER, doc="Takes its one edge.")
BRANCH = Opcode("branch", Effect.ORDER, doc="Takes its first edge if the operand is true, else its second.")
RETURN = Opcode("return", Effect.ORDER, doc="Returns the operands.")
EXIT = Opcode("exit", Effect.ORDER, doc="Ends the thread, from any function. It follows a check that always fails.")

TERMINATORS = frozenset({JUMP, BRANCH, RETURN, EXIT})
COMPARISONS = frozenset({EQUAL, NOT_EQUAL, LESS, LESS_EQUAL})
OVERFLOWING = {opcode.name: opcode for opcode in (ADD, SUBTRACT, MULTIPLY, SHIFT_LEFT)}

MATH_FUNCTIONS: dict[str, int] = {
    **dict.fromkeys("fabs sqrt cbrt floor ceil trunc rint exp exp2 expm1 log log2 log10 log1p logb".split(), 1),
    **dict.fromkeys("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc tgamma lgamma".split(), 1),
    **dict.fromkeys("atan2 pow hypot fmod remainder copysign nextafter fmin fmax ldexp".split(), 2),
}
"""The number of operands of each. The second operand of `ldexp` is an i32."""
