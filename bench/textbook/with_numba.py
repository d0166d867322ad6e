"""The textbook kernels for numba-cuda. Literals are cast to float32, as Numba would otherwise compute in float64."""

import math

from numba import cuda, float32, int32

from bench.textbook.with_bytewarp import BINS, RATE, ROWS, SOFTENING, THREADS, TILE, VOLATILITY

PADDED = TILE + 1


@cuda.jit(cache=True)
def saxpy(a, x, y):
    i = cuda.grid(1)
    if i < y.size:
        y[i] += a * x[i]


@cuda.jit(cache=True)
def reduction(x, sums):
    partial = cuda.shared.array(THREADS, float32)
    t = cuda.threadIdx.x
    total = float32(0)
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        total += x[i]
    partial[t] = total
    cuda.syncthreads()
    half = THREADS // 2
    while half > 0:
        if t < half:
            partial[t] += partial[t + half]
        cuda.syncthreads()
        half //= 2
    if t == 0:
        sums[cuda.blockIdx.x] = partial[0]


@cuda.jit(cache=True)
def transpose(x, out):
    tile = cuda.shared.array((TILE, PADDED), float32)
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    top, left = cuda.blockIdx.y * TILE, cuda.blockIdx.x * TILE
    for j in range(0, TILE, ROWS):
        if top + ty + j < x.shape[0] and left + tx < x.shape[1]:
            tile[ty + j, tx] = x[top + ty + j, left + tx]
    cuda.syncthreads()
    for j in range(0, TILE, ROWS):
        if left + ty + j < x.shape[1] and top + tx < x.shape[0]:
            out[left + ty + j, top + tx] = tile[tx, ty + j]


@cuda.jit(cache=True)
def stencil(x, out):
    j, i = cuda.grid(2)
    if 0 < i < x.shape[0] - 1 and 0 < j < x.shape[1] - 1:
        out[i - 1, j - 1] = float32(0.2) * (x[i, j] + x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])


@cuda.jit(cache=True)
def gemm(a, b, c):
    a_tile = cuda.shared.array((TILE, TILE), float32)
    b_tile = cuda.shared.array((TILE, TILE), float32)
    m, depth, n = a.shape[0], a.shape[1], b.shape[1]
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    column, row = cuda.grid(2)
    total = float32(0)
    for start in range(0, depth, TILE):
        a_tile[ty, tx] = a[row, start + tx] if row < m and start + tx < depth else float32(0)
        b_tile[ty, tx] = b[start + ty, column] if start + ty < depth and column < n else float32(0)
        cuda.syncthreads()
        for k in range(TILE):
            total += a_tile[ty, k] * b_tile[k, tx]
        cuda.syncthreads()
    if row < m and column < n:
        c[row, column] = total


@cuda.jit(cache=True)
def histogram(x, counts):
    mine = cuda.shared.array(BINS, int32)
    t = cuda.threadIdx.x
    mine[t] = 0
    cuda.syncthreads()
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        cuda.atomic.add(mine, x[i], 1)
    cuda.syncthreads()
    cuda.atomic.add(counts, t, mine[t])


@cuda.jit(cache=True)
def n_body(bodies, out):
    tile = cuda.shared.array((THREADS, 4), float32)
    i, t = cuda.grid(1), cuda.threadIdx.x
    x, y, z = bodies[i, 0], bodies[i, 1], bodies[i, 2]
    ax = ay = az = float32(0)
    for start in range(0, bodies.shape[0], THREADS):
        for part in range(4):
            tile[t, part] = bodies[start + t, part]
        cuda.syncthreads()
        for j in range(THREADS):
            dx, dy, dz = tile[j, 0] - x, tile[j, 1] - y, tile[j, 2] - z
            inverse = float32(1) / math.sqrt(dx * dx + dy * dy + dz * dz + float32(SOFTENING))
            pull = tile[j, 3] * inverse * inverse * inverse
            ax += dx * pull
            ay += dy * pull
            az += dz * pull
        cuda.syncthreads()
    out[i, 0], out[i, 1], out[i, 2] = ax, ay, az


@cuda.jit(device=True)
def normal_cdf(d):
    return float32(0.5) * (float32(1) + math.erf(d * float32(0.7071067811865476)))


@cuda.jit(cache=True)
def black_scholes(price, strike, years, call, put):
    i, one = cuda.grid(1), float32(1)
    if i < price.size:
        spread = float32(VOLATILITY) * math.sqrt(years[i])
        d1 = (math.log(price[i] / strike[i]) + float32(RATE + 0.5 * VOLATILITY * VOLATILITY) * years[i]) / spread
        discounted = strike[i] * math.exp(float32(-RATE) * years[i])
        above, exercised = normal_cdf(d1), normal_cdf(d1 - spread)
        call[i] = price[i] * above - discounted * exercised
        put[i] = discounted * (one - exercised) - price[i] * (one - above)
