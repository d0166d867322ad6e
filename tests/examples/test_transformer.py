"""The transformer example, against the same model in plain torch."""

import functools

import pytest

torch = pytest.importorskip("torch")

from examples.transformer.layers import Adam  # noqa: E402
from examples.transformer.model import KERNELS, PLAIN, Size, counting, trainer  # noqa: E402

SIZE = Size(vocabulary=24, length=4, width=32, heads=2, depth=1)
compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-4), ({"compiler": compiled}, 1e-4), pytest.param({"autocast": True}, 1e-2, marks=pytest.mark.gpu)],
    ids=["eager", "compiled", "autocast"],
)
def test_the_loss_follows_torch(target, options, tolerance):
    plain, ours = trainer(SIZE, PLAIN, target), trainer(SIZE, KERNELS, target, **options)
    tokens = counting(SIZE, 2, target)
    expected, losses = ([float(step(tokens)) for _ in range(12)] for step in (plain, ours))
    assert losses == pytest.approx(expected, rel=tolerance) and losses[-1] < losses[0] - 0.1


def test_the_compiled_optimiser_follows_torch(target):
    ours, theirs = ([torch.ones(it, device=target, requires_grad=True) for it in ((3, 8), (8,))] for _ in range(2))
    steps = compiled(Adam(ours, lr=0.1).step), torch.optim.Adam(theirs, lr=0.1).step
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for step in steps:
            step()
    torch.testing.assert_close(ours, theirs)
