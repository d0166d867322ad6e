"""No route to a kernel deceives torch's autograd: a write raises the version, and a gradient is right or refused."""

import dataclasses

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import cuda, kernels

torch = pytest.importorskip("torch")

REPEATS = 16
"""Enough calls for a launch to take the fast path, and for a library call to be replayed."""


@pytest.fixture(autouse=True)
def on_the_target(target):
    torch.set_default_device(target)
    yield
    torch.set_default_device(None)


def double(x, y):
    i = bw.global_id()
    if i < len(y):
        y[i] = 2 * x[i]


@dataclasses.dataclass
class Box:
    array: object


@bw.kernel
def double_nested(pair, box):
    double(pair[1], box.array)


@cuda.jit
def double_numba(x, y):
    i = cuda.grid(1)
    if i < len(y):
        y[i] = 2 * x[i]


@bw.vectorize
def twice(x):
    return 2 * x


@bw.accelerate
def double_accelerated(x, y):
    y[:] = 2 * x


@bw.kernel
def store_boxed(x, target):
    tile = bw.shared_tile(target.box, target.dtype, None)
    for i in range(16):
        tile[0, i] = x[i]
    bw.tma.fence()
    bw.tma.store(target, (0, 0), tile)
    bw.tma.commit()
    bw.tma.wait()


@bw.kernel
def step(weights, gradient):
    i = bw.global_id()
    if i < len(weights):
        weights[i] -= gradient[i]


double_kernel = bw.kernel(double)


def through_a_graph(x, y):
    with bw.Graph() as graph:
        double_kernel.over(16)(x, y)
    assert not y.requires_grad
    graph.launch()


def through_a_tensor_map(x, y):
    if bw.current_device().compute_capability < (9, 0):
        pytest.skip("needs sm_90")
    store_boxed[1, 1](x, bw.TensorMap(y.view(1, 16), (1, 16)))


def through_matmul(x, y):
    kernels.matmul(x.view(4, 4), x.view(4, 4), out=y.view(4, 4))


ROUTES = {
    "positional": ("double", lambda x, y: double_kernel[1, 16](x, y)),
    "keywords": ("double", lambda x, y: double_kernel.over(16)(y=y, x=x)),
    "views": ("double", lambda x, y: double_kernel[1, 16](x[::2], y.chunk(2)[1])),
    "nested": ("double_nested", lambda x, y: double_nested[1, 16]((1, x), Box(y))),
    "asarray": ("double", lambda x, y: double_kernel[1, 16](bw.asarray(x)[1:], bw.asarray(y)[1:])),
    "copy": ("copy", lambda x, y: bw.asarray(y).copy_from(x)),
    "numba": ("double_numba", lambda x, y: double_numba[1, 16](x, y)),
    "graph": ("double", through_a_graph),
    "tensor map": ("store_boxed", through_a_tensor_map),
    "matmul": ("matmul", through_matmul),
    "vectorize": ("twice", lambda x, y: twice(x, out=y)),
    "accelerate": (None, double_accelerated),
}


@pytest.fixture(params=ROUTES)
def route(request):
    return ROUTES[request.param]


def test_overwriting_a_saved_tensor_is_noticed(route):
    x, y, weights = torch.ones(16), torch.ones(16), torch.ones(16, requires_grad=True)
    for _ in range(REPEATS):
        loss = (weights * y).sum()
        route[1](x, y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert x._version == 0 and not y.requires_grad


def test_a_gradient_is_right_or_refused(route):
    name, run = route
    weights, output = torch.ones(16, requires_grad=True), torch.zeros(16)
    for _ in range(REPEATS):
        with torch.no_grad():
            run(weights, output)
    assert not output.requires_grad
    for _ in range(REPEATS):
        y = output.detach()  # The same address each time.
        run(weights, y)
        try:
            (gradient,) = torch.autograd.grad((y + weights).sum(), weights)
        except bw.LaunchError as error:
            assert (name or run.__name__) in str(error) and "no derivative" in str(error)
        else:  # Each element that was doubled adds 2.
            assert y.any() and gradient.tolist() == ([3, 1] * 8 if run is ROUTES["views"][1] else [3] * 16)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("matmul", lambda w: kernels.matmul(w, w, epilogue=lambda total, row, column: total)),
        ("sort", kernels.sort),
        ("twice", lambda w: twice(w, dtype=np.float32)),
    ],
)
def test_a_new_result_joins_the_graph(name, function):
    weights = torch.ones(16, 16, requires_grad=True)
    for _ in range(REPEATS):
        with torch.no_grad():
            assert not function(weights).requires_grad
    for _ in range(REPEATS):
        with pytest.raises(bw.LaunchError, match=name):
            (function(weights).sum() + weights.sum()).backward()


