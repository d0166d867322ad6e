"""Makes this package answer for `numba.cuda`, in this process and in those that it starts."""

from __future__ import annotations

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
    "cg cudadrv cudadrv.devicearray cudadrv.devices cudadrv.driver cudadrv.error cudadrv.runtime dispatcher fp16 "
    "libdevice random types vectorizers"
)
_ALIASES = ("api", "compiler", "decorators", "kernels", "kernels.reduction", "stubs")
"""Modules of Numba's whose public names are all in the package itself."""
_CHILDREN = str(pathlib.Path(__file__).parent / "children")


class _Refusal(importlib.abc.MetaPathFinder):
    """Keeps Numba's and numba-cuda's finders from loading the submodules that have no stand-in."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith("numba.cuda."):
            raise ModuleNotFoundError(f"bytewarp.cuda does not support the module {name}", name=name)


def install() -> None:
    """Make `numba.cuda` mean `bytewarp.cuda`. Call it before importing the packages that use Numba."""
    if sys.modules.get("numba.cuda") is bytewarp.cuda:
        return
    if "numba.cuda" in sys.modules:
        warnings.warn("numba.cuda was imported before install(); modules that hold it keep it", stacklevel=2)
    for name in [name for name in sys.modules if name.startswith("numba.cuda.")]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Refusal())
    sys.modules["numba.cuda"] = bytewarp.cuda
    for name in _SUBMODULES.split():
        sys.modules[f"numba.cuda.{name}"] = importlib.import_module(f"bytewarp.cuda.{name}")
    sys.modules.update({f"numba.cuda.{name}": bytewarp.cuda for name in _ALIASES})
    numba = importlib.import_module("numba") if importlib.util.find_spec("numba") else _stand_in()
    vars(numba)["cuda"] = bytewarp.cuda
    folders = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_CHILDREN, *folders]))


def _uncompiled(function: Any = None, *arguments: Any, **options: Any) -> Any:
    """`numba.njit` without Numba. Kernels compile the function, and the host runs it as plain Python."""
    return function if hasattr(function, "__code__") else lambda function: function


def _stand_in() -> ModuleType:
    """Make the little of `numba` that kernels need, for a machine without it."""
    from bytewarp.cuda.vectorizers import vectorize

    numba = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("numba", None, is_package=True))
    vars(numba).update(types.NAMES, types=types, from_dtype=types.from_dtype, vectorize=vectorize, prange=range)
    vars(numba).update(jit=_uncompiled, njit=_uncompiled)
    sys.modules.update({"numba": numba, "numba.types": types})
    return numba
