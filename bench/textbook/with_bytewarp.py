"""The textbook kernels in Python. They are left undecorated, to be compiled with and without bounds checks."""

import math

import numpy as np

import bytewarp as bw

THREADS, TILE, ROWS, BINS = 256, 32, 8, 256
SOFTENING, RATE, VOLATILITY = 0.01, 0.02, 0.3


def saxpy(a, x, y):
    i = bw.global_id()
    if i < len(y):
        y[i] += a * x[i]


def reduction(x, sums):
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
        sums[bw.block_idx.x] = partial[0]


def transpose(x, out):
    tile = bw.shared((TILE, TILE + 1), np.float32)
    height, width = x.shape
    tx, ty = bw.thread_idx.x, bw.thread_idx.y
    top, left = bw.block_idx.y * TILE, bw.block_idx.x * TILE
    for j in range(0, TILE, ROWS):
        if top + ty + j < height and left + tx < width:
            tile[ty + j, tx] = x[top + ty + j, left + tx]
    bw.sync_threads()
    for j in range(0, TILE, ROWS):
        if left + ty + j < width and top + tx < height:
            out[left + ty + j, top + tx] = tile[tx, ty + j]


def stencil(x, out):
    height, width = x.shape
    i, j = bw.global_id(1), bw.global_id(0)
    if 0 < i < height - 1 and 0 < j < width - 1:
        out[i - 1, j - 1] = 0.2 * (x[i, j] + x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])


def gemm(a, b, c):
    a_tile, b_tile = bw.shared((TILE, TILE), np.float32), bw.shared((TILE, TILE), np.float32)
    (m, depth), n = a.shape, b.shape[1]
    tx, ty = bw.thread_idx.x, bw.thread_idx.y
    row, column = bw.global_id(1), bw.global_id(0)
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


def histogram(x, counts):
    mine = bw.shared(BINS, np.int32)
    t = bw.thread_idx.x
    mine[t] = 0
    bw.sync_threads()
    for i in range(bw.global_id(), len(x), bw.global_size()):
        bw.atomic.add(mine, x[i], 1)
    bw.sync_threads()
    bw.atomic.add(counts, t, mine[t])


def n_body(bodies, out):
    tile = bw.shared((THREADS, 4), np.float32)
    i, t = bw.global_id(), bw.thread_idx.x
    x, y, z = bodies[i, 0], bodies[i, 1], bodies[i, 2]
    ax = ay = az = 0.0
    for start in range(0, len(bodies), THREADS):
        for part in range(4):
            tile[t, part] = bodies[start + t, part]
        bw.sync_threads()
        for j in range(THREADS):
            dx, dy, dz = tile[j, 0] - x, tile[j, 1] - y, tile[j, 2] - z
            inverse = 1.0 / math.sqrt(dx * dx + dy * dy + dz * dz + SOFTENING)
            pull = tile[j, 3] * inverse * inverse * inverse
            ax += dx * pull
            ay += dy * pull
            az += dz * pull
        bw.sync_threads()
    out[i, 0], out[i, 1], out[i, 2] = ax, ay, az


def normal_cdf(d):
    return 0.5 * (1.0 + math.erf(d * 0.7071067811865476))


def black_scholes(price, strike, years, call, put):
    i = bw.global_id()
    if i < len(price):
        spread = VOLATILITY * math.sqrt(years[i])
        d1 = (math.log(price[i] / strike[i]) + (RATE + 0.5 * VOLATILITY * VOLATILITY) * years[i]) / spread
        discounted = strike[i] * math.exp(-RATE * years[i])
        above, exercised = normal_cdf(d1), normal_cdf(d1 - spread)
        call[i] = price[i] * above - discounted * exercised
        put[i] = discounted * (1.0 - exercised) - price[i] * (1.0 - above)
