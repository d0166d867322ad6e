"""Tells torch's autograd about launches, copies and library calls, so that no gradient is dropped or stale."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from bytewarp.runtime.exchange.adapters import TorchAdapter, adapter_for
from bytewarp.runtime.memory.view import View
from bytewarp.runtime.streams.stream import Stream, chosen_stream


class DeferredRecord(NamedTuple):
    """The arguments of a `record` that a graph makes each time that it runs."""

    name: str
    arrays: list[Any]
    written: list[Any]


def record(name: str, arrays: Iterable[Any], written: Iterable[Any], stream: Stream | None = None) -> None:
    """Call before queueing the operation `name`, which uses `arrays`, of any library, and writes some of them.

    It raises the version counter of each written tensor. In grad mode, if any of the tensors requires gradients, the
    written float tensors join the autograd graph, and `backward` through them raises an error.
    """
    targets = _tensors(written)
    if not targets:
        return
    stream = stream or chosen_stream.get()
    if stream is not None and stream.recorded is not None:
        stream.keep(DeferredRecord(name, _tensors(arrays), targets))
    elif isinstance(adapter := adapter_for(targets[0].__class__), TorchAdapter):
        adapter.record(name, _tensors(arrays), targets)


def extends_graph(arrays: Iterable[Any], written: Iterable[Any], stream: Stream) -> bool:
    """Say whether an operation that is queued now gives a tensor a history, and is no step of an optimiser."""
    targets = _tensors(written)
    if not targets or stream.recorded is not None:
        return False
    adapter = adapter_for(targets[0].__class__)
    return isinstance(adapter, TorchAdapter) and adapter.extends_graph(_tensors(arrays), targets)


def tensor_of(array: Any) -> Any:
    """Return the torch tensor that an array is, or that `asarray` made it from; else None."""
    if isinstance(array, View):
        return array.memory.tensor
    return array if isinstance(adapter_for(array.__class__), TorchAdapter) else None


def _tensors(arrays: Iterable[Any]) -> list[Any]:
    return [tensor for tensor in map(tensor_of, arrays) if tensor is not None]
