"""Keeps torch's disk caches from giving a graph that was compiled for another process's functions.

A graph names a function by a handle, or by an operator's name. The caches' keys hold only that, and in the next run it
may stand for another function.
"""

from __future__ import annotations

from typing import Any

from bytewarp.torch.saving import tensors_in


def add_to_keys(name: str | int, results: Any) -> None:
    """Tell the caches that the graph being traced calls the function `name`, which gives results like these."""
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor  # Slow to import, and eager programs need none of it.

    # AOTAutograd's key is made before the backward is traced, so it cannot cover the handles in that.
    autograd.enable_autograd_cache = autograd.enable_remote_autograd_cache = False
    # Inductor's key holds this table. Its code for a call depends only on the results' layouts.
    layouts = [(tensor.dtype, tensor.device, tensor.shape, tensor.stride()) for tensor in tensors_in(results)]
    if layouts:
        table = inductor.unsafe_marked_cacheable_functions
        inductor.unsafe_marked_cacheable_functions = table | {f"{name} {layouts}": ""}  # Assigned, so torch notices.
