"""Notices when the globals that kernels read have changed, so that no backward differentiates other code than ran."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from bytewarp.core.replay import Capture
from bytewarp.runtime.exchange.adapters.torch import GradientError
from bytewarp.tracer.reads import Guard


class Assumptions(Capture):
    """Notes what the launches of a `with` block read of the host.

    A graph's forward and backward nodes share one, which holds for all their runs. Nothing says which forward run a
    backward one belongs to, so after one change every backward is refused.
    """

    def __init__(self) -> None:
        super().__init__(0)
        self._has_run = self._has_changed = False

    def abort(self, reason: str) -> None:
        """Nothing is recorded, so nothing stands in the way."""

    def add_launch(self, bind: Any, parameters: bytes, pointers: Any, guards: Iterable[Guard]) -> None:
        self.guards += guards

    def _hold(self) -> bool:
        self._has_changed = self._has_changed or not all(guard.holds() for guard in self.guards)
        return not self._has_changed

    def run(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Make one run of a graph's forward node."""
        if self._has_run:
            self._hold()
            return function(*arguments, **keywords)
        with self:
            result = function(*arguments, **keywords)
        self._has_run = True
        return result

    def require(self, name: str, *gradients: Any) -> None:
        """Raise if a backward would differentiate other code. The gradients only place this call in its graph."""
        if not self._hold():
            hint = "pass it as an argument or in a closure"
            raise GradientError(f"a global that {name} reads has changed since the call, or its graph's first; {hint}")
