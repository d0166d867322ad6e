"""Runs as a child process starts, and installs `bytewarp.cuda` if the child goes on to import Numba."""

import importlib.machinery
import importlib.util
import os
import sys


class _Installer:
    """The finder and the loader of `numba`, once."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        # The child may be another Python, which has no bytewarp.
        if name != "numba" or "numba.cuda" in sys.modules or importlib.util.find_spec("bytewarp") is None:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        del sys.modules["numba"]  # The import returns whatever takes its place.
        importlib.import_module("bytewarp.cuda").install()


def _run_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    folders = [os.path.abspath(folder) for folder in sys.path]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", folders[folders.index(here) + 1 :])
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Installer())  # type: ignore[arg-type]
    _run_hidden_sitecustomize()