def test_overwriting_a_result_cuts_off_its_history():
    weights = torch.ones(16, requires_grad=True)
    y = weights + 1
    double_kernel.over(16)(torch.ones(16), y)
    y.sum().backward()
    assert weights.grad.tolist() == [0] * 16


def test_an_optimiser_may_write_a_leaf():
    weights = torch.nn.Parameter(torch.ones(16))
    for _ in range(REPEATS):
        weights.grad = None
        weights.sum().backward()
        step.over(16)(weights, weights.grad)
        step.over(8)(weights[8:], weights.grad)
    assert weights.is_leaf and weights.tolist() == [1 - REPEATS] * 8 + [1 - 2 * REPEATS] * 8


def test_an_optimisers_state_does_not_grow_the_graph():
    @bw.kernel
    def update(weights, first, second):
        first[0] += second[0]
        second[0] += weights[0]
        weights[0] -= first[0]

    weights, first, second = torch.ones(1, requires_grad=True), torch.zeros(2), torch.zeros(1)
    nodes = []
    for _ in range(REPEATS):
        update[1, 1](weights, first[1:], second)
        nodes.append(first.grad_fn)
    assert all(node is nodes[0] for node in nodes)
    other = torch.ones(1, requires_grad=True)
    update[1, 1](other, first[1:], second)
    for leaf in (weights, other):
        with pytest.raises(bw.LaunchError, match="update"):
            torch.autograd.grad((second + leaf).sum(), leaf)


def test_integer_results_carry_no_gradient():
    weights, counts = torch.ones(16, requires_grad=True), torch.zeros(16, dtype=torch.int32)
    double_kernel.over(16)(weights, counts)
    (weights * counts).sum().backward()
    assert weights.grad.tolist() == [2] * 16


def test_inference_tensors():
    weights = torch.ones(16, requires_grad=True)
    with torch.inference_mode():
        y = torch.zeros(16)
        for _ in range(REPEATS):
            double_kernel.over(16)(weights, y)
    double_kernel.over(16)(y, y)
    with pytest.raises(bw.LaunchError, match="inference tensor"):
        double_kernel.over(16)(weights, y)
    assert y.tolist() == [4] * 16


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_tangent_is_not_dropped():
    x, y = torch.ones(16), torch.zeros(16)
    for _ in range(REPEATS):
        double_kernel.over(16)(x, y)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(bw.LaunchError, match="forward-mode"):
        double_kernel.over(16)(torch.autograd.forward_ad.make_dual(x, torch.ones(16)), y)


def test_kernels_inside_an_autograd_function():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = torch.empty_like(x)
            double_kernel.over(16)(x, y)
            ctx.save_for_backward(x, y)
            return y

        @staticmethod
        def backward(ctx, gradient):
            result = torch.empty_like(ctx.saved_tensors[0])
            double_kernel.over(16)(gradient, result)
            return result

    weights = torch.ones(16, requires_grad=True)
    for _ in range(REPEATS):
        (gradient,) = torch.autograd.grad((Double.apply(weights) ** 2).sum(), weights, create_graph=True)
        assert gradient.tolist() == [8] * 16
    gradient.sum().backward()
    assert weights.grad.tolist() == [8] * 16


def test_storage_that_shrinks_between_launches():
    x, y = torch.ones(24)[8:], torch.zeros(16)
    for _ in range(REPEATS):
        double_kernel[1, 16](x, y)
    for nbytes in (64, 0):
        x.untyped_storage().resize_(nbytes)
        with pytest.raises(bw.LaunchError, match="no memory"):
            double_kernel[1, 16](x, y)


def test_numpy_arrays_beside_tensors():
    y = torch.zeros(16)
    double_kernel.over(16)(np.ones(16, np.float32), y)
    assert y._version > 0 and y.tolist() == [2] * 16
