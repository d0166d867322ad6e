"""Derived kernels as the backward of launches in torch and JAX."""

import math

import numpy as np
import pytest

import bytewarp as bw

torch = pytest.importorskip("torch")


@bw.kernel
def push(x, force, stiffness):
    if (i := bw.global_id()) < len(x):
        bw.atomic.add(force, i, stiffness[0] * math.sin(x[i - 1] - x[i]))


@bw.kernel
def move(x, v, force, dt):
    if (i := bw.global_id()) < len(x):
        v[i] += dt * force[i] * x[i]
        x[i] += dt * v[i]


def simulate(start, stiffness, steps=4):
    x, v, force = start.clone(), torch.zeros_like(start), torch.zeros_like(start)
    for step in range(steps):
        force.zero_()
        push.over(len(x))(x, force, stiffness)
        move.over(len(x))(x, v, force, 0.1 * (step + 1))
    return x * v


def simulate_in_torch(x, stiffness, steps=4):
    v = 0
    for step in range(steps):
        v = v + 0.1 * (step + 1) * stiffness * torch.sin(x.roll(1) - x) * x
        x = x + 0.1 * (step + 1) * v
    return x * v


@pytest.fixture
def leaves(target):
    values = torch.linspace(-1, 2, 6, dtype=torch.float64, device=target), torch.tensor([0.8], device=target).double()
    return [it.requires_grad_() for it in values]


def assert_same_gradients(ours, theirs, leaves):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad((it * it).sum(), leaves) for it in (ours, theirs)))


def test_a_chain_of_launches_that_update_in_place(leaves):
    with torch.no_grad():  # This traces plans, which must not take the launches below.
        simulate(*leaves)
    for _ in range(2):
        assert_same_gradients(simulate(*leaves), simulate_in_torch(*leaves), leaves)


def test_the_copies_are_saved_tensors(leaves):
    from torch.utils.checkpoint import checkpoint

    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: sizes.append(it.nbytes) or it.clone(), lambda it: it):
        product.over(6)(leaves[0] + 1, leaves[0], out := leaves[0].new_empty(6))
    assert sizes == [48, 48]  # A copy and a leaf, but nothing for the result.
    assert_same_gradients(out, (leaves[0] + 1) * leaves[0], leaves[:1])
    checkpointed = checkpoint(simulate, *leaves, use_reentrant=False)
    assert_same_gradients(checkpointed, simulate_in_torch(*leaves), leaves)


def test_the_chain_under_torch_compile(leaves):
    compiled = torch.compile(simulate, fullgraph=True, backend="aot_eager")
    assert_same_gradients(compiled(*leaves, 2), simulate_in_torch(*leaves, 2), leaves)


@bw.kernel
def product(a, b, out):
    if (i := bw.global_id()) < len(out):
        out[i] = a[i] * b[i]


def test_views_of_one_tensor(leaves):
    x, scale = leaves
    states = x.new_ones(3, 4).T
    states[0] = x[::2]
    product.over(3)(states[0], scale.expand(3), states[1])
    product.over(3)(states[1], states[1], states[2])
    product.over(3)(states[2], x[3:].detach(), states[2])
    rows = [x[::2], x[::2] * scale, (x[::2] * scale) ** 2 * x[3:].detach(), x.new_ones(3)]
    assert_same_gradients(states, torch.stack(rows), leaves)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def launched(a, b, out):
    product.over(3)(a, b, out)


def in_torch(a, b, out):
    out.copy_(a.clone() * b.clone())


def views_with_histories_of_their_own(multiply, x):
    out, doubled, turned = x.new_empty(3, 3), x * 2, torch.complex(x[:3], x[3:]) * 1j
    with torch.no_grad():
        constant = doubled[:3]
    multiply(Reversed.apply(doubled[3:]), constant, out[0])
    multiply(turned.real, turned.imag, out[1])
    multiply(out[0], out[1], out[2])
    return out


def written_views(multiply, x):
    states = x.repeat(2).view(3, 4)
    multiply(states[:, 0], x[:3], states[:, 1])
    multiply(states[:, 1], states[:, 0], states.view(-1)[2::4])
    return states


def equal_values(multiply, x):
    """A compiler of graphs computes each pair once."""
    one, other = x[:3] + 1, x[:3] + 1
    multiply(one, other, other)
    multiply(x[3:] + 1, x[3:] + 1, one)
    return one * other


@pytest.mark.parametrize(
    ("function", "backend"),
    [(views_with_histories_of_their_own, None), (written_views, "aot_eager"), (equal_values, "aot_eager")],
)
def test_views_and_equal_values(leaves, function, backend):
    ours = torch.compile(function, fullgraph=True, backend=backend) if backend else function
    assert_same_gradients(ours(launched, leaves[0]), function(in_torch, leaves[0]), leaves[:1])


