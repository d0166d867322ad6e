"""What compiling a plain kernel must leave unimported, since the first launch in a process pays for each module."""

import subprocess
import sys

SCRIPT = """
import sys
import numpy as np
import bytewarp as bw

@bw.kernel
def saxpy(a, x, y):
    i = bw.global_id()
    if i < len(y):
        y[i] += a * x[i]

saxpy.compile(np.float32(2), np.zeros(64, np.float32), np.zeros(64, np.float32), arch="sm_90")
print(*sys.modules)
"""
UNUSED = (
    "bytewarp.lowering.intrinsics.collectives",
    "bytewarp.lowering.intrinsics.emulation",
    "bytewarp.lowering.intrinsics.memory",
    "bytewarp.lowering.intrinsics.tensor",
    "bytewarp.lowering.passes.accuracy",
    "bytewarp.lowering.passes.clearing",
    "bytewarp.lowering.analysis.solver",
    "bytewarp.lowering.sanitizer",
)


def test_a_plain_kernel_imports_no_intrinsics_or_passes_that_it_does_not_use():
    modules = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, timeout=120).split()
    assert "bytewarp.lowering.pipeline" in modules
    assert [name for name in modules if name.startswith(UNUSED)] == []
