"""Formats rows as tables of ratios, in Markdown that also reads well in a terminal."""

import statistics
from collections.abc import Sequence

from bench.harness.rows import Row, by_section

_TIME_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))


def duration(seconds: float) -> str:
    scale, unit = next((pair for pair in _TIME_UNITS if seconds >= pair[0]), _TIME_UNITS[-1])
    return f"{figure(seconds / scale)} {unit}"


def rate(row: Row) -> str:
    if not row.work:
        return ""
    scale, prefix = (1e12, "T") if row.gpu and row.unit == "FLOP" else (1e9, "G")
    return f"{figure(row.work / row.ours / scale)} {prefix}{row.unit}/s"


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _verdict(ratio: float, target: float) -> str:
    return f"{target:.2f} {'met' if ratio >= target else 'MISSED'}"


def _cells(row: Row, first_peer: str | None) -> dict[str, str]:
    ratios = row.ratios
    verdicts = [
        _verdict(ratios[peer], target) + ("" if peer == first_peer else f" ({peer})")
        for peer, target in row.targets.items()
    ]
    return {
        "work": row.name,
        "time": duration(row.ours),
        "rate": rate(row),
        **{f"× {peer}": figure(ratio) for peer, ratio in ratios.items()},
        "target": ", ".join(verdicts),
        "control": f"{row.control:.3f}" if row.control else "",
    }


def _means(rows: Sequence[Row]) -> list[dict[str, str]]:
    lines = []
    for target in dict.fromkeys(row.mean_target for row in rows if row.mean_target):
        group = [row for row in rows if row.mean_target == target]
        peers = [peer for peer in group[0].ratios if all(peer in row.ratios for row in group)]
        means = {peer: statistics.geometric_mean(row.ratios[peer] for row in group) for peer in peers}
        cells = {f"× {peer}": figure(mean) for peer, mean in means.items()}
        lines.append({"work": f"geometric mean of {len(group)}", **cells, "target": _verdict(means[peers[0]], target)})
    return lines


def section(rows: Sequence[Row]) -> str:
    """Return the table of one section, without the columns that would be empty."""
    peers = dict.fromkeys(peer for row in rows for peer in row.ratios)
    lines = [_cells(row, next(iter(peers), None)) for row in rows] + _means(rows)
    columns = ("work", "time", "rate", *(f"× {peer}" for peer in peers), "target", "control")
    columns = [column for column in columns if any(line.get(column) for line in lines)]
    grid = [columns, *([line.get(column, "") for column in columns] for line in lines)]
    widths = [max(map(len, cells)) for cells in zip(*grid, strict=True)]
    grid.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in grid)


def machines(rows: Sequence[Row]) -> str:
    """Say where the rows were measured. A card that is named with its host is not also named alone."""
    names = dict.fromkeys(row.machine if row.gpu else f"the CPU back end ({row.machine})" for row in rows)
    return " and ".join(name for name in names if not any(other.startswith(f"{name} (") for other in names))


def report(rows: Sequence[Row]) -> str:
    """Return every section's table, under a line that names the machine."""
    heading = f"Measured on {machines(rows)}."
    if not any(row.gpu or row.targets or row.mean_target for row in rows):
        heading += " No GPU was used, so no target applies."
    legend = "× is the peer's time over bytewarp's: above 1, bytewarp is faster. control is the peer against itself."
    tables = (f"{title}\n{section(members)}" for title, members in by_section(rows).items())
    return "\n\n".join((f"{heading}\n{legend}", *tables))
