"""Writes the reference page from the declarations: `python -m bytewarp.lowering.intrinsics.reference`."""

from __future__ import annotations

import importlib
import inspect
import itertools
import pkgutil
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from bytewarp.lowering import intrinsics
from bytewarp.lowering.intrinsic import Effect, Intrinsic, Needs
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir.ir import Opcode

_HEADING = """# Intrinsics reference

`python -m bytewarp.lowering.intrinsics.reference > docs/intrinsics-reference.md` writes this page from the
declarations. [Intrinsics](intrinsics.md) is the guide. Every name is an attribute of `bytewarp`, and works only in
kernels unless it says otherwise."""

CONSTRUCTORS = ("of",)
"""Members that build an instance, and so are called on the class."""

_OPERATIONS = """## Operations

These are the hardware operations beneath the names above, as the MIR calls them. Threads execute a convergent one
together.

| operation | needs | effects | convergent | on the CPU |
|---|---|---|---|---|"""


def declarations() -> list[Intrinsic]:
    """Return every operation that this package declares for the GPU, by name."""
    for module in pkgutil.walk_packages(intrinsics.__path__, f"{intrinsics.__name__}."):
        importlib.import_module(module.name)
    return [
        opcode
        for _, opcode in sorted(Opcode.registry.items())
        if isinstance(opcode, Intrinsic)
        and opcode.rule.__module__.startswith(intrinsics.__name__)
        and "nvptx" in opcode.lowerings
    ]


def default_text(value: Any) -> str:
    if value is ...:
        return "..."
    if callable(value):
        return f"{value.__module__.lstrip('_').replace('numpy', 'np')}.{value.__name__}"
    return f"0x{value:X}" if isinstance(value, int) and value > 0xFFFF else repr(value).replace("'", '"')


def _signature(function: Any, is_method: bool) -> str:
    texts, starred = [], False
    for parameter in list(inspect.signature(function).parameters.values())[is_method:]:
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            texts.append("*")
        starred |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        stars = "*" * (parameter.kind is parameter.VAR_POSITIONAL) + "**" * (parameter.kind is parameter.VAR_KEYWORD)
        default = "" if parameter.default is parameter.empty else f"={default_text(parameter.default)}"
        texts.append(stars + parameter.name + default)
    return f"({', '.join(texts)})"


def entries(name: str, value: Any, is_method: bool = False) -> Iterator[str]:
    """Yield the paragraphs for a public name, and for its members."""
    doc = inspect.cleandoc(value.__doc__ or "")
    if isinstance(value, ModuleType):
        yield f"### `{name}`\n\n{doc}"
        for member in value.__all__:
            yield from entries(f"{name}.{member}", getattr(value, member))
        return
    can_call = "__init__" in vars(value) if isinstance(value, type) else callable(value)
    call = f"`{name}{_signature(value, is_method) if can_call else ''}`"
    yield f"{'####' if '.' in name else '###'} {call}\n\n{doc}"
    bases = [base for base in getattr(value, "__mro__", ())[::-1] if base.__module__.startswith("bytewarp")]
    for member, item in {member: item for base in bases for member, item in vars(base).items()}.items():
        if not member.startswith("_") and isinstance(item, FunctionType | Primitive | property) and item.__doc__:
            yield from entries(f"{name}.{member}", item, is_method=member not in CONSTRUCTORS)


def _row(declared: Intrinsic) -> str:
    needs = declared._declared.get("needs", Needs())
    effects = ", ".join(str(effect.name).lower() for effect in Effect if effect in declared.effects)
    cells = (
        f"`{declared.name}`",
        "depends on its arguments" if callable(needs) else str(needs),
        effects or "none",
        "yes" if declared.convergent else "no",
        "yes" if "cpu" in declared.lowerings else "no",
    )
    return f"| {' | '.join(cells)} |"


def page() -> str:
    parts = [_HEADING]
    for group, homes in itertools.groupby(intrinsics.EXPORTS, lambda home: home.partition(".")[0]):
        summary = inspect.getdoc(importlib.import_module(f"{intrinsics.__name__}.{group}"))
        parts.append(f"## {group.capitalize()}\n\n{summary}")
        for home in homes:
            names = intrinsics.EXPORTS[home].split()
            module = __import__(f"{intrinsics.__name__}.{home}", fromlist=names)
            parts += [entry for name in names for entry in entries(name, getattr(module, name))]
    parts.append("\n".join((_OPERATIONS, *map(_row, declarations()))))
    return "\n\n".join(part.strip() for part in parts) + "\n"


if __name__ == "__main__":
    sys.stdout.buffer.write(page().encode())
