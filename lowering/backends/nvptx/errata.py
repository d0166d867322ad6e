"""Rewrites the PTX instructions that LLVM selects wrongly, or that ptxas (seen with 13.0) assembles wrongly."""

from __future__ import annotations

import re

_SIGN_CHANGE = re.compile(r"\b(neg|abs)\.s16\s+(%\w+), (%\w+);")
_STORE = re.compile(
    r"^(\s*)(@!?%\w+\s+)?(st\.[\w.:]*\.[bus](8|16|32)\s+\[[^\]]*\], )(\{[^}]*\}|%\w+)(.*;)$", re.MULTILINE
)
_EXTREMUM = re.compile(r"\b(min|max)\.f(16|32|64)\s+(%\w+), (%\w+), (%?\w+);")
_HALF_CONSTANT = re.compile(r"\bmov\.b16\s+(%\w+), (0x[08]000);")
_LOSING_ZERO = {"min": re.compile(r"0[xfd]0+"), "max": re.compile(r"0[xfd]80+")}
_REGISTER = re.compile(r"%(rs|rd|r)\d+\b")
_BITS = {"rs": 16, "r": 32, "rd": 64}


def corrected(ptx: str) -> str:
    if "min.f" in ptx or "max.f" in ptx:
        ptx = _with_zeros_kept(ptx)
    if "neg.s16" in ptx or "abs.s16" in ptx:
        ptx = _SIGN_CHANGE.sub(_in_32_bits, ptx)
    return _STORE.sub(_store_integers, ptx)


def _with_zeros_kept(ptx: str) -> str:
    """LLVM turns `x if x < 0 else 0.0` into `min`, which takes -0.0 to be the less. Let the constant win that tie."""
    halves: dict[str, list[str]] = {}
    for register, constant in _HALF_CONSTANT.findall(ptx):
        halves.setdefault(register, []).append(constant)

    def break_tie(match: re.Match[str]) -> str:
        name, bits, result, left, right = match.groups()
        if not any(map(_LOSING_ZERO[name].fullmatch, halves.get(right, [right]))):
            return match[0]
        return (
            f"{{ .reg .pred tie; .reg .b{bits} best; setp.eq.f{bits} tie, {left}, {right}; "
            f"{name}.f{bits} best, {left}, {right}; selp.b{bits} {result}, {right}, best, tie; }}"
        )

    return _EXTREMUM.sub(break_tie, ptx)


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
