"""Faulty kernels. With `bug` false, each is its own correct twin.

`x` is 0, 1, 2, ...; `out` is a DisjointSlice of the stated shape; `counts` starts as zeros. All hold int64.
"""

import dataclasses

import numpy as np

import bytewarp as bw

N = 64
CASES = {}


def case(refusal, finding="data race", grid=2, block=N, shape=2 * N):
    def register(function):
        CASES[function.__name__] = function, refusal, finding, (grid, block), shape
        return function

    return register


def staged(size=N):
    return bw.shared(size, np.int64), bw.thread_idx.x


def filled():
    s, t = staged()
    s[t] = t
    bw.sync_threads()
    return s, t


def sync_unless(bug):
    if not bug:
        bw.sync_threads()


# Global memory.

PLAIN, MIXED = "plain int", "in two ways"


@case(PLAIN)
def neighbour(x, out, counts, bug):
    i = bw.thread_index()
    out[i] = 1
    out[(i + 1) % len(out) if bug else i] += 1


@case(PLAIN, block=(32, 2))
def global_id_in_a_deep_block(x, out, counts, bug):
    out[bw.global_id() if bug else bw.thread_index()] = 1


@case(PLAIN)
def index_or_zero(x, out, counts, bug):
    i = bw.thread_index()
    out[i if x[i] % 2 or not bug else 0] = 1


@case(PLAIN)
def index_from_another_lane(x, out, counts, bug):
    i = bw.thread_index()
    other = bw.warp.shuffle(i, 0)
    out[other if bug else i] = other


