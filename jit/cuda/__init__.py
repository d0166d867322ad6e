"""The API of `numba.cuda`, with Numba's types, on bytewarp's compiler and runtime. It does not need Numba."""

import contextlib
import importlib
from typing import Any

from bytewarp.cuda import cg, errors, types
from bytewarp.cuda.arrays import (
    as_cuda_array,
    device_array,
    device_array_like,
    from_cuda_array_interface,
    is_cuda_array,
    managed_array,
    mapped,
    mapped_array,
    mapped_array_like,
    pinned,
    pinned_array,
    pinned_array_like,
    to_device,
)
from bytewarp.cuda.cudadrv import devicearray, devices, runtime
from bytewarp.cuda.cudadrv.devices import (
    detect,
    get_current_device,
    gpus,
    is_available,
    list_devices,
    require_context,
    select_device,
)
from bytewarp.cuda.cudadrv.devices import get_context as current_context
from bytewarp.cuda.cudadrv.devices import reset as close
from bytewarp.cuda.cudadrv.driver import profile_start, profile_stop, profiling
from bytewarp.cuda.cudadrv.error import CudaSupportError
from bytewarp.cuda.device import arithmetic, atomic
from bytewarp.cuda.device.arithmetic import brev, cbrt, clz, ffs, fma, popc, selp
from bytewarp.cuda.device.memory import carray, const, farray, local, shared
from bytewarp.cuda.device.threads import (
    activemask,
    all_sync,
    any_sync,
    ballot_sync,
    blockDim,
    blockIdx,
    eq_sync,
    grid,
    gridDim,
    gridsize,
    laneid,
    lanemask_lt,
    match_all_sync,
    match_any_sync,
    nanosleep,
    shfl_down_sync,
    shfl_sync,
    shfl_up_sync,
    shfl_xor_sync,
    syncthreads,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
    syncwarp,
    threadfence,
    threadfence_block,
    threadfence_system,
    threadIdx,
    warpsize,
)
from bytewarp.cuda.dispatcher import jit
from bytewarp.cuda.streams import (
    default_stream,
    event,
    event_elapsed_time,
    external_stream,
    legacy_default_stream,
    per_thread_default_stream,
    stream,
)
from bytewarp.cuda.transfers import In, InOut, Out
from bytewarp.cuda.types import typeof
from bytewarp.runtime import synchronize

__all__ = [
    "CudaSupportError", "In", "InOut", "Out", "activemask", "all_sync", "any_sync", "as_cuda_array", "atomic",
    "ballot_sync", "blockDim", "blockIdx", "brev", "carray", "cbrt", "cg", "close", "clz", "const", "current_context",
    "default_stream", "defer_cleanup", "detect", "device_array", "device_array_like", "devicearray", "devices",
    "eq_sync", "errors", "event", "event_elapsed_time", "external_stream", "farray", "ffs", "fma",
    "from_cuda_array_interface", "get_current_device", "gpus", "grid", "gridDim", "gridsize", "is_available",
    "is_cuda_array", "jit", "laneid", "lanemask_lt", "legacy_default_stream", "list_devices", "local", "managed_array",
    "mapped", "mapped_array", "mapped_array_like", "match_all_sync", "match_any_sync", "nanosleep",
    "per_thread_default_stream", "pinned", "pinned_array", "pinned_array_like", "popc", "profile_start", "profile_stop",
    "profiling", "require_context", "runtime", "select_device", "selp", "shared", "shfl_down_sync", "shfl_sync",
    "shfl_up_sync", "shfl_xor_sync", "stream", "synchronize", "syncthreads", "syncthreads_and", "syncthreads_count",
    "syncthreads_or", "syncwarp", "threadIdx", "threadfence", "threadfence_block", "threadfence_system", "to_device",
    "typeof", "types", "warpsize",
]  # fmt: skip

defer_cleanup = contextlib.nullcontext
is_supported_version = is_float16_supported = is_bfloat16_supported = is_available

_SUBMODULES = ("bf16", "compiler", "extending", "fp16", "libdevice", "random", "vectorizers")
_COMPILERS = ("compile", "compile_all", "compile_for_current_device", "compile_ptx", "compile_ptx_for_current_device")
_LOADED_ON_USE = {
    "install": ("installation", "install"),
    "bfloat16": ("bf16", "bfloat16"),
    "driver": ("cudadrv.driver", None),
    **dict.fromkeys(("reduce", "Reduce"), ("reduction", "Reduce")),
    **{name: ("linking", name) for name in ("declare_device", "CUSource", "PTXSource", "LTOIR")},
    **{name: ("compiler", name) for name in _COMPILERS},
    **{name: ("vectorizers", name) for name in ("vectorize", "guvectorize")},
    **{name: ("device.caching", name) for name in "ldca ldcg ldcs ldlu ldcv stwb stcg stcs stwt".split()},
    **{name: (name, None) for name in _SUBMODULES},
}


def __getattr__(name: str) -> Any:
    if name in _LOADED_ON_USE:
        path, attribute = _LOADED_ON_USE[name]
        module = importlib.import_module(f"{__name__}.{path}")
        return getattr(module, attribute) if attribute else module
    if name in arithmetic.VECTORS:
        return globals().setdefault(name, arithmetic.vector_type(name))
    if name in types.NAMES:
        return types.NAMES[name]
    raise AttributeError(f"bytewarp.cuda does not support {name!r}")
