"""Launches written-out kernels and the library's algorithms, for the operations that no expression can describe."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bytewarp import runtime
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.fusion import PASSES
from bytewarp.acceleration.operations.registry import do
from bytewarp.core.kernel import Kernel
from bytewarp.kernels.algorithms.lines import BLOCK, Options, Queue
from bytewarp.kernels.arrays import ceil_divide

_WEIGHT = 30
"""The least work that NumPy has with each element of a scan, a sort, a count or a filter."""


def flat(engine: Engine, array: Array, dtype: Any = None) -> Array:
    """Return the elements in C's order, as a vector with no gaps."""
    return do(engine, np.asarray, array, dtype, "C").reshape(-1)  # type: ignore[no-any-return]


def launch(
    engine: Engine, kernel: Kernel, threads: int, inputs: Sequence[Array], outputs: Sequence[Array], *numbers: Any
) -> None:
    """Run `kernel(*inputs, *outputs, *numbers)`. The outputs are new arrays, which no expression reads yet."""
    with _viewed(engine, inputs, outputs) as views:
        engine.report.launch(kernel, (ceil_divide(threads, BLOCK), BLOCK), (*views, *numbers))


def run_algorithm(engine: Engine, work: Callable[..., Any], inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """Call `work(queue, *inputs, *outputs)` on the device's arrays, as `launch` runs a kernel."""
    with _viewed(engine, inputs, outputs) as views:
        engine.report.perform(_on_queue, (work, engine.options, *views))


def queue_for(array: runtime.DeviceArray, options: Options) -> Queue:
    """Return the queue on the stream that a launch with this array would take."""
    return Queue(runtime.Call({"array": array}).stream, (("passes", PASSES), *options))


def _on_queue(work: Callable[..., Any], options: Options, *views: runtime.DeviceArray) -> None:
    work(queue_for(views[0], options), *views)


@contextlib.contextmanager
def _viewed(engine: Engine, inputs: Sequence[Array], outputs: Sequence[Array]) -> Iterator[list[runtime.DeviceArray]]:
    loads = [engine.load(array) for array in (*inputs, *outputs)]
    yield [engine.view(load) for load in loads]
    engine.report.weigh(max(load.size for load in loads), 8, _WEIGHT)
    for load in loads[len(inputs) :]:
        engine.wrote(load)
    engine.report.note(f"{engine.report.place}: a kernel of its own")
