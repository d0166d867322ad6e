"""Attention and its backward, against float64 NumPy. Most tests share three compiled variants of a small depth."""

import functools
import math
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw
from bytewarp.kernels import attention, attention_backward, attention_forward
from bytewarp.kernels.attention import planning, tilings

generator = np.random.default_rng(0)


def arrays(queries, keys, depth=16, dtype=np.float16, heads=(4, 2), value_depth=None):
    """Return q, k, v and a gradient of the result."""
    sizes = zip(
        (*heads, *heads[::-1]), (queries, keys, keys, queries), [depth] * 2 + [value_depth or depth] * 2, strict=True
    )
    return [generator.standard_normal((2, *size)).astype(dtype) for size in sizes]


@np.errstate(all="ignore")
def reference(q, k, v, grad, causal=False, scale=None, score=None, mask=None):
    group, scale = q.shape[1] // k.shape[1], q.shape[3] ** -0.5 if scale is None else scale
    q, grad, k, v = (it.astype(float).repeat(n, 1) for it, n in ((q, 1), (grad, 1), (k, group), (v, group)))
    scores, slopes = q @ k.mT * scale, 1
    index = np.indices(scores.shape)
    if score:
        changed = np.vectorize(lambda s, *position: score(np.float64(s), *position), [float])
        scores, slopes = (
            changed(scores, *index),
            (changed(scores + 1e-6, *index) - changed(scores - 1e-6, *index)) / 2e-6,
        )
    allowed = (index[3] <= index[2]) | (not causal)
    scores = np.where(allowed & (np.vectorize(mask, [bool])(*index) if mask else True), scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True, initial=-1e300))
    p = weights / np.maximum(weights.sum(3, keepdims=True), 1)
    pulled = grad @ v.mT
    pulled = np.where(p == 0, 0, p * (pulled - (p * pulled).sum(3, keepdims=True)) * slopes * scale)
    grad_k, grad_v = (sum(it[:, n::group] for n in range(group)) for it in (pulled.mT @ q, p.mT @ grad))
    return p @ v, pulled @ k, grad_k, grad_v


def both_ways(q, k, v, grad, **settings):
    result, statistics = attention_forward(q, k, v, **settings)
    return result, *attention_backward(grad, q, k, v, result, statistics, **settings)


def check(*given, **settings):
    for found, expected in zip(both_ways(*given, **settings), reference(*given, **settings), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, given[0].dtype)
        tolerance = 3 * float(ml_dtypes.finfo(found.dtype).eps) * abs(expected).max(initial=1)
        np.testing.assert_allclose(found.astype(float), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(1, 1), (64, 64), (37, 150), (150, 37), (1, 70), (0, 5), (5, 0)])
def test_any_lengths(lengths, causal):
    check(*arrays(*lengths), causal=causal)


def test_any_depths_heads_and_scale():
    check(*arrays(20, 40, heads=(3, 1)), scale=0.7)
    odd = arrays(20, 40, 9, value_depth=21)
    np.testing.assert_allclose(attention(*odd[:3]), reference(*odd)[0], atol=2e-3)
    check(*arrays(20, 40, heads=(5, 5)), causal=True)
    assert attention(*(it[:0] for it in arrays(3, 3)[:3])).shape == (0, 4, 3, 16)


