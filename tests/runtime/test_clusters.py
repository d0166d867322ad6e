"""The examples that spread kernels over processes, run for real on the loopback interface."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from bytewarp import runtime

EXAMPLES = Path(__file__).parents[2] / "examples"


def needs(module):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"needs {module}")


def run(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, env=os.environ | variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


@needs("distributed")
@pytest.mark.slow
def test_dask():
    assert "3.544907702" in run(EXAMPLES / "dask_blocks.py")


@needs("torch")
@pytest.mark.slow
def test_torch_distributed():
    processes = len(runtime.gpus()) or 2
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    output = run(
        *("-m", "torch.distributed.run", f"--nproc-per-node={processes}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"),
        EXAMPLES / "distributed_histogram.py",
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
    )
    assert f"{processes} processes counted 1000000 values" in output
