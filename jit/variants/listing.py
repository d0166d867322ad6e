"""What `Kernel.compile` returns."""

from __future__ import annotations

from bytewarp.errors import Error
from bytewarp.variants.table import compiler_lock
from bytewarp.variants.variant import Variant, compile_variant


class CompiledKernel:
    """A kernel compiled for one signature and architecture, as text."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant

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
