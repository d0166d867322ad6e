"""Textbook kernels that compile as safe."""

import numpy as np

import bytewarp as bw

TILE, ROWS, THREADS = 16, 4, 64


def add(x, y, out: bw.DisjointSlice):
    i = bw.thread_index()
    if i < len(out):
        out[i] = x[i] + y[i]


def add_strided(x, y, out: bw.DisjointSlice):
    for i in out.indices():
        out[i] = x[i] + y[i]


def gemm(a, b, c: bw.DisjointSlice):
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


def transpose(x, out: bw.DisjointSlice):
    staged, mine = bw.shared((TILE, TILE + 1), np.float32), out.tile((TILE, TILE), "block")
    (left, top), (width, height) = mine.corner, mine.shape
    tx, ty = bw.thread_idx.x, bw.thread_idx.y
    for j in range(0, TILE, ROWS):
        if ty + j < height and tx < width:
            staged[ty + j, tx] = x[top + ty + j, left + tx]
    bw.sync_threads()
    for j in range(0, TILE, ROWS):
        if ty + j < width and tx < height:
            mine[ty + j, tx] = staged[tx, ty + j]


def reduction(x, sums: bw.DisjointSlice):
    partial = bw.shared(THREADS, np.float32)
    t = bw.thread_idx.x
    total = 0.0
    for i in range(bw.global_id(), len(x), bw.global_size()):
        total += x[i]
    partial[t] = total
    bw.sync_threads()
    half = THREADS // 2
    while half > 0:
        if t < half:
            partial[t] += partial[t + half]
        bw.sync_threads()
        half //= 2
    if t == 0:
        sums.tile(1, "block")[0] = partial[0]
