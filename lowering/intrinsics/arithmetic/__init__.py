"""Arithmetic that Python has no spelling for."""

from bytewarp.lowering.intrinsics.arithmetic import bits, fast, packed
from bytewarp.lowering.intrinsics.arithmetic.philox import Philox

__all__ = ["fast", "packed", "bits", "Philox"]
