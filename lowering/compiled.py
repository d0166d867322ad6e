"""A compiled kernel, as plain data that can be stored and loaded without the compiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bytewarp.lowering.overwrites import Overwrite
from bytewarp.lowering.status import Site
from bytewarp.tracer.mir.ir import Parameter
from bytewarp.tracer.requests import Extra, Fact, extra_from_json, extra_to_json


class Slot(NamedTuple):
    """Where one parameter lies in the packed buffer of a launch."""

    name: str
    type: str
    """The name of a MIR type, or "blob"."""
    offset: int
    size: int


def lay_out(parameters: Iterable[Parameter]) -> tuple[Slot, ...]:
    """Place parameters as a C struct would."""
    slots, end = [], 0
    for parameter in parameters:
        size = parameter.blob_size or parameter.type.size
        offset = end + -end % (parameter.alignment if parameter.blob_size else size)
        slots.append(Slot(parameter.name, "blob" if parameter.blob_size else parameter.type.name, offset, size))
        end = offset + size
    return tuple(slots)


@dataclass(frozen=True)
class Compiled:
    """Code, and what a launch must know about it."""

    target: str
    arch: str
    """What the code was generated for. It gains an "a" when the kernel uses an instruction that needs one."""
    format: str
    """What `code` is: "ptx" (with no trailing NUL), "cubin" or "object"."""
    code: bytes = field(repr=False)
    entry: str
    slots: tuple[Slot, ...]
    """The arguments' parameters, then one for each of `extras`, then perhaps the status block's address and token."""
    written: tuple[int, ...]
    """The positions of the pointer and blob parameters through which the kernel may write."""
    unread: tuple[int, ...] = ()
    """Those of them that it never reads through, so that its backward kernel does not need their contents."""
    overwrites: tuple[Overwrite, ...] = ()
    """The pointer parameters whose arrays a launch may turn out to overwrite whole."""
    facts: tuple[Fact, ...] = ()
    """The code is right only for launches in which all of these hold."""
    extras: tuple[Extra, ...] = ()
    """The parameters that each launch supplies besides its arguments."""
    sites: tuple[Site, ...] = ()
    traits: tuple[str, ...] = ()
    """The traits of its intrinsics, such as "cooperative"."""
    block: tuple[int, int, int] | None = None
    max_threads: int | None = None
    cluster: tuple[int, int, int] | None = None
    static_shared_bytes: int = 0
    extra_shared_bytes: int = 0
    """A launch adds this to the dynamic shared memory that it asks for: static arrays above 48 KB live there."""
    stack_bytes: int = 0
    """If not 0, the kernel is recursive and each thread needs a stack of this size."""
    details: dict[str, Any] = field(default_factory=dict)
    """The back end's own facts, as JSON."""
    timings: dict[str, float] = field(default_factory=dict, compare=False, repr=False)
    """The seconds that each stage took. It is not stored."""

    @property
    def has_status(self) -> bool:
        """The last two slots are the status block's address and the token."""
        return len(self.slots) >= 2 and self.slots[-1].name == "<token>"

    @property
    def parameter_bytes(self) -> int:
        return self.slots[-1].offset + self.slots[-1].size if self.slots else 0

    def to_json(self) -> dict[str, Any]:
        """Return everything but the code and the timings."""
        data = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        del data["code"], data["timings"]
        data["sites"] = [site.to_json() for site in self.sites]
        data["extras"] = [extra_to_json(extra) for extra in self.extras]
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any], code: bytes) -> Compiled:
        fields: dict[str, Any] = {name: tuple(item) if isinstance(item, list) else item for name, item in data.items()}
        fields["slots"] = tuple(Slot(*slot) for slot in data["slots"])
        fields["sites"] = tuple(map(Site.from_json, data["sites"]))
        fields["overwrites"] = tuple(map(Overwrite.from_json, data["overwrites"]))
        fields["facts"] = tuple(Fact(*fact) for fact in data["facts"])
        fields["extras"] = tuple(map(extra_from_json, data["extras"]))
        return cls(code=code, **fields)
