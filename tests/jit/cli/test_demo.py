"""The demo checks its results, and says where it ran."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.cli import demo, main


def test_the_demo_passes(capsys, target):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert output.startswith(f"Target: {target}") and "GEMM" in output and "FFT" in output and "WRONG" not in output


def test_a_wrong_result_fails_the_demo(monkeypatch, capsys):
    job = demo.Job("zeros", lambda: bw.zeros((4, 4), np.float32), lambda rows: np.ones((len(rows), 4)), 1e-5, 1)
    for name in ("_gemm", "_fft"):
        monkeypatch.setattr(demo, name, lambda *arguments: job)
    assert main(["demo"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_wrong_usage_exits_with_two():
    with pytest.raises(SystemExit) as caught:
        main(["nonsense"])
    assert caught.value.code == 2
