"""Rewrites the PTX instructions that ptxas (seen with 13.0) assembles wrongly."""

from __future__ import annotations

import re

_SIGN_CHANGE = re.compile(r"\b(neg|abs)\.s16\s+(%\w+), (%\w+);")
_STORE = re.compile(
    r"^(\s*)(@!?%\w+\s+)?(st\.[\w.:]*\.[bus](8|16|32)\s+\[[^\]]*\], )(\{[^}]*\}|%\w+)(.*;)$", re.MULTILINE
)
_REGISTER = re.compile(r"%(rs|rd|r)\d+\b")
_BITS = {"rs": 16, "r": 32, "rd": 64}


def corrected(ptx: str) -> str:
    return _STORE.sub(_store_integers, _SIGN_CHANGE.sub(_in_32_bits, ptx))


def _in_32_bits(match: re.Match[str]) -> str:
    """Negating -32768 in 16 bits and then widening it gives 32768, unless the result is truncated explicitly."""
    name, result, operand = match.groups()
    return f"{{ .reg .b32 wide; cvt.s32.s16 wide, {operand}; {name}.s32 wide, wide; cvt.u16.u32 {result}, wide; }}"


def _store_integers(match: re.Match[str]) -> str:
    """A store narrower than its register converts the value, not its bits, if a float instruction wrote it."""
    indent, guard, store, stored_bits, values, rest = match.groups()
    copies: list[str] = []

    def integer_copy(register: re.Match[str]) -> str:
        bits = _BITS[register[1]]
        if bits <= int(stored_bits):
            return register[0]
        name, copy_bits = f"low{len(copies)}", 16 if bits == 32 else 32
        copies.append(f".reg .b{copy_bits} {name}; cvt.u{copy_bits}.u{bits} {name}, {register[0]};")
        return name

    values = _REGISTER.sub(integer_copy, values)
    return f"{indent}{{ {' '.join(copies)} {guard or ''}{store}{values}{rest} }}" if copies else match[0]
