"""NVIDIA's math library, which is read only when a kernel calls it."""

from __future__ import annotations

import functools
import pathlib
from collections.abc import Collection
from typing import Any

from bytewarp.errors import CompileError


@functools.cache
def bitcode() -> bytes:
    """Return the whole library."""
    try:
        from cuda.pathfinder import find_bitcode_lib

        return pathlib.Path(find_bitcode_lib("device")).read_bytes()
    except (ImportError, OSError, RuntimeError) as error:
        cause = f"the kernel's math functions need NVIDIA's libdevice, which was not found ({error})"
        raise CompileError(cause, "pip install nvidia-nvvm cuda-pathfinder") from None


@functools.lru_cache(64)
def _excerpt(names: frozenset[str]) -> bytes:
    """Return some functions and what they call. Reading the whole library takes longer than most compiles."""
    import llvmlite.binding as llvm

    library = llvm.parse_bitcode(bitcode(), llvm.create_context())
    for function in library.functions:
        if not function.is_declaration and function.name not in names:
            function.linkage = "internal"
    excerpt = llvm.parse_assembly("", library._context)
    excerpt.triple, excerpt.data_layout = library.triple, library.data_layout
    excerpt.link_in(library)
    return bytes(excerpt.as_bitcode())


def link(module: Any, names: Collection[str]) -> None:
    """Define these functions in a module that declares them."""
    import llvmlite.binding as llvm

    library = llvm.parse_bitcode(_excerpt(frozenset(names)), module._context)
    library.triple, library.data_layout = module.triple, module.data_layout
    module.link_in(library)
    for name in names:
        function = module.get_function(name)
        if function.is_declaration:
            raise CompileError(f"libdevice has no function {name}")
        function.linkage = "internal"
