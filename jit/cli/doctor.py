"""`bytewarp doctor`: what this machine has, what it lacks, and how to get that."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import warnings
from collections.abc import Callable
from typing import Any

import bytewarp as bw


class _Problem(Exception):
    """Something is missing or unfit. The arguments say what, and what to do."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if kernels cannot run on the CPU, or on a GPU that is present or was asked for."


def run(options: argparse.Namespace) -> int:
    print(f"bytewarp {bw.__version__}, Python {platform.python_version()}, {platform.platform()}\n")
    _report("packages", _packages)
    healthy = _report("CPU kernels", lambda: _launch("cpu"))
    if _report("driver", _driver) and _report("GPUs", _gpus):
        healthy &= _report("GPU kernels", lambda: _launch("cuda"))
        if _report("libNVVM", lambda: _library("nvvm"), 'for backend="nvvm" and C++'):
            _report("nvvm kernels", lambda: _launch("cuda", backend="nvvm"))
    else:
        healthy &= os.environ.get("BYTEWARP_TARGET", "") in ("", "cpu")
        _report("libNVVM", lambda: _library("nvvm"), 'for backend="nvvm" and C++')
    _report("libdevice", _libdevice, "for math functions on a GPU")
    if _report("NVRTC", lambda: _library("nvrtc"), "for C++") & _report(
        "nvJitLink", lambda: _library("nvJitLink"), "for C++"
    ):
        _report("C++ linking", _link)
    _report("C++ headers", _headers, "for CUB and cuda_fp16.h")
    _report("ptxas", _ptxas, "for exact register counts in `bytewarp inspect`")
    _report("disk cache", _cache)
    print("\nKernels run on this machine." if healthy else "\nKernels cannot run as asked on this machine.")
    return 0 if healthy else 1


def _report(title: str, check: Callable[[], str], purpose: str = "") -> bool:
    """Print one row. A broken installation can raise anything, and that is the very thing to show."""
    try:
        print(f"  ok  {title:<13} {check()}")
        return True
    except Exception as error:
        cause, way_out = (
            error.args if isinstance(error, _Problem) else (getattr(error, "cause", error), getattr(error, "hint", ""))
        )
        lines = [
            *str(cause).splitlines(),
            *[f"needed {purpose}"] * bool(purpose),
            *[f"to fix: {way_out}"] * bool(way_out),
        ]
        print(f"  no  {title:<13} " + f"\n{'':<20}".join(lines))
        return False


def _packages() -> str:
    names = ("numpy", "llvmlite", "bytecode", "ml_dtypes")
    try:
        return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    except importlib.metadata.PackageNotFoundError as error:
        raise _Problem(f"{error.name} is not installed", f"pip install {error.name}") from None


def _double(x: Any) -> None:
    x[bw.thread_idx.x] *= 2


def _launch(target: str, **options: Any) -> str:
    import numpy as np

    x = np.arange(32)
    with bw.get_device(target) as device:
        bw.kernel(_double, **options)[1, 32](x)
    if x.tolist() != list(range(0, 64, 2)):
        raise _Problem(f"a test kernel gave a wrong result on {device.name}", "")
    return f"a test kernel ran on {device.name}"


def _driver() -> str:
    from bytewarp.runtime import driver_version

    try:
        return "supports CUDA {}.{}".format(*driver_version())
    except bw.Error as error:
        raise _Problem(str(error), "for a GPU, install NVIDIA's driver; kernels run on the CPU without it") from None


def _gpus() -> str:
    with warnings.catch_warnings(action="ignore"):
        bw.get_device(0)  # Its error says why there is none.
    return "; ".join(f"{gpu.name} ({gpu.arch}, {gpu.multiprocessors} multiprocessors)" for gpu in bw.gpus())


def _library(name: str) -> str:
    from bytewarp.lowering.backends import toolkit

    found = toolkit.library(name)
    return ("{}.{}, ".format(*found.version) if found.version else "") + found.path


def _libdevice() -> str:
    from bytewarp.lowering.backends.nvptx import libdevice

    return f"{len(libdevice.bitcode()) >> 10} KiB of bitcode"


def _link() -> str:
    from bytewarp import cpp

    def nothing() -> None: ...

    function = cpp.Library(source="__device__ void nothing() {}").function(nothing)
    bw.kernel(lambda: function()).compile(arch="sm_90")
    return "libNVVM, NVRTC and nvJitLink work together"


def _headers() -> str:
    from bytewarp.lowering.backends import toolkit

    folders = toolkit.header_folders()
    for name in ("cub", "cuda_fp16.h"):
        if not any(os.path.exists(os.path.join(folder, name)) for folder in folders):
            raise _Problem(f"{name} was not found", toolkit.HEADERS_HINT)
    return ", ".join(folders)


def _ptxas() -> str:
    from bytewarp.lowering.backends import toolkit

    if (path := toolkit.find_ptxas()) is None:
        raise _Problem("not found", "pip install nvidia-cuda-nvcc")
    return path


def _cache() -> str:
    from bytewarp.core.cache.store import Entry, Store

    store, key = Store.default(), "0" * 64
    store.save(key, Entry("doctor"))
    if store.load(key) is None:
        cause = f"{store.folder} is not used: it is turned off, read-only, full, or writable by other users"
        raise _Problem(cause, "set BYTEWARP_CACHE_DIR to a private folder, and BYTEWARP_CACHE_SIZE above 0")
    return store.folder
