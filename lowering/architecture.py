"""GPU architectures, and what an operation needs of one."""

from __future__ import annotations

import re
from dataclasses import dataclass

from bytewarp.errors import CompileError

_FIRST_PTX = {75: 63, 80: 70, 86: 71, 87: 74, 88: 90, 89: 78, 90: 78, 100: 86, 103: 88, 110: 90, 120: 87, 121: 88}
"""The PTX version that introduced each architecture."""
_INTEGRATED = 121
"""It has the instructions of sm_120, and only needs a newer driver."""


@dataclass(frozen=True)
class Needs:
    """The least architecture and PTX version that have an instruction: `Needs(sm=90, ptx=80)` is sm_90 and PTX 8.0."""

    sm: int = 0
    ptx: int = 0
    only: tuple[int, ...] = ()
    """If not empty, just these architectures have it, in their specific ("a") form: `(90,)` for wgmma."""

    def met_by(self, sm: int) -> bool:
        return sm in self.only if self.only else sm >= self.sm

    def __str__(self) -> str:
        return " or ".join(f"sm_{sm}a" for sm in self.only) or f"sm_{self.sm or min(_FIRST_PTX)}"


@dataclass(frozen=True)
class Architecture:
    """What the code is generated for."""

    sm: int
    specific: bool = False
    """The code runs on this architecture alone."""
    ptx: int = 0
    stands_for: int = 0
    """If not 0, the unknown architecture on which the code will run."""

    @classmethod
    def parse(cls, name: str) -> Architecture:
        """Read a name such as "sm_90a". An unknown architecture runs the PTX of the nearest known one below it."""
        match = re.fullmatch(r"sm_([0-9]{2,3})(a?)", name) if isinstance(name, str) else None
        sm = int(match[1]) if match else 0
        if match is None or sm < min(_FIRST_PTX) or (match[2] and sm < 90):
            known = ", ".join(f"sm_{sm}" for sm in _FIRST_PTX)
            raise CompileError(f"{name!r} is not a supported architecture", f"choose one of {known}")
        if sm not in _FIRST_PTX:
            nearest = max(known for known in _FIRST_PTX if known < sm and known != _INTEGRATED)
            return cls(nearest, False, _FIRST_PTX[nearest], stands_for=sm)
        return cls(sm, bool(match[2]), max(_FIRST_PTX[sm], 80 if match[2] else 0))

    def granting(self, needs: Needs) -> Architecture:
        """Return this architecture with the PTX version and the specific form that `needs` asks for."""
        if needs.only and self.stands_for:
            cause = f"the kernel needs {needs}, compiling for sm_{self.stands_for}"
            raise CompileError(cause, "compile for an architecture that has it")
        specific = self.specific or bool(needs.only)
        return Architecture(self.sm, specific, max(self.ptx, needs.ptx, 80 if specific else 0), self.stands_for)

    @property
    def shared_limit(self) -> int:
        """The most bytes of shared memory that one block can have."""
        return 1024 * {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}.get(self.sm, 99)

    def __str__(self) -> str:
        return f"sm_{self.sm}{'a' * self.specific}"
