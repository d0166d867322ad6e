"""Fourier transforms, built up from one thread's butterflies, through a block's transform, to whole arrays."""
