"""torch's tracers of real tensors record only torch's own operations, so work outside an operator is refused."""

import pytest

import bytewarp as bw
from bytewarp import kernels

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


@bw.kernel
def double(x, out):
    out[bw.global_id()] = 2 * x[bw.global_id()]


def launch(x):
    double[1, 4](x, out := torch.zeros_like(x))
    return out


def jit_trace(function, x):
    return torch.jit.trace(function, x, check_trace=False)


def make_fx(function, x):
    from torch.fx.experimental import proxy_tensor

    return proxy_tensor.make_fx(function)(x)


vectorized, accelerated = bw.vectorize(lambda x: 2 * x), bw.accelerate(lambda x: x + x)
CALLS = {
    "launch": launch,
    "matmul": lambda x: kernels.matmul(x, x),
    "vectorize": lambda x: vectorized(x),
    "accelerate": lambda x: accelerated(x),
}


@pytest.mark.parametrize("calls_before", [0, 4])
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("trace", [jit_trace, make_fx])
def test_a_trace_follows_its_input_or_is_refused(trace, name, calls_before, target):
    function, (first, second) = CALLS[name], torch.rand(2, 4, 4, device=target)
    for _ in range(calls_before):
        function(first)
    try:
        traced = trace(function, first)
    except bw.LaunchError as error:
        assert "out of its graph" in str(error)
    else:
        torch.testing.assert_close(traced(second), function(second))


@pytest.mark.parametrize("trace", [jit_trace, make_fx])
def test_an_operator_is_traced(trace, target):
    from bytewarp.torch import operator

    @operator(f"tests::traced_by_{trace.__name__}")
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return launch(x)

    first, second = torch.rand(2, 4, device=target)
    assert torch.equal(trace(lambda x: doubled(x) + 1, first)(second), 2 * second + 1)


def test_jit_trace_keeps_an_autograd_function(target):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: launch(x))

    first, second = torch.rand(2, 4, device=target)
    assert torch.equal(jit_trace(lambda x: Doubled.apply(x), first)(second), 2 * second)
