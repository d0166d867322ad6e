"""Watches the functions that a library call is given, so that no gradient of theirs is dropped or stale."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from bytewarp.core.replay import Capture
from bytewarp.deferred.templates import Snapshot
from bytewarp.runtime.exchange.adapters.torch import GradientError
from bytewarp.torch import graph, saving
from bytewarp.tracer.reads import Guard


def functions_in(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if callable(value) and not isinstance(value, type)}


class _TorchSnapshot(Snapshot):
    def copy(self, value: Any) -> Any:
        return value if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else super().copy(value)


class Closures(Capture):
    """Has `copies` of the functions among some arguments. As a capture, it notes what launches read of the host."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(0)
        self._snapshot = _TorchSnapshot()
        self.copies = {name: self._snapshot.copy(function) for name, function in functions_in(values).items()}

    def abort(self, reason: str) -> None:
        """Nothing is recorded, so nothing stands in the way."""

    def add_launch(self, bind: Any, parameters: bytes, pointers: Any, guards: Iterable[Guard]) -> None:
        self.guards += guards

    @property
    def tensors(self) -> list[Any]:
        """Those that the functions hold, and the global ones that they have read."""
        captured = [guard.holder for guard in self.guards if guard.kind == "capture"]
        return saving.tensors_in([*self._snapshot.leaves, *captured])

    @property
    def need_gradients(self) -> bool:
        return any(tensor.requires_grad for tensor in self.tensors)

    def check(self, name: str) -> None:
        """Raise if a backward would miss a gradient, or differentiate other functions than those that ran."""
        if self.need_gradients:
            raise GradientError(f"{name} has no derivative by a tensor that its functions read; detach that tensor")
        if not all(guard.holds() for guard in self.guards):
            raise GradientError(f"a global that a function given to {name} reads has changed since the call")


def refusing_globals(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function of a graph's node. Only running it shows the global tensors, of which the graph is unaware."""
    is_checked = False

    def run(*arguments: Any) -> Any:
        nonlocal is_checked
        if is_checked or graph.is_dry_run():
            return function(*arguments)
        with Closures({}) as reads:
            result = function(*arguments)
        if reads.need_gradients:
            raise GradientError(f"a function given to {name} reads a global tensor that requires gradients; detach it")
        is_checked = True
        return result

    return run
