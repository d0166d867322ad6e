"""torch's dtypes and spellings inside kernels."""

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw

torch = pytest.importorskip("torch")

HALVES, WIDTHS = {torch.float16, torch.bfloat16}, {torch.bfloat16: 16, torch.float32: 32}


def test_dtypes_compare_and_allocate(target):
    @bw.kernel
    def use(x, out):
        staged = bw.shared(4, torch.bfloat16)
        staged[0] = out[0] + 257
        out[0] = staged[0] + out[1].astype(torch.int8)
        out[1] = x.dtype == torch.bfloat16
        out[2] = torch.float32 != x.dtype
        out[3] = x.dtype in (torch.float16, torch.bfloat16)
        out[4] = x.dtype is torch.bfloat16
        out[5] = x.dtype in HALVES
        out[6] = WIDTHS[x.dtype]

    for dtype, answers in ((torch.bfloat16, [1] * 5 + [16]), (torch.float32, [0] * 5 + [32])):
        out = torch.zeros(7, device=target)
        use[1, 1](out.to(dtype), out)
        assert out.tolist() == [256, *answers]


def test_a_dtype_argument_selects_its_own_code_on_the_disk(cache):
    def size(dtype, out):
        out[0] = dtype.itemsize

    for dtype in (torch.float16, torch.float64):
        bw.kernel(size)[1, 1](dtype, out := np.zeros(1))
        assert out[0] == dtype.itemsize


def test_scaled_float4(target):
    @bw.kernel
    def dequantise(pairs, scales, out):
        i = bw.global_id()
        low, high = bw.unpack_float4(pairs[i])
        out[i, 0], out[i, 1] = low * scales[i], high * np.float32(scales[i])

    codes = np.arange(256, dtype=np.uint8)
    numbers = np.stack([codes & 15, codes >> 4], 1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = numbers * codes[::-1].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)[:, None]
    packed, out = torch.tensor(codes, device=target), torch.empty(256, 2, device=target)
    for pairs in (packed.view(torch.float4_e2m1fn_x2), packed):
        dequantise[1, 256](pairs, packed.flip(0).view(torch.float8_e8m0fnu), out)
        np.testing.assert_array_equal(out.cpu(), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scales_behave_as_in_numpy(dtype):
    @bw.kernel
    def convert(x, scales, out):
        i = bw.global_id()
        scales[i] = x[i]
        s = scales[i]
        out[i, 0], out[i, 1], out[i, 2], out[i, 3], out[i, 4] = -s, abs(s), s * s, bool(s), s > np.float32(1)

    powers = np.outer(2.0 ** np.array([-140, -128, -127, -126, -1, 0, 1, 126, 127]), [1, 1.25, 1.5, 1.75])
    x = np.array([0, -0.0, -1, np.inf, np.nan, *powers.ravel()], dtype)
    scales, out = np.zeros(len(x), ml_dtypes.float8_e8m0fnu), np.zeros((len(x), 5), np.float32)
    convert[1, len(x)](x, scales, out)
    with np.errstate(all="ignore"):
        s = x.astype(scales.dtype)
        s[x == 1.25 * 2.0**-127] = 2.0**-127  # Before 0.7, ml_dtypes rounds this subnormal away from its nearest power.
        np.testing.assert_array_equal(scales.view(np.uint8), s.view(np.uint8))
        results = -s, abs(s), s * s, np.ones(len(s)), s > np.float32(1)
        np.testing.assert_array_equal(out, np.stack([it.astype(np.float32) for it in results], 1))


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        (lambda x: x[0].to(torch.float32), "astype"),
        (lambda x: x[0].float(), r"np.float32\(x\)"),
        (lambda x: x.numel(), "x.size"),
        (lambda x: x.size(0), "x.shape"),
        (lambda x: torch.exp(x[0]), r"np.exp\(x\)"),
        (lambda x: torch.nn.functional.relu(x[0]), r"max\(x, 0\)"),
    ],
)
def test_a_mistake_from_torch_gets_its_spelling(mistake, hint):
    @bw.kernel
    def run(x):
        x[0] = mistake(x)

    with pytest.raises(bw.CompileError, match=f"hint: .*{hint}"):
        run.compile(np.ones(1, np.float32))
