"""A pass that turns `a * c + b * d` into `(a + b * (d / c)) * c`, and what it saves in an FFT."""

import re

import numpy as np

import bytewarp as bw
from bytewarp.extend import Constant, ops, remove_dead_code, rewrite
from bytewarp.kernels import BlockFFT


def scaled(at, value):
    """Return `(x, c)` if the value is `x * c` with a constant `c` of moderate size, and otherwise None."""
    product = at.definition(value, ops.MULTIPLY)
    for x, c in (product.operands, product.operands[::-1]) if product else ():
        if isinstance(c, Constant) and 0.1 < abs(c.value) < 10:
            return x, c
    return None


def factor_constants(module):
    """Like fusion, this changes how a result is rounded."""
    for at in rewrite(module):
        operation = at.operation
        if operation.opcode not in (ops.ADD, ops.SUBTRACT) or not operation.result.type.is_float:
            continue
        left, right = (scaled(at, operand) for operand in operation.operands)
        if left and right:
            (a, c), (b, d) = left, right
            ratio = Constant(c.type, float(c.type.dtype.type(d.value / c.value)))
            inner = at.emit(operation.opcode, a, at.emit(ops.MULTIPLY, b, ratio))
            at.replace(at.emit(ops.MULTIPLY, inner, c))


PASSES = [factor_constants, remove_dead_code, *bw.DEFAULT_PASSES]
PLAN = BlockFFT(4096)


@bw.kernel(boundscheck=False, block=PLAN.threads)
def transform(x, out, repeats):
    """Transform each row, divided by 64, `repeats` times. With many repeats, arithmetic sets the time."""
    line, thread = bw.block_idx.x, bw.thread_idx.x
    buffer = bw.shared(PLAN.shared_size, PLAN.dtype)
    values = [x[line, thread + i * PLAN.threads] for i in range(PLAN.points)]
    for _ in range(repeats):
        values = PLAN.forward([np.complex64(it.real / 64, it.imag / 64) for it in values], thread, buffer)
    for i, value in enumerate(values):
        out[line, thread + i * PLAN.threads] = value


factored = transform.with_options(passes=PASSES)


def float_instructions(kernel):
    rows = bw.argument_type("complex64[:, ::1]")
    return len(re.findall(r"\b(?:add|sub|mul|fma)\.rn\.f32", kernel.compile(rows, rows, 1, arch="sm_90").ptx))


def main():
    x = np.random.default_rng(0).standard_normal((8, 2 * PLAN.n), np.float32).view(np.complex64)
    out = np.empty_like(x)
    factored[len(x), PLAN.threads](x, out, 1)
    np.testing.assert_allclose(out, np.fft.fft(x.astype(np.complex128), norm="ortho"), atol=1e-5)
    print(f"float instructions: {float_instructions(transform)} before, {float_instructions(factored)} after")


if __name__ == "__main__":
    main()
