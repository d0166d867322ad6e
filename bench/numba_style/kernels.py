"""Twenty kernels in Numba's style. `build` makes them for either `numba.cuda` or `bytewarp.cuda`."""

import math

import numpy as np

TILE, BLOCK, BINS = 16, 256, 256
TAPS = np.hanning(17).astype(np.float32)


def build(cuda, random, types):
    """Return the kernels by name, given a `cuda` module, its `random`, and a module of type objects."""
    float32, uint32, uint64 = types.float32, types.uint32, types.uint64

    @cuda.jit
    def saxpy(a, x, y, out):
        i = cuda.grid(1)
        if i < out.size:
            out[i] = a * x[i] + y[i]

    @cuda.jit("void(float32[:, ::1], float32[:, ::1], float32[:, ::1])")
    def matmul(a, b, c):
        left, right = cuda.shared.array((TILE, TILE), float32), cuda.shared.array(shape=(TILE, TILE), dtype=float32)
        x, y = cuda.grid(2)
        tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
        total = float32(0.0)
        for step in range(a.shape[1] // TILE):
            left[ty, tx] = a[y, tx + step * TILE]
            right[ty, tx] = b[ty + step * TILE, x]
            cuda.syncthreads()
            for k in range(TILE):
                total += left[ty, k] * right[k, tx]
            cuda.syncthreads()
        c[y, x] = total

    @cuda.jit
    def transpose(a, out):
        tile = cuda.shared.array((32, 33), np.float32)
        tx, ty, bx, by = cuda.threadIdx.x, cuda.threadIdx.y, cuda.blockIdx.x * 32, cuda.blockIdx.y * 32
        for row in range(ty, 32, cuda.blockDim.y):
            tile[row, tx] = a[by + row, bx + tx]
        cuda.syncthreads()
        for row in range(ty, 32, cuda.blockDim.y):
            out[bx + row, by + tx] = tile[tx, row]

    @cuda.jit
    def stencil(u, out):
        j, i = cuda.grid(2)
        if i < u.shape[0] and j < u.shape[1]:
            south, east = (i + 1) % u.shape[0], (j + 1) % u.shape[1]
            out[i, j] = 0.25 * (u[i - 1, j] + u[south, j] + u[i, j - 1] + u[i, east])

    @cuda.jit
    def block_sums(x, out):
        partial = cuda.shared.array(0, np.float64)
        t, total = cuda.threadIdx.x, 0
        for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
            total += x[i]
        partial[t] = total
        step = cuda.blockDim.x // 2
        while step > 0:
            cuda.syncthreads()
            if t < step:
                partial[t] += partial[t + step]
            step //= 2
        if t == 0:
            out[cuda.blockIdx.x] = partial[0]

    @cuda.jit
    def row_sums(a, out):
        row, total = cuda.grid(1) // 32, float32(0)
        for j in range(cuda.laneid, a.shape[1], 32):
            total += a[row, j]
        for offset in (16, 8, 4, 2, 1):
            total += cuda.shfl_down_sync(0xFFFFFFFF, total, offset)
        if cuda.laneid == 0:
            out[row] = total

    @cuda.jit
    def histogram(x, out):
        bins = cuda.shared.array(BINS, uint32)
        bins[cuda.threadIdx.x] = 0
        cuda.syncthreads()
        for i in range(cuda.grid(1), x.shape[0], cuda.gridsize(1)):
            cuda.atomic.add(bins, x[i], 1)
        cuda.syncthreads()
        cuda.atomic.add(out, cuda.threadIdx.x, bins[cuda.threadIdx.x])

    @cuda.jit
    def block_scan(x, out):
        first, second = cuda.shared.array(BLOCK, np.int32), cuda.shared.array(BLOCK, np.int32)
        t = cuda.threadIdx.x
        i = cuda.blockIdx.x * cuda.blockDim.x + t
        first[t] = x[i]
        for level in range(8):
            cuda.syncthreads()
            if level % 2 == 0:
                source, target = first, second
            else:
                source, target = second, first
            target[t] = source[t] + source[t - (1 << level)] if t >= 1 << level else source[t]
        out[i] = first[t]

    @cuda.jit(device=True)
    def escape_time(c, limit):
        z = 0.0j
        for count in range(limit):
            z = z * z + c
            if z.real * z.real + z.imag * z.imag >= 4:
                return count
        return limit

    @cuda.jit
    def mandelbrot(limit, image):
        x, y = cuda.grid(2)
        height, width = image.shape
        if x < width and y < height:
            image[y, x] = escape_time(complex(-2 + 3 * x / width, -1 + 2 * y / height), limit)

    @cuda.jit("float64(float64)", device=True, inline=True)
    def normal_cdf(x):
        return 0.5 * (1 + math.erf(x / math.sqrt(2)))

    @cuda.jit
    def black_scholes(price, strike, years, rate, volatility, out):
        i = cuda.grid(1)
        if i >= len(out):
            return
        spread = volatility * math.sqrt(years[i])
        d = (math.log(price[i] / strike[i]) + (rate + volatility**2 / 2) * years[i]) / spread
        out[i] = price[i] * normal_cdf(d) - strike[i] * math.exp(-rate * years[i]) * normal_cdf(d - spread)

    @cuda.jit(fastmath=True)
    def gravity(bodies, out):
        i = cuda.grid(1)
        pull = cuda.local.array(3, float32)
        pull[:] = 0
        for j in range(bodies.shape[0]):
            dx, dy, dz = bodies[j, 0] - bodies[i, 0], bodies[j, 1] - bodies[i, 1], bodies[j, 2] - bodies[i, 2]
            scale = bodies[j, 3] / math.sqrt(dx**2 + dy**2 + dz**2 + float32(0.01)) ** 3
            pull[0] += dx * scale
            pull[1] += dy * scale
            pull[2] += dz * scale
        for axis in range(3):
            out[i, axis] = pull[axis]

    @cuda.jit
    def nearest_centre(points, centres, out):
        i = cuda.grid(1)
        if i < points.shape[0]:
            best = np.inf
            for c in range(len(centres)):
                distance = 0
                for p, q in zip(points[i], centres[c]):  # noqa: B905
                    distance += (p - q) ** 2
                if distance < best:
                    best, winner = distance, c
            out[i] = winner

    @cuda.jit
    def convolve(x, out):
        taps = cuda.const.array_like(TAPS)
        i = cuda.grid(1)
        if i < len(out):
            total = float32(0)
            for k in range(len(taps)):
                total = cuda.fma(taps[k], x[i + k], total)
            out[i] = total

    @cuda.jit
    def sparse_product(starts, columns, values, x, out):
        row = cuda.grid(1)
        if row < out.shape[0]:
            total = 0.0
            for k in range(starts[row], starts[row + 1]):
                total += values[k] * x[columns[k]]
            out[row] = total

    @cuda.jit
    def search(table, keys, out):
        i = cuda.grid(1)
        if i < keys.size:
            low, high = 0, len(table)
            while low < high:
                middle = (low + high) // 2
                if table[middle] < keys[i]:
                    low = middle + 1
                else:
                    high = middle
            out[i] = low

    @cuda.jit
    def mix_bits(x, out):
        i = cuda.grid(1)
        if i < len(x):
            h = uint64(x[i])
            for _ in range(8):
                h = (h ^ h >> 33) * 0xFF51AFD7ED558CCD
            out[i] = uint32(h >> 16) ^ cuda.popc(h) ^ cuda.clz(x[i]) ^ cuda.brev(x[i])

    @cuda.jit
    def darts(states, throws, out):
        i, hits = cuda.grid(1), 0
        for _ in range(throws):
            x, y = random.xoroshiro128p_uniform_float64(states, i), random.xoroshiro128p_uniform_float64(states, i)
            hits += x * x + y * y <= 1
        out[i] = hits + random.xoroshiro128p_normal_float32(states, i) + random.xoroshiro128p_normal_float64(states, i)

    @cuda.jit
    def segment_maxima(x, segments, out):
        for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
            cuda.atomic.max(out, segments[i], x[i])

    @cuda.jit
    def locked_counts(x, locks, out):
        count = cuda.syncthreads_count(types.int32(x[cuda.grid(1)] > 0))
        if cuda.threadIdx.x == 0:
            slot = cuda.blockIdx.x % len(locks)
            while cuda.atomic.cas(locks, slot, 0, 1) != 0:
                pass
            cuda.threadfence()
            out[slot] += count
            cuda.threadfence()
            cuda.atomic.exch(locks, slot, 0)

    @cuda.jit
    def resample(image, angle, out):
        x, y = cuda.grid(2)
        height, width = image.shape
        if x < width and y < height:
            x, y, column, row = x - width / 2, y - height / 2, x, y
            u = min(max(x * math.cos(angle) - y * math.sin(angle) + width / 2, 0), width - 1.001)
            v = min(max(x * math.sin(angle) + y * math.cos(angle) + height / 2, 0), height - 1.001)
            left, top = int(math.floor(u)), int(math.floor(v))
            upper = image[top, left] * (left + 1 - u) + image[top, left + 1] * (u - left)
            lower = image[top + 1, left] * (left + 1 - u) + image[top + 1, left + 1] * (u - left)
            out[row, column] = upper * (top + 1 - v) + lower * (v - top)

    return {name: value for name, value in locals().items() if hasattr(value, "py_func")}
