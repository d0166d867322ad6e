"""Checks each step against NumPy and prints its speed."""

import ml_dtypes
import numpy as np

import bytewarp as bw
from examples.gemm import steps_for

device = bw.current_device()
size = 4096 if device.target == "cuda" else 256
host_a, host_b = np.random.default_rng().standard_normal((2, size, size), np.float32).astype(ml_dtypes.bfloat16)
expected = host_a.astype(np.float32) @ host_b.astype(np.float32)
a, b = bw.to_device(host_a), bw.to_device(host_b)

print(f"bfloat16, {size} x {size} x {size}, on {device.name}")
for name, multiply in steps_for(device).items():
    out = bw.zeros((size, size), a.dtype)
    multiply(a, b, out)
    np.testing.assert_allclose(out.to_host().astype(np.float32), expected, rtol=0.01, atol=0.01)
    start, end = bw.Event(timing=True), bw.Event(timing=True)
    multiply(a, b, out)  # Keeps the device busy while the timed launch is queued.
    start.record()
    multiply(a, b, out)
    end.record()
    print(f"{name:18}{2 * size**3 / start.elapsed_time(end) / 1e6:12,.1f} GFLOP/s")