def test_heads_that_run_in_uneven_sections(monkeypatch):
    monkeypatch.setattr(planning, "_CACHED_BYTES", 3 * 2 * 50 * 16 * 2)
    check(*arrays(50, 50, heads=(4, 4)), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("depth", [64, 96, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_the_usual_depths(depth, dtype, causal):
    check(*arrays(515, 700, depth, dtype), causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [64, 128])
def test_long_keys_and_whole_tiles_with_a_window(depth):
    check(*arrays(300, 2100, depth))
    check(
        *arrays(512, 512, depth, heads=(1, 1)),
        score=lambda s, b, h, i, j: s / 2,
        mask=lambda b, h, i, j: abs(i - j) < 200,
    )


@pytest.mark.cpu
def test_overlapped_products_under_the_sanitizer(monkeypatch):
    monkeypatch.setenv("BYTEWARP_SANITIZE", "1")
    monkeypatch.setattr(tilings, "_CPU", tilings._CPU._replace(forward=tilings.Tiling(64, 16, 128, 2, overlaps=True)))
    given = [it[:1] for it in arrays(60, 60, heads=(1, 1))]
    np.testing.assert_allclose(attention(*given[:3], causal=True), reference(*given, causal=True)[0], atol=2e-3)


@pytest.mark.cpu
def test_a_backward_in_two_passes(monkeypatch):
    monkeypatch.setattr(tilings, "_CPU", tilings._CPU._replace(one_pass=False))
    check(*arrays(40, 40), causal=True)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize(("table", "depth"), [("_HOPPER", 128), ("_HOPPER_LONG", 128)])
def test_hopper_neither_spills_nor_serialises(monkeypatch, tmp_path, table, depth):
    def assemble(kernel, *arguments):
        (tmp_path / "kernel.ptx").write_text(ptx := kernel.compile(*arguments, arch="sm_90").ptx)
        run = subprocess.run(
            ["ptxas", "-v", "-arch=sm_90a", "kernel.ptx"], cwd=tmp_path, capture_output=True, text=True
        )
        reports.append((" 0 bytes spill stores" in run.stderr, "serialized" not in run.stderr, "cp.async.bulk" in ptx))

    reports = []
    monkeypatch.setattr(tilings, "choose_tilings", lambda *_: getattr(tilings, table)[depth])
    monkeypatch.setattr(bw.Kernel, "__getitem__", lambda kernel, shape: functools.partial(assemble, kernel))
    both_ways(*arrays(3, 3, depth, ml_dtypes.bfloat16), causal=True)
    assert reports == [(True, True, True)] * 3


def test_any_strides():
    q, k, v, grad = arrays(20, 40)
    by_position = np.ascontiguousarray(q.swapaxes(1, 2)).swapaxes(1, 2)
    unaligned = np.concatenate([v[..., :1], v], 3)[..., 1:]
    check(by_position, np.asfortranarray(k), unaligned, np.broadcast_to(grad[0, 0, 0, 0], grad.shape))
    check(q[:, :, ::-1], np.broadcast_to(k[:1], k.shape), v[::-1], grad)


def test_a_result_that_overlaps_an_input():
    q, k, v, _ = arrays(40, 40, heads=(2, 2))
    expected = attention(q, k, v)
    assert attention(q, k, v, out=k) is k and (k == expected).all()


def test_replayed_calls_see_new_arrays():
    for _ in range(5):
        given = arrays(20, 40)
        for found, expected in zip(both_ways(*map(bw.to_device, given)), both_ways(*given), strict=True):
            assert (found.to_host() == expected).all()


def test_huge_scores_pick_one_key():
    q, k, v, grad = arrays(20, 70)
    q, k = q * np.float16(1e4), k * np.float16(1e4)
    found, expected = both_ways(q, k, v, grad), reference(q, k, v, grad)
    assert (found[0] == expected[0]).all() and np.allclose(found[3], expected[3], atol=1e-2)


@pytest.mark.parametrize(("size", "scale"), [(8, None), (64, None), (1, 1e4), (1, 1e25), (1024, 1e25), (1024, 1e-9)])
def test_scores_and_scales_of_any_size(size, scale):
    q, k, v, grad = arrays(20, 70)
    q, k = (np.round(np.clip(it, -2, 2) * 16) * size for it in (q, k))  # Their products are exact.
    expected = reference(q, k, v, grad, scale=scale)[0]
    np.testing.assert_allclose(attention(q, k, v, scale=scale), expected, atol=4e-3)


def test_infinities_and_nans_are_as_in_torch():
    torch = pytest.importorskip("torch")
    q, k, v, _ = arrays(6, 40, heads=(1, 1))
    k[..., 0] = abs(k[..., 0])
    q[0, 0, :3, 0], k[1, 0, 35, 1] = (-np.inf, np.inf, np.nan), np.inf
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, (q, k, v))).numpy()
    assert (expected[0, 0, 0] == 0).all() and np.isnan(expected[0, 0, 1:3]).all()
    np.testing.assert_allclose(attention(q, k, v), expected, atol=2e-3)


def modified(documents, windows, slopes, padding=-math.inf):
    """Return a score and a mask that capture arrays and numbers. Document -1 attends to nothing, and -2 is padding."""

    def score(s, batch, head, query, key):
        if documents[batch, query] == -2:
            return padding
        return (3 * np.tanh(s / 3) if s > 0 else s) + slopes[head] * (key - query)

    def mask(batch, head, query, key):
        return documents[batch, query] != -1 and (abs(query - key) < windows[head] or key % 256 < 2)

    return {"score": score, "mask": mask}


@pytest.mark.parametrize("padding", [-math.inf, float(np.finfo(np.float32).min)])
def test_a_score_and_a_mask(padding):
    documents, slopes = np.zeros((2, 140), np.int32), np.float32([0.1, 0.01])
    documents[0, 10:50], documents[1, 130:] = -1, -2
    settings = modified(documents, np.int32([5, 60]), slopes, padding)
    check(*arrays(140, 100, dtype=ml_dtypes.bfloat16, heads=(2, 1)), scale=-0.3, **settings)


@pytest.mark.parametrize("runs", [64, 1])
def test_masked_tiles_are_not_read_unless_the_table_is_full(monkeypatch, runs):
    monkeypatch.setattr(planning, "_MAX_RUNS", runs)
    settings = modified(np.zeros((2, 8), np.int32), np.int32([4]), np.float32([0]))
    q, k, v, grad = given = arrays(8, 300, dtype=ml_dtypes.bfloat16, heads=(1, 1))
    check(*given, **settings)
    v[:, :, 128:256] = np.nan
    assert all(np.isfinite(it).all() for it in both_ways(q, k, v, grad, **settings)) == (runs > 1)


def test_an_index_out_of_bounds_in_a_score():
    settings = modified(np.zeros((2, 8), np.int32), np.int32([4, 4]), np.float32([0]))
    with pytest.raises(bw.KernelError, match="index 1 is out of bounds"):
        attention(*arrays(8, 8, dtype=ml_dtypes.bfloat16, heads=(2, 1))[:3], **settings)


def test_whole_tiles_with_a_mask_that_all_heads_share_and_a_scale_of_zero():
    given, settings = arrays(96, 64), {"mask": lambda b, h, i, j: i - j < 40, "causal": True, "scale": 0}
    np.testing.assert_allclose(attention(*given[:3], **settings), reference(*given, **settings)[0], atol=2e-3)


def test_a_mask_that_gives_no_bool():
    with pytest.raises(bw.CompileError, match="must return a bool"):
        attention(*arrays(4, 4)[:3], mask=lambda b, h, i, j: ~(i < j))


def test_a_score_with_no_derivative():
    q, k, v, grad = arrays(4, 4)
    with pytest.raises(bw.CompileError, match="has no derivative"):
        attention_backward(grad, q, k, v, *attention_forward(q, k, v), score=lambda s, b, h, i, j: s.view(np.int32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: {"q": q[0]}, "the axes batch, head"),
        (lambda q, k, v: {"q": q.astype(np.float32), "k": k.astype(np.float32), "v": v.astype(np.float32)}, "float16"),
        (lambda q, k, v: {"v": v.astype(ml_dtypes.bfloat16)}, "all be float16"),
        (lambda q, k, v: {"q": q[:1]}, "batch and depth"),
        (lambda q, k, v: {"k": k[..., :8]}, "batch and depth"),
        (lambda q, k, v: {"v": v[:, :, :3]}, "heads and length"),
        (lambda q, k, v: {"q": q[:, :3]}, "a multiple"),
        (lambda q, k, v: {"v": np.tile(v, 17)}, "from 1 to 256"),
        (lambda q, k, v: {"mask": np.ones((4, 4), bool)}, "must be a function"),
        (lambda q, k, v: {"causal": "lower"}, "True or False"),
        (lambda q, k, v: {"scale": "1"}, "must be a number"),
    ],
)
def test_wrong_arguments_write_nothing(change, message):
    q, k, v, _ = arrays(4, 4)
    out = np.zeros_like(q)
    with pytest.raises(bw.LaunchError, match=message):
        attention(**{"q": q, "k": k, "v": v, "out": out} | change(q, k, v))
    assert not out.any()


def test_the_backward_checks_what_the_forward_gave():
    q, k, v, grad = arrays(4, 4)
    result, statistics = attention_forward(q, k, v)
    with pytest.raises(bw.LaunchError, match="`statistics` must be float32"):
        attention_backward(grad, q, k, v, result, statistics[:1])


causal_attention = functools.partial(attention, causal=True)


def test_jax():
    jax = pytest.importorskip("jax")
    given = arrays(20, 40)
    *operands, grad = map(jax.numpy.asarray, given)

    def run(*operands):
        result, pull_back = jax.vjp(causal_attention, *operands)
        return result, *pull_back(grad)

    for found in (run(*operands), jax.jit(run)(*operands)):
        assert all((one == other).all() for one, other in zip(found, both_ways(*given, causal=True), strict=True))
    with pytest.raises(bw.LaunchError, match="no derivatives but"):
        jax.grad(lambda bias: attention(*operands, score=lambda s, b, h, i, j: s + bias[j]).sum())(np.ones(40))
