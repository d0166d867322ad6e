"""The disk cache keeps a loop's proofs, and gives one back only for the same loop and the same question."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.loops import proofs
from tests.jit.acceleration.support import assert_same, outcome
from tests.jit.support import run_script

pytestmark = pytest.mark.usefixtures("eager", "reversed_grid")

SOURCE = """
REACH = {reach}

def earlier(i):
    return i - {lag} * REACH

def shift(a, b, first):
    for i in range(first, len(a)):
        a[i] = b[earlier(i)] + 1
"""


@pytest.fixture(autouse=True)
def work(monkeypatch, tmp_path):
    """The traces and the proofs that are made, with a cache that starts empty."""
    monkeypatch.setenv("BYTEWARP_CACHE_DIR", str(tmp_path / "cache"))
    done = []
    for name in ("trace_kernel", "find_conflict"):
        plain = getattr(proofs, name)
        monkeypatch.setattr(proofs, name, lambda *given, f=plain: done.append(f.__name__) or f(*given))
    return done


def is_grid(first=1, lag=1, reach=1, is_shared=True):
    """Run a new copy of the function, which remembers nothing, and check its result."""
    scope = {"__name__": "shifts"}
    exec(SOURCE.format(lag=lag, reach=reach), scope)
    a = np.arange(4000.0) ** 2
    arguments = a, a if is_shared else -a, first
    texts = []
    found = outcome(lambda *given: texts.append(bw.accelerate(scope["shift"]).explain(*given)), arguments)
    assert_same(found, outcome(scope["shift"], arguments))
    assert "grid" in texts[0] or "one native loop" in texts[0]
    return "the iterations are a grid" in texts[0]


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_new_copy_of_a_loop_is_neither_traced_nor_proved(work, is_shared):
    assert is_grid(is_shared=is_shared) != is_shared
    assert work == ["trace_kernel", "find_conflict"]
    assert is_grid(is_shared=is_shared) != is_shared
    assert len(work) == 2


@pytest.mark.parametrize(
    ("independent", "dependent"),
    [
        ({"lag": 0}, {"lag": 1}),
        ({"reach": 0}, {"reach": 1}),
        ({"is_shared": False}, {"is_shared": True}),
        ({"lag": 1000, "first": 3000}, {"lag": 1000, "first": 2999}),
    ],
)
def test_a_proof_does_not_serve_another_helper_global_overlap_or_bound(independent, dependent):
    assert [is_grid(**each) for each in (independent, dependent) * 2] == [True, False] * 2


def test_proofs_need_no_cache(work, monkeypatch):
    monkeypatch.setenv("BYTEWARP_CACHE_SIZE", "0")
    assert is_grid(lag=0) and is_grid(lag=0)
    assert work == ["trace_kernel", "find_conflict"] * 2


def test_a_later_process_does_not_trace(tmp_path):
    script = """
        import numpy as np
        import bytewarp as bw
        from bytewarp.acceleration.loops import proofs

        traces, trace = [], proofs.trace_kernel
        proofs.trace_kernel = lambda *given: traces.append(1) or trace(*given)

        @bw.accelerate
        def double(a):
            for i in range(len(a)):
                a[i] = 2 * a[i]

        a = np.ones(300_000)
        print("grid" in double.explain(a), a.sum(), len(traces))
    """
    assert [run_script(tmp_path, script) for _ in range(2)] == ["True 600000.0 1", "True 600000.0 0"]


def test_a_loop_that_repeats_one_update_needs_no_proof(work):
    def grow(a, b):
        for _ in range(3000):
            a += b

    a = np.zeros(5)
    assert "every iteration writes the same elements" in bw.accelerate(grow).explain(a, np.ones(5))
    assert a.tolist() == [3000] * 5 and not work
