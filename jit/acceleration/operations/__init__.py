"""NumPy's operations as expressions and kernels. Importing the modules fills the tables in `registry`."""

from bytewarp.acceleration.operations import (
    compounds,
    contractions,
    counting,
    creation,
    elementwise,
    indexing,
    linear,
    missing,
    reductions,
    scans,
    searching,
    shapes,
    sorting,
    spellings,
)

__all__ = [
    "compounds",
    "contractions",
    "counting",
    "creation",
    "elementwise",
    "indexing",
    "linear",
    "missing",
    "reductions",
    "scans",
    "searching",
    "shapes",
    "sorting",
    "spellings",
]
