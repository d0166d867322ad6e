"""What a launch must guarantee: stated shapes, and arrays that do not overlap. A launch that has run often too."""

import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import bytewarp as bw
from tests.listings import opcodes
from tests.safety.textbook import add

PRACTICE = 12
"""Enough launches for the fastest path to take over."""


@pytest.fixture(params=[True, False], ids=["safe", "ordinary"])
def practised(request):
    """A launcher of `add` that has taken many good calls."""
    kernel, arrays = bw.kernel(add, safe=request.param), [bw.zeros(8, np.float32) for _ in range(3)]
    for _ in range(PRACTICE):
        kernel[1, 8](*arrays)
    return kernel


def test_a_slice_may_not_overlap_another_argument(practised):
    whole, other = bw.zeros(16, np.float32), bw.zeros(8, np.float32)
    for x, out in ((whole[:8], whole[:8]), (whole[4:12], whole[:8]), (whole[::2], whole[8:])):
        for _ in range(2):
            with pytest.raises(bw.LaunchError, match="'out' is a DisjointSlice, but overlaps argument 'y'"):
                practised[1, 8](other, x, out)


def test_disjoint_views_of_one_buffer_are_fine(practised):
    whole = bw.to_device(np.arange(24, dtype=np.float32))
    for _ in range(PRACTICE):
        practised[1, 8](whole[0::3], whole[1::3], whole[2::3])
    np.testing.assert_array_equal(whole.to_host()[2::3], np.arange(1, 48, 6))
    with pytest.raises(bw.LaunchError, match="overlaps argument 'x'"):
        practised[1, 8](whole[2::3], whole[1::3], whole[2::3])
    host = np.arange(24, dtype=np.float32)
    practised[1, 8](host[:8], host[:8], host[8:16])
    np.testing.assert_array_equal(host[8:16], 2 * np.arange(8))


def test_a_slice_may_not_overlap_itself(practised):
    x, whole = bw.zeros(8, np.float32), bw.zeros(64, np.float32)
    for _ in range(PRACTICE):
        practised[1, 8](x, x, whole.as_strided((8,), (16,)))
    with pytest.raises(bw.LaunchError, match=r"'out' is a DisjointSlice, but may overlap itself.*\(0,\)"):
        practised[1, 8](x, x, whole.as_strided((8,), (0,)))


def test_rows_that_overlap_are_refused():
    @bw.kernel
    def fill(out: bw.DisjointSlice):
        out[bw.thread_index(2)] = 1

    with pytest.raises(bw.LaunchError, match="may overlap itself"):
        fill[1, (4, 4)](as_strided(np.zeros(16), (4, 4), (16, 8)))


def test_what_a_safe_kernel_updates_may_not_overlap_what_it_reads():
    @bw.kernel(safe=True)
    def count(x, counts):
        bw.atomic.add(counts, x[bw.global_id()], 1)

    x = np.zeros(8, np.int64)
    with pytest.raises(bw.LaunchError, match="'counts' is updated by a safe kernel, but overlaps argument 'x'"):
        count[1, 8](x, x)


def test_slices_inside_a_tuple():
    @bw.kernel(safe=True)
    def fill(outs: tuple[bw.DisjointSlice, ...]):
        for value, out in enumerate(outs):
            out[bw.thread_index()] = value

    both = np.full((2, 4), -1)
    fill[1, 4]((both[0], both[1]))
    assert both.tolist() == [[0] * 4, [1] * 4]
    with pytest.raises(bw.LaunchError, match=r"'outs\[0\]'.*'outs\[1\]'"):
        fill[1, 4]((both[0], both[0]))


def smooth(x, weights, out):
    i = bw.global_id()
    if i < len(out):
        out[i] = x[i, 0] * weights[0] + x[i + 1, 0] * weights[1] + x[i + 2, 0] * weights[2]


SHAPES = {"out": "n", "x": "n+2 2*k", "weights": "3"}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((9, 4), 3, 8), r"x.shape\[0\] is 9, but n\+2 is 10 because out.shape\[0\] is 8"),
        (((10, 5), 3, 8), r"x.shape\[1\] is 5, which is not 2\*k"),
        (((10, 4), 2, 8), r"weights.shape\[0\] is 2, but must be 3"),
    ],
)
def test_a_broken_contract_shows_both_sides(shapes, message):
    kernel = pickle.loads(pickle.dumps(bw.kernel(smooth, shapes=SHAPES)))
    good = bw.to_device(np.ones((10, 4))), bw.to_device(np.ones(3)), bw.zeros(8, np.float64)
    for _ in range(PRACTICE):
        kernel[1, 32](*good)
    assert (good[2].to_host() == 3).all()
    with pytest.raises(bw.LaunchError, match=message):
        kernel[1, 32](*(bw.zeros(shape, np.float64) for shape in shapes))


def test_the_compiler_uses_a_contract():
    arrays = np.ones((10, 4)), np.ones(3), np.zeros(8)
    stated = SHAPES | {"x": "n+2 4"}
    assert "check" in opcodes(bw.kernel(smooth).compile(*arrays))
    assert "check" not in opcodes(bw.kernel(smooth, shapes=stated).compile(*arrays))


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ("n", bw.CompileError, "must map"),
        ({"x": "n/2"}, bw.CompileError, "not an extent"),
        ({"y": "n"}, bw.LaunchError, "'y', which is not one of its arrays"),
        ({"x": "n _ _"}, bw.LaunchError, "2 axes, not 3"),
    ],
)
def test_a_wrong_contract(shapes, error, message):
    with pytest.raises(error, match=message):
        bw.kernel(smooth, shapes=shapes)[1, 1](np.ones((10, 4)), np.ones(3), np.zeros(8))


def test_a_stated_block_is_checked():
    with pytest.raises(bw.LaunchError, match=r"block=\(8, 1, 1\), but is launched with \(4, 2, 1\)"):
        bw.kernel(add, safe=True, block=8)[1, (4, 2)](np.ones(8), np.ones(8), np.ones(8))


def test_a_launch_too_large_to_number_is_refused():
    with pytest.raises(bw.LaunchError, match="too many"):
        bw.kernel(add, safe=True)[(2**31 - 1, 65535, 65535), 1024]


def test_the_disk_cache_tells_an_annotated_function_from_its_twin():
    def make(annotation):
        def fill(out: annotation):
            out[0] = 1

        return bw.kernel(fill)

    make(np.ndarray)[1, 1](np.zeros(1))
    with pytest.raises(bw.SafetyError):
        make(bw.DisjointSlice)[1, 1](np.zeros(1))
    with pytest.raises(bw.SafetyError):
        make(np.ndarray).with_options(safe=True)[1, 1](np.zeros(1))


@pytest.mark.parametrize(("dtype", "stride"), [("f8", 4), ("c16", 8), (">f8", 0)])
def test_an_array_that_is_copied_for_the_launch_may_not_overlap_itself(dtype, stride):
    @bw.kernel(safe=True)
    def fill(out: bw.DisjointSlice):
        for i in out.indices():
            out[i] = i

    with pytest.raises(bw.LaunchError, match="'out' is a DisjointSlice, but may overlap itself"):
        fill[1, 8](as_strided(np.zeros(8, dtype), (8,), (stride,)))
