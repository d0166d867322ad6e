"""What a Numba kernel asks of the hardware, in terms of bytewarp's intrinsics."""
