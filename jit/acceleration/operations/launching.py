"""Launches the kernels that are written out, for the operations that no expression can describe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.source import BLOCK
from bytewarp.acceleration.operations.registry import do
from bytewarp.core.kernel import Kernel
from bytewarp.kernels.arrays import ceil_divide


def flat(engine: Engine, array: Array, dtype: Any = None) -> Array:
    """Return the elements in C's order, as a vector with no gaps."""
    return do(engine, np.asarray, array, dtype, "C").reshape(-1)  # type: ignore[no-any-return]


def launch(
    engine: Engine, kernel: Kernel, threads: int, inputs: Sequence[Array], outputs: Sequence[Array], *numbers: Any,
    block: int = BLOCK,
) -> None:  # fmt: skip
    """Run `kernel(*inputs, *outputs, *numbers)`. The outputs are new arrays, which no expression reads yet."""
    loads = [engine.load(array) for array in (*inputs, *outputs)]
    engine.report.launch(kernel, (ceil_divide(threads, block), block), (*map(engine.view, loads), *numbers))
    for load in loads[len(inputs) :]:
        engine.wrote(load)
    engine.report.note(f"{engine.report.place}: a kernel of its own")
