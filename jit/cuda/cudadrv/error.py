"""Numba's names for the errors of the driver, each of which is a `LaunchError` here."""

from bytewarp.errors import LaunchError

CudaDriverError = CudaRuntimeError = CudaSupportError = LaunchError
