"""The options of `bytewarp.kernel`."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from bytewarp.errors import CompileError, LaunchError, SafetyError
from bytewarp.lowering.options import BackendDescription, CompileOptions, Pass
from bytewarp.lowering.safety.contracts import Shapes, as_shapes
from bytewarp.runtime import as_triple
from bytewarp.tracer.options import TraceOptions
from bytewarp.tracer.semantics.rules import PYTHON, Rules

Shape = int | tuple[int, ...]
SANITIZE = "BYTEWARP_SANITIZE"


class OptionValues(TypedDict, total=False):
    """The options as a user writes them."""

    boundscheck: bool
    fastmath: bool
    safe: bool
    shapes: Mapping[str, str]
    passes: Iterable[Pass] | None
    transforms: Iterable[Pass]
    opt: int
    backend: str | BackendDescription | None
    block: Shape | None
    max_threads: int | None
    min_blocks: int | None
    max_registers: int | None
    cluster: Shape | None
    cooperative: bool
    dependent: bool
    lineinfo: bool
    max_depth: int
    rules: Rules


@dataclasses.dataclass(frozen=True)
class Options:
    """The options, checked. Those that `CompileOptions` also has are described there."""

    boundscheck: bool = True
    fastmath: bool = False
    safe: bool = False
    shapes: Shapes = ()
    passes: tuple[Pass, ...] | None = None
    transforms: tuple[Pass, ...] = ()
    opt: int = 3
    backend: str | BackendDescription | None = None
    block: tuple[int, int, int] | None = None
    max_threads: int | None = None
    min_blocks: int | None = None
    max_registers: int | None = None
    cluster: tuple[int, int, int] | None = None
    cooperative: bool = False
    """All blocks run at once. A kernel that synchronises its grid is launched so without being asked."""
    dependent: bool = False
    """A launch may start before the one ahead of it in the stream has ended."""
    lineinfo: bool = False
    max_depth: int = CompileOptions.max_depth
    rules: Rules = PYTHON

    def updated(self, values: Mapping[str, Any]) -> Options:
        """Return these options with a user's values in place. Raises CompileError for a wrong one."""
        if not values:
            return self
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        changes = dict(values)
        for name, value in values.items():
            if name not in defaults:
                raise CompileError(f"a kernel has no option {name!r}", f"the options are {', '.join(defaults)}")
            if type(defaults[name]) is bool and type(value) is not bool:
                raise CompileError(f"{name} must be True or False, not {value!r}")
            if name == "transforms" or (name == "passes" and value is not None):
                if not isinstance(value, Iterable):
                    raise CompileError(f"{name} must be a list of functions, not {value!r}")
                changes[name] = tuple(value)
            if name in ("block", "cluster") and value is not None:
                try:
                    changes[name] = as_triple(value, name)
                except LaunchError as error:
                    raise CompileError(str(error)) from None
        if "shapes" in values:
            changes["shapes"] = as_shapes(values["shapes"])
        backend = values.get("backend")
        if not (backend is None or isinstance(backend, str) or hasattr(backend, "compile")):
            raise CompileError(f"backend must be a name or a back end, not {backend!r}")
        options = dataclasses.replace(self, **changes)
        if options.safe and options.dependent:
            raise SafetyError("a safe kernel cannot be dependent, since it could race with the one ahead of it")
        if options.safe and options.transforms:
            raise SafetyError("a safe kernel cannot take transforms, which could undo the proof")
        options.for_compiler("cuda", "sm_90", small_grid=True)
        return options

    def for_compiler(self, target: str, arch: str, small_grid: bool) -> CompileOptions:
        shared = {field.name for field in dataclasses.fields(CompileOptions)} & vars(self).keys()
        threads = math.prod(self.block) if self.block else None
        trace = TraceOptions(target, arch, self.boundscheck, small_grid, self.rules, self.fastmath, threads)
        values = {name: getattr(self, name) for name in shared}
        if os.environ.get(SANITIZE, "0") not in ("", "0"):
            values["sanitize" if target == "cpu" else "lineinfo"] = True
        return CompileOptions(trace, **values)
