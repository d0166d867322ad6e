"""`install` and `run --as-numba`, each in a process of its own."""

import importlib.util
import os
import subprocess
import sys

import pytest

PROGRAM = """
import multiprocessing

import numpy as np
import numba.cuda.cudadrv.devicearray
from numba import cuda, float32, njit, vectorize
from numba.cuda.random import create_xoroshiro128p_states

@njit
def square(x):
    return x * x

@cuda.jit
def kernel(x):
    x[0] = square(float32(x[0]))

def work(value):
    x = np.array([value])
    kernel[1, 1](x)
    return numba.cuda.__name__, x[0]

if __name__ == "__main__":
    assert isinstance(create_xoroshiro128p_states(1, 0), numba.cuda.cudadrv.devicearray.DeviceNDArray)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(work, [3.0]) == work(3.0) == ("bytewarp.cuda", 9)
    add = vectorize(["uint16(uint8, uint8)", "f4(f4, f4)"], target="cuda")(lambda x, y: x + y)
    x = np.full(2, 200, np.uint8)
    assert add(x, x).tolist() == add(cuda.to_device(x), x).copy_to_host().tolist() == [400, 400]
    assert add.reduce(cuda.to_device(np.arange(5, dtype=np.float32))) == 10
    out = cuda.device_array(2, np.uint16)
    assert add(x, x, out=out, stream=cuda.stream()) is out and out[1] == 400
    try:
        import numba.cuda.simulator
    except ImportError as error:
        print(error)
"""
WITHOUT_NUMBA = """
import importlib.machinery

find_spec = importlib.machinery.PathFinder.find_spec
importlib.machinery.PathFinder.find_spec = lambda name, *rest: None if name == "numba" else find_spec(name, *rest)
"""
STUMPY = """
from bytewarp import cuda

cuda.install()
import numpy as np
import stumpy

values, other = np.random.default_rng(0).random((2, 64))
values[20] = np.nan
for name in ("stump", "aamp"):
    for options in ({"k": 2}, {"T_B": other, "ignore_trivial": False}):
        ours, theirs = (getattr(stumpy, prefix + name)(values, 8, **options) for prefix in ("gpu_", ""))
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=1e-9)
"""


def python(folder, target, *arguments, **variables):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))
    environment = {**os.environ, "BYTEWARP_TARGET": target, "PYTHONPATH": path, **variables}
    finished = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.parametrize("hide_numba", [False, True])
def test_a_script_and_its_spawned_children_run_unchanged(tmp_path, target, hide_numba):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_NUMBA * hide_numba + "print('customised')")
    output = python(tmp_path, target, "-m", "bytewarp", "run", "--as-numba", "program.py")
    assert "does not support the module numba.cuda.simulator" in output
    assert output.count("customised") >= 2


@pytest.mark.skipif(importlib.util.find_spec("stumpy") is None, reason="needs STUMPY")
def test_stumpy_gives_the_same_profiles_on_the_device_as_on_the_host(tmp_path, target):
    # Numba would spend a minute compiling STUMPY's host code, which is quicker as plain Python at this size.
    python(tmp_path, target, "-c", STUMPY, NUMBA_DISABLE_JIT="1")
