"""Helpers for the tests of launching and caching."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import bytewarp as bw


def builds(kernel):
    """Return how often a kernel needed code that was not in memory."""
    info = kernel.cache_info()
    return info.compiles + info.disk_hits


def evaluate(kernel, *arguments, dtype=np.float64, **keywords):
    """Return what a one-thread kernel stores in `out[0]`, its first argument.

    It is launched three times on a device array, so that the general path and a plan must agree.
    """
    results = []
    for _ in range(3):
        out = bw.zeros(1, dtype)
        kernel[1, 1](out, *arguments, **keywords)
        results.append(out.to_host())
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()
    return results[0][0]


def forbid_general_path(monkeypatch):
    monkeypatch.setattr(bw.Kernel, "_prepare", lambda *arguments: pytest.fail("the general path was taken"))


def start_script(folder, text, **environment):
    """Start a script, which has `np` and `bw`, with a disk cache in `folder`."""
    script, source = folder / "script.py", "import numpy as np\nimport bytewarp as bw\n" + textwrap.dedent(text)
    if not script.exists() or script.read_text() != source:
        script.write_text(source)
    variables = {**os.environ, "BYTEWARP_CACHE_DIR": str(folder / "cache"), **environment}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, str(script)], cwd=folder, env=variables, text=True, **pipes)


def finish(process):
    output, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    return output.strip(), errors


def run_script(folder, text, **environment):
    return finish(start_script(folder, text, **environment))[0]
