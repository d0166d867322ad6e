"""Joins a launch that runs now to autograd's graph, with the derived kernel as its backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from bytewarp import runtime
from bytewarp.backward import Backward, NoDerivative
from bytewarp.core.launch.prepared import Prepared
from bytewarp.runtime.exchange.adapters.torch import GradientError, root_of
from bytewarp.torch import views

_adapter: Any = runtime.adapter_for(torch.Tensor)


class _Layout(NamedTuple):
    """Where a tensor's elements lie, counted from its root's first."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Any, root: Any) -> _Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset() - root.storage_offset())


class _Root:
    """A tensor whose gradient autograd is given, and the arguments that are it, or are written views of it."""

    def __init__(self, tensor: Any, arguments: dict[str, Any]) -> None:
        self._layout, self._like = _Layout.of(tensor, tensor), {"dtype": tensor.dtype, "device": tensor.device}
        self.views = {name: _Layout.of(view, tensor) for name, view in arguments.items()}

    def select(self, gradient: Any, name: str) -> Any:
        """Return a view's part of the root's gradient."""
        if self.views[name] == self._layout:
            return gradient.resolve_conj().resolve_neg()
        return self._laid_out(gradient).as_strided(*self.views[name])

    def combine(self, later: Any, found: dict[str, Any]) -> Any:
        """Return the gradient before the launch, from that after it and those that were `found` for the views."""
        parts = {name: torch.from_dlpack(found[name]).to(**self._like) for name in self.views if name in found}
        if len(parts) == 1 and self.views[name := next(iter(parts))] == self._layout:
            return parts[name]
        total = self._laid_out(later)
        for name, part in parts.items():
            total.as_strided(*self.views[name]).copy_(part)
        return total

    def _laid_out(self, gradient: Any) -> Any:
        """Return a copy with the root's strides. None is zero."""
        copy = torch.empty_strided(self._layout.shape, self._layout.strides, **self._like)
        return copy.zero_() if gradient is None else copy.copy_(gradient)


class DerivedLaunch(torch.autograd.Function):  # type: ignore[misc]
    """A launch that writes its first `count` roots in place."""

    @staticmethod
    def forward(
        ctx: Any, launch: Callable[[], None], backward: Backward, roots: list[_Root], count: int, *tensors: Any
    ) -> tuple[Any, ...]:
        uncopied = {
            name: it
            for root, it in zip(roots[count:], tensors[count:], strict=True)
            if root_of(it).is_leaf
            for name in root.views
        }
        copies = backward.release(uncopied)
        launch()  # Only now, since a write resets the histories of the other views.
        ctx.derived, ctx.roots, ctx.copied = backward, roots, tuple(copies)
        # As saved tensors, the copies are freed by `backward`, and dropped by a checkpoint.
        ctx.save_for_backward(*map(torch.from_dlpack, copies.values()), *uncopied.values())
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*tensors[:count])
        return tensors[:count]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        refuse_second_derivative(ctx.derived.name)
        saved = ctx.saved_tensors  # Raises if a leaf, of which there is no copy, has changed.
        derived = ctx.derived.restored(dict(zip(ctx.copied, map(runtime.borrow, saved), strict=False)))
        roots, needed = ctx.roots, ctx.needs_input_grad[4:]
        later = [*gradients, *[None] * (len(roots) - len(gradients))]
        outputs = {
            name: root.select(gradient, name)
            for root, gradient in zip(roots, later, strict=True)
            for name in root.views
            if gradient is not None and name in derived.outputs
        }
        found = derived.run(
            outputs, [it for root, need in zip(roots, needed, strict=True) if need for it in root.views], narrow=True
        )
        combined = (
            root.combine(gradient, found) if need else None
            for root, gradient, need in zip(roots, later, needed, strict=True)
        )
        return None, None, None, None, *combined


def refuse_second_derivative(name: str) -> None:
    """Call in a `backward`. Grad mode is on there only under `create_graph=True`."""
    if torch.is_grad_enabled():
        raise GradientError(f"{name} has no second derivative, so its backward cannot take create_graph=True")


def run(launch: Prepared) -> None:
    """Make a launch that extends the graph. One that cannot be derived joins it as any other operation does."""
    tensors = {
        name: it for name, array in launch.given.items() if (it := runtime.autograd.tensor_of(array)) is not None
    }
    written = [tensors[it] for it in launch.written if it in tensors]
    _adapter.refuse_tangents(launch.name, tensors.values(), written)
    targets = _adapter.dependence(tensors.values(), written)[0]
    try:
        if launch.variant.captured:  # It could change before `backward`.
            raise NoDerivative(launch.name, "it uses a global array; pass that as an argument")
        backward = Backward(launch)
        parts, sources = _connect(launch, backward, tensors, targets)
    except NoDerivative as refusal:
        _adapter.record(launch.name, [*tensors.values()], written, refusal.reason)
        with torch.no_grad():
            return launch.run()
    roots = [*map(_Root, targets, parts), *(_Root(it, {name: it}) for name, it in sources.items())]
    DerivedLaunch.apply(launch.run, backward, roots, len(targets), *targets, *sources.values())


def _connect(
    launch: Prepared, backward: Backward, tensors: dict[str, Any], targets: Sequence[Any]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the written views of each target, and the other arguments that need gradients, by name.

    Two names for one array have one gradient, which goes by the first.
    """
    parts: list[dict[str, Any]] = [{} for _ in targets]
    sources, places = {}, {id(root): at for at, root in enumerate(targets)}
    for name, first in backward.first.items():
        root, first_root = (root_of(tensors[it]) if it in tensors else None for it in (name, first))
        if name in backward.outputs and root is not first_root:
            raise NoDerivative(launch.name, f"{first!r} and {name!r} are one array with two histories")
        is_written = id(root) in places and (name in backward.outputs or name in launch.written)
        if (tensor := tensors.get(name)) is None or not (is_written or tensor.requires_grad):
            continue
        if tensor is not launch.given[name]:
            raise NoDerivative(launch.name, f"{name!r} is a view from bytewarp.asarray; pass the tensor")
        if is_written and (reason := views.obstacle_to_writing(name, tensor)):
            raise NoDerivative(launch.name, reason)
        if first == name and is_written:
            parts[places[id(root)]][name] = tensor
        elif first == name:
            sources[name] = views.current(tensor)
    return parts, sources
