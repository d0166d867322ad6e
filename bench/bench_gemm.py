"""8-bit and 16-bit matrix products against cuBLAS (through torch) and Triton. They need a GPU."""

import functools
import math

import pytest

import bytewarp as bw
from bench.harness import machine
from bytewarp import kernels

pytestmark = pytest.mark.gpu

SHAPES = {
    "1024³": (1024, 1024, 1024),
    "2048³": (2048, 2048, 2048),
    "6144³": (6144, 6144, 6144),
    "16384³": (16384, 16384, 16384),
    "tall, 32768 × 512 × 1024": (32768, 512, 1024),
    "tall, 65536 × 128 × 4096": (65536, 128, 4096),
    "wide, 128 × 14336 × 4096": (128, 14336, 4096),
    "wide, 2048 × 28672 × 512": (2048, 28672, 512),
    "deep, 1024 × 1024 × 16384": (1024, 1024, 16384),
    "deep, 256 × 256 × 65536": (256, 256, 65536),
    "off the grid, 3000³": (3000, 3000, 3000),
    "off the grid, 5000 × 4200 × 1800": (5000, 4200, 1800),
}
"""M, N and K."""
GROUPS = {
    "even": [2048] * 16,
    "uneven": [37, 5000, 1200, 0, 3333, 801, 2048, 4100, 90, 2500, 1777, 3000, 650, 4096, 1999, 2137],
}
TOLERANCES = {"bfloat16": 4e-3, "float16": 5e-4}


def triton_side(a, b):
    if machine.optional("triton") is None or a.ndim > 2:
        return None
    from bench.peers import triton_gemm

    out = machine.empty((a.shape[0], b.shape[1]), str(a.dtype).removeprefix("torch."))
    return lambda: triton_gemm.multiply(a, b, out)


def product(compare, section, name, a, b, triton=True, **targets):
    dtype = str(a.dtype).removeprefix("torch.")
    out, theirs = (machine.empty((*a.shape[:-1], b.shape[-1]), dtype) for _ in range(2))
    compare(
        section,
        name,
        lambda: kernels.matmul(a, b, out=out),
        {"cuBLAS": lambda: machine.xp.matmul(a, b, out=theirs), "Triton": triton_side(a, b) if triton else None},
        reference=machine.wide(a) @ machine.wide(b),
        tolerance=TOLERANCES[dtype],
        outputs=[out, theirs],
        flops=2 * math.prod(out.shape) * a.shape[-1],
        **targets,
    )


@pytest.mark.parametrize("n", [4096, 8192])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def bench_square(compare, dtype, n):
    a, b = machine.random((n, n), dtype), machine.random((n, n), dtype)
    product(compare, "16-bit GEMM", f"{dtype} {n}³", a, b, target=0.98, rounds=12)


@pytest.mark.parametrize("name", SHAPES, ids=lambda name: "x".join(map(str, SHAPES[name])))
def bench_shapes(compare, name):
    m, n, k = SHAPES[name]
    a, b = machine.random((m, k), "bfloat16"), machine.random((k, n), "bfloat16")
    product(compare, "bfloat16 GEMM, 12 shapes", name, a, b, target=0.95, mean_target=0.9)


@pytest.mark.parametrize("name", ["a @ b.T", "a.T @ b", "a.T @ b.T"], ids=["nt", "tn", "tt"])
def bench_transposed(compare, name):
    a, b = machine.random((4096, 4096), "bfloat16"), machine.random((4096, 4096), "bfloat16")
    a, b = a.T if "a.T" in name else a, b.T if "b.T" in name else b
    product(compare, "bfloat16 GEMM, other layouts", f"{name}, 4096³", a, b)


def bench_batch(compare):
    a, b = machine.random((64, 1024, 512), "bfloat16"), machine.random((64, 512, 1024), "bfloat16")
    product(compare, "bfloat16 GEMM, other layouts", "a batch of 64, 1024 × 1024 × 512", a, b)


def bench_unaligned(compare):
    a, b = machine.random((4095, 4095), "bfloat16"), machine.random((4095, 4095), "bfloat16")
    product(compare, "bfloat16 GEMM, other layouts", "rows off 16 bytes, 4095³", a, b)


