"""The result of one comparison, and its JSON form."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path


@dataclasses.dataclass
class Row:
    """The median seconds and the error of each side. Ours comes first, and the main peer second."""

    section: str
    name: str
    machine: str
    gpu: bool
    seconds: dict[str, float]
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    targets: dict[str, float] = dataclasses.field(default_factory=dict)
    """The least ratio wanted against a peer."""
    mean_target: float | None = None
    """The least geometric mean wanted, against the main peer, over the section's rows that give this figure."""
    control: float | None = None
    """The main peer's ratio to itself. Its distance from 1 is the noise."""
    work: float | None = None
    unit: str = ""
    suite: str = ""

    @property
    def ours(self) -> float:
        return next(iter(self.seconds.values()))

    @property
    def ratios(self) -> dict[str, float]:
        """Each peer's time over ours: above 1, bytewarp is faster."""
        return {peer: seconds / self.ours for peer, seconds in list(self.seconds.items())[1:]}


def save(rows: Iterable[Row], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(json.dumps(dataclasses.asdict(row), ensure_ascii=False) for row in rows)
    path.write_text(f"[\n{lines}\n]\n", encoding="utf-8")


def load(path: Path) -> list[Row]:
    return [Row(**fields) for fields in json.loads(path.read_text(encoding="utf-8"))]


def merge(rows: Iterable[Row]) -> list[Row]:
    """Keep the last row of each name, in the place of the first."""
    return list({(row.section, row.name, row.gpu): row for row in rows}.values())


def by_section(rows: Iterable[Row]) -> dict[str, list[Row]]:
    sections: dict[str, list[Row]] = {}
    for row in rows:
        sections.setdefault(row.section, []).append(row)
    return sections
