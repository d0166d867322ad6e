"""Says why a kernel had to be compiled, for the log."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from types import CellType

from bytewarp.core.arguments.parameters import Parameters
from bytewarp.core.variants.request import Request
from bytewarp.core.variants.variant import Variant
from bytewarp.tracer.reads import Guard
from bytewarp.tracer.signature import ArgumentType, ArrayType, ClosureType, ConstantType, ListType, ScalarType


def explain(request: Request, siblings: Sequence[Variant], latest: Variant | None) -> str:
    """Compare a request with the variants of the same signature, or else with the kernel's latest."""
    if siblings:
        broken = [guard for guard in siblings[0].guards if not guard.holds()]
        if broken:
            cells = dict(
                zip(map(id, request.function.__closure__ or ()), request.function.__code__.co_freevars, strict=True)
            )
            return f"{', '.join(dict.fromkeys(_name(guard, cells) for guard in broken))} changed"
        compiled = siblings[0].compiled
        if failed := [compiled.slots[fact.position].name for fact in compiled.facts if not fact.holds(request.values)]:
            return f"{', '.join(dict.fromkeys(failed))} changed, and the compiler had requested it"
        return "no written array overlaps another" if request.exclusive else "a written array overlaps another"
    if latest is None:
        return "it is new to this process, and the disk cache holds no match for its code, arguments and options"
    names = Parameters(request.function).names
    reasons = [
        reason
        for triple in zip(names, latest.request.types, request.types, strict=False)
        for reason in _changes(*triple)
    ]
    before, now = latest.request.options.trace, request.options.trace
    if before.small_grid != now.small_grid:
        reasons.append(f"the launch has {'under' if now.small_grid else 'at least'} 2^31 threads on an axis")
    return "; ".join(reasons) or "the target differs"


def _name(guard: Guard, cells: dict[int, str]) -> str:
    if isinstance(guard.holder, CellType):
        return repr(cells[id(guard.holder)]) if id(guard.holder) in cells else "a variable that a helper captures"
    if guard.kind == "subclass":
        return f"whether {guard.holder.__name__} is a {guard.key.__name__}"
    return repr(guard.key) if guard.key else f"a captured {type(guard.holder).__name__}"


def _changes(name: str, before: ArgumentType, now: ArgumentType) -> Iterator[str]:
    if before == now:
        return
    old, new = dict(before.children()), dict(now.children())
    inner = (
        [] if old.keys() != new.keys() else [text for key in new for text in _changes(name + key, old[key], new[key])]
    )
    yield from inner or [f"argument {name!r} is {_show(now)}, and was {_show(before)}"]


def _show(kind: ArgumentType) -> str:
    if isinstance(kind, ArrayType):
        axes = ", ".join("::1" if axis == kind.unit_axis else ":" for axis in range(kind.ndim))
        return f"{'' if kind.aligned else 'unaligned '}{'' if kind.small else 'large '}{kind.dtype}[{axes}]"
    if isinstance(kind, ScalarType):
        return "an int from 0 to 2^31 - 1" if kind.small else str(kind.number)
    if isinstance(kind, ConstantType):
        return f"the constant {reprlib.repr(kind.value)}"
    if isinstance(kind, ListType):
        return f"a list of {_show(kind.item)}"
    if isinstance(kind, ClosureType):
        return f"{kind.body.code.co_name} of line {kind.body.code.co_firstlineno}"
    return f"a {(getattr(kind, 'cls', None) or tuple).__name__} of {len(kind.children())}"
