"""Ordinary NumPy programs, with no thought for a GPU, on which `bytewarp.accelerate` is tested and timed."""
