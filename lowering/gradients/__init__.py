"""Reverse-mode differentiation of kernels, as a transform on the MIR. Start reading at `transform`."""
