"""What lowering is told besides the MIR."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from bytewarp.errors import CompileError
from bytewarp.tracer.mir.ir import Module
from bytewarp.tracer.options import UFUNC_EXTENSIONS, TraceOptions

UFUNC_EXTENSIONS.append("bytewarp.lowering.intrinsics.memory.ufunc_at")

Pass = Callable[[Module], None]
"""Changes a module in place."""

_LIMITS = {
    "opt": (0, 3),
    "max_threads": (1, 1024),
    "min_blocks": (1, 32),
    "max_registers": (16, 255),
    "max_depth": (1, 1000),
}


class BackendDescription(Protocol):
    """What a back end says of itself. `Backend` adds the method that compiles."""

    name: str
    target: str
    """Where the code runs: "cuda" or "cpu"."""
    dialect: str
    """Which of an intrinsic's lowerings it uses: "nvptx" or "cpu"."""


@dataclass(frozen=True)
class CompileOptions:
    """Everything but `verify` and `observe` changes the code, and belongs in a cache key."""

    trace: TraceOptions = field(default_factory=TraceOptions)
    """The options that the module was traced with, which hold the target and the architecture."""
    backend: str | BackendDescription | None = None
    """None is the target's own: "nvptx" or "cpu"."""
    passes: tuple[Pass, ...] | None = None
    """None is `passes.DEFAULT_PASSES`."""
    transforms: tuple[Pass, ...] = ()
    """These run before `expand`, and so see each intrinsic whole."""
    opt: int = 3
    """The level of LLVM's optimiser."""
    block: tuple[int, int, int] | None = None
    """Every launch has this block shape. The caller enforces that."""
    max_threads: int | None = None
    """No launch has more threads in a block. The caller enforces that."""
    min_blocks: int | None = None
    """Registers are rationed so that this many blocks fit one multiprocessor."""
    max_registers: int | None = None
    cluster: tuple[int, int, int] | None = None
    max_depth: int = 64
    """How deep recursive calls may nest. The GPU sets aside a stack for that depth for every resident thread."""
    lineinfo: bool = False
    """The PTX says which Python line each instruction comes from."""
    safe: bool = False
    """Refuse a kernel that may race, or diverge at a collective."""
    shapes: tuple[tuple[str, str], ...] = ()
    """The names of arguments, and the shapes that they have in every launch. The caller enforces that."""
    axes: tuple[int, int] | None = (3, 3)
    """Beyond this many axes, every launch has one block, and every block one thread. The caller enforces that.
    None stands for as many as the kernel reads."""
    sanitize: bool = False
    """On the CPU, look for races while the kernel runs."""
    verify: bool = False
    """Verify the MIR after every stage, and not only after a user's pass."""
    observe: Callable[[str, str], None] | None = field(default=None, compare=False)
    """Is called with the name of each stage and the text that it gave."""

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            value = getattr(self, name)
            if (value is not None or name in ("opt", "max_depth")) and (
                type(value) is not int or not least <= value <= most
            ):
                raise CompileError(f"{name} must be an int from {least} to {most}, not {value!r}")
        for name, most in (("block", 1024), ("cluster", 16)):
            shape = getattr(self, name)
            if shape is None:
                continue
            if not (isinstance(shape, tuple) and len(shape) == 3 and all(type(n) is int and n > 0 for n in shape)):
                raise CompileError(f"{name} must be three positive ints, not {shape!r}")
            if math.prod(shape) > most:
                raise CompileError(f"{name} {shape} has {math.prod(shape)} members, and the most is {most}")
        for item in (*(self.passes or ()), *self.transforms):
            if not callable(item):
                raise CompileError(f"a pass is a function of a module, not {item!r}")
