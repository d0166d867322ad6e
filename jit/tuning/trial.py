"""Times one configuration of a kernel on the caller's own arguments, and leaves them as they were."""

from __future__ import annotations

import statistics

from bytewarp.core import reports
from bytewarp.core.configuration import Configuration
from bytewarp.core.launch.prepared import Prepared
from bytewarp.runtime import Event
from bytewarp.runtime.memory.copies import hand_back

_SECONDS = 0.01
_MIN_RUNS, _MAX_RUNS = 2, 25
_PRUNING_RATIO = 3.0
"""The ratio to the best time so far beyond which a configuration is not run again."""


def measure(ready: Prepared, configuration: Configuration, best: float) -> float:
    """Return the median seconds of a launch. Every run starts from the original arguments, and prints nothing."""
    call, loaded, stream = ready.call, ready.loaded, ready.call.stream
    stream.refuse_recording("autotuning")
    stream.synchronize()
    with reports.borrowed_block(stream) as block:
        launch = loaded.bind(configuration, stream, block)
        parameters = ready.parameters + loaded.status_parameters(block)
        call.begin(ready.written, restores=True)
        originals = [(call.arrays[name], call.arrays[name].copy(stream=stream)) for name in ready.written]

        def restore() -> None:
            for array, original in originals:
                array.copy_from(original, stream=stream)

        def run(count: int) -> list[float]:
            events = [(Event(), Event()) for _ in range(count)]
            for start, end in events:
                restore()
                start.record(stream)
                launch(parameters)
                end.record(stream)
            seconds = [start.elapsed_time(end) / 1e3 for start, end in events]
            reports.deliver(block, quiet=True)
            return seconds

        try:
            run(1)
            (first,) = run(1)
            if first > _PRUNING_RATIO * best:
                return first
            return statistics.median([first, *run(min(max(int(_SECONDS / max(first, 1e-9)), _MIN_RUNS), _MAX_RUNS))])
        finally:
            restore()
            hand_back(call.arrays.values(), stream, call.named)
