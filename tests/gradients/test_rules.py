"""Each operation on floats has a derivative, or is known to have none."""

import numpy as np

import bytewarp as bw
from bytewarp.lowering.gradients import rules
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.tiles import operations as tile_ops
from bytewarp.tiles.gradients.sweep import RULES
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Effect, Opcode, Operation, Value
from bytewarp.tracer.types import F32
from tests.gradients.differences import normal

REFUSED = {ops.BITCAST}
GIVE_NO_FLOAT = {
    *(ops.REMAINDER, ops.AND, ops.OR, ops.XOR, ops.SHIFT_LEFT, ops.SHIFT_RIGHT, ops.POPCOUNT, ops.LEADING_ZEROS),
    *(ops.FITS, ops.OFFSET, ops.TABLE, *ops.COMPARISONS),
}
TILES_WITHOUT_A_RULE_OF_THEIR_OWN = {
    *(tile_ops.STORE, tile_ops.ADD),  # They are reversed as accesses.
    *(tile_ops.STREAM, tile_ops.FETCH, tile_ops.VIEW, tile_ops.UPDATE, tile_ops.COLLECT),  # They are gone by then.
    *(tile_ops.AWAIT, tile_ops.RELEASE, tile_ops.CLOSE),  # Only the lowering makes them.
    tile_ops.OWNERS,  # It is refused.
    tile_ops.ARANGE,
}


def has_rule(opcode, count, **attributes):
    return rules.has_rule(Operation(opcode, [Value(F32) for _ in range(count)], [Value(F32)], attributes))


def test_no_operation_is_forgotten():
    core = {it for it in vars(ops).values() if isinstance(it, Opcode) and it.effects is Effect.NONE} - {ops.MATH}
    assert {it for it in core - GIVE_NO_FLOAT if not has_rule(it, 2)} == REFUSED
    assert [name for name, count in ops.MATH_FUNCTIONS.items() if not has_rule(ops.MATH, count, name=name)] == []
    fast = [it for it in vars(bw.fast).values() if isinstance(it, Intrinsic)]
    assert fast and [it for it in fast if not has_rule(it, len(it.__signature__.parameters))] == []
    assert {*tile_ops.ALL} - RULES.keys() == TILES_WITHOUT_A_RULE_OF_THEIR_OWN


def test_the_fast_functions_have_the_slopes_of_the_exact_ones():
    @bw.kernel
    def each(x, y):
        fast = bw.fast
        y[0] = fast.exp2(x[0]) + fast.log2(x[1]) + fast.sin(x[2]) + fast.cos(x[3]) + fast.tanh(x[4]) + fast.sqrt(x[5])
        y[0] += fast.rsqrt(x[6]) + fast.reciprocal(x[7]) + fast.divide(x[8], x[9])

    exact = np.exp2, np.log2, np.sin, np.cos, np.tanh, np.sqrt, lambda v: v**-0.5, np.reciprocal
    x = np.float32(0.5 + abs(normal(10)) / 4)
    slopes = [(f(v + 1e-6) - f(v - 1e-6)) / 2e-6 for f, v in zip(exact, np.float64(x), strict=False)]
    found = bw.gradients(each[1, 1], x, np.zeros(1, np.float32), outputs={"y": 1})["x"]
    np.testing.assert_allclose(found, [*slopes, 1 / x[9], -x[8] / x[9] ** 2], 2e-3)
