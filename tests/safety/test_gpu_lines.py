"""NVIDIA's tools can name a kernel's Python lines, and stop at them."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.lowering.backends import toolkit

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


def doubled(value):
    return 2 * value


def stops(x):
    i = bw.thread_idx.x
    x[i] = doubled(x[i])
    if i == 3:
        breakpoint()
    x[i + 32] = 1


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_a_breakpoint_is_one_instruction_with_its_line(arch):
    ptx = bw.kernel(stops).compile(np.zeros(64, np.float32), arch=arch).ptx
    before, _ = ptx.split("brkpt;")
    file, line = re.findall(r"\.loc\s+(\d+) (\d+)", before)[-1]
    assert int(line) == line_of(stops, 4) and re.search(rf'\.file\s+{file} ".*test_gpu_lines.py"', ptx)
    cubin, _ = toolkit.assemble(ptx, arch)
    assert b".debug_line" in cubin and b"test_gpu_lines.py" in cubin


@pytest.mark.skipif(not shutil.which("nvdisasm"), reason="needs nvdisasm")
def test_the_machine_code_maps_to_python_lines(tmp_path):
    ptx = bw.kernel(stops, boundscheck=False).compile(np.zeros(64, np.float32), arch="sm_90").ptx
    (tmp_path / "stops.cubin").write_bytes(toolkit.assemble(ptx, "sm_90")[0])
    listing = subprocess.check_output(["nvdisasm", "--print-line-info", "stops.cubin"], cwd=tmp_path, text=True)
    _, *parts = re.split(r'//## File ".*test_gpu_lines.py", line (\d+)', listing)

    def lines_of(instruction):
        return [int(line) for line, code in zip(parts[::2], parts[1::2], strict=True) if instruction in code]

    assert lines_of("FADD") == [line_of(doubled, 1)] and lines_of("BPT") == [line_of(stops, 4)]
    assert lines_of("STG") == [line_of(stops, 2), line_of(stops, 5)]


@pytest.mark.cpu
def test_the_cpu_passes_a_breakpoint():
    x = np.ones(64, np.float32)
    bw.kernel(stops)[1, 32](x)
    assert (x == np.repeat([2, 1], 32)).all()
