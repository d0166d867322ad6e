"""Tells which source line each line of a stage's text comes from, and takes the marks that say so out of the text."""

from __future__ import annotations

import dis
import json
import os
import re
from collections.abc import Iterator
from types import CodeType

Place = tuple[str, int]
Lines = Iterator[tuple[str, Place | None]]


def bytecode_lines(code: CodeType) -> Lines:
    yield f"{code.co_qualname}:", None
    for step in dis.get_instructions(code):
        line = step.positions.lineno if step.positions else None
        argument = step.argval.co_qualname if isinstance(step.argval, CodeType) else step.argrepr
        text = f"{line or '':>5} {step.offset:>5} {step.opname} {argument or ('' if step.arg is None else step.arg)}"
        yield text.rstrip(), (code.co_filename, line) if line else None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from bytecode_lines(constant)


def mir_lines(text: str) -> Lines:
    for line in text.splitlines():
        match = re.fullmatch(r'(.*)  # ((?:[^"\\]|\\.)*):(\d+)', line)
        yield (match[1], (json.loads(f'"{match[2]}"'), int(match[3]))) if match else (line, None)


def llvm_lines(text: str) -> Lines:
    nodes = dict(re.findall(r"(?m)^(!\d+) = (.*)", text))

    def field(node: str, name: str) -> str:
        match = re.search(rf'\b{name}: (?:"([^"]*)"|([!\d]+))', nodes.get(node, ""))
        return re.sub(r"\\([0-9A-F]{2})", lambda it: chr(int(it[1], 16)), match[1] or match[2] or "") if match else ""

    for line in text.splitlines():
        if re.match(r"!\d+ = (distinct )?!DI|!llvm\.dbg", line):
            continue
        place, match = None, re.search(r",? !dbg (!\d+)", line)
        if match and line.startswith(" "):
            file = field(field(match[1], "scope"), "file")
            place = os.path.join(field(file, "directory"), field(file, "filename")), int(field(match[1], "line") or 0)
        yield line.replace(match[0], "") if match else line, place


def ptx_lines(text: str) -> Lines:
    files, place = dict(re.findall(r'(?m)^\s*\.file\s+(\d+) "((?:[^"\\]|\\.)*)"', text)), None
    for line in text.splitlines():
        if match := re.match(r"\s*\.loc\s+(\d+) (\d+)", line):
            place = re.sub(r"\\(.)", r"\1", files.get(match[1], "")), int(match[2])
        elif not re.match(r"\s*\.file\b|\$L__(tmp|func_)\w+:", line):
            place = None if line.startswith("}") else place
            yield line, place if line.startswith("\t") else None


def lines_of(stage: str, text: str) -> Lines:
    return (ptx_lines if stage == "ptx" else llvm_lines if stage.endswith("llvm") else mir_lines)(text)
