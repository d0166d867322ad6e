"""Devices, streams and device arrays, under the names that Numba gives their modules."""
