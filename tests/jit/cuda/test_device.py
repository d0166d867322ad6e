"""What Numba kernels call: atomics, warp operations, records, grid barriers, libdevice and random numbers."""

import math

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import cuda
from bytewarp.cuda import laneid, libdevice, random
from bytewarp.lowering.backends.nvptx.libdevice import bitcode


def test_atomics_give_the_old_value_and_convert_the_new():
    @cuda.jit
    def update(x, old):
        old[0, 0] = cuda.atomic.add(x, (0, 0), 1.9)
        old[0, 1] = cuda.atomic.sub(x, (0, 1), 2)
        old[0, 2] = cuda.atomic.and_(x, (0, 2), -2)
        old[0, 3] = cuda.atomic.or_(x, (0, 3), 8)
        old[0, 4] = cuda.atomic.xor(x, (0, -2), 1)
        old[0, 5] = cuda.atomic.inc(x, (0, 5), 7)
        old[1, 0] = cuda.atomic.compare_and_swap(x[1], 7, 3)
        old[1, 1] = cuda.atomic.cas(x, (1, 1), 6, 3)
        old[1, 2] = cuda.atomic.dec(x, (1, 2), 4)
        old[1, 3] = cuda.atomic.exch(x, (1, 3), -1)
        old[1, 4] = cuda.atomic.max(x, (1, 4), 9)
        old[1, 5] = cuda.atomic.nanmin(x, (1, 5), 2)

    x, old = np.full((2, 6), 7, np.uint32), np.zeros((2, 6))
    update[1, 1](x, old)
    assert x.tolist() == [[8, 5, 6, 15, 6, 0], [3, 7, 4, 2**32 - 1, 9, 2]] and (old == 7).all()


def test_a_stored_nan_stays_in_max_and_loses_in_nanmax():
    @cuda.jit
    def update(values, x):
        for column in range(2):
            value = values[cuda.grid(1)]
            cuda.atomic.max(x, (0, column), value)
            cuda.atomic.min(x, (1, column), value)
            cuda.atomic.nanmax(x, (2, column), value)
            cuda.atomic.nanmin(x, (3, column), value)

    x = np.array([[np.nan, 0]] * 4, np.float32)
    update[2, 2](np.array([np.nan, -3, 5, np.nan]), x)
    np.testing.assert_array_equal(x, [[np.nan, 5], [np.nan, -3], [5, 5], [-3, -3]])


