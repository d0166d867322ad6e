"""NumPy's operations as expressions and kernels. Importing the modules fills the tables in `registry`."""

from bytewarp.acceleration.operations import creation, elementwise, indexing, linear, reductions, shapes

__all__ = ["creation", "elementwise", "indexing", "linear", "reductions", "shapes"]
