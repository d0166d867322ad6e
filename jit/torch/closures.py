"""Watches the functions that a library call is given, so that no gradient of theirs is dropped or stale."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from bytewarp.deferred.assumptions import Assumptions
from bytewarp.deferred.templates import Snapshot
from bytewarp.kernels.declaration import functions_in
from bytewarp.runtime.exchange.adapters.torch import GradientError
from bytewarp.torch import graph, saving


class _TorchSnapshot(Snapshot):
    def copy(self, value: Any) -> Any:
        return value if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else super().copy(value)


class Closures(Assumptions):
    """Has `copies` of the functions among some arguments, besides what launches read of the host."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__()
        self._snapshot = _TorchSnapshot()
        self.copies = {name: self._snapshot.copy(function) for name, function in functions_in(values).items()}

    @property
    def tensors(self) -> list[Any]:
        """Those that the functions hold, and the global ones that they have read."""
        captured = [guard.holder for guard in self.guards if guard.kind == "capture"]
        return saving.tensors_in([*self._snapshot.leaves, *captured])

    @property
    def need_gradients(self) -> bool:
        return any(tensor.requires_grad for tensor in self.tensors)

    def require(self, name: str, *gradients: Any) -> None:
        """Also raise if a backward would miss a gradient."""
        if self.need_gradients:
            raise GradientError(f"{name} has no derivative by a tensor that its functions read; detach that tensor")
        super().require(name)


def refusing_globals(name: str, function: Callable[..., Any], reads: Closures) -> Callable[..., Any]:
    """Wrap the function of a graph's node. Only running it shows the global tensors, of which the graph is unaware."""

    def run(*arguments: Any) -> Any:
        if graph.is_dry_run():
            return function(*arguments)
        result = reads.run(function, *arguments)
        if reads.need_gradients:
            raise GradientError(f"a function given to {name} reads a global tensor that requires gradients; detach it")
        return result

    return run
