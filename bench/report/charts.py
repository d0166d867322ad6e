"""Draws a section's ratios as a bar chart."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.harness.rows import Row
from bench.report import table

COLOURS = ("#3d7dca", "#e8923a", "#58a55c", "#a073c4", "#8c8c8c")
LINEAR_LIMIT = 6
# A fixed salt and no date, so that the same figures give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "bytewarp", "font.size": 9, "font.family": "sans-serif"}


@matplotlib.rc_context(STYLE)
def draw(title: str, rows: Sequence[Row], path: Path) -> None:
    """Write one bar for each row and peer, a line where the two are level, and a tick at each target."""
    peers = list(dict.fromkeys(peer for row in rows for peer in row.ratios))
    bars, labels, height = {peer: [] for peer in peers}, [], 0.0
    for row in rows:
        labels.append(height + (len(row.ratios) - 1) / 2)
        for peer, ratio in row.ratios.items():
            bars[peer].append((height, ratio, row.targets.get(peer)))
            height += 1
        height += 0.4

    figure = Figure(figsize=(7.5, 1.3 + 0.19 * height), layout="constrained")
    axes = figure.subplots()
    if max(ratio for row in rows for ratio in row.ratios.values()) > LINEAR_LIMIT:
        axes.set_xscale("log")
    for index, peer in enumerate(peers):
        heights, ratios, _ = zip(*bars[peer], strict=True)
        drawn = axes.barh(heights, ratios, 0.9, color=COLOURS[index % len(COLOURS)], label=f"against {peer}")
        axes.bar_label(drawn, [table.figure(ratio) for ratio in ratios], padding=8)
    if ticks := [(target, height) for peer in peers for height, _, target in bars[peer] if target]:
        axes.plot(*zip(*ticks, strict=True), "k|", markersize=11, markeredgewidth=2, label="target")
    axes.axvline(1, color="#555555", linewidth=0.8, linestyle=":")
    axes.set_yticks(labels, [row.name for row in rows])
    axes.set_ylim(height - 0.6, -0.8)
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("the peer's time over bytewarp's (longer is faster)")
    axes.set_title(f"{title} on {table.machines(rows[:1])}", loc="left", fontsize=10)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})
