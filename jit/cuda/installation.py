"""Makes this package answer for `numba.cuda`, in this process and in those that it starts."""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import pathlib
import sys
import warnings
from types import ModuleType
from typing import Any

import bytewarp.cuda
from bytewarp.cuda import types

_SUBMODULES = (
    "bf16 cg compiler cudadrv cudadrv.devicearray cudadrv.devices cudadrv.driver cudadrv.error cudadrv.runtime "
    "dispatcher errors extending fp16 libdevice random types vectorizers"
)
_MODULES = {
    **{name: f".{name}" for name in _SUBMODULES.split()},
    **dict.fromkeys(("api", "core", "decorators", "kernels", "kernels.reduction", "stubs"), ""),
    **{"args": ".transfers", "core.errors": ".errors", "kernels.transpose": ".arrays"},
}
"""Numba's submodules, and where in this package their public names are."""
_PREFIX = "numba.cuda."
_CHILDREN = str(pathlib.Path(__file__).parent / "children")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Loads our modules under Numba's names, and keeps Numba's and numba-cuda's finders from loading any other."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        if name.removeprefix(_PREFIX) not in _MODULES:
            raise ModuleNotFoundError(f"bytewarp.cuda does not support the module {name}", name=name)
        return importlib.machinery.ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__  # The import returns whatever takes the module's place.
        sys.modules[name] = importlib.import_module(f"bytewarp.cuda{_MODULES[name.removeprefix(_PREFIX)]}")


def install() -> None:
    """Make `numba.cuda` mean `bytewarp.cuda`. Call it before importing the packages that use Numba."""
    if sys.modules.get("numba.cuda") is bytewarp.cuda:
        return
    if "numba.cuda" in sys.modules:
        warnings.warn("numba.cuda was imported before install(); modules that hold it keep it", stacklevel=2)
    for name in [name for name in sys.modules if name.startswith(_PREFIX)]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Finder())
    sys.modules["numba.cuda"] = bytewarp.cuda
    numba = importlib.import_module("numba") if importlib.util.find_spec("numba") else _stand_in()
    vars(numba)["cuda"] = bytewarp.cuda
    folders = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_CHILDREN, *folders]))


def _uncompiled(function: Any = None, *arguments: Any, **options: Any) -> Any:
    """`numba.njit` without Numba. Kernels compile the function, and the host runs it as plain Python."""
    return function if hasattr(function, "__code__") else lambda function: function


def _stand_in() -> ModuleType:
    """Make the little of `numba` that kernels need, for a machine without it."""
    from bytewarp.cuda import extending, vectorizers

    numba = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("numba", None, is_package=True))
    vars(numba).update(types.NAMES, types=types, from_dtype=types.from_dtype, typeof=types.typeof, prange=range)
    for name in ("vectorize", "guvectorize"):
        vars(numba)[name] = functools.partial(getattr(vectorizers, name), target="cpu")
    vars(numba).update(jit=_uncompiled, njit=_uncompiled, extending=extending)
    sys.modules.update({"numba": numba, "numba.types": types, "numba.extending": extending})
    return numba
