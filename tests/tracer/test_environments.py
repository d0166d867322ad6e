"""A kernel needs only its bytecode, so it works however Python was started and wherever the function came from."""

import ast
import os
import py_compile
import subprocess
import sys

import pytest

# The blank lines and the prints make this a valid REPL session too.
SESSION = """\
import numpy as np
import bytewarp as bw

def neighbour(value, lane):
    return bw.warp.shuffle_xor(value, 1 if lane < 16 else 2)

@bw.kernel
def countdown(out):
    lane = bw.thread_idx.x
    left, steps = lane % 4, 0
    while bw.sync_any(left > 0):
        steps += 1
        if left == 0:
            continue
        left -= 1
    assert lane >= 0, "never"
    out[lane] = GAIN * steps + sum([k * k for k in range(3)]) + neighbour(lane, lane)

def report():
    out = np.zeros(32, np.int64)
    countdown[1, 32](out)
    info = countdown.cache_info()
    ptx = countdown.compile(out, arch="sm_90").ptx
    print("RESULT", (out.tolist(), info.compiles, info.disk_hits, ptx.count(".red."), ptx.count("shfl.sync")))

GAIN = 100
report()
"""
COMPILED, FROM_DISK = (1, 0), (0, 1)


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder and with a cache of its own. Checks each report, and returns how it got its kernel."""
    (tmp_path / "session.py").write_text(SESSION)

    def run(*arguments, gains=(100,), text=""):
        result = subprocess.run(
            [sys.executable, *arguments],
            input=text,
            cwd=tmp_path,
            env=os.environ | {"BYTEWARP_CACHE_DIR": str(tmp_path / "cache")},
            capture_output=True,
            text=True,
            timeout=120,
        )
        reports = [ast.literal_eval(part.splitlines()[0]) for part in result.stdout.split("RESULT ")[1:]]
        assert result.returncode == 0 and len(reports) == len(gains), result.stdout + result.stderr
        for gain, (out, _, _, votes, shuffles) in zip(gains, reports, strict=True):
            assert out == [3 * gain + 5 + (lane ^ (1 if lane < 16 else 2)) for lane in range(32)]
            assert (votes, shuffles) == (1, 2)  # An int64 is shuffled in two halves.
        return reports[-1][1:3]

    return run


@pytest.mark.parametrize("flags", ["-O", "-Xno_debug_ranges"])
def test_interpreter_flags(python, flags):
    assert python("-B", flags, "session.py") == COMPILED


def test_a_coverage_tracer(python):
    pytest.importorskip("coverage")
    assert python("-m", "coverage", "run", "--branch", "--include=session.py", "session.py") == COMPILED


def test_exec(python):
    assert python("-c", f"exec({SESSION!r}, {{}})") == COMPILED
    assert python("-c", f"exec({SESSION!r}, {{}})") == FROM_DISK


def test_the_repl(python):
    assert python("-i", text=SESSION) == COMPILED
    assert python("-i", text=SESSION) == FROM_DISK


def test_a_lone_pyc(python, tmp_path):
    py_compile.compile(tmp_path / "session.py", tmp_path / "lone.pyc")
    (tmp_path / "session.py").unlink()
    assert python("lone.pyc") == COMPILED
    assert python("lone.pyc") == FROM_DISK


def test_notebook_cells_that_are_edited_and_run_again(python, tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    cells = [SESSION, "GAIN = 7\nreport()", SESSION.replace("GAIN * steps", "2 * GAIN * steps")]
    script = f"""
from IPython.core.interactiveshell import InteractiveShell
for cell in {cells!r}:
    InteractiveShell.instance().run_cell(cell).raise_error()
"""
    python("-c", script, gains=(100, 7, 200))
