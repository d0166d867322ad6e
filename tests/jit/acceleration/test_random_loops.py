"""Random loops give plain Python's results, bit for bit. BYTEWARP_LOOP_SEEDS="start:stop" picks others."""

import collections
import os

import pytest

import bytewarp as bw
from bytewarp.acceleration.report import CallReport
from tests.jit.acceleration import random_loops
from tests.jit.acceleration.support import exactly

pytestmark = pytest.mark.usefixtures("eager", "reversed_grid")
SEEDS = range(*map(int, os.environ.get("BYTEWARP_LOOP_SEEDS", "0:60").split(":")))
SLICE_SEEDS = SEEDS if "BYTEWARP_LOOP_SEEDS" in os.environ else range(10)


@pytest.mark.parametrize(("source", "seeds"), [(random_loops.source, SEEDS), (random_loops.slice_source, SLICE_SEEDS)])
def test_random_loops_match_python(source, seeds, either, monkeypatch):
    notes, wrong = collections.Counter(), []
    monkeypatch.setattr(CallReport, "note", lambda self, text: notes.update([text.partition(": ")[2]]))
    for seed in seeds:
        text = source(seed)
        function = random_loops.define(text)
        expected = exactly(function, random_loops.arguments(seed))
        if exactly(bw.accelerate(function), random_loops.arguments(seed)) != expected:
            wrong.append(f"seed {seed}:\n{text}")
    assert not wrong, "\n\n".join(wrong)
    assert notes["the iterations are a grid"] >= len(seeds) // 8
    assert sum(count for text, count in notes.items() if text.startswith("one native loop")) >= len(seeds) // 8
