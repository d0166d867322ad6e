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


def test_every_function_is_declared():
    functions = [getattr(kernels, name) for name in kernels.__all__ if name.islower()]
    assert {function.__code__ for function in functions} == {kernels.matmul.__code__}
