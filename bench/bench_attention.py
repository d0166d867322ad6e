"""`kernels.attention`, against cuDNN through torch and against FlexAttention."""

import functools

import pytest

from bench.harness import machine
from bytewarp import kernels

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention  # noqa: E402

DEVICE, DTYPE = machine.choose(("cuda", torch.bfloat16), ("cpu", torch.float16))
TOKENS, WIDTH = machine.choose((16384, 2048), (96, 128))
"""Batches and heads fill these, as in the papers on FlashAttention."""
LENGTHS = machine.choose([1024, 2048, 4096, 8192, 16384, 1531, 4099], [45])
DEPTHS = machine.choose([64, 128], [64])
WINDOW = machine.choose(1024, 16)
TOLERANCE = 8e-3
PEER = machine.choose("cuDNN", "torch")


def operands(length, depth):
    """Return q, k, v and a gradient of the result."""
    shape = max(TOKENS // length, 1), WIDTH // depth, length, depth
    return [torch.randn(shape, dtype=DTYPE, device=DEVICE) for _ in range(4)]


def forward_flops(q, causal):
    return 4 * q.numel() * q.shape[2] / (1 + causal)


def label(q, causal=False):
    return " × ".join(map(str, q.shape)) + ", causal" * causal


def by_cudnn(q, k, v, causal):
    """torch's default is a slower back end."""
    with sdpa_kernel(machine.choose(SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def in_float32(q, k, v, causal):
    return scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)


def backward_of(attend, q, k, v, grad, causal):
    """Return a function that runs only the backward."""
    leaves = [it.detach().requires_grad_() for it in (q, k, v)]
    result = attend(*leaves, causal=causal)
    return functools.partial(torch.autograd.grad, result, leaves, grad.to(result.dtype), retain_graph=True)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("depth", DEPTHS)
def bench_forward(compare, depth, causal, length):
    q, k, v, _ = operands(length, depth)
    compare(
        "Attention",
        label(q, causal),
        lambda: kernels.attention(q, k, v, causal=causal),
        {PEER: lambda: by_cudnn(q, k, v, causal)},
        reference=in_float32(q, k, v, causal),
        tolerance=TOLERANCE,
        mean_target=1.0,
        flops=forward_flops(q, causal),
    )


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("depth", DEPTHS)
def bench_backward(compare, depth, causal, length):
    arrays = operands(length, depth)
    compare(
        "Attention backward",
        label(arrays[0], causal),
        backward_of(kernels.attention, *arrays, causal),
        {PEER: backward_of(by_cudnn, *arrays, causal)},
        reference=backward_of(in_float32, *arrays, causal)(),
        tolerance=TOLERANCE,
        mean_target=0.9,
        flops=2.5 * forward_flops(arrays[0], causal),
    )


@pytest.mark.parametrize("length", machine.choose([4096, 16384], LENGTHS))
@pytest.mark.parametrize("depth", DEPTHS)
def bench_score_and_mask(compare, depth, length):
    """FlexAttention's block mask is built beforehand, and is not timed. Ours is found in every call."""
    q, k, v, _ = operands(length, depth)
    slopes = torch.logspace(-1, -8, q.shape[1], 2, device=DEVICE)

    def alibi(score, batch, head, query, key):
        return score + slopes[head] * (key - query)

    def window(batch, head, query, key):
        return (key <= query) & (query - key < WINDOW)

    def one_head(head):
        position = torch.arange(length, device=DEVICE)
        pair = 0, head, position[:, None], position
        scores = alibi(q[:, head].float() @ k[:, head].float().mT * depth**-0.5, *pair)
        return scores.masked_fill_(~window(*pair), -torch.inf).softmax(-1) @ v[:, head].float()

    torch.compiler.reset()
    flex = torch.compile(flex_attention.flex_attention, dynamic=False, backend=machine.choose("inductor", "eager"))
    blocks = flex_attention.create_block_mask(window, None, None, length, length, DEVICE)
    compare(
        "Attention with a score and a mask",
        f"ALiBi in a window of {WINDOW}, {label(q)}",
        lambda: kernels.attention(q, k, v, score=alibi, mask=window),
        {"FlexAttention": lambda: flex(q, k, v, alibi, blocks)},
        reference=torch.stack([one_head(head) for head in range(q.shape[1])], 1),
        tolerance=TOLERANCE,
        target=1.3,
        flops=4 * q.numel() * WINDOW * (1 - WINDOW / length / 2),
    )
