"""Safe kernels against their raw twins: the same algorithm and options, with plain arrays and no checks."""

import numpy as np

import bytewarp as bw
from bench.bench_textbook import checking, side
from bench.harness import machine
from bench.textbook import problems, with_bytewarp
from bench.textbook.with_bytewarp import THREADS, TILE

TARGET = 1 / 1.02
TILED = {"block": (TILE, TILE), "min_blocks": 2}


def raw_add(x, y, out):
    i = bw.global_id()
    if i < len(out):
        out[i] = x[i] + y[i]


@bw.kernel(safe=True, shapes={"x": "n", "y": "n", "out": "n"})
def safe_add(x, y, out: bw.DisjointSlice):
    i = bw.thread_index()
    if i < len(out):
        out[i] = x[i] + y[i]


@bw.kernel(safe=True, shapes={"a": "m k", "b": "k n", "c": "m n"}, **TILED)
def safe_gemm(a, b, c: bw.DisjointSlice):
    a_tile, b_tile = bw.shared((TILE, TILE), np.float32), bw.shared((TILE, TILE), np.float32)
    (m, depth), n = a.shape, b.shape[1]
    tx, ty = bw.thread_idx.x, bw.thread_idx.y
    row, column = bw.thread_index(2)
    total = 0.0
    for start in range(0, depth, TILE):
        a_tile[ty, tx] = a[row, start + tx] if row < m and start + tx < depth else 0.0
        b_tile[ty, tx] = b[start + ty, column] if start + ty < depth and column < n else 0.0
        bw.sync_threads()
        for k in range(TILE):
            total += a_tile[ty, k] * b_tile[k, tx]
        bw.sync_threads()
    if row < m and column < n:
        c[row, column] = total


def against_raw(compare, problem, safe, raw):
    ours, theirs = (side(problem, kernel[problem.grid, problem.block], problem.arguments) for kernel in (safe, raw))
    compare("Safe kernels", problem.name, ours, {"raw twin": theirs}, target=TARGET, **checking(problem))


def bench_vector_add(compare):
    n = problems.LENGTH
    x, y, out = machine.random(n), machine.random(n), machine.empty(n)
    reference = machine.wide(x) + machine.wide(y)
    problem = problems.Problem("vector add", (n // THREADS,), (THREADS,), (x, y, out), (), (out,), (reference,))
    against_raw(compare, problem, safe_add, bw.kernel(raw_add, boundscheck=False))


def bench_tiled_gemm(compare):
    raw = bw.kernel(with_bytewarp.gemm, boundscheck=False, **TILED)
    against_raw(compare, problems.gemm(), safe_gemm, raw)
