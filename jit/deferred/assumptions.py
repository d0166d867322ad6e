"""Notices when the globals that kernels read have changed, so that no backward differentiates other code than ran."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from bytewarp.core.replay import Capture
from bytewarp.runtime.exchange.adapters.torch import GradientError
from bytewarp.tracer.reads import Guard


class Assumptions(Capture):
    """What some launches read of the host: the `guards` given, and those of the launches in a `with` block.

    A graph's forward and backward nodes share one, which holds for all their runs. Nothing says which forward run a
    backward one belongs to, so once a forward node has run on changed values, every backward is refused.
    """

    def __init__(self, guards: Iterable[Guard] = ()) -> None:
        super().__init__(0)
        self.guards += guards
        self._has_run = self._ran_changed = False

    def abort(self, reason: str) -> None:
        """Nothing is recorded, so nothing stands in the way."""

    def add_launch(self, bind: Any, parameters: bytes, pointers: Any, guards: Iterable[Guard]) -> None:
        self.guards += guards

    def hold(self) -> bool:
        return not self._ran_changed and all(guard.holds() for guard in self.guards)

    def run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Make one run of a graph's forward node."""
        if self._has_run:
            self._ran_changed = not self.hold()
            return function(*arguments, **keywords)
        with self:
            result = function(*arguments, **keywords)
        self._has_run = True
        return result

    def require(self, name: str, *gradients: Any) -> None:
        """Raise if a launch would now run other code. The gradients only place this call in its graph."""
        if not self.hold():
            raise GradientError(
                f"a global that {name} reads has changed since its launch, or since the function around that was "
                "compiled; pass the value as an argument"
            )
