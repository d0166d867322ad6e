"""On a GPU, BYTEWARP_SANITIZE=1 lets NVIDIA's tools name the Python line."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import bytewarp as bw

PROGRAM = """\
import numpy as np
import bytewarp as bw

@bw.kernel(boundscheck=False)
def race(out):
    staged, t = bw.shared(64, np.int32), bw.thread_idx.x
    staged[t] = t
    out[t] = staged[63 - t]

@bw.kernel(boundscheck=False)
def stray(out):
    out[bw.thread_idx.x + (1 << 28)] = 1

{}[1, 64](bw.zeros(64, np.int32))
bw.synchronize()
"""


def test_the_switch_adds_line_information(monkeypatch):
    def fill(out):
        out[bw.global_id()] = 1

    assert ".loc\t" not in bw.kernel(fill).compile(np.zeros(4), arch="sm_90").ptx
    monkeypatch.setenv("BYTEWARP_SANITIZE", "1")
    ptx = bw.kernel(fill).compile(np.zeros(4), arch="sm_90").ptx
    assert f" {fill.__code__.co_firstlineno + 1} " in ptx and "test_gpu_lines.py" in ptx


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(("tool", "kernel", "lines"), [("racecheck", "race", (7, 8)), ("memcheck", "stray", (12,))])
def test_compute_sanitizer_names_the_python_line(tool, kernel, lines, tmp_path):
    (tmp_path / "faulty.py").write_text(PROGRAM.format(kernel))
    # cuda-python asks the driver for functions that it may lack, and each miss would count as an error.
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", sys.executable, "faulty.py"]
    environment = os.environ | {"BYTEWARP_SANITIZE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    if "Device not supported" in done.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert all(f"faulty.py:{line}" in done.stdout for line in lines), done.stdout + done.stderr