def test_warp_and_block_operations():
    @cuda.jit
    def exchange(out):
        lane = laneid
        values = (
            cuda.shfl_sync(-1, lane * 0.5, 3),
            cuda.shfl_up_sync(-1, lane, 1),
            cuda.shfl_xor_sync(0xFFFFFFFF, lane, 1),
            cuda.ballot_sync(-1, lane > 0),
            cuda.all_sync(-1, lane < 31) + 2 * cuda.any_sync(-1, lane == 31) + 4 * cuda.eq_sync(-1, lane > 40),
            cuda.match_any_sync(-1, lane // 2),
            cuda.match_all_sync(-1, out.size)[0],
            cuda.match_all_sync(-1, lane)[1],
            cuda.syncthreads_and(lane) + 2 * cuda.syncthreads_or(lane),
            cuda.lanemask_lt(),
            cuda.warpsize + cuda.gridDim.x + cuda.blockDim.y,
        )
        cuda.syncwarp()
        for place, value in enumerate(values):
            out[lane, place] = value

    out = np.zeros((32, 11))
    exchange[1, 32](out)
    assert out[5].tolist() == [1.5, 4, 4, -2, 6, 0b110000, -1, 0, 2, 31, 34]


@pytest.mark.parametrize(("inline", "expected"), [("never", 2), ("always", 1)])
def test_calls_of_a_device_function_share_its_shared_array_unless_it_is_inlined(inline, expected):
    scratch = cuda.jit(lambda: cuda.shared.array(1, np.int32), device=True, inline=inline)

    @cuda.jit
    def write_both(out):
        first, second = scratch(), scratch()
        first[0], second[0] = 1, 2
        out[0] = first[0]

    out = np.zeros(1)
    write_both[1, 1](out)
    assert out[0] == expected


def test_a_grid_synchronises():
    signature = (cuda.types.int32[:, ::1],)

    @cuda.jit(signature)
    def rows(table):
        column, group = cuda.grid(1), cuda.cg.this_grid()
        for row in range(1, len(table)):
            table[row, column] = table[row - 1, -1 - column] + 1
            group.sync()

    assert rows.overloads[signature].max_cooperative_grid_blocks(32) >= 2
    table = np.tile(np.arange(64, dtype=np.int32), (4, 1))
    rows[2, 32](table)
    assert table[3].tolist() == list(range(66, 2, -1))


def test_the_fields_of_records_are_attributes():
    dtype = np.dtype([("mass", np.float32), ("place", np.int16, 2)], align=True)
    record = cuda.types.from_dtype(dtype)

    @cuda.jit(cuda.types.void(record[:]))
    def move(bodies):
        own = cuda.local.array(1, record)
        own[0] = bodies[cuda.grid(1)]
        own[0].mass += own[0].place[1]
        bodies.mass[cuda.grid(1)] = own[0].mass

    bodies = np.array([(1, (2, 3)), (4, (5, 6))], dtype)
    move[1, 2](bodies)
    assert bodies["mass"].tolist() == [4, 10]


LIBDEVICE = [
    ("rsqrtf", (4,), 0.5),
    ("exp10", (2,), 100),
    ("sinpi", (2.5,), 1),
    ("cospif", (3,), -1),
    ("normcdf", (0,), 0.5),
    ("round", (-2.5,), -3),
    ("fast_expf", (1,), math.e),
    ("fast_fdividef", (1, 4), 0.25),
    ("erff", (0.5,), math.erf(0.5)),
    ("ldexp", (3, 2), 12),
    ("powif", (2, -2), 0.25),
    ("saturatef", (1.5,), 1),
    ("fmul_rn", (3, 0.5), 1.5),
    ("float2int_ru", (1.25,), 2),
    ("float_as_int", (-2,), -(2**30)),
    ("hiloint2double", (0x40000000, 0), 2),
    ("umin", (-1, 3), 3),
    ("umulhi", (-1, 16), 15),
    ("rhadd", (3, 4), 4),
    ("byte_perm", (0x44332211, 0, 0x0123), 0x11223344),
    ("ffsll", (1 << 40,), 41),
    ("isnanf", (math.nan,), 1),
]


def test_libdevice_gives_the_same_values_on_both_targets():
    calls = tuple((getattr(libdevice, name), arguments) for name, arguments, _ in LIBDEVICE)

    @cuda.jit
    def evaluate(out):
        for place in bw.unroll(len(calls)):
            out[place] = calls[place][0](*calls[place][1])
        out[-2], out[-1] = libdevice.frexpf(12)

    out = np.zeros(len(calls) + 2)
    evaluate[1, 1](out)
    np.testing.assert_allclose(out, [*(expected for *_, expected in LIBDEVICE), 0.75, 4], rtol=1e-6)


def test_each_declaration_agrees_with_libdevice_itself():
    import llvmlite.binding as llvm

    pytest.importorskip("cuda.pathfinder")
    library = llvm.parse_bitcode(bitcode(), llvm.create_context())
    spelt = {"h": "i16", "i": "i32", "l": "i64", "f": "float", "d": "double"}
    for name, (_, letters) in libdevice._SIGNATURES.items():
        parameters, results = ([spelt[letter] for letter in half] for half in letters.split(">"))
        found = str(library.get_function(f"__nv_{name}").global_value_type)
        assert len(results) == 2 or found == f"{results[0]} ({', '.join(parameters)})", name
    assert ".extern" not in cuda.compile_ptx(lambda x: x.fill(libdevice.jn(2, x[0])), "(f8[:],)")[0]


@pytest.mark.cpu
def test_a_function_with_no_stand_in_is_refused_by_name():
    with pytest.raises(bw.CompileError, match=r"libdevice\.j0\(\) cannot run on the CPU"):
        cuda.jit(lambda x: x.fill(libdevice.j0(x[0])))[1, 1](np.zeros(1))


def test_random_numbers_are_those_of_numba():
    """The expected values are numba-cuda 0.30.4's."""

    @cuda.jit
    def draw(states, words, reals):
        words[0] = random.xoroshiro128p_next(states, 0)
        reals[0] = random.xoroshiro128p_uniform_float32(states, 0)
        reals[1] = random.xoroshiro128p_uniform_float64(states, 0)
        reals[2] = random.xoroshiro128p_normal_float32(states, 0)
        reals[3] = random.xoroshiro128p_normal_float64(states, 0)
        words[1] = random.xoroshiro128p_next(states, 0)
        random.init_xoroshiro128p_state(states, 0, 1)
        for _ in range(3):
            random.xoroshiro128p_jump(states, 0)

    states = random.create_xoroshiro128p_states(3, seed=1, subsequence_start=2)
    words, reals = np.zeros(2, np.uint64), np.zeros(4)
    draw[1, 1](states, words, reals)
    second, third = (4287641842676342503, 12987378992932203451), (1720621703753190264, 9457973938255393670)
    assert states.copy_to_host().tolist() == [second, second, third]
    assert words.tolist() == [16068790786133125830, 16873374657912674891]
    assert reals[:2].tolist() == [0.4541151821613312, 0.8666136625394562]
    np.testing.assert_allclose(reals[2:], [0.3560832738876343, 0.6168423117293171], rtol=1e-6)
