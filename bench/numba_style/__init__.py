"""Kernels written for numba.cuda, which run unchanged on it and on `bytewarp.cuda`."""
