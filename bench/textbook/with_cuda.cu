// The textbook kernels in CUDA C++. Arrays are contiguous, and each kernel takes their extents after them.

constexpr int THREADS = 256, TILE = 32, ROWS = 8, BINS = 256;
constexpr float SOFTENING = 0.01f, RATE = 0.02f, VOLATILITY = 0.3f;

#define KERNEL extern "C" __global__ void
using Input = const float *__restrict__;
using Output = float *__restrict__;

KERNEL saxpy(float a, Input x, Output y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}

KERNEL reduction(Input x, Output sums, int n) {
    __shared__ float partial[THREADS];
    int t = threadIdx.x;
    float total = 0.0f;
    for (int i = blockIdx.x * blockDim.x + t; i < n; i += gridDim.x * blockDim.x) total += x[i];
    partial[t] = total;
    __syncthreads();
    for (int half = THREADS / 2; half > 0; half /= 2) {
        if (t < half) partial[t] += partial[t + half];
        __syncthreads();
    }
    if (t == 0) sums[blockIdx.x] = partial[0];
}

KERNEL transpose(Input x, Output out, int height, int width) {
    __shared__ float tile[TILE][TILE + 1];
    int tx = threadIdx.x, ty = threadIdx.y, top = blockIdx.y * TILE, left = blockIdx.x * TILE;
    for (int j = 0; j < TILE; j += ROWS)
        if (top + ty + j < height && left + tx < width) tile[ty + j][tx] = x[(top + ty + j) * width + left + tx];
    __syncthreads();
    for (int j = 0; j < TILE; j += ROWS)
        if (left + ty + j < width && top + tx < height) out[(left + ty + j) * height + top + tx] = tile[tx][ty + j];
}

KERNEL stencil(Input x, Output out, int height, int width) {
    int i = blockIdx.y * blockDim.y + threadIdx.y, j = blockIdx.x * blockDim.x + threadIdx.x;
    if (0 < i && i < height - 1 && 0 < j && j < width - 1) {
        int at = i * width + j;
        out[(i - 1) * (width - 2) + j - 1] = 0.2f * (x[at] + x[at - width] + x[at + width] + x[at - 1] + x[at + 1]);
    }
}

KERNEL gemm(Input a, Input b, Output c, int m, int n, int depth) {
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    int tx = threadIdx.x, ty = threadIdx.y;
    int row = blockIdx.y * blockDim.y + ty, column = blockIdx.x * blockDim.x + tx;
    float total = 0.0f;
    for (int start = 0; start < depth; start += TILE) {
        a_tile[ty][tx] = row < m && start + tx < depth ? a[row * depth + start + tx] : 0.0f;
        b_tile[ty][tx] = start + ty < depth && column < n ? b[(start + ty) * n + column] : 0.0f;
        __syncthreads();
        for (int k = 0; k < TILE; k++) total += a_tile[ty][k] * b_tile[k][tx];
        __syncthreads();
    }
    if (row < m && column < n) c[row * n + column] = total;
}

KERNEL histogram(const unsigned char *__restrict__ x, int *counts, int n) {
    __shared__ int mine[BINS];
    int t = threadIdx.x;
    mine[t] = 0;
    __syncthreads();
    for (int i = blockIdx.x * blockDim.x + t; i < n; i += gridDim.x * blockDim.x) atomicAdd(&mine[x[i]], 1);
    __syncthreads();
    atomicAdd(&counts[t], mine[t]);
}

KERNEL n_body(Input bodies, Output out, int n) {
    __shared__ float tile[THREADS][4];
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    float x = bodies[4 * i], y = bodies[4 * i + 1], z = bodies[4 * i + 2], ax = 0.0f, ay = 0.0f, az = 0.0f;
    for (int start = 0; start < n; start += THREADS) {
        for (int part = 0; part < 4; part++) tile[t][part] = bodies[4 * (start + t) + part];
        __syncthreads();
        for (int j = 0; j < THREADS; j++) {
            float dx = tile[j][0] - x, dy = tile[j][1] - y, dz = tile[j][2] - z;
            float inverse = 1.0f / sqrtf(dx * dx + dy * dy + dz * dz + SOFTENING);
            float pull = tile[j][3] * inverse * inverse * inverse;
            ax += dx * pull;
            ay += dy * pull;
            az += dz * pull;
        }
        __syncthreads();
    }
    out[3 * i] = ax, out[3 * i + 1] = ay, out[3 * i + 2] = az;
}

__device__ float normal_cdf(float d) { return 0.5f * (1.0f + erff(d * 0.7071067811865476f)); }

KERNEL black_scholes(Input price, Input strike, Input years, Output call, Output put, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) {
        float spread = VOLATILITY * sqrtf(years[i]);
        float d1 = (logf(price[i] / strike[i]) + (RATE + 0.5f * VOLATILITY * VOLATILITY) * years[i]) / spread;
        float discounted = strike[i] * expf(-RATE * years[i]);
        float above = normal_cdf(d1), exercised = normal_cdf(d1 - spread);
        call[i] = price[i] * above - discounted * exercised;
        put[i] = discounted * (1.0f - exercised) - price[i] * (1.0f - above);
    }
}
