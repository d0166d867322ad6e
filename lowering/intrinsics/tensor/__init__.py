"""Tensor cores and the asynchronous copies that feed them."""
