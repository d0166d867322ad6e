"""Ordinary NumPy memory to and from a GPU, against torch's copies and against NumPy alone."""

import numpy as np
import pytest

import bytewarp as bw
from bench.harness import machine

SECTION = "Copies of NumPy arrays"
MIB = 1 << 20

pytestmark = pytest.mark.gpu


def finished(work):
    """Return a side that waits for the device, so that the host's clock sees all of a copy."""

    def side():
        result = work()
        machine.synchronize()
        return result

    return side


def ramp(nbytes):
    return np.arange(nbytes // 4, dtype=np.float32)


@pytest.mark.parametrize("function", ["to_device", "to_host"])
def bench_copy(compare, function):
    x = ramp(256 * MIB)
    tensor = machine.xp.from_numpy(x)
    if function == "to_device":
        ours, theirs = lambda: bw.to_device(x), tensor.cuda
    else:
        ours, theirs = bw.to_device(x).to_host, tensor.cuda().cpu
    compare(
        SECTION,
        f"{function} of 256 MiB",
        finished(ours),
        {"torch": finished(theirs)},
        reference=x,
        tolerance=0,
        target=3.0,
        bytes_moved=x.nbytes,
        clock="host",
        rounds=1,
    )


@bw.kernel
def double(x, y):
    i = bw.global_id()
    if i < len(x):
        y[i] = 2 * x[i]


def bench_launch_on_numpy_arrays(compare):
    x = ramp(512 * MIB)
    y = np.empty_like(x)

    def ours():
        double.over(len(x))(x, y)
        return y

    compare(
        SECTION,
        "y[i] = 2 * x[i] on 512 MiB, copies included",
        ours,
        {"NumPy": lambda: np.multiply(x, 2, out=y)},
        reference=2 * x,
        tolerance=0,
        reset=lambda: y.fill(-1),
        target=1.5,
        bytes_moved=2 * x.nbytes,
        clock="host",
        rounds=1,
    )
