"""The harness refuses wrong results, alternates its sides, and reports what it measured."""

import dataclasses
import os
from types import SimpleNamespace

import numpy as np
import pytest

from bench.harness import rows
from bench.report import table

pytestmark = pytest.mark.cpu


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.setitem(os.environ, "BYTEWARP_TARGET", "cpu")
    pytest.importorskip("pytest_benchmark")
    from bench.harness import comparison

    benchmark = SimpleNamespace(extra_info={}, pedantic=lambda run, rounds: [run() for _ in range(rounds)])
    return comparison.Comparison(benchmark, lambda row: None)


def row(name, peer_seconds, section="Sums", gpu=True, **fields):
    return rows.Row(section, name, "a card", gpu, {"bytewarp": 1.0, "peer": peer_seconds}, **fields)


def test_sides_alternate_and_the_peer_meets_itself(compare):
    from bench.harness.clocks import Timed

    calls = []

    def side(label, seconds):
        return lambda: calls.append(label) or Timed(seconds, np.ones(2))

    result = compare("s", "n", side("A", 2.0), {"peer": side("B", 3.0)}, reference=np.ones(2), clock="own", rounds=2)
    assert "".join(calls[2:]) == "ABBBBA" + "BBAABB"
    assert (result.ratios, result.control) == ({"peer": 1.5}, 1.0)


@pytest.mark.parametrize("result", [np.array([1, 1.01]), np.array([1, np.nan]), np.ones(3)])
def test_a_wrong_result_fails(compare, result):
    with pytest.raises(AssertionError):
        compare("s", "n", lambda: result, {}, reference=np.ones(2))


def test_an_output_that_is_not_written_fails(compare):
    out = np.ones(2)
    with pytest.raises(AssertionError, match="off by nan"):
        compare("s", "n", lambda: out, {}, reference=np.ones(2), outputs=[out])


def test_a_benchmark_must_check(compare):
    with pytest.raises(TypeError, match="must check"):
        compare("s", "n", lambda: None, {})


def test_the_table_judges_targets_and_means():
    text = table.report([row("a", 0.5, targets={"peer": 0.9}, mean_target=0.95), row("b", 2.0, mean_target=0.95)])
    assert "Measured on a card." in text
    assert "0.90 MISSED" in text
    assert [cell.strip() for cell in text.splitlines()[-1].split("|") if cell.strip()] == [
        "geometric mean of 2",
        "1.00",
        "0.95 met",
    ]


def test_the_table_says_when_no_gpu_was_used():
    assert "CPU back end" in table.report([row("a", 1.0, gpu=False)])


def test_a_card_is_named_once():
    names = "H100", "H100 (host: Xeon)", "H200"
    measured = [dataclasses.replace(row("a", 1.0), machine=name) for name in names]
    assert table.machines(measured) == "H100 (host: Xeon) and H200"


def test_publishing_replaces_rows_and_keeps_prose(tmp_path):
    pytest.importorskip("matplotlib")
    from bench.report import page

    path = tmp_path / "performance.md"
    path.write_text("before\n<!-- figures: Sums -->\n<!-- end -->\nbetween\n<!-- figures: * -->\n<!-- end -->\n")
    page.publish([row("a", 7.0), row("b", 2.0), row("c", 3.0), row("d", 4.0, "Others")], path)
    page.publish([row("a", 5.0), row("b", 9.0, gpu=False)], path)
    sums, others = path.read_text(encoding="utf-8").split("between")
    assert [ratio in sums for ratio in ("7.00", "5.00", "2.00", "9.00")] == [False, True, True, False]
    assert "## Others" in others
    assert "## Sums" not in others
    assert "against peer" in (tmp_path / "performance" / "sums.svg").read_text(encoding="utf-8")


def test_a_place_without_rows_keeps_its_text(tmp_path):
    pytest.importorskip("matplotlib")
    from bench.report import page

    path = tmp_path / "performance.md"
    path.write_text("<!-- figures: Sums -->\nA mean of 2.\n<!-- end -->\n<!-- figures: Maxima -->\n<!-- end -->\n")
    page.publish([row("d", 4.0, "Others")], path)
    sums, maxima = path.read_text(encoding="utf-8").split("Maxima")
    assert "A mean of 2." in sums
    assert page.UNPUBLISHED in maxima