@case(PLAIN)
def index_through_shared_memory(x, out, counts, bug):
    (s, t), i = staged(), bw.thread_index()
    s[t] = i
    bw.sync_threads()
    out[s[t // 2] if bug else i] = 1


@case(PLAIN, shape=512, grid=8)
def narrowed_index(x, out, counts, bug):
    i = bw.thread_index()
    out[np.int64(i).astype(np.uint8) if bug else i] = 1


@case(PLAIN, shape=200)
def hand_made_stride(x, out, counts, bug):
    for i in range(bw.thread_index(), len(out), N) if bug else out.indices():
        out[i] += 1


@case(PLAIN, grid=(2, 2), block=(4, 4), shape=(8, 8))
def indices_of_another_lane(x, out, counts, bug):
    indices = out.indices()
    for i, j in bw.warp.shuffle(indices, 0) if bug else indices:
        out[i, j] += 1


@case("only some coordinates", grid=(2, 2), block=(4, 4), shape=(8, 8))
def row_without_column(x, out, counts, bug):
    row, column = bw.thread_index(2)
    out[row, 0 if bug else column] = 1


@case(MIXED, grid=(2, 2), block=(4, 4), shape=(8, 8))
def transposed_in_place(x, out, counts, bug):
    row, column = bw.thread_index(2)
    out[row, column] = out[column, row] if bug else out[row, column] + 1


@case(MIXED, grid=1, block=8, shape=(8, 8))
def own_row_and_own_column(x, out, counts, bug):
    i = bw.thread_index()
    out[i, :] = 1
    out[(slice(None), i) if bug else (i, 0)] = 2


@case(MIXED, shape=256)
def tile_and_index(x, out, counts, bug):
    out.tile(2)[1] = 1
    out.tile(2)[0] = out[bw.thread_index()] if bug else 0


@case(MIXED, shape=512)
def two_tile_sizes(x, out, counts, bug):
    out.tile(2)[1] = 1
    out.tile(4 if bug else 2)[1] += 1


@case("with no proof")
def private_field(x, out, counts, bug):
    (out._array if bug else out)[0 if bug else bw.thread_index()] = 1


@case("no telling which array", shape=(2 * N, 2))
def row_of_another_lane(x, out, counts, bug):
    row = out[bw.thread_index()]
    (bw.warp.shuffle(row, 0) if bug else row)[0] = 1


@case("another thread's", shape=256)
def tile_of_another_lane(x, out, counts, bug):
    tile = out.tile(2)
    (bw.warp.shuffle(tile, 0) if bug else tile)[0] = 1


@case("is written")
def plain_counter(x, out, counts, bug):
    if bug:
        counts[0] += 1
    else:
        bw.atomic.add(counts, 0, 1)


@dataclasses.dataclass
class Sink:
    array: np.ndarray

    def put(self, value):
        self.array[::-1].reshape(2, -1).T[0, 0] = value


@case("is written")
def write_through_a_struct_and_views(x, out, counts, bug):
    Sink(counts if bug else bw.local(4, np.int64)).put(1)


def descend(array, depth):
    if depth > 0:
        return descend(array, depth - 1) + 1
    array[0] = 1
    return 0


def total(array, depth):
    return array[depth] + total(array, depth - 1) if depth > 0 else 0


@case("is written")
def write_in_recursion(x, out, counts, bug):
    out[bw.thread_index()] = (descend if bug else total)(counts, x[3])


@case("read while it is being updated")
def read_among_atomics(x, out, counts, bug):
    bw.atomic.add(counts, 0, 1)
    out[bw.thread_index()] = counts[0] if bug else bw.atomic.load(counts, 0)


@case("atomic only within a block")
def block_scope_on_global_memory(x, out, counts, bug):
    bw.atomic.add(counts, 0, 1, scope="block" if bug else "device")


def leaky():
    with bw.unsafe():
        yield 0


@case("is written")
def unsafe_in_a_generator(x, out, counts, bug):
    for k in leaky():
        (counts if bug else bw.local(1, np.int64))[k] = 1


@case("is written")
def unsafe_generator_abandoned(x, out, counts, bug):
    with bw.unsafe():
        next(leaky())
    (counts if bug else bw.local(1, np.int64))[0] = 1


# Tiles.

IN_TILE = "race in a tile"


@case(IN_TILE)
def whole_block_writes_its_tile(x, out, counts, bug):
    if bug or bw.thread_idx.x == 0:
        out.tile(1, "block")[0] = 1


@case(IN_TILE)
def tile_read_without_barrier(x, out, counts, bug):
    tile, t = out.tile(N, "block"), bw.thread_idx.x
    tile[t] = t
    sync_unless(bug)
    bw.atomic.add(counts, 0, tile[N - 1 - t])


@case(IN_TILE, shape=4 * N)
def negative_index_in_a_tile(x, out, counts, bug):
    tile, t = out.tile(N if bug else 2 * N, "block"), bw.thread_idx.x
    tile[t] = 1
    tile[-1 - t if bug else N + t] = 2


@case(IN_TILE)
def two_lanes_for_each_element(x, out, counts, bug):
    out.tile(32, "warp")[bw.warp.lane() // (2 if bug else 1)] = 1


@case(IN_TILE)
def lane_in_a_block_tile(x, out, counts, bug):
    out.tile(32, "block" if bug else "warp")[bw.warp.lane()] = 1


class Fickle:
    def __init__(self, bug):
        self.place, self.bug = bw.thread_idx.x, bug

    def __index__(self):
        place, self.place = self.place, 0
        return 0 if self.bug else place


@case(IN_TILE)
def index_object_that_changes(x, out, counts, bug):
    out.tile(N, "block")[Fickle(bug)] = 1


# Shared memory.

RACE = "race in shared memory"


@case(RACE)
def read_after_write(x, out, counts, bug):
    s, t = staged()
    s[t] = t
    sync_unless(bug)
    out[bw.thread_index()] = s[N - 1 - t]


@case(RACE)
def write_after_read(x, out, counts, bug):
    s, t = filled()
    value = s[(t + 1) % N]
    sync_unless(bug)
    s[t] = value


@case(RACE)
def back_edge(x, out, counts, bug):
    s, t = staged()
    for k in range(x[3]):
        s[t] = k
        bw.sync_threads()
        out[bw.thread_index()] += s[N - 1 - t]
        sync_unless(bug)


@case(RACE)
def continue_skips_the_barrier(x, out, counts, bug):
    s, t = staged()
    for k in range(x[4]):
        s[t] = k
        bw.sync_threads()
        out[bw.thread_index()] += s[N - 1 - t]
        if bug and k == 1:
            continue
        bw.sync_threads()


@case(RACE)
def barrier_in_a_loop_that_never_runs(x, out, counts, bug):
    s, t = staged()
    s[t] = t
    for _ in range(x[0]):
        bw.sync_threads()
    sync_unless(bug)
    out[bw.thread_index()] = s[N - 1 - t]


@case(RACE)
def shift_changes_across_the_back_edge(x, out, counts, bug):
    s, t = staged(2 * N)
    for k in range(x[4]):
        s[t + k] = 1
        bw.sync_threads()
        s[t + k] = 2
        sync_unless(bug)


@case(RACE)
def shift_in_a_loop_without_barriers(x, out, counts, bug):
    s, t = staged(2 * N)
    for k in range(x[4]):
        s[t + k] = 1
        sync_unless(bug)


@case(RACE)
def shift_differs_between_threads(x, out, counts, bug):
    s, t = staged(2 * N)
    s[t + x[(N - t) if bug else 5]] = 1


@case(RACE)
def shift_set_in_a_branch(x, out, counts, bug):
    s, t = staged(2 * N)
    shift = 0
    if x[t if bug else 1] < 9:
        bw.atomic.add(counts, 0, 1)
        shift = 1
    s[t + shift] = 1


@case(RACE)
def shift_counted_in_a_loop(x, out, counts, bug):
    s, t = staged(2 * N)
    shift = 0
    while shift < x[N - t if bug else 7]:
        shift += 1
    s[t + shift] = 1


@case(RACE)
def shift_from_an_atomic(x, out, counts, bug):
    s, t = staged(4 * N)
    s[t + 2 * N - (bw.atomic.add(counts, 0, 1) if bug else x[9])] = 1


@case(RACE)
def shift_from_a_local_array(x, out, counts, bug):
    (s, t), own = staged(2 * N), bw.local(1, np.int64)
    own[0] = N - t
    s[t + (own if bug else x)[0]] = 1


@case(RACE, block=(32, 2))
def deep_block(x, out, counts, bug):
    s, t = staged()
    s[t if bug else bw.block.rank()] = 1


@case(RACE, block=(16, 4))
def rows_too_short(x, out, counts, bug):
    s, t = staged()
    s[bw.thread_idx.y * (8 if bug else bw.block_dim.x) + t] = 1


@case(RACE)
def stride_shorter_than_the_block(x, out, counts, bug):
    s, t = staged(4 * N)
    for k in range(t, len(s), 32 if bug else bw.block_dim.x):
        s[k] = 1


@case(RACE)
def stride_that_may_be_zero(x, out, counts, bug):
    s, t = staged()
    s[t * (x[0] if bug else 1)] = 1


@case(RACE)
def negative_index(x, out, counts, bug):
    s, t = staged(N if bug else 2 * N)
    if t < N:
        s[t] = 1
        s[-1 - t] = 2


@case(RACE)
def negative_index_meets_its_twin(x, out, counts, bug):
    s, t = staged(N // 2 if bug else N)
    if t < N:
        s[t - N // 2] = 1


@case(RACE)
def wraps_at_8_bits(x, out, counts, bug):
    s, t = staged(8 * N)
    s[np.uint8(t) * np.uint8(8) if bug else np.uint16(t) * np.uint16(8)] = 1


@case(RACE)
def wraps_at_64_bits(x, out, counts, bug):
    s, t = staged()
    s[(np.int64(t) << (60 if bug else 40)) >> (60 if bug else 40) & N - 1 if bug else t] = 1


@case(RACE)
def guard_that_wraps(x, out, counts, bug):
    s, t = staged()
    if np.int64(t) * (1 << (62 if bug else 2)) == 0:
        s[0] = 1


@case(RACE)
def reversed_view(x, out, counts, bug):
    s, t = staged()
    s[t] = 1
    s[:: -1 if bug else 1][t] = 2


@case(RACE, block=(8, 8))
def transposed_view(x, out, counts, bug):
    s, tx, ty = bw.shared((8, 8), np.int64), bw.thread_idx.x, bw.thread_idx.y
    s[ty, tx] = 1
    s.T[(ty, tx) if bug else (tx, ty)] = 2


@case(RACE)
def narrower_view(x, out, counts, bug):
    s, t = staged()
    s[t] = 1
    s.view(np.int32)[t if bug else 2 * t + 1] = 2


@case(RACE)
def wide_store(x, out, counts, bug):
    s, t = staged(2 * N)
    bw.store(s, 2 * t, (1, 2))
    s[(2 * t + 3) % (2 * N) if bug else 2 * t + 1] = 3


@case(RACE)
def slice_assignment(x, out, counts, bug):
    s = bw.shared((N + 1, 2), np.int64)
    t = bw.thread_idx.x
    s[slice(t, t + 2) if bug else t] = 1


@case(RACE)
def two_views_of_dynamic_memory(x, out, counts, bug):
    first, second = bw.dynamic_shared(np.int64, N), bw.dynamic_shared(np.int64, N, 8 if bug else 8 * N)
    first[bw.thread_idx.x] = 1
    second[bw.thread_idx.x] = 2


@case(RACE)
def array_chosen_at_run_time(x, out, counts, bug):
    (a, t), b, c = filled(), staged()[0], staged()[0]
    (a if x[1] else b)[t] = 1
    c[t] = 1
    out[bw.thread_index()] = a[N - 1 - t] if bug else c[t]


@case(RACE)
def same_half_of_a_double_buffer(x, out, counts, bug):
    s, t, half = bw.shared((2, N), np.int64), bw.thread_idx.x, 0
    s[0, t] = t
    for _ in range(x[3]):
        bw.sync_threads()
        s[half if bug else 1 - half, t] = s[half, N - 1 - t]
        half = 1 - half


@case(RACE)
def reduction_guard_off_by_one(x, out, counts, bug):
    s, t = staged(2 * N)
    s[t] = s[t + N] = 1
    bw.sync_threads()
    half = N // 2
    while half:
        if t < half + bug:
            s[t] += s[t + half]
        bw.sync_threads()
        half //= 2


@case(RACE)
def interleaved_reduction(x, out, counts, bug):
    s, t = filled()
    step = 1
    while step < N:
        if t % (step if bug else 2 * step) == 0 and t + step < N:
            s[t] += s[t + step]
        bw.sync_threads()
        step *= 2


@case(RACE)
def both_partners_swap(x, out, counts, bug):
    s, t = filled()
    for distance in range(1, x[4]):
        partner = t ^ distance
        if partner > t or bug:
            s[t], s[partner] = s[partner], s[t]
        bw.sync_threads()


@case(RACE)
def bitonic_sort(x, out, counts, bug):
    (s, t), size = filled(), 2
    while size <= N:
        distance = size // 2
        while distance > 0:
            partner = t ^ distance
            if partner > t and (s[t] > s[partner]) == (t & size == 0):
                s[t], s[partner] = s[partner], s[t]
            if distance > 1 or not bug:
                bw.sync_threads()
            distance //= 2
        size *= 2


@case(RACE)
def loop_that_steps_by_the_wrong_axis(x, out, counts, bug):
    s, k = staged(4 * N)
    while k < len(s):
        s[k] = 1
        k += bw.block_dim.y if bug else bw.block_dim.x


@case(RACE)
def scan_in_place(x, out, counts, bug):
    s, t = filled()
    for step in (1, 2, 4):
        before = s[t - step] if t >= step else 0
        sync_unless(bug)
        s[t] += before
        bw.sync_threads()


@case(RACE)
def warp_synchronous_tail(x, out, counts, bug):
    s, t = filled()
    for half in (16, 8):
        if t < half:
            s[t] += s[t + half]
        bw.warp.ballot(True)
        sync_unless(bug)


@case(RACE)
def leader_of_each_warp(x, out, counts, bug):
    s, _ = staged()
    warp = bw.warp.index()
    if bw.warp.lane() == 0:
        s[0 if bug else warp] = 1


@case(RACE)
def histogram_without_atomics(x, out, counts, bug):
    s, t = filled()
    if bug:
        s[x[t] % 4] += 1
    else:
        bw.atomic.add(s, x[t] % 4, 1)


@case(RACE)
def histogram_read_too_early(x, out, counts, bug):
    s, t = filled()
    bw.atomic.add(s, x[t] % 4, 1)
    sync_unless(bug)
    out[bw.thread_index()] = s[t]


@case(RACE)
def operator_with_a_side_effect(x, out, counts, bug):
    s, t = filled()

    def add(a, b):
        s[0 if bug else t] = a
        return a + b

    out[bw.thread_index()] = bw.block.reduce(t, add)


@case("raw operation")
def barrier_for_one_warp(x, out, counts, bug):
    s, t = staged()
    s[t] = t
    bw.sync_threads(1 + t // 32 if bug else 1, 32 if bug else None)
    out[bw.thread_index()] = s[N - 1 - t]


# Collectives.

BLOCK, WARP, DIVERGENT = "only some threads of a block", "only some threads of a warp", "divergent barrier"


@case(BLOCK, DIVERGENT)
def barrier_in_a_branch(x, out, counts, bug):
    if (bw.thread_idx if bug else bw.block_idx).x < 1:
        bw.sync_threads()
    out[bw.thread_index()] = 1


@case(BLOCK, DIVERGENT)
def barrier_in_each_arm(x, out, counts, bug):
    if x[bw.thread_idx.x if bug else 3] % 2:
        out[bw.thread_index()] = 1
        bw.sync_threads()
    else:
        bw.sync_threads()
        bw.atomic.add(counts, 0, 1)


def wait_if(condition):
    if condition:
        bw.sync_threads()


@case(BLOCK, DIVERGENT)
def barrier_in_a_helper(x, out, counts, bug):
    wait_if(len(x) > 0)
    wait_if(bw.warp.index() == 0 if bug else True)
    out[bw.thread_index()] = 1


@case(BLOCK, DIVERGENT, shape=200)
def barrier_in_a_grid_stride_loop(x, out, counts, bug):
    for _ in out.indices() if bug else range(0, len(out), bw.global_size()):
        bw.sync_threads()
    bw.atomic.add(counts, 0, 1)


@case(BLOCK, DIVERGENT)
def break_before_a_barrier(x, out, counts, bug):
    for k in range(x[9]):
        done = k > bw.thread_idx.x
        if done if bug else bw.sync_any(done):
            break
        bw.sync_threads()
    out[bw.thread_index()] = 1


@case(BLOCK, DIVERGENT)
def flag_carried_round_a_loop(x, out, counts, bug):
    limit = 1
    for _ in range(x[3]):
        if limit > 0:
            bw.sync_threads()
        limit = bw.thread_idx.x if bug else bw.block_idx.x
    out[bw.thread_index()] = 1


@case(BLOCK, DIVERGENT)
def short_circuit_past_a_vote(x, out, counts, bug):
    odd = bw.thread_idx.x % 2 == 1
    out[bw.thread_index()] = odd and bw.sync_any(True) if bug else bw.sync_any(True) and odd


@case(BLOCK, DIVERGENT)
def block_sum_in_a_branch(x, out, counts, bug):
    t, result = bw.thread_idx.x, 0
    if t < 32 or not bug:
        result = bw.block.sum(t)
    out[bw.thread_index()] = result


@case(BLOCK, "unwritten shared memory")
def return_before_a_barrier(x, out, counts, bug):
    s, t = staged()
    if bug and t >= 40:
        return
    s[t] = t
    bw.sync_threads()
    out[bw.thread_index()] = s[N - 1 - t]


@case(WARP, "deadlock")
def shuffle_in_half_a_warp(x, out, counts, bug):
    t = bw.thread_idx.x
    if t < (16 if bug else 32):
        out[bw.thread_index()] = bw.warp.sum(t)
    bw.sync_threads()


@case(WARP, "deadlock", block=(16, 4))
def rows_narrower_than_a_warp(x, out, counts, bug):
    if (bw.thread_idx.y if bug else bw.block.rank() // 32) == 0:
        out[bw.thread_index()] = bw.warp.ballot(True)
    bw.sync_threads()


@case("disagree on this mask", "deadlock")
def masks_that_differ(x, out, counts, bug):
    lanes = bw.warp.ballot(True)
    bw.warp.sync(lanes & np.uint32(0xFFFF) if bug and bw.warp.lane() < 8 else lanes)
    bw.sync_threads()
