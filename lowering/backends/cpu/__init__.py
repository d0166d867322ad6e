"""The native CPU back end: the same MIR, with real blocks, warps, shared memory, barriers and atomics."""
