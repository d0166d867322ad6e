"""The `message` of a check or a print: a `str.format` template whose fields take the operands in order.

A plain `{}` shows one operand. A field whose spec starts with `@` shows a richer value, and the rest of the spec is a
hex-encoded JSON list: its kind, then that kind's details.
"""

from __future__ import annotations

import json
import string
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np


def escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _field(*details: Any) -> str:
    return f"{{:@{json.dumps(details).encode().hex()}}}"


def number(dtype: str, parts: int, conversion: str, spec: str) -> str:
    """Return the field for a real or complex number: Python's own, or with `dtype` NumPy's."""
    if parts == 2 or (dtype and conversion in ("r", "a")) or "{" in spec or "}" in spec or spec.startswith("@"):
        return _field("number", dtype, parts, conversion, spec)
    return "{" + f"!{conversion}" * bool(conversion) + f":{spec}" * bool(spec) + "}"


def array(dtype: str, shape: Sequence[int], conversion: str) -> str:
    """Return the field that shows its operands as NumPy shows an array. A complex element takes two."""
    return _field("array", dtype, list(shape), conversion)


def choice(options: Sequence[tuple[str, int]]) -> str:
    """Return the field that shows the template at its first operand's index. Each has this many further operands."""
    return _field("choice", list(options))


def render(template: str, operands: Iterable[Any]) -> str:
    values, formatter = iter(operands), string.Formatter()
    pieces = []
    for literal, name, spec, conversion in formatter.parse(template):
        pieces.append(literal)
        if name is not None and spec and spec.startswith("@"):
            pieces.append(_rich(values, *json.loads(bytes.fromhex(spec[1:]))))
        elif name is not None:
            pieces.append(format(formatter.convert_field(next(values), conversion), spec or ""))
    return "".join(pieces)


def _rich(values: Iterator[Any], kind: str, *details: Any) -> str:
    if kind == "choice":
        chosen = int(next(values))
        options = [(template, [next(values) for _ in range(count)]) for template, count in details[0]]
        return render(*options[chosen])
    if kind == "array":
        name, shape, conversion = details
        is_complex = name.startswith("complex")
        items = [complex(next(values), next(values)) if is_complex else next(values) for _ in np.ndindex(*shape)]
        return (repr if conversion in ("r", "a") else str)(np.array(items, name).reshape(shape))
    dtype, parts, conversion, spec = details
    value = next(values) if parts == 1 else complex(next(values), next(values))
    if dtype and (parts == 2 or not isinstance(value, np.generic)):
        value = np.dtype(dtype).type(value)
    return format(string.Formatter().convert_field(value, conversion or None), spec)
