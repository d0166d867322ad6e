"""Kernels as PyTorch operators."""

import math

import pytest

import bytewarp as bw

torch = pytest.importorskip("torch")

from bytewarp.torch import custom_op, operator  # noqa: E402


@bw.kernel
def swish_forward(x, beta, y):
    i = bw.global_id()
    if i < len(y):
        y[i] = x[i] / (1 + math.exp(-beta * x[i]))


@bw.kernel
def swish_backward(x, beta, grad_y, grad_x):
    i = bw.global_id()
    if i < len(x):
        gate = 1 / (1 + math.exp(-beta * x[i]))
        grad_x[i] = grad_y[i] * gate * (1 + beta * x[i] * (1 - gate))


@custom_op("bytewarp_tests::swish", swish_forward, backward=swish_backward)
def swish(x: torch.Tensor, beta: float = 1.0) -> torch.Tensor:
    return torch.empty_like(x)


@bw.kernel
def rows_forward(x, weights, totals, peaks):
    row = bw.block_idx.x
    total = 0.0
    for column in range(x.shape[1]):
        total += x[row, column] * weights[column]
    totals[row] = total
    peaks[row] = math.exp(x[row, 0])


@bw.kernel
def rows_backward(grad_totals, grad_peaks, x, weights, peaks, grad_x, grad_weights):
    row, column = bw.block_idx.x, bw.thread_idx.x
    grad_x[row, column] = grad_totals[row] * weights[column] + (column == 0) * grad_peaks[row] * peaks[row]
    bw.atomic.add(grad_weights, column, grad_totals[row] * x[row, column])


@custom_op(
    "bytewarp_tests::rows",
    rows_forward,
    backward=rows_backward,
    launch=lambda kernel, x, *rest: kernel[len(x), 1],
    backward_launch=lambda kernel, *arguments: kernel[arguments[2].shape],
)
def rows(x: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty(x.shape[0]), x.new_empty(x.shape[0])


@pytest.fixture
def random(target):
    return lambda *shape: torch.randn(shape, dtype=torch.float64, device=target, requires_grad=True)


def test_values_and_gradients(random):
    x, table, weights = random(10), random(3, 4), random(4)
    torch.testing.assert_close(swish(x), torch.nn.functional.silu(x))
    torch.testing.assert_close(swish(x.cpu()[::2], beta=2.0), (x * torch.sigmoid(2 * x)).cpu()[::2])
    torch.testing.assert_close(rows(table, weights), (table @ weights, table[:, 0].exp()))
    assert torch.autograd.gradcheck(swish, (x, 0.5))
    assert torch.autograd.gradcheck(rows, (table, weights), nondet_tol=1e-12)


def test_a_default_argument_has_no_gradient_and_an_unsaved_result_may_change(random):
    x = random(10)
    (gradient,) = torch.autograd.grad(swish(x).add_(1).sum(), x)
    torch.testing.assert_close(gradient, torch.autograd.grad(torch.nn.functional.silu(x).sum(), x)[0])


def test_opcheck(random):
    for defined, arguments in ((swish, (random(10), 0.5)), (rows, (random(3, 4), random(4)))):
        assert set(torch.library.opcheck(defined, arguments).values()) == {"SUCCESS"}


def test_torch_compile(random, target):
    def model(x, activation):
        return activation(x * 3).square().sum()

    x = random(100)
    # On the CPU, the default back end would need a C++ compiler.
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if target == "cuda" else "aot_eager")
    ours, theirs = compiled(x, swish), model(x, torch.nn.functional.silu)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(theirs, x))


def test_a_backward_kernel_with_an_unknown_parameter():
    def allocate(x: torch.Tensor, beta: float) -> torch.Tensor:
        return torch.empty_like(x)

    with pytest.raises(bw.LaunchError, match="grad_beta"):
        custom_op("bytewarp_tests::bad", swish_forward, backward=bw.kernel(lambda grad_y, grad_beta: None))(allocate)


@bw.kernel
def row_scales(x, scales, width: bw.Const):
    scales[bw.block_idx.x] = 1 / math.sqrt(bw.block.sum(x[bw.block_idx.x, bw.thread_idx.x] ** 2) / width)


@bw.autotune({"block": [32, 64]}, progress=False)
def scale_rows(x, scales, weight, y):
    row, column = divmod(bw.global_id(), x.shape[1])
    if row < len(x):
        y[row, column] = x[row, column] * scales[row] * (1 if weight is None else weight[column])


def norm_backward(grad_y, x, weight, scales):
    normal = torch.empty_like(x)
    scale_rows.over(x.numel())(x, scales, None, normal)
    pushed = grad_y if weight is None else grad_y * weight
    grad_x = scales[:, None] * (pushed - normal * (pushed * normal).mean(1, keepdim=True))
    return grad_x, None if weight is None else (grad_y * normal).sum(0)


@operator("bytewarp_tests::norm", backward=norm_backward, results=("y", "scales"))
def norm(x: torch.Tensor, weight: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    y, scales = torch.empty_like(x), x.new_empty(x.shape[0])
    row_scales[x.shape](x, scales, x.shape[1])
    scale_rows.over(x.numel())(x, scales, weight, y)
    return y, scales


@pytest.mark.parametrize("weighted", [False, True])
def test_a_host_function_is_an_operator(random, weighted):
    arguments = (random(3, 4), random(4))[: 1 + weighted]
    y, scales = norm(*arguments)
    torch.testing.assert_close(y, torch.nn.functional.rms_norm(arguments[0], [4], *arguments[1:], eps=0))
    assert not scales.requires_grad and torch.autograd.gradcheck(lambda *given: norm(*given)[0], arguments)
    assert set(torch.library.opcheck(norm, arguments).values()) == {"SUCCESS"}


def test_an_operator_that_writes_its_argument(target):
    @operator("bytewarp_tests::swish_into", mutates=["y"])
    def swish_into(x: torch.Tensor, y: torch.Tensor) -> None:
        scratch = bw.empty(len(x), "float32", device=target)
        swish_forward.over(x.numel())(x, 1.0, scratch)
        swish_forward.over(x.numel())(scratch, 0.0, y)

    x, y = torch.randn(4, device=target), torch.empty(4, device=target)
    torch.compile(lambda: swish_into(x, y), fullgraph=True, backend="aot_eager")()
    torch.testing.assert_close(y, torch.nn.functional.silu(x) / 2)
