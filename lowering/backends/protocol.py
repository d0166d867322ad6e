"""What a back end is given, what it returns, and how one is found by name."""

from __future__ import annotations

import contextlib
import pkgutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from bytewarp.errors import CompileError
from bytewarp.lowering.architecture import Architecture
from bytewarp.lowering.options import BackendDescription, CompileOptions
from bytewarp.lowering.overwrites import Overwrite
from bytewarp.lowering.status import Site
from bytewarp.tracer.mir.ir import Module, Parameter
from bytewarp.tracer.types import GLOBAL, U64

STATUS_PARAMETERS = (Parameter("<status>", GLOBAL, 8), Parameter("<token>", U64))


@dataclass
class Program:
    """A module on its way through the pipeline, and what is known of it."""

    module: Module
    """A back end finds it inlined, expanded and optimised, and may change it."""
    options: CompileOptions
    architecture: Architecture
    written: tuple[int, ...] = ()
    unread: tuple[int, ...] = ()
    overwrites: tuple[Overwrite, ...] = ()
    traits: frozenset[str] = frozenset()
    has_status: bool = False
    """The kernel takes `STATUS_PARAMETERS` after the module's. A back end may set this before it emits code."""
    sites: list[Site] = field(default_factory=list)
    """Grows as checks and prints are emitted."""
    timings: dict[str, float] = field(default_factory=dict)

    @property
    def parameters(self) -> list[Parameter]:
        """All that a launch passes."""
        return [*self.module.parameters, *(STATUS_PARAMETERS if self.has_status else ())]

    @contextlib.contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timings[stage] = self.timings.get(stage, 0.0) + time.perf_counter() - start

    def show(self, stage: str, text: Callable[[], str]) -> None:
        """Hand a stage's text to the observer, if there is one."""
        if self.options.observe is not None:
            self.options.observe(stage, text())


@dataclass
class Artifact:
    """A back end's output. `Compiled` describes the fields."""

    format: str
    code: bytes
    entry: str
    static_shared_bytes: int = 0
    extra_shared_bytes: int = 0
    stack_bytes: int = 0
    details: dict[str, Any] = field(default_factory=dict)


class Backend(BackendDescription, Protocol):
    """Turns a program into code."""

    def compile(self, program: Program) -> Artifact: ...


_BACKENDS: dict[str, Backend | str] = {
    "nvptx": "bytewarp.lowering.backends.nvptx.backend:BACKEND",
    "nvvm": "bytewarp.lowering.backends.nvvm.backend:BACKEND",
    "cpu": "bytewarp.lowering.backends.cpu.backend:BACKEND",
}


def register_backend(backend: Backend) -> None:
    """Make a back end known by its name. A package can do the same with an entry point in `bytewarp.backends`."""
    if missing := [name for name in ("name", "target", "dialect", "compile") if not hasattr(backend, name)]:
        raise CompileError(f"{backend!r} is not a back end", f"it lacks {', '.join(missing)}")
    _BACKENDS[backend.name] = backend


def find_backend(choice: str | BackendDescription | None, target: str) -> Backend:
    """Return the back end that an option names, importing it on first use."""
    if choice is None:
        choice = "cpu" if target == "cpu" else "nvptx"
    if not isinstance(choice, str):
        return cast(Backend, choice)
    if choice not in _BACKENDS:
        from importlib.metadata import entry_points  # Slow to import.

        installed = {point.name: point.value for point in entry_points(group="bytewarp.backends")}
        if choice not in installed:
            raise CompileError(f"there is no back end {choice!r}", f"choose one of {sorted(_BACKENDS | installed)}")
        _BACKENDS[choice] = installed[choice]
    found = _BACKENDS[choice]
    try:
        backend: Backend = pkgutil.resolve_name(found) if isinstance(found, str) else found
    except (ImportError, AttributeError) as error:
        raise CompileError(f"the back end {choice!r} cannot be loaded from {found}: {error}") from error
    return backend
