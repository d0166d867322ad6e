"""The passes of the kernels that loops become."""

from bytewarp.acceleration.arrays.fusion import PASSES

__all__ = ["PASSES"]
