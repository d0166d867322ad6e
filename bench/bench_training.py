"""A training step of the transformer example."""

import functools
import math

import pytest

from bench.harness import machine

torch = pytest.importorskip("torch")

from examples.transformer.model import KERNELS, PLAIN, Size, counting, trainer  # noqa: E402

# The shape of DistilGPT2, with the vocabulary rounded up to a multiple of 128.
SIZE = machine.choose(Size(50304, length=1024, width=768, heads=12, depth=6), Size(64, 8, 32, 2, 1))
BATCH = machine.choose(16, 2)


def bench_training_step(compare):
    device = machine.choose("cuda", "cpu")
    tokens = torch.randint_like(counting(SIZE, BATCH, device), SIZE.vocabulary)

    def side(parts, **options):
        return functools.partial(trainer(SIZE, parts, device, autocast=machine.gpu, **options), tokens)

    eager = side(PLAIN)
    first_loss = float(side(PLAIN)())

    def check(loss):
        assert math.isclose(loss, first_loss, rel_tol=1e-3)

    compare(
        "Training",
        f"a transformer of {SIZE.depth} layers and width {SIZE.width}, {BATCH} × {SIZE.length} tokens, with Adam",
        side(KERNELS),
        {"eager torch": eager, "torch.compile": side(PLAIN, compiler=torch.compile) if machine.gpu else None},
        check=check,
        target=1.2,
    )