def test_chunks_that_update_each_other(leaves):
    x, y = leaves[0], leaves[0].clone()
    low, high = y.chunk(2)
    launched(low, high, low)
    launched(low, high, high)
    assert_same_gradients(y, torch.cat([x[:3] * x[3:], x[:3] * x[3:] ** 2]), [x])


def test_part_of_a_broadcast_leaf(target):
    x = torch.ones(1, device=target).expand(4).detach().requires_grad_()
    launched(x[:3], x[1:], out := x.new_empty(3))
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [1, 2, 2, 1]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (lambda y: (y[:3].detach(), y[3:], y[:3]), "two histories"),
        (lambda y: (y[:3], y[:3], y[1:4]), "overlap in part"),
        (lambda y: (y[:3], y[:3], Reversed.apply(y[3:])), "custom function"),
        (lambda y: (y[:3], y[:3], torch.view_as_complex(y.view(3, 2))[:0]), "another dtype"),
    ],
)
def test_a_refusal_says_why(leaves, arguments, reason):
    launched(*arguments(y := leaves[0].clone()))
    with pytest.raises(bw.LaunchError, match=reason):
        y.sum().backward()


def test_16_bit_and_complex_tensors(target):
    for dtype in (torch.bfloat16, torch.complex64):
        a = torch.randn(3, device=target, dtype=dtype, requires_grad=True)
        product.over(3)(a, a, out := torch.empty_like(a))
        torch.testing.assert_close(*(torch.autograd.grad(it, a, a.detach()) for it in (out, a * a)))


def test_an_autotuned_kernel(leaves):
    tuned = bw.autotune({"block": [32, 64]}, progress=False)(product)
    x = leaves[0]
    tuned.over(len(x))(x, x, out := torch.empty_like(x))
    assert_same_gradients(out, x * x, [x])


def test_an_autotuned_kernel_whose_result_depends_on_the_choice(leaves):
    @bw.autotune({"power": [2, 3]}, progress=False)
    def raised(x, out, power: bw.Const):
        out[0] = x[0] ** power

    def function(x):
        raised[1, 1](x, out := torch.empty_like(x))
        return out

    x = leaves[1]
    assert_same_gradients(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x), [x])


def test_a_tangent_is_refused_beside_a_gradient(leaves):
    x, forward_ad = leaves[0], torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(bw.LaunchError, match="no forward-mode derivative"):
        product.over(len(x))(forward_ad.make_dual(x, x), x, torch.empty_like(x))


def test_a_second_derivative_is_refused(leaves):
    x = leaves[0]
    product.over(len(x))(x, x, out := torch.empty_like(x))
    with pytest.raises(bw.LaunchError, match="no second derivative"):
        torch.autograd.grad(out.sum(), x, create_graph=True)


FACTOR = 2.0


def test_what_changes_after_the_launch_is_noticed(leaves, monkeypatch):
    @bw.kernel
    def scale(x, out):
        out[0] = x[0] * x[0] * FACTOR

    x = leaves[1]
    scale[1, 1](x, out := torch.empty_like(x))
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    with pytest.raises(bw.LaunchError, match="has changed since its launch"):
        out.backward(retain_graph=True)
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward()


def test_jax_grad():
    jax = pytest.importorskip("jax")
    from bytewarp.jax import call

    def loss(multiply, a, b):
        return abs(multiply(multiply(a, b), a) + 1).sum()

    def launched(a, b):
        return call(product.over(3), a, b, jax.ShapeDtypeStruct(a.shape, a.dtype))

    for b in (jax.numpy.array([2.0, -1, 3]), jax.numpy.array([2j, 1 - 1j, 3])):
        gradient = jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)
        np.testing.assert_allclose(gradient(launched, b + 2, b), gradient(jax.numpy.multiply, b + 2, b), rtol=1e-5)


def test_a_vectorized_function(leaves):
    @bw.vectorize
    def polar(r, angle, n):
        return r * math.cos(angle * n), r * r

    x, scale = leaves
    for r, angle in ((x[:, None], x + 1), (x, x), (scale, x.detach())):
        theirs = r * torch.cos(angle * 3) + r * r
        assert_same_gradients(sum(polar(r, angle, 3)), theirs, [scale if r is scale else x])


@bw.kernel
def scaled_square(x, out):
    out[0] = x[0] * x[0] * FACTOR


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("changes_back", [False, True])
def test_a_changed_global_is_noticed_under_torch_compile(leaves, monkeypatch, backend, changes_back):
    def square(x):
        scaled_square[1, 1](x, out := torch.empty_like(x))
        return out

    torch._dynamo.reset()
    x, compiled = leaves[1], torch.compile(square, fullgraph=True, backend=backend)
    assert_same_gradients(compiled(x), x * x * 2, [x])
    out = compiled(x)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "FACTOR", 3.0)
        if changes_back:
            out = compiled(x)
            patch.undo()
        with pytest.raises(bw.LaunchError, match="has changed"):
            out.backward()
