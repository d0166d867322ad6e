"""`bytewarp demo`: the library's GEMM and FFT on this machine, checked against NumPy and timed."""

from __future__ import annotations

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw

_CHECKED_ROWS = 64
_SAMPLES = 5
_CALLS_ON_A_GPU = 10


class Job(NamedTuple):
    name: str
    run: Callable[[], bw.DeviceArray]
    expected: Callable[[Any], Any]
    """Gives these rows of the result, computed by NumPy in double precision."""
    tolerance: float
    operations: float


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=("cuda", "cpu"), help="by default, the GPU if there is one")


def run(options: argparse.Namespace) -> int:
    if options.target:
        os.environ["BYTEWARP_TARGET"] = options.target
    device = bw.current_device()
    random = np.random.default_rng(0)
    if device.target == "cuda":
        print(f"Target: cuda, on the GPU {device.name} ({device.arch})")
        jobs = [_gemm(random, 4096, "float32", 1e-5), _gemm(random, 4096, "bfloat16", 1e-2), _fft(random, 16384, 1024)]
    else:
        print(f"Target: cpu, with no GPU in use: the same kernels run as native code on {device.multiprocessors} cores")
        jobs = [_gemm(random, 512, "float32", 1e-5), _fft(random, 512, 1024)]
    print(f"\n{'kernel':<34}{'first call':>12}{'time':>13}{'speed':>18}{'error vs NumPy':>17}")
    passed = [_show(job, _CALLS_ON_A_GPU if device.target == "cuda" else 1) for job in jobs]
    print("\nAll results match NumPy." if all(passed) else "\nA result differs from NumPy's.")
    print("The first call compiles the kernel, or loads it from the disk cache.")
    return 0 if all(passed) else 1


def _gemm(random: np.random.Generator, size: int, dtype: str, tolerance: float) -> Job:
    import ml_dtypes

    a, b = random.standard_normal((2, size, size), np.float32).astype(getattr(ml_dtypes, dtype, dtype))
    left, right, out = bw.to_device(a), bw.to_device(b), bw.empty((size, size), a.dtype)
    return Job(
        f"GEMM {dtype} {size}x{size}x{size}",
        lambda: bw.kernels.matmul(left, right, out=out),
        lambda rows: a[rows].astype(np.float64) @ b.astype(np.float64),
        tolerance,
        2 * size**3,
    )


def _fft(random: np.random.Generator, batch: int, length: int) -> Job:
    x = random.standard_normal((batch, 2 * length), np.float32).view(np.complex64)
    signal, out = bw.to_device(x), bw.empty(x.shape, x.dtype)
    return Job(
        f"FFT complex64 {batch} x {length}",
        lambda: bw.kernels.fft(signal, out=out),
        lambda rows: np.fft.fft(x[rows].astype(np.complex128)),
        1e-5,
        5 * batch * length * math.log2(length),
    )


def _show(job: Job, calls: int) -> bool:
    """Print one line of the table, and return whether the result is right."""
    print(f"{job.name:<34}", end="", flush=True)
    started = time.perf_counter()
    result = job.run()
    bw.synchronize()
    first = time.perf_counter() - started

    rows = np.linspace(0, len(result) - 1, _CHECKED_ROWS).astype(int)
    expected = job.expected(rows)
    error = np.linalg.norm(result.to_host()[rows].astype(expected.dtype) - expected) / np.linalg.norm(expected)
    passed = bool(error <= job.tolerance)

    milliseconds = statistics.median(_time(job, calls) for _ in range(_SAMPLES))
    rate = job.operations / milliseconds / 1e6
    speed = f"{rate / 1e3:.1f} TFLOP/s" if rate >= 1e3 else f"{rate:.1f} GFLOP/s"
    print(f"{first:>10.2f} s{milliseconds:>10.3f} ms{speed:>18}{error:>17.1e}  {'ok' if passed else 'WRONG'}")
    return passed


def _time(job: Job, calls: int) -> float:
    start, end = bw.Event(), bw.Event()
    job.run()  # Keeps a GPU busy while the timed calls are queued.
    start.record()
    for _ in range(calls):
        job.run()
    return start.elapsed_time(end.record()) / calls
