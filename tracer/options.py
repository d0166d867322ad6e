"""What the tracer is told besides the function and its argument types."""

from __future__ import annotations

from dataclasses import dataclass

from bytewarp.tracer.semantics.rules import PYTHON, Rules

UFUNC_EXTENSIONS: list[str] = []
"""The modules of higher layers that give ufuncs further methods. They are imported when a kernel asks for one."""


@dataclass(frozen=True)
class TraceOptions:
    target: str = "cuda"
    """Either "cuda" or "cpu"."""
    arch: str = "sm_90"
    """The GPU architecture, or the one that the CPU stands in for."""
    boundscheck: bool = True
    small_grid: bool = True
    """Each axis of the launch has at most 2^31 - 1 threads."""
    rules: Rules = PYTHON
    fastmath: bool = False
    """Float products may be fused with sums, and math functions may be approximate."""
    threads: int | None = None
    """The number of threads in every block, if the kernel states its block."""
    tile_threads: int | None = None
    """The number of threads that share each tile, if that is not the whole block."""
