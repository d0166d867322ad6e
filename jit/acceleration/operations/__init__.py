"""NumPy's operations as expressions and kernels. Importing the modules fills the tables in `registry`."""

from bytewarp.acceleration.operations import (  # noqa: F401, I001
    compounds, contractions, counting, creation, elementwise, filters, indexing, interpolation, linear, reductions,
    rolls, scans, searching, segments, shapes, signals, sorting, stacks,
)  # fmt: skip
