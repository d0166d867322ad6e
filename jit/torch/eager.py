"""Joins a launch that runs now to autograd's graph, with the derived kernel as its backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from bytewarp import runtime
from bytewarp.backward import Backward
from bytewarp.core.launch.prepared import Prepared
from bytewarp.errors import LaunchError
from bytewarp.runtime.exchange.adapters.torch import GradientError, root_of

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
    """A tensor with a history of its own, and the arguments that are views of it."""

    def __init__(self, tensor: Any, views: dict[str, Any]) -> None:
        self._layout, self._like = _Layout.of(tensor, tensor), {"dtype": tensor.dtype, "device": tensor.device}
        self.views = {name: _Layout.of(view, tensor) for name, view in views.items()}

    def select(self, gradient: Any, name: str) -> Any:
        """Return a view's part of the root's gradient."""
        if self.views[name] == self._layout:
            return gradient.resolve_conj().resolve_neg()
        return self._laid_out(gradient).as_strided(*self.views[name])

    def combine(self, later: Any, found: dict[str, Any], written: Sequence[str]) -> Any:
        """Return the gradient before the launch, from that after it and those that were `found` for the views."""
        parts = {name: torch.from_dlpack(found[name]).to(**self._like) for name in self.views if name in found}
        if len(parts) == 1 and self.views[name := next(iter(parts))] == self._layout:
            return parts[name] if later is None or name in written else later + parts[name]
        total = self._laid_out(later)
        for name, part in parts.items():
            view = self.views[name]
            if name in written:
                total.as_strided(*view).copy_(part)
            else:  # A view that is only read may hold an element several times.
                span = 1 + sum((extent - 1) * stride for extent, stride in zip(view.shape, view.strides, strict=True))
                places = torch.arange(max(span, 0), device=total.device).as_strided(view.shape, view.strides)
                total.as_strided((max(span, 0),), (1,), view.offset).index_add_(0, places.flatten(), part.flatten())
        return total

    def _laid_out(self, gradient: Any) -> Any:
        """Return a copy with the root's strides. None is zero."""
        copy = torch.empty_strided(self._layout.shape, self._layout.strides, **self._like)
        return copy.zero_() if gradient is None else copy.copy_(gradient)


class DerivedLaunch(torch.autograd.Function):  # type: ignore[misc]
    """A launch that has written its first `count` roots in place."""

    @staticmethod
    def forward(ctx: Any, backward: Backward, roots: list[_Root], count: int, *tensors: Any) -> tuple[Any, ...]:
        ctx.derived, ctx.roots = backward, roots
        ctx.save_for_backward(*[tensor for tensor in tensors[count:] if tensor.is_leaf])
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*tensors[:count])
        return tensors[:count]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        refuse_second_derivative(ctx.derived.name)
        _ = ctx.saved_tensors  # Raises if a leaf, of which there is no copy, has changed.
        derived, roots, needed = ctx.derived, ctx.roots, ctx.needs_input_grad[3:]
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
            root.combine(gradient, found, derived.outputs) if need else None
            for root, gradient, need in zip(roots, later, needed, strict=True)
        )
        return None, None, None, *combined


def refuse_second_derivative(name: str) -> None:
    """Call in a `backward`. Grad mode is on there only under `create_graph=True`."""
    if torch.is_grad_enabled():
        raise GradientError(f"{name} has no second derivative, so its backward cannot take create_graph=True")


def run(launch: Prepared) -> None:
    """Make a launch that extends the graph. One that cannot be derived joins it as any other operation does."""
    tensors = {
        name: it for name, array in launch.given.items() if (it := runtime.autograd.tensor_of(array)) is not None
    }
    targets, sources = _adapter.dependence(tensors.values(), [tensors[it] for it in launch.written if it in tensors])
    roots = list({id(root): root for root in (*targets, *sources)}.values())
    tracked = {
        name: tensor
        for name, tensor in tensors.items()
        if (tensor.requires_grad or name in launch.written) and any(root_of(tensor) is root for root in roots)
    }
    backward = _derive(launch, tracked)
    if backward is None:
        return launch.run()
    # Two names for one array have one gradient.
    distinct = {name: tensor for name, tensor in tracked.items() if backward.first[name] == name}
    views = [{name: it for name, it in distinct.items() if root_of(it) is root} for root in roots]
    leaves = [root for root in roots[len(targets) :] if root.is_leaf]
    backward.keep_copies([name for name, it in tracked.items() if any(root_of(it) is leaf for leaf in leaves)])
    with torch.no_grad():
        launch.run()
    DerivedLaunch.apply(backward, list(map(_Root, roots, views)), len(targets), *roots)


def _derive(launch: Prepared, tracked: dict[str, Any]) -> Backward | None:
    """Return the backward, unless a gradient would pass through something other than a plain view of a tensor."""
    are_plain = all(it.dtype == root_of(it).dtype and it is launch.given[name] for name, it in tracked.items())
    if not are_plain or launch.variant.captured:  # A global array could change before `backward`.
        return None
    try:
        backward = Backward(launch)
    except LaunchError:
        return None
    firsts = {name: tracked.get(backward.first[name]) for name in tracked}
    same = all(first is not None and root_of(first) is root_of(tracked[name]) for name, first in firsts.items())
    return backward if same else None
