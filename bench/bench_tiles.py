"""The examples on tiles, against the same kernels in Triton and against cuBLAS. They need a GPU."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from bench.harness import machine

pytestmark = pytest.mark.gpu

SECTION = "Tiles"
row_kernels, product_kernels = (
    SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py")))
    for name in ("tile_rows", "tile_products")
)
ROWS = {4096: 8192, 4093: 8192, 50257: 1024}
"""By the width."""
BACKWARD_BLOCKS = 528


@pytest.fixture
def triton():
    return pytest.importorskip("bench.peers.triton_rows")


def threads_for(width):
    return 256 if width <= 8192 else 1024


def triton_shape(width):
    return {"BLOCK": 1 << (width - 1).bit_length(), "num_warps": threads_for(width) // 32}


def against_triton(compare, name, ours, theirs, out, reference, target=1.0, **more):
    def side(launch):
        return lambda: (launch(), out)[1]

    options = {"reference": reference, "tolerance": 6e-3, "outputs": [out], "target": target}
    compare(SECTION, name, side(ours), {"Triton": side(theirs)}, **options, **more)


@pytest.mark.parametrize("width", ROWS)
def bench_rms_norm(compare, triton, width):
    rows, threads = ROWS[width], threads_for(width)
    x, weight = machine.random((rows, width), "bfloat16"), machine.random(width, "bfloat16")
    out, scales = machine.empty(x.shape, "bfloat16"), machine.empty(rows)
    kernel = row_kernels.rms_norm.with_options(block=threads)
    against_triton(
        compare,
        f"RMSNorm, {rows} × {width}",
        lambda: kernel[rows, threads](x, weight, out, scales, width),
        lambda: triton.rms_norm[(rows,)](x, weight, out, scales, width, **triton_shape(width)),
        out,
        machine.xp.nn.functional.rms_norm(machine.wide(x), (width,), machine.wide(weight), 1e-6),
        bytes_moved=2 * x.nbytes,
    )


@pytest.mark.parametrize("width", [4096, 4093])
def bench_rms_norm_backward(compare, triton, width):
    rows, (x, d_out) = ROWS[width], machine.random((2, ROWS[width], width), "bfloat16")
    weight, d_x = machine.random(width, "bfloat16"), machine.empty(x.shape, "bfloat16")
    wide = machine.wide(x).requires_grad_()
    scales = (wide.square().mean(1, keepdim=True) + 1e-6).rsqrt()
    (wide * scales * weight).backward(machine.wide(d_out))
    arrays = x, weight, scales.detach().float().ravel(), d_out, d_x, machine.empty(width).zero_()
    against_triton(
        compare,
        f"RMSNorm backward, {rows} × {width}",
        lambda: row_kernels.rms_norm_backward[BACKWARD_BLOCKS, 256](*arrays, width),
        lambda: triton.rms_norm_backward[(BACKWARD_BLOCKS,)](*arrays, rows, width, **triton_shape(width)),
        d_x,
        wide.grad,
        bytes_moved=3 * x.nbytes,
    )


@pytest.mark.parametrize("width", ROWS)
def bench_softmax(compare, triton, width):
    rows, threads = ROWS[width], threads_for(width)
    x, out = machine.random((rows, width), "bfloat16"), machine.empty((rows, width), "bfloat16")
    kernel = row_kernels.softmax.with_options(block=threads)
    against_triton(
        compare,
        f"softmax, {rows} × {width}",
        lambda: kernel[rows, threads](x, out, width),
        lambda: triton.softmax[(rows,)](x, out, width, **triton_shape(width)),
        out,
        machine.wide(x).softmax(1),
        bytes_moved=2 * x.nbytes,
    )


@pytest.mark.parametrize("width", ROWS)
def bench_cross_entropy(compare, triton, width):
    rows = ROWS[width]
    x, losses = machine.random((rows, width), "bfloat16"), machine.empty(rows)
    labels = machine.xp.randint(width, (rows,), device="cuda")
    against_triton(
        compare,
        f"cross-entropy, {rows} × {width}",
        lambda: row_kernels.cross_entropy[rows, 128](x, labels, losses),
        lambda: triton.cross_entropy[(rows,)](x, labels, losses, width),
        losses,
        machine.xp.nn.functional.cross_entropy(machine.wide(x), labels, reduction="none"),
        bytes_moved=x.nbytes,
    )


@pytest.mark.parametrize("depth", [64, 128])
def bench_attention(compare, triton, depth, heads=32, length=4096):
    q, k, v, out = machine.random((4, heads, length, depth), "bfloat16")
    grid, arguments = (length // 128, heads), (q, k, v, out, depth**-0.5)
    against_triton(
        compare,
        f"causal attention, {heads} × {length} × {depth}",
        lambda: product_kernels.attention[grid, 256](*arguments, depth, 128),
        lambda: triton.attention[grid](*arguments, length, depth, 128, num_warps=8, num_stages=2),
        out,
        machine.xp.nn.functional.scaled_dot_product_attention(*(it[None].float() for it in (q, k, v)), is_causal=True)[
            0
        ],
        target=1.1,
        flops=2 * heads * length * length * depth,
    )


def bench_gemm(compare, n=4096):
    a, b, out = machine.random((3, n, n), "bfloat16")
    compare(
        SECTION,
        f"GEMM, {n}³",
        lambda: (product_kernels.gemm[(n // 256, n // 128), 256](a, b, out, 128, 256, 64), out)[1],
        {"cuBLAS": lambda: machine.xp.matmul(a, b, out=out)},
        reference=machine.wide(a) @ machine.wide(b),
        tolerance=4e-3,
        outputs=[out],
        target=0.9,
        flops=2 * n**3,
    )
