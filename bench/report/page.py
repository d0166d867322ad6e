"""Refreshes the tables and charts in docs/performance.md.

The page marks where a section goes with `<!-- figures: TITLE -->` and `<!-- end -->`. The title `*` takes every
section that has no place of its own. A place keeps its text until there are rows for it.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from bench.harness import rows
from bench.report import charts, table

_PLACE = re.compile(r"<!-- figures: (.+?) -->\n(.*?)<!-- end -->", re.DOTALL)
FEWEST_BARS = 3
UNPUBLISHED = "No figures are published. `python -m bench --publish` on a GPU adds them."


def publish(measured: Sequence[rows.Row], page: Path) -> None:
    """Merge new rows into the figures kept beside the page, then rewrite the page from those."""
    folder = page.with_suffix("")
    store = folder / "figures.json"
    kept = rows.merge([*(rows.load(store) if store.exists() else ()), *measured])
    # A run without a GPU must not displace, or mix with, a GPU's figures.
    on_gpu = {row.section for row in kept if row.gpu}
    kept = [row for row in kept if row.gpu or row.section not in on_gpu]
    rows.save(kept, store)
    sections = rows.by_section(kept)
    text = page.read_text(encoding="utf-8")
    placed = {place[1] for place in _PLACE.finditer(text)}

    def fill(place: re.Match[str]) -> str:
        if place[1] == "*":
            parts = [f"## {title}\n\n{_figures(sections[title], folder)}" for title in sections if title not in placed]
        elif place[1] in sections:
            parts = [_figures(sections[place[1]], folder)]
        else:
            parts = [place[2].strip() or UNPUBLISHED]
        return "\n\n".join((f"<!-- figures: {place[1]} -->", *parts, "<!-- end -->"))

    page.write_text(_PLACE.sub(fill, text), encoding="utf-8")


def _figures(members: Sequence[rows.Row], folder: Path) -> str:
    title = members[0].section
    parts = [table.section(members), f"Measured on {table.machines(members)} by `{_command(members)}`."]
    compared = [row for row in members if row.ratios]
    if sum(len(row.ratios) for row in compared) >= FEWEST_BARS:
        name = re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-") + ".svg"
        charts.draw(title, compared, folder / name)
        parts.insert(0, f"![{title}: the table's ratios as bars]({folder.name}/{name})")
    return "\n\n".join(parts)


def _command(members: Sequence[rows.Row]) -> str:
    return " ".join(("python -m bench", *dict.fromkeys(row.suite for row in members if row.suite)))
