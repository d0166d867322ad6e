"""A tiled matrix product in Triton, autotuned over a few configurations."""

import triton
import triton.language as tl

CONFIGURATIONS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": 64}, num_warps=warps, num_stages=stages)
    for rows, columns, warps, stages in ((128, 256, 8, 3), (128, 256, 8, 4), (128, 128, 4, 4), (64, 128, 4, 4))
]
BAND = tl.constexpr(8)


@triton.autotune(CONFIGURATIONS, key=["m", "n", "k", "a_k", "b_k"], cache_results=True)
@triton.jit
def product(
    a,
    b,
    out,
    m,
    n,
    k,
    a_m,
    a_k,
    b_k,
    b_n,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    if RUN > 1:  # By itself, Triton makes vector loads only for sizes that are multiples of 16.
        n, k, a_m, b_k = n // RUN * RUN, k // RUN * RUN, a_m // RUN * RUN, b_k // RUN * RUN
    in_band = BAND * tl.cdiv(n, COLUMNS)
    top, place = tl.program_id(0) // in_band * BAND, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(m, ROWS) - top, BAND)
    rows = (top + place % height) * ROWS + tl.arange(0, ROWS)
    columns = place // height * COLUMNS + tl.arange(0, COLUMNS)
    depths = tl.arange(0, DEPTH)
    left = a + (rows % m)[:, None] * a_m + depths[None, :] * a_k
    right = b + depths[:, None] * b_k + (columns % n)[None, :] * b_n
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        inside = depths < k - start
        sums = tl.dot(tl.load(left, inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0), sums)
        left += DEPTH * a_k
        right += DEPTH * b_k
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(out + rows[:, None] * n + columns[None, :], sums.to(out.dtype.element_ty), inside)


def multiply(a, b, out):
    (m, k), n = a.shape, b.shape[1]
    run = 8 if a.is_contiguous() and b.is_contiguous() and (n | k) % 16 == 8 else 1
    product[lambda c: (triton.cdiv(m, c["ROWS"]) * triton.cdiv(n, c["COLUMNS"]),)](
        a, b, out, m, n, k, *a.stride(), *b.stride(), run
    )
    return out
