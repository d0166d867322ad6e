"""What `Kernel.compile` returns."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from bytewarp.core.loading import Loaded
from bytewarp.core.variants.table import compiler_lock
from bytewarp.core.variants.variant import Variant, compile_variant
from bytewarp.errors import Error, LaunchError
from bytewarp.runtime import Device, Function, cpu_device, current_device
from bytewarp.runtime.launch.function import Resources, as_triple


class CompiledKernel:
    """A kernel compiled for one signature and architecture: its text, and what it takes from a device."""

    def __init__(self, variant: Variant, load: Callable[[Variant, Device], Loaded]) -> None:
        self._variant = variant
        self._load = load

    def __repr__(self) -> str:
        return f"<{self._variant.request.function.__qualname__} compiled for {self.arch}>"

    @property
    def arch(self) -> str:
        compiled = self._variant.compiled
        return "cpu" if compiled.target == "cpu" else compiled.arch

    @property
    def stages(self) -> dict[str, str]:
        """The text after each stage of the compiler, in order. The caches keep none, so a hit compiles to get it."""
        variant = self._variant
        if not variant.stages:
            if not variant.is_current():
                raise Error("a value that the kernel captured has changed since it was compiled; call compile() again")
            with compiler_lock:
                variant.stages = compile_variant(variant.request, observe=True)[0].stages
        return dict(variant.stages)

    @property
    def mir(self) -> str:
        """The MIR after the last pass."""
        return self.stages["mir"]

    @property
    def llvm(self) -> str:
        """The LLVM IR after the optimiser."""
        stages = self.stages
        return stages.get("optimised llvm") or stages["llvm"]

    @property
    def ptx(self) -> str:
        compiled = self._variant.compiled
        if compiled.format == "ptx":
            return compiled.code.decode()
        if compiled.target == "cpu" or "ptx" not in self.stages:
            raise Error(f"this back end gives no PTX for {self.arch}; compile for a GPU, with arch='sm_90' say")
        return self.stages["ptx"]

    @property
    def resources(self) -> Resources:
        """The `registers` and `local_bytes` of a thread, `shared_bytes`, `constant_bytes` and `max_threads`."""
        resources = self._function().resources
        return resources._replace(shared_bytes=resources.shared_bytes + self._variant.compiled.extra_shared_bytes)

    def occupancy(self, block: Any, shared_bytes: int = 0) -> int:
        """Return how many such blocks, with this much dynamic shared memory, one multiprocessor holds at once."""
        extents, function = as_triple(block, "block"), self._function()
        if min(extents) < 1 or not hasattr(shared_bytes, "__index__") or shared_bytes < 0:
            raise LaunchError(f"there is no block of {extents} threads and {shared_bytes!r} bytes of shared memory")
        if math.prod(extents) > function.resources.max_threads:
            return 0
        return function.occupancy(extents, int(shared_bytes) + self._variant.compiled.extra_shared_bytes)

    def _function(self) -> Function:
        target = self._variant.compiled.target
        device = cpu_device if target == "cpu" else current_device()
        if device.target != target:
            raise LaunchError(f"only a GPU knows what code for {self.arch} takes; without one, compile for arch='cpu'")
        return self._load(self._variant, device).function
