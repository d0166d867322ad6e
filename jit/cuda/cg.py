"""Cooperative groups."""

from __future__ import annotations

from bytewarp.lowering.intrinsics.collectives import grid


class GridGroup:
    """All the threads of a launch."""

    def sync(self) -> None:
        """Wait for every thread of the launch, whose blocks must all fit the device at once."""
        grid.sync()


def this_grid() -> GridGroup:
    return GridGroup()
