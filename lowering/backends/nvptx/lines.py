"""Debug metadata that makes the PTX name the Python line of each instruction."""

from __future__ import annotations

import os

from bytewarp.errors import Location
from bytewarp.lowering.llvm.builder import Builder, quote


class LineTable:
    """An instruction belongs to the innermost line that the user wrote."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._file = self._file_node("<kernel>")
        self._unit = builder.node(
            f"distinct !DICompileUnit(language: DW_LANG_C, file: {self._file}, isOptimized: true, "
            "emissionKind: DebugDirectivesOnly)"
        )

    def _file_node(self, path: str) -> str:
        folder, name = os.path.split(path.encode("ascii", "replace").decode())
        return self._builder.node(f"!DIFile(filename: {quote(name)}, directory: {quote(folder)})")

    def subprogram(self) -> str:
        signature = self._builder.node("!DISubroutineType(types: !{})")
        return self._builder.node(
            f'distinct !DISubprogram(name: "kernel", file: {self._file}, type: {signature}, '
            f"spFlags: DISPFlagDefinition | DISPFlagOptimized, unit: {self._unit})"
        )

    def location(self, location: Location | None) -> str:
        if location is None:
            return self._builder.node(f"!DILocation(line: 0, scope: {self.subprogram()})")
        shown = location.shown
        file = self._file_node(shown.file)
        scope = self._builder.node(f"!DILexicalBlockFile(scope: {self.subprogram()}, file: {file}, discriminator: 0)")
        column = min((shown.column or 0) + 1, 0xFFFF)
        return self._builder.node(f"!DILocation(line: {max(shown.line, 0)}, column: {column}, scope: {scope})")

    def heading(self) -> list[str]:
        version = self._builder.node('!{i32 2, !"Debug Info Version", i32 3}')
        return [f"!llvm.dbg.cu = !{{{self._unit}}}", f"!llvm.module.flags = !{{{version}}}"]
