"""Compiles a kernel afresh, and collects each stage's text, the times and the resources that it uses."""

from __future__ import annotations

import dataclasses
import linecache
import pkgutil
import re
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from bytewarp.cli.inspection.lines import Place, bytecode_lines, mir_lines
from bytewarp.core.assembly import assembler_warnings
from bytewarp.core.kernel import Kernel
from bytewarp.core.variants.request import Request
from bytewarp.core.variants.table import Signature, Table
from bytewarp.core.variants.variant import Variant, compile_variant
from bytewarp.errors import CompileError, Error, Location
from bytewarp.lowering.backends import toolkit
from bytewarp.lowering.compiled import Compiled

_RESOURCES = {
    "registers": r"[Uu]sed (\d+) registers",
    "stack_bytes": r"(\d+)(?: bytes)? stack",
    "spill_store_bytes": r"(\d+) bytes spill stores",
    "spill_load_bytes": r"(\d+) bytes spill loads",
    "shared_bytes": r"(\d+) bytes smem",
}
_ONLY_MOVES = frozenset("load store select bitcast jump branch return call check print".split())


@dataclasses.dataclass
class Report:
    """The findings about one kernel, as `--json` prints them."""

    kernel: str = ""
    arch: str = ""
    error: dict[str, Any] | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    resources: dict[str, int] = dataclasses.field(default_factory=dict)
    float64: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    tile_moves: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    stages: dict[str, str] = dataclasses.field(default_factory=dict)

    def fail(self, error: Error) -> None:
        location: Location | None = getattr(error, "location", None)
        self.error = {
            "type": type(error).__name__,
            "cause": getattr(error, "cause", str(error)),
            "hint": getattr(error, "hint", ""),
            "message": str(error),
            "locations": [
                {"file": it.file, "line": it.line, "column": it.column, "function": it.function}
                for it in (location.visible() if location else ())
            ],
        }


class Observer(Table):
    """Stands in for a kernel's table of variants, to compile past both caches and keep every stage's text."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.function, kernel._options)
        self.stages: dict[str, str] = {}
        self.codes = [kernel.function.__code__]
        self.tracing_seconds = self._started = 0.0
        self._kernel = kernel.with_options()
        self._kernel._table = self

    def compile(self, arguments: Sequence[Any], keywords: Mapping[str, Any], arch: str | None) -> Variant:
        variant = self._kernel.compile(*arguments, arch=arch, **keywords)._variant
        self.codes += [guard.value for guard in variant.guards if isinstance(guard.value, CodeType)]
        return variant

    def bytecode(self) -> Iterator[tuple[str, Place | None]]:
        """Yield the bytecode of the kernel and of the user's functions that it calls."""
        return (line for code in dict.fromkeys(self.codes) for line in bytecode_lines(code))

    def _obtain(self, request: Request, signature: Signature, observe: bool) -> tuple[Variant, bool]:
        for module in ("lowering.pipeline", "tracer.trace", "tracer.library"):  # Importing is no stage's time.
            pkgutil.resolve_name(f"bytewarp.{module}")
        self.stages.clear()
        self._started = time.perf_counter()
        options = dataclasses.replace(request.options, observe=self._observe)
        return compile_variant(dataclasses.replace(request, options=options))[0], True

    def _observe(self, name: str, text: str) -> None:
        if not self.stages:
            self.tracing_seconds = time.perf_counter() - self._started
        repeats = sum(known.partition(" #")[0] == name for known in self.stages)
        self.stages[f"{name} #{repeats + 1}" if repeats else name] = text


def inspect(kernel: Kernel, arguments: Sequence[Any], keywords: Mapping[str, Any], arch: str | None) -> Report:
    """Compile a kernel and report on it. One that does not compile gives the error, and the stages before it."""
    report, observer = Report(kernel.function.__qualname__, arch or ""), Observer(kernel)
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            compiled = observer.compile(arguments, keywords, arch).compiled
        report.arch = "cpu" if compiled.target == "cpu" else compiled.arch
        report.warnings = [f"{it.filename}:{it.lineno}: {it.category.__name__}: {it.message}" for it in caught]
        report.seconds = compiled.timings | {"traced": observer.tracing_seconds}
        report.float64 = _float64_lines(observer.stages["mir"])
        report.tile_moves = _tile_moves(observer.stages["expand"])
        _add_resources(report, compiled)
    except Error as error:
        report.fail(error)
    report.stages = {"bytecode": "".join(f"{text}\n" for text, _ in observer.bytecode()), **observer.stages}
    return report


def _add_resources(report: Report, compiled: Compiled) -> None:
    report.resources["shared_bytes"] = compiled.static_shared_bytes + compiled.extra_shared_bytes
    log = compiled.details.get("log", "")
    if compiled.format == "ptx":
        started = time.perf_counter()
        try:
            _, log = toolkit.assemble(compiled.code.decode(), compiled.arch)
        except CompileError as error:
            if not error.hint:  # The fault is the kernel's, and not that of a missing or old assembler.
                raise
            report.warnings.append(f"registers and spills are unknown: {error.cause}; {error.hint}")
            return
        report.seconds["assemble"] = time.perf_counter() - started
    for name, pattern in _RESOURCES.items():
        if found := re.findall(pattern, log):
            report.resources[name] = max(map(int, found)) + compiled.extra_shared_bytes * (name == "shared_bytes")
    report.warnings += assembler_warnings(log)


def _tile_moves(mir: str) -> list[dict[str, Any]]:
    """Find the lines at which a tile passes between threads through shared memory."""
    staged = ((place, re.search(r'\bstaged="([^"]*)"', text)) for text, place in mir_lines(mir))
    moves = dict.fromkeys((*place, match[1]) for place, match in staged if place and match)
    return [{"file": file, "line": line, "tile": tile} for file, line, tile in moves]


def _float64_lines(mir: str) -> list[dict[str, Any]]:
    """Find the lines that compute in float64.

    Rounding a float64 to a narrower type does not count: every Python float argument may need that once.
    """
    places: dict[Place, dict[str, None]] = {}
    for function in re.split(r"(?m)^(?=function )", mir):
        wide = set(re.findall(r"(%\d+):f64", function))
        for text, place in mir_lines(function):
            match = re.match(r"  (?:(%[^=]*) = )?(\w+)([^{]*)", text)
            if match is None or place is None or match[2] in _ONLY_MOVES:
                continue
            results, name, operands = match[1] or "", match[2], match[3]
            if ":f64" in results or (name != "convert" and not wide.isdisjoint(re.findall(r"%\d+", operands))):
                function_name = re.search(r'name="(\w+)"', text) if name == "math" else None
                places.setdefault(place, {})[function_name[1] if function_name else name] = None
    return [
        {"file": file, "line": line, "source": linecache.getline(file, line).strip(), "operations": list(names)}
        for (file, line), names in sorted(places.items())
    ]
