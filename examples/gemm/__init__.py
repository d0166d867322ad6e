"""A GEMM in six steps from naive to fast, each of which adds one feature of the hardware.

Every step has `multiply(a, b, out)`, for row-major float16 or bfloat16 matrices whose extents are multiples of 256.
`python -m examples.gemm` checks and times them.
"""

from examples.gemm import (
    step1_naive,
    step2_shared_memory,
    step3_registers,
    step4_tensor_cores,
    step5_copy_engine,
    step6_warpgroups,
)

# Each step's function, and the major compute capabilities that can run it.
STEPS = {
    "1 naive": (step1_naive.multiply, range(99)),
    "2 shared memory": (step2_shared_memory.multiply, range(99)),
    "3 registers": (step3_registers.multiply, range(99)),
    "4 tensor cores": (step4_tensor_cores.multiply, range(8, 99)),
    "5 copy engine": (step5_copy_engine.multiply, range(9, 11)),
    "6 warpgroups": (step6_warpgroups.multiply, range(9, 10)),
}


def steps_for(device):
    """Return the functions of the steps that a device can run, by name."""
    return {name: multiply for name, (multiply, majors) in STEPS.items() if device.compute_capability[0] in majors}
