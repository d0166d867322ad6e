"""Kernels as pure functions of JAX's arrays, for `jax.jit` and `jax.grad`."""

from bytewarp.jax.calls import call

__all__ = ["call"]
