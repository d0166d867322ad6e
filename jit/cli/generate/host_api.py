"""Writes the reference page of the host API from its docstrings."""

from __future__ import annotations

import re
import sys

import bytewarp
from bytewarp.lowering.intrinsics.reference import entries

_HEADING = """# Host API reference

`make generate` writes this page from the docstrings. Every name is an attribute of `bytewarp`. The
[intrinsics](intrinsics-reference.md) have a page of their own."""

_SECTIONS = {
    ("core", "tuning"): "## Kernels\n\n[Launching](launching.md) is the guide, and lists the options.",
    ("runtime",): "## Arrays, streams and devices\n\n[Runtime](runtime.md) is the guide.",
    ("acceleration",): "## NumPy programs\n\n[accelerate](accelerate.md) is the guide.",
    ("errors",): "## Errors and warnings",
}
"""Each section's heading, by the packages whose exports it holds."""
_INTERNAL = re.compile(r"#### `\w+\.(status_blocks|retire_status_block|report|grant_peer_access|is_live)\b")
"""Methods that only the other layers call."""


def page() -> str:
    parts, homes = [_HEADING], vars(bytewarp)["_HOMES"]
    for packages, heading in _SECTIONS.items():
        parts.append(heading)
        for name in (name for name, home in homes.items() if home.split(".")[1] in packages):
            parts += [entry for entry in entries(name, getattr(bytewarp, name)) if not _INTERNAL.match(entry)]
    parts.append("## The kernel library")
    parts += entries("kernels", bytewarp.kernels)
    return "\n\n".join(part.strip() for part in parts) + "\n"


if __name__ == "__main__":
    sys.stdout.buffer.write(page().encode())
