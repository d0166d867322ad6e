from types import SimpleNamespace

import pytest

import bytewarp as bw
import tests.bench.conftest  # noqa: F401  It makes the programs in bench/ importable.
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.loops import launch
from bytewarp.tracer.intrinsic import Primitive


@pytest.fixture
def eager(monkeypatch):
    """Even small arrays go to kernels."""
    monkeypatch.setattr(Engine, "smallest", 8)


@pytest.fixture
def like_gpu(monkeypatch):
    """The CPU target copies arrays and shapes kernels as a GPU does."""
    monkeypatch.setattr(Engine, "simulates_gpu", True)


@pytest.fixture(params=["own", pytest.param("like a GPU", marks=pytest.mark.cpu)])
def either(request):
    if request.param != "own":
        request.getfixturevalue("like_gpu")


@Primitive
def reversed_id(context):
    last = context.operate("sub", context.call(bw.global_size), 1)
    return context.operate("sub", last, context.call(bw.global_id))


@pytest.fixture
def reversed_grid(monkeypatch):
    """The last thread takes a loop's first rounds, so that a grid that depends on their order goes wrong."""
    reverse = SimpleNamespace(global_id=reversed_id, unroll=bw.unroll)
    monkeypatch.setattr(launch, "bw", reverse)
