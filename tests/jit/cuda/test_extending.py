"""Overloads of functions, methods and attributes, and the type objects that choose among them."""

import numpy as np
import pytest
from llvmlite import ir

import bytewarp as bw
from bytewarp import cuda
from bytewarp.cuda import extending, types


def run(function, *arguments):
    out = np.zeros(4)
    cuda.jit(function)[1, 1](out, *arguments)
    return out.tolist()


def test_a_typer_sees_types_and_literals_and_the_gpu_target_comes_first():
    def describe(x, then=None): ...

    extending.overload(describe)(lambda x, then=None: lambda x, then=None: -1)

    @extending.overload(describe, target="cuda", prefer_literal=True)
    def _(x, then=None):
        if isinstance(x, types.IntegerLiteral):
            twice = 2 * x.literal_value
            return lambda x, then=None: twice
        if isinstance(x, types.Array) and x.dtype == types.float64:
            return lambda x, then=None: then(len(x))
        return (lambda x, then=None: 1) if isinstance(x, types.Integer) else None

    def kernel(out, n):
        out[0], out[1], out[2] = describe(21), describe(n), describe(0.5)
        out[3] = describe(out, then=lambda length: length + n)

    assert run(kernel, 3) == [42, 1, -1, 7]


def test_a_later_overload_recompiles_and_a_refusal_gives_its_reason():
    def value(x):
        return 1

    kernel, out = cuda.jit(lambda out, x: out.fill(value(x))), np.zeros(1)
    kernel[1, 1](out, 1)

    @extending.overload(value, target="cuda")
    def _(x):
        if isinstance(x, types.Complex):
            raise cuda.errors.TypingError("nothing imaginary")
        return lambda x: 2

    kernel[1, 1](out, 1)
    assert out[0] == 2
    with pytest.raises(bw.CompileError, match=r"takes \(complex128\): nothing imaginary"):
        kernel[1, 1](out, 1j)


def test_methods_and_attributes():
    extending.overload_method(types.Array, "from_the_end")(lambda x, back=1: lambda x, back=1: x[-back])
    extending.overload_attribute(types.Integer, "is_odd")(lambda n: lambda n: n & 1)
    double = extending.register_jitable(inline="always")(lambda x: 2 * x)

    def kernel(out, x):
        out[0], out[1], out[2], out[3] = x.from_the_end(), x.from_the_end(back=2), x[1].is_odd, double(4)

    assert run(kernel, np.arange(6)) == [5, 4, 1, 8]


def test_our_types_and_those_of_numba_recognise_each_other():
    numba = pytest.importorskip("numba")

    def kind(x): ...

    extending.overload(kind)(lambda x: (lambda x: 1) if isinstance(x, numba.types.Float) else (lambda x: 2))
    assert (
        run(lambda out: out.fill(10 * kind(0.5) + kind(3)))[0] == 12 == numba.njit(lambda: 10 * kind(0.5) + kind(3))()
    )
    assert isinstance(numba.int8, types.Integer) and not isinstance(numba.boolean, types.Number)
    assert cuda.typeof((np.zeros((2, 3)).T, 1)) == numba.typeof((np.zeros((2, 3)).T, 1))


@extending.intrinsic
def sum_and_order(typingctx, pair):
    def build(context, builder, signature, arguments):
        left, right = (builder.extract_value(arguments[0], place) for place in range(2))
        results = builder.fadd(left, right), builder.fcmp_ordered("<", left, right)
        return context.make_tuple(builder, signature.return_type, results)

    if isinstance(pair, types.BaseTuple):
        return types.Tuple((types.float32, types.boolean))(types.UniTuple(types.float32, 2)), build


@extending.intrinsic
def reverse_bits(typingctx, x):
    def build(context, builder, signature, arguments):
        word = context.get_value_type(types.uint32)
        return builder.asm(ir.FunctionType(word, [word]), "brev.b32 $0, $1;", "=r,r", arguments, False)

    return types.uint32(types.uint32), build


def test_an_intrinsic_builds_its_own_code():
    def kernel(out, x):
        out[0], out[1] = sum_and_order((x, 2))
        out[2], out[3] = sum_and_order((4, x))

    assert run(kernel, 0.5) == [2.5, 1, 4.5, 0]
    with pytest.raises(bw.CompileError, match=r"does not take \(int64\)"):
        run(lambda out: sum_and_order(1))
    reverse = cuda.jit(lambda out: out.fill(reverse_bits(len(out)))).kernel
    assert "brev.b32" in reverse.compile(np.zeros(1), arch="sm_90").ptx
    with pytest.raises(bw.CompileError, match="cannot run on the CPU"):
        reverse.compile(np.zeros(1), arch="cpu")


def test_an_intrinsic_may_write_through_an_address():
    @extending.intrinsic
    def poke(typingctx, address):
        def build(context, builder, signature, arguments):
            builder.store(
                context.get_constant(types.float64, 7), builder.inttoptr(arguments[0], ir.DoubleType().as_pointer())
            )

        return types.void(types.uint64), build

    def kernel(out, target):
        before = target[0]
        poke(target.ctypes.data)
        out[0] = target[0] - before

    target = np.zeros(1)
    assert run(kernel, target)[0] == target[0] == 7
    assert 2 in cuda.jit(kernel).kernel.compile(target.copy(), target, arch="sm_90")._variant.compiled.written
