"""`matmul` outside the Hopper kernel, and the GEMM example's steps."""

import pytest

import bytewarp as bw
from bench.harness import machine
from bytewarp.kernels import matmul
from bytewarp.kernels.gemm import ampere
from examples.gemm import STEPS, steps_for

VENDOR = machine.choose("cuBLAS", "NumPy")
SIZE = machine.choose(4096, 256)
TOLERANCES = {"float16": 1e-3, "bfloat16": 1e-2, "float32": 1e-5, "float64": 1e-13, "complex64": 1e-5}

if machine.gpu:
    machine.xp.backends.cuda.matmul.allow_tf32 = False


def into(a, b, out):
    matmul(a, b, out=out)


def with_ampere_kernel(*matrices):
    a, b, out = (bw.asarray(matrix)[None] for matrix in matrices)
    ampere.plan(a, b, out)(a, b, out, None, out.stream)


def compare_products(compare, section, name, a, b, multiply=into, **options):
    dtype = str(a.dtype).removeprefix("torch.")
    reference = machine.wide(a) @ machine.wide(b)
    ours, theirs = machine.empty(reference.shape, dtype), machine.empty(reference.shape, dtype)
    # NumPy has no fast 16-bit product to compare with.
    has_peer = machine.gpu or a.itemsize > 2
    if "clock" not in options:
        options["flops"] = (8 if "complex" in dtype else 2) * len(reference.ravel()) * a.shape[-1]
    compare(
        section,
        name,
        lambda: multiply(a, b, ours) or ours,
        {VENDOR: lambda: machine.xp.matmul(a, b, out=theirs)} if has_peer else {},
        reference=reference,
        tolerance=TOLERANCES[dtype],
        outputs=[ours, theirs],
        **options,
    )


def squares(dtype, size=SIZE):
    return machine.random((size, size), dtype), machine.random((size, size), dtype)


def bench_float32(compare):
    compare_products(
        compare, "float32 GEMM", f"float32 {SIZE}³, no tf32", *squares("float32"), target=machine.choose(2.0, 0.85)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "size", "target"), [("float32", 8192, 2.0), ("complex64", 4096, 1.5)])
def bench_split(compare, dtype, size, target):
    compare_products(compare, "float32 GEMM", f"{dtype} {size}³, no tf32", *squares(dtype, size), target=target)


@pytest.mark.parametrize("transposed", ["a", "b"])
def bench_transposed(compare, transposed):
    a, b = squares("float32")
    a, b = (a.T, b) if transposed == "a" else (a, b.T)
    compare_products(compare, "Other products", f"float32 {SIZE}³, {transposed} transposed", a, b)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "a_shape", "b_shape"),
    [
        ("float32", (4095, 4095), (4095, 4095)),
        ("float32", (1024, 1024), (1024, 1024)),
        ("float32", (256, 65536), (65536, 256)),
        ("float32", (512, 128, 128), (512, 128, 128)),
        ("float32", (8192, 8192), (8192, 1)),
        ("float32", (1, 8192), (8192, 8192)),
        ("float64", (4096, 4096), (4096, 4096)),
        ("float64", (1001, 1001), (1001, 1001)),
    ],
    ids=str,
)
def bench_shape(compare, dtype, a_shape, b_shape):
    name = f"{dtype} " + " by ".join("×".join(map(str, shape)) for shape in (a_shape, b_shape))
    compare_products(compare, "Other products", name, machine.random(a_shape, dtype), machine.random(b_shape, dtype))


@pytest.mark.gpu
def bench_ampere_kernel(compare):
    name = f"bfloat16 {SIZE}³, mma.sync kernel"
    compare_products(compare, "Other products", name, *squares("bfloat16"), with_ampere_kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def bench_host_time(compare, dtype):
    compare_products(compare, "Other products", f"host time of a {dtype} call", *squares(dtype, 128), clock="host")


@pytest.mark.parametrize("name", STEPS)
def bench_step(compare, name):
    if name not in steps_for(bw.current_device()):
        pytest.skip("this GPU lacks the step's feature")
    multiply, _ = STEPS[name]
    compare_products(compare, f"The GEMM in steps, bfloat16 {SIZE}³", name, *squares("bfloat16"), multiply)
