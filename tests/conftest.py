"""Chooses the target for the whole run, applies the `gpu` and `cpu` markers, and isolates the compile cache."""

import ctypes
import functools
import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest

from tests.pipelines import other_pipeline, pytest_addoption  # noqa: F401

DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
PROBE = f"""
import ctypes
driver, count = ctypes.CDLL({DRIVER!r}), ctypes.c_int()
raise SystemExit(driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value)
"""


@functools.cache
def has_gpu():
    """Asks in another process, so that this one has not started CUDA when a test forks."""
    try:
        ctypes.CDLL(DRIVER)
    except OSError:
        return False
    return subprocess.run([sys.executable, "-S", "-c", PROBE], capture_output=True).returncode == 0


@functools.cache
def active_target():
    return os.environ.get("BYTEWARP_TARGET") or ("cuda" if has_gpu() else "cpu")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and the kernels that tests interrupt would then never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if active_target() == "cuda" and not hasattr(config, "workerinput") and not has_gpu():
        raise pytest.UsageError("BYTEWARP_TARGET=cuda, but this machine has no usable GPU")
    if not os.environ.get("BYTEWARP_CACHE_DIR"):
        folder = os.environ["BYTEWARP_CACHE_DIR"] = tempfile.mkdtemp(prefix="bytewarp-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_report_header():
    return f"bytewarp target: {active_target()}"


def pytest_collection_modifyitems(items):
    marker, reason = ("cpu", "needs BYTEWARP_TARGET=cpu") if active_target() == "cuda" else ("gpu", "needs a GPU")
    for item in items:
        if item.get_closest_marker(marker):
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish():
    """Spares the garbage collector from walking torch, JAX and every test's parameters again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def target():
    """Where kernels on NumPy arrays run: "cuda" or "cpu"."""
    return active_target()
