"""What differentiation is told about a launch: its shape, and which gradients are given and wanted."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class ArrayRole(NamedTuple):
    """What is known of one array argument. One of floats is C-contiguous."""

    element: str | None
    """The name of the float type of its elements, or of their parts."""
    parts: int
    wanted: bool
    """The caller wants the gradient of its contents before the launch."""
    seeded: bool
    """The caller gives the gradient of its contents after the launch."""
    narrow: bool
    """Its gradient may have its own 16-bit type, if nothing is summed there."""
    same_as: int
    """The first of the array arguments that is this very array."""


@dataclass(frozen=True)
class LaunchKind:
    """The launches that share one backward kernel."""

    arrays: tuple[ArrayRole, ...]
    """One for each array among the arguments, in the order of the ABI."""
    scalars: tuple[bool, ...]
    """Whether the gradient of each float parameter is wanted."""
    block: tuple[int, int, int]
    axes: tuple[int, ...]
    """Those along which there may be more than one thread."""
    shared_bytes: int
    has_warps: bool
    """It runs on a GPU, where summing over a warp is faster than an atomic add in each lane."""
    tape_slots: int
    may_gather: bool
    """False once a launch has had too few threads for a kernel that gathers."""