@pytest.mark.parametrize("form", ["tanh", "erf"])
def bench_epilogue(compare, form):
    """cuBLASLt fuses only GELU's tanh form."""
    n, torch = 4096, machine.xp
    a, b, bias = (machine.random(shape, "bfloat16") for shape in ((n, n), (n, n), n))
    a /= math.sqrt(n)  # The sums then spread over the part where GELU bends.
    out = machine.empty((n, n), "bfloat16")
    gelu = functools.partial(torch.nn.functional.gelu, approximate="tanh" if form == "tanh" else "none")

    @bw.fastmath
    def bias_and_gelu(total, row, column):
        x = total + bias[column]
        if form == "tanh":
            return 0.5 * x * (1 + bw.fast.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + math.erf(x * math.sqrt(0.5)))

    fused = {"cuBLASLt, fused": lambda: torch._addmm_activation(bias, a, b, use_gelu=True)} if form == "tanh" else {}
    compare(
        "GEMM with a Python epilogue",
        f"bfloat16 4096³, bias and {form} GELU",
        lambda: kernels.matmul(a, b, out=out, epilogue=bias_and_gelu),
        {**fused, "torch.addmm, then gelu": lambda: gelu(torch.addmm(bias, a, b))},
        reference=gelu(machine.wide(a) @ machine.wide(b) + machine.wide(bias)),
        tolerance=TOLERANCES["bfloat16"],
        outputs=[out],
        flops=2 * n**3,
        target={**dict.fromkeys(fused, 1.0), "torch.addmm, then gelu": 1.05},
        rounds=12,
    )


@pytest.mark.parametrize("rows", [1, 8, 32])
@pytest.mark.parametrize("weights", [(6144, 4096), (4096, 14336), (10240, 8192), (8192, 28672)], ids=str)
def bench_few_rows(compare, rows, weights):
    """Layers of a 7B and a 70B model."""
    x, w = machine.random((rows, weights[1]), "bfloat16"), machine.random(weights, "bfloat16")
    name = f"{rows} × {weights[0]} × {weights[1]}"
    product(compare, "bfloat16 x @ w.T with few rows", name, x, w.T, triton=False, target=0.97)


@pytest.mark.parametrize(("n", "scaled"), [(4096, "tensor"), (8192, "tensor"), (4096, "row")])
def bench_fp8(compare, n, scaled):
    torch = machine.xp
    a, w = (machine.random((n, n), "float32").to(torch.float8_e4m3fn) for _ in range(2))
    a_scale, b_scale = (machine.random(shape if scaled == "row" else (1, 1), "float32") for shape in ((n, 1), (1, n)))
    out = machine.empty((n, n), "bfloat16")
    compare(
        "fp8 GEMM",
        f"{n}³, a scale for each {scaled}",
        lambda: kernels.scaled_matmul(a, w.T, a_scale, b_scale, out=out),
        {"cuBLASLt": lambda: torch._scaled_mm(a, w.T, a_scale, b_scale, out_dtype=out.dtype)},
        reference=machine.wide(a.float() * a_scale) @ machine.wide(w.T.float() * b_scale),
        tolerance=TOLERANCES["bfloat16"],
        outputs=[out],
        flops=2 * n**3,
        target=0.97,
    )


@pytest.mark.parametrize("name", GROUPS)
def bench_grouped(compare, name):
    n, torch, groups = 4096, machine.xp, GROUPS[name]
    a, b = machine.random((sum(groups), n), "bfloat16"), machine.random((len(groups), n, n), "bfloat16").mT
    sizes, out = torch.tensor(groups, dtype=torch.int32, device=a.device), machine.empty(a.shape, "bfloat16")
    ends = sizes.cumsum(0, dtype=torch.int32)
    compare(
        "Grouped bfloat16 GEMM",
        f"{len(groups)} {name} groups, 4096 × 4096",
        lambda: kernels.grouped_matmul(a, b, sizes, out=out),
        {"torch._grouped_mm": lambda: torch._grouped_mm(a, b, ends)},
        reference=torch.cat([machine.wide(x) @ machine.wide(w) for x, w in zip(a.split(groups), b, strict=True)]),
        tolerance=TOLERANCES["bfloat16"],
        outputs=[out],
        flops=2 * len(a) * n**2,
        target=1.05,
    )
