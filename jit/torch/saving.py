"""Keeps named values for `backward`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.utils import _pytree


def tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def described(names: Iterable[str]) -> list[str]:
    """Return the names by which the shapes and dtypes of these tensors can be saved, without their elements."""
    return [f"{name}_{attribute}" for name in names for attribute in ("shape", "dtype")]


def save(ctx: Any, values: Mapping[str, Any], needed: Collection[str]) -> None:
    """Keep the values that are needed. Their tensors go through `save_for_backward`, which checks for overwrites."""
    known = dict(values)
    for name, value in values.items():
        description = (tuple(value.shape), value.dtype) if isinstance(value, torch.Tensor) else (None, None)
        known = dict(zip(described([name]), description, strict=True)) | known
    leaves, ctx.structure = _pytree.tree_flatten({name: known[name] for name in needed if name in known})
    ctx.save_for_backward(*(leaf if isinstance(leaf, torch.Tensor) else None for leaf in leaves))
    ctx.constants = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def saved(ctx: Any) -> dict[str, Any]:
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    return dict(ctx.structure.unflatten([constant if tensor is None else tensor for tensor, constant in pairs]))


def resolved(gradient: Any) -> Any:
    """Return a gradient with no pending conjugation or negation, which kernels cannot read."""
    return gradient.resolve_conj().resolve_neg()
