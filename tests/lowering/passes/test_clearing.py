"""With checks on, no array shows what an earlier kernel or block left in it."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import cuda

N = 64
KINDS = {
    "shared": lambda: bw.shared(99, np.uint8),
    "dynamic": lambda: bw.dynamic_shared(np.uint8),
    "tile": lambda: bw.shared_tile(128, np.int32),
    "local": lambda: bw.local(99, np.uint8),
    "large local": lambda: bw.local(2001, np.int16),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_array_starts_as_zeros(kind):
    make = KINDS[kind]

    @bw.kernel
    def peek(out, shift):
        array, t = make(), bw.thread_idx.y * 8 + bw.thread_idx.x
        out[bw.block_idx.x, t] = array[98 - t]
        bw.sync_threads()
        array[98 - t] = 7
        bw.sync_threads()
        out[bw.block_idx.x, t] += array[98 - t - shift]

    out = np.zeros((600, N), np.int64)
    for _ in range(2):
        peek[len(out), (8, 8), None, 99](out, 0)
        assert (out == 7).all()


def test_a_local_array_starts_again_in_each_iteration():
    @bw.kernel
    def count(out, place):
        for i in range(len(out)):
            counts = bw.local(8, np.int64)
            counts[place] += 1
            out[i] = counts[3]

    out = np.zeros(5, np.int64)
    count[1, 1](out, 3)
    assert (out == 1).all()


def test_a_block_that_is_too_small_to_fill_an_array_reads_zeros():
    @bw.kernel
    def mirror(out):
        staged, t = bw.shared(N, np.int32), bw.thread_idx.x
        staged[t] = 7
        bw.sync_threads()
        out[bw.block_idx.x, t] = staged[N - 1 - t]

    for threads, value in ((N, 7), (N // 2, 0)):
        out = np.ones((600, threads), np.int32)
        mirror[len(out), threads](out)
        assert (out == value).all()


def test_a_checked_numba_kernel_reads_zeros():
    @cuda.jit(device=True)
    def swap(value):
        staged = cuda.shared.array(N, np.int32)
        old, staged[cuda.threadIdx.x] = staged[cuda.threadIdx.x], value
        return old

    @cuda.jit(boundscheck=True)
    def peek(out):
        out[cuda.grid(1)] = swap(5) + swap(9)

    out = np.zeros(600 * N, np.int32)
    peek[600, N](out)
    assert (out == 5).all()


def each(s, x, t):
    s[t] = x[t]


def strided(s, x, t):
    for i in range(t, N, bw.block_dim.x):
        s[i] = x[i]


def stepped(s, x, t):
    for i in range(t, N, 32):
        s[i] = x[i]


def in_fours(s, x, t):
    for part in range(4):
        s[4 * t + part] = x[4 * t + part]


def as_vectors(s, x, t):
    bw.store(s, 4 * t, bw.load(x, 4 * t, 4))


def all_of_it(s, x, t):
    for i in range(N):
        s[i] = x[i]


def in_a_uniform_branch(s, x, t):
    s[t] = x[t] if bw.block_idx.x else 0


def all_but_one(s, x, t):
    for i in range(N - 1):
        s[i] = x[i]


def with_gaps(s, x, t):
    s[2 * t] = x[t]


def guarded(s, x, t):
    if t < len(x):
        s[t] = x[t]


def skipping(s, x, t):
    for i in range(N):
        if x[i]:
            s[i] = 1


def breaking(s, x, t):
    for i in range(N):
        s[i] = 1
        if x[i]:
            break


def diagonal(s, x, t):
    for i in range(t, 32, bw.block_dim.x):
        s[i + t] = 1


def clearing(function, **options):
    """Return when a kernel's shared memory is cleared on a GPU."""
    mir = bw.kernel(function, **options).compile(np.zeros(N, np.int32), arch="sm_80").mir
    return "never" if "clear_shared" not in mir else "unless_block" if "unless_block" in mir else "always"


@pytest.mark.parametrize(
    ("fill", "block", "when"),
    [
        (each, N, "never"),
        (each, None, "unless_block"),
        (each, 32, "always"),
        (strided, None, "never"),
        (stepped, 32, "never"),
        (stepped, None, "unless_block"),
        (stepped, 16, "always"),
        (in_fours, 16, "never"),
        (as_vectors, 16, "never"),
        (all_of_it, None, "never"),
        (in_a_uniform_branch, N, "never"),
        *((fill, N, "always") for fill in (all_but_one, with_gaps, guarded, skipping, breaking, diagonal)),
    ],
)
def test_shared_memory_is_cleared_unless_it_is_filled_first(fill, block, when):
    def gather(x):
        s, t = bw.shared(N, np.int32), bw.thread_idx.x
        fill(s, x, t)
        bw.sync_threads()
        x[t] = s[x[t]]

    assert clearing(gather, block=block) == when


def test_a_fill_needs_every_thread_and_a_barrier():
    def returns_early(x):
        s, t = bw.shared(N, np.int32), bw.thread_idx.x
        if t >= len(x):
            return
        s[t] = t
        bw.sync_threads()
        x[t] = s[N - 1 - t]

    def does_not_wait(x):
        s, t = bw.shared(N, np.int32), bw.thread_idx.x
        s[t] = t
        x[t] = s[N - 1 - t]

    assert clearing(returns_early, block=N) == clearing(does_not_wait, block=N) == "always"
    assert clearing(does_not_wait, boundscheck=False) == "never"


def test_padding_that_is_never_read_needs_no_clearing():
    def transpose(x):
        s, tx, ty = bw.shared((8, 9), np.int32), bw.thread_idx.x, bw.thread_idx.y
        s[ty, tx] = x[8 * ty + tx]
        bw.sync_threads()
        x[8 * ty + tx] = s[tx, ty]

    assert (clearing(transpose, block=(8, 8)), clearing(transpose)) == ("never", "unless_block")


@pytest.mark.parametrize(("fill", "cleared"), [(all_of_it, False), (all_but_one, True), (each, True), (stepped, True)])
def test_a_local_array_is_cleared_unless_it_is_filled_first(fill, cleared):
    def gather(x):
        s, t = bw.local(N, np.int32), bw.thread_idx.x
        fill(s, x, t)
        x[t] = s[x[t]]

    mir = bw.kernel(gather, block=N).compile(np.zeros(N, np.int32), arch="sm_80").mir
    assert any(line.startswith("  store ") and line.count(",") >= N for line in mir.splitlines()) == cleared
