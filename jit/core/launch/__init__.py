"""Kernels: their options, their compiled variants and the way from a call to a launch."""
