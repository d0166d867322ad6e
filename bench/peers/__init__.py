"""Other compilers' kernels that the benchmarks compare with."""
