"""Checks bytewarp and its peers against a reference, then times them in turn."""

import dataclasses
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bench.harness import machine
from bench.harness.clocks import CLOCKS, Clock, Side, Timed, events, host, own
from bench.harness.rows import Row

OURS = "bytewarp"
CONTROL = "the main peer again"
SAMPLE_SECONDS = 0.002
ROW_SECONDS = 0.2
MOST_CALLS = 200  # More would fill the driver's launch queue, and the host would then wait for the GPU.
MOST_HELD_CALLS = 25  # The GPU is held for as long as the host takes to queue these.
FEWEST_ROUNDS, MOST_ROUNDS = 3, 12
HOST_SIZINGS = 6


class Stopwatch:
    """The timer that pytest-benchmark reads. It advances only by our side's samples, whichever clock took them."""

    seconds = 0.0

    @classmethod
    def read(cls) -> float:
        return cls.seconds


def order(names: Sequence[str], round_number: int) -> list[str]:
    """Return one round: A, B, B, A. Each round starts with another side, so that none always follows the same one."""
    shift = round_number % len(names)
    forward = [*names[shift:], *names[:shift]]
    return forward + forward[::-1]


@dataclasses.dataclass
class Comparison:
    """The `compare` fixture. A benchmark calls it once."""

    benchmark: Any
    record: Callable[[Row], None]
    check_only: bool = False

    def __call__(
        self,
        section: str,
        name: str,
        ours: Side,
        peers: Mapping[str, Side | None],
        *,
        reference: Any = None,
        tolerance: float = 1e-5,
        check: Callable[[Any], None] | None = None,
        outputs: Sequence[Any] = (),
        reset: Callable[[], Any] | None = None,
        target: float | Mapping[str, float] | None = None,
        mean_target: float | None = None,
        flops: float | None = None,
        bytes_moved: float | None = None,
        clock: str = "device",
        on_cpu: bool = False,
        warm: int = 0,
        rounds: int | None = None,
    ) -> Row:
        """Check and time one row of the table.

        `ours` and each peer do the work once and return the result. The first peer is the main one; a peer that is
        None is left out. Each result must lie within `tolerance` of `reference`, or pass `check`, which asserts.
        Before each side is checked, `outputs` are poisoned and `reset` is called.

        `target` is the least ratio of the main peer's time to ours, or one for each peer by name. `mean_target` is
        the least geometric mean over the section's rows that give it. Targets hold on a GPU only, unless the work is
        `on_cpu` on any machine. `clock` is "device", "host" or "own"; see clocks.py. Each side is called `warm` times
        before it is checked.
        """
        if reference is None and check is None:
            raise TypeError("a benchmark must check its result: pass reference= or check=")
        main = next(iter(peers), None)
        sides, errors = {}, {}
        for label, side in {OURS: ours, **peers}.items():
            if side is None:
                continue
            try:
                if warm and not self.check_only:
                    _run_afresh(side, outputs, reset)
                    for _ in range(warm - 1):
                        side()
                result = _run_afresh(side, outputs, reset)
                if check is not None:
                    check(result)
                if reference is not None:
                    errors[label] = machine.relative_error(result, reference)
                    assert errors[label] <= tolerance, f"{label} is off by {errors[label]:.3g}, over {tolerance:g}"
                sides[label] = side
            except Exception as error:
                if label in (OURS, main):
                    raise
                warnings.warn(f"{name}: {label} is left out: {error!r}", stacklevel=2)

        row = Row(section, name, machine.name(with_host=clock != "device"), machine.gpu, {}, errors)
        if machine.gpu or on_cpu:
            targets = target if isinstance(target, Mapping) else {} if target is None else {main: target}
            row.targets = {peer: ratio for peer, ratio in targets.items() if peer in sides}
            row.mean_target = mean_target if main in sides else None
        if flops or bytes_moved:
            row.work, row.unit = (flops, "FLOP") if flops else (bytes_moved, "B")
        if not self.check_only:
            self._time(row, sides, CLOCKS[clock], rounds)
            self.benchmark.extra_info.update(dataclasses.asdict(row))
            self.record(row)
        return row

    def _time(self, row: Row, sides: dict[str, Side], clock: Clock, rounds: int | None) -> None:
        main = next((label for label in sides if label != OURS), None)
        calls, costs = {}, {}
        for label, side in sides.items():
            calls[label], costs[label] = (1, 0.0) if clock is own and rounds else _size_sample(side, clock)
        if main is not None:
            sides[CONTROL], calls[CONTROL], costs[CONTROL] = sides[main], calls[main], costs[main]
        if rounds is None:
            rounds = min(max(round(ROW_SECONDS / (2 * sum(costs.values()))), FEWEST_ROUNDS), MOST_ROUNDS)
        samples: dict[str, list[float]] = {label: [] for label in sides}

        def one_round() -> None:
            for label in order(list(sides), len(samples[OURS]) // 2):
                samples[label].append(clock(sides[label], calls[label]))
            Stopwatch.seconds += statistics.mean(samples[OURS][-2:])

        self.benchmark.pedantic(one_round, rounds=rounds)
        row.seconds = {label: statistics.median(taken) for label, taken in samples.items()}
        if main is not None:
            row.control = row.seconds[main] / row.seconds.pop(CONTROL)


def _size_sample(side: Side, clock: Clock) -> tuple[int, float]:
    """Return how many calls make a sample, and about how many seconds it takes to get one."""
    if clock is not own:
        side()  # The second call of a kernel or a library still sets things up.
    calls = 1
    # A lone call on the host is cold, and a sample sized by it would be too short to show the steady cost.
    for _ in range(HOST_SIZINGS if clock is host else 1):
        start = time.perf_counter()
        once = max(clock(side, calls), 1e-9)
        cost = (time.perf_counter() - start) / calls
        calls = min(max(round(SAMPLE_SECONDS / once), 1), MOST_HELD_CALLS if clock is events else MOST_CALLS)
        if once > 10 * SAMPLE_SECONDS:
            break
    return calls, calls * cost


def _run_afresh(side: Side, outputs: Sequence[Any], reset: Callable[[], Any] | None) -> Any:
    for output in outputs:
        machine.poison(output)
    if reset is not None:
        reset()
    machine.synchronize()
    result = side()
    machine.synchronize()
    return result.result if isinstance(result, Timed) else result
