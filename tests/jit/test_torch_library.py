"""The kernel library under autograd, autocast and torch.compile."""

import functools

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import kernels

torch = pytest.importorskip("torch")

from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture
def random(target):
    torch.compiler.reset()
    return lambda *shape, dtype=torch.float64: torch.randn(shape, dtype=dtype, device=target, requires_grad=True)


def assert_same(ours, theirs, *arguments):
    """Compare two functions' values and gradients."""
    result, expected = ours(*arguments), theirs(*arguments)
    torch.testing.assert_close(result, expected)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad(each, arguments, weights) for each in (result, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 4), (4, 2)),
        ((4,), (4,)),
        ((2, 3, 4), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4, 2)),
        ((2, 1, 3, 4), (3, 4, 2)),
    ],
)
def test_matmul_has_gradients(random, a, b):
    assert_same(kernels.matmul, torch.matmul, random(*a), random(*b))


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
@pytest.mark.parametrize(("n", "norm"), [(None, None), (3, "ortho"), (8, "forward")])
def test_transforms_have_gradients(random, name, n, norm):
    x = random(4, 2, dtype=torch.float64 if name in ("rfft", "fft") else torch.complex128)
    ours, theirs = getattr(kernels, name), getattr(torch.fft, name)
    assert_same(lambda x: ours(x, n, 0, norm), lambda x: theirs(x, n, 0, norm), x)


def test_convolution_has_gradients(random):
    def plain(x, spectrum):
        return torch.fft.ifft(torch.fft.fft(x) * spectrum)

    assert_same(kernels.fft_convolve, plain, random(2, 4), random(4, dtype=torch.complex128))


def test_second_derivatives_and_a_result_that_changes(random):
    assert torch.autograd.gradgradcheck(lambda a, b: kernels.matmul(a, b).mul_(2), (random(3, 4), random(4, 2)))


def test_autocast(random, target):
    def product(multiply, a, b):
        with torch.autocast(target, dtype=torch.bfloat16):
            return multiply(a, b)

    a, b = random(3, 4, dtype=torch.float32), random(4, 2, dtype=torch.float32)
    for run in (product, compiled(product)):
        assert_same(functools.partial(run, kernels.matmul), functools.partial(product, torch.matmul), a, b)


def test_compiled_with_dynamic_shapes(random):
    def model(multiply, transform, a, b):
        return transform(multiply(a, b)).abs()

    counter = CompileCounterWithBackend("aot_eager")
    ours = functools.partial(compiled(model, backend=counter, dynamic=True), kernels.matmul, kernels.rfft)
    for rows in (3, 5):
        assert_same(ours, functools.partial(model, torch.matmul, torch.fft.rfft), random(rows, 2), random(2, 4))
    assert counter.frame_count == 1


def test_an_epilogue_and_out_are_compiled_but_have_no_derivative(random):
    def layer(a, b, bias):
        out = a.new_empty(3, 2)
        kernels.matmul(a, b, out=out)
        return out, kernels.matmul(a.detach(), b.detach(), epilogue=lambda total, row, column: total + bias[column])

    a, b, bias = random(3, 4), random(4, 2), random(2)
    for run in (layer, compiled(layer)):
        results = run(a, b, bias)
        torch.testing.assert_close(results, (a @ b, a @ b + bias))
        for result in results:
            with pytest.raises(bw.LaunchError, match="no derivative"):
                result.sum().backward(retain_graph=True)


def test_the_algorithms_are_compiled(target):
    def run(x):
        return kernels.reduce(np.add, x, -1), kernels.scan(np.add, x, None), kernels.select(lambda it: it > 2, x) + 1

    x = torch.arange(6, dtype=torch.int32, device=target).view(2, 3)
    torch.testing.assert_close(compiled(run)(x), (x.sum(-1), x.ravel().cumsum(0), x[x > 2] + 1))


def test_a_dtype_may_be_one_of_torch(target):
    def total(x):
        return kernels.reduce(np.add, x, -1, dtype=torch.int64)

    x = torch.arange(6, dtype=torch.int32, device=target).view(2, 3)
    for run in (total, compiled(total)):
        torch.testing.assert_close(run(x), x.sum(-1))


def test_every_function_is_declared():
    functions = [getattr(kernels, name) for name in kernels.__all__ if name.islower()]
    assert {function.__code__ for function in functions} == {kernels.matmul.__code__}


def heads(random, length=20, dtype=torch.float16):
    return [random(1, count, length, 16, dtype=dtype) for count in (2, 1, 1)]


def assert_like_torch(attend, arguments, **settings):
    result = attend(*arguments)
    wide = (it.double() for it in arguments)
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, enable_gqa=True, **settings).to(result.dtype)
    weights = torch.randn_like(result)
    found = [(each, *torch.autograd.grad(each, arguments, weights)) for each in (result, expected)]
    torch.testing.assert_close(*found, atol=6e-3, rtol=0)


def test_attention_under_autocast_and_with_dynamic_shapes(random, target):
    def attend(q, k, v):
        with torch.autocast(target, dtype=torch.float16):
            return kernels.attention(q, k, v, causal=True)

    counter = CompileCounterWithBackend("aot_eager")
    dynamic = compiled(attend, backend=counter, dynamic=True)
    for run, length in ((attend, 20), (dynamic, 21), (dynamic, 40)):
        assert_like_torch(run, heads(random, length, torch.float32), is_causal=True)
    assert counter.frame_count == 1


def biased(q, k, v, bias):
    return kernels.attention(q, k, v, score=lambda s, batch, head, query, key: s + GAIN * bias[key])


GAIN = 1


def test_attention_differentiates_the_score_that_ran(random):
    bias = random(20, dtype=torch.float32).detach()

    def rebinding(q, k, v):
        bias = first
        result = kernels.attention(q, k, v, score=lambda s, batch, head, query, key: s + GAIN * bias[key])
        bias = -first
        return result

    first = bias
    for run in (rebinding, compiled(rebinding)):
        assert_like_torch(run, heads(random), attn_mask=bias.double()[None])


def test_attention_refuses_what_it_cannot_differentiate(random, monkeypatch):
    bias = random(20, dtype=torch.float32)
    with pytest.raises(bw.LaunchError, match="no derivative"):
        biased(*heads(random), bias).sum().backward()
    first, second = (biased(*heads(random), it) for it in (bias.detach(), bias.detach().clone()))
    bias.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        first.sum().backward()
    monkeypatch.setitem(globals(), "GAIN", 2)
    with pytest.raises(bw.LaunchError, match="has changed"):
        second.sum().backward()


TABLES = {}


def test_compiled_attention_refuses_the_gradient_of_a_global_that_it_reaches_indirectly(random, monkeypatch):
    def attend(q, k, v):
        return kernels.attention(q, k, v, score=lambda s, batch, head, query, key: TABLES["bias"][key])

    monkeypatch.setitem(TABLES, "bias", random(20, dtype=torch.float32))
    with pytest.raises(bw.LaunchError, match="global tensor that requires gradients"):
        compiled(attend)(*heads(random))


def test_compiled_attention_notices_a_changed_global(random, monkeypatch):
    attend, bias = compiled(biased), random(20, dtype=torch.float32).detach()
    attend(*heads(random), bias).sum().backward()
    out = attend(*heads(random), bias)
    monkeypatch.setitem(globals(), "GAIN", 2)
    with pytest.raises(bw.LaunchError, match="has changed"):
        out.sum().backward()
