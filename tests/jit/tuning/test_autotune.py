"""Autotuning picks a choice that works, disturbs no argument and remembers."""

import pickle

import numpy as np
import pytest

import bytewarp as bw


def increment(x, items: bw.Const):
    bw.static_assert(items != 3, "three do not fit")
    for k in bw.unroll(items):
        i = bw.global_id() * items + k
        if i < len(x):
            x[i] += 1


def tuned(space=None, **options):
    return bw.autotune(space or {"items": [1, 3, 4], "block": [64, 4096]}, **options)(increment)


def launch(kernel, x):
    kernel.over(lambda choice: -(-len(x) // choice["items"]))(x)


@pytest.mark.parametrize("place", [np.array, bw.to_device])
def test_trials_leave_no_trace_and_misfits_are_skipped(cache, capsys, place):
    kernel, x = tuned(), place(np.arange(1000.0))
    launch(kernel, x)
    np.testing.assert_array_equal(np.asarray(x), np.arange(1000) + 1)
    worked = [trial for trial in kernel.trials if trial.error is None]
    assert [trial.choice for trial in worked] == [{"items": 1, "block": 64}, {"items": 4, "block": 64}]
    assert kernel.best == min(worked, key=lambda trial: trial.seconds).choice
    progress = capsys.readouterr().err
    assert "3/6 items=3, block=64: skipped" in progress and "three do not fit" in progress and "chose" in progress


def test_the_winner_is_remembered_for_its_kind_of_problem(cache):
    first = tuned()
    launch(first, np.zeros(1000))
    second = pickle.loads(pickle.dumps(first))
    launch(second, np.zeros(900))
    assert second.best == first.best and second.trials == []
    launch(second, np.zeros(5000))
    assert len(second.trials) == 6


@pytest.mark.parametrize(("key", "searches"), [([], 1), (["x"], 2), (None, 1)])
def test_a_key_says_which_problems_differ(cache, capsys, key, searches):
    kernel = tuned([{"items": 1, "block": 64}], key=key)
    for n in (60, 61, 60):
        kernel[lambda choice: 64 // choice["block"]](bw.zeros(n, np.float64))
    assert capsys.readouterr().err.count("chose") == searches


def test_a_failing_trial_raises_and_restores(cache):
    @bw.autotune({"block": [32]}, progress=False)
    def stray(x):
        x[0] = 5
        x[len(x)] = 5

    x = bw.zeros(4, np.float64)
    with pytest.raises(bw.KernelError):
        stray.over(1)(x)
    assert not x.to_host().any()


def test_wrong_uses(cache):
    with pytest.raises(bw.CompileError, match="three do not fit"):
        launch(tuned({"items": [3]}), np.zeros(8))
    with pytest.raises(bw.CompileError, match="'x' is neither a Const"):
        tuned({"x": [1]})
    with pytest.raises(bw.CompileError, match="at least one choice"):
        tuned({"items": []})
    with pytest.raises(bw.LaunchError, match="'items' is tuned"):
        tuned().over(8)(np.zeros(8), items=1)
