"""bytewarp compiles ordinary Python functions into CUDA kernels.

Each name is imported on first use, so that importing the package loads neither the compiler nor the driver.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bytewarp import errors as errors
    from bytewarp import kernels as kernels
    from bytewarp.acceleration.decorator import accelerate as accelerate
    from bytewarp.acceleration.loops.nest import prange as prange
    from bytewarp.acceleration.vectorize import vectorize as vectorize
    from bytewarp.core.arguments.annotations import Const as Const
    from bytewarp.core.arguments.notation import argument_type as argument_type
    from bytewarp.core.decorator import kernel as kernel
    from bytewarp.core.kernel import Kernel as Kernel
    from bytewarp.core.tensor_map import TensorMap as TensorMap
    from bytewarp.errors import CompileError as CompileError
    from bytewarp.errors import Error as Error
    from bytewarp.errors import KernelError as KernelError
    from bytewarp.errors import LaunchError as LaunchError
    from bytewarp.errors import PerformanceWarning as PerformanceWarning
    from bytewarp.errors import PrecisionWarning as PrecisionWarning
    from bytewarp.errors import SafetyError as SafetyError
    from bytewarp.lowering.intrinsics import *  # noqa: F403
    from bytewarp.lowering.passes import DEFAULT_PASSES as DEFAULT_PASSES
    from bytewarp.lowering.safety.ownership import DisjointSlice as DisjointSlice
    from bytewarp.lowering.safety.ownership import ThreadIndex as ThreadIndex
    from bytewarp.lowering.safety.ownership import thread_index as thread_index
    from bytewarp.lowering.safety.ownership import unsafe as unsafe
    from bytewarp.runtime import Call as Call
    from bytewarp.runtime import Device as Device
    from bytewarp.runtime import DeviceArray as DeviceArray
    from bytewarp.runtime import Event as Event
    from bytewarp.runtime import Graph as Graph
    from bytewarp.runtime import Stream as Stream
    from bytewarp.runtime import asarray as asarray
    from bytewarp.runtime import current_device as current_device
    from bytewarp.runtime import current_stream as current_stream
    from bytewarp.runtime import empty as empty
    from bytewarp.runtime import get_device as get_device
    from bytewarp.runtime import gpus as gpus
    from bytewarp.runtime import pin as pin
    from bytewarp.runtime import pinned as pinned
    from bytewarp.runtime import set_device as set_device
    from bytewarp.runtime import synchronize as synchronize
    from bytewarp.runtime import to_device as to_device
    from bytewarp.runtime import zeros as zeros
    from bytewarp.tracer.library.compile_time import checked as checked
    from bytewarp.tracer.library.compile_time import static_assert as static_assert
    from bytewarp.tracer.library.compile_time import unroll as unroll
    from bytewarp.tuning.tuner import autotune as autotune

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "acceleration.decorator": "accelerate",
    "acceleration.loops.nest": "prange",
    "acceleration.vectorize": "vectorize",
    "core.arguments.annotations": "Const",
    "core.arguments.notation": "argument_type",
    "errors": "CompileError Error KernelError LaunchError PerformanceWarning PrecisionWarning SafetyError",
    "core.decorator": "kernel",
    "core.kernel": "Kernel",
    "lowering.passes": "DEFAULT_PASSES",
    "lowering.safety.ownership": "DisjointSlice ThreadIndex thread_index unsafe",
    "runtime": "Call Device DeviceArray Event Graph Stream asarray current_device current_stream empty "
    "get_device gpus pin pinned set_device synchronize to_device zeros",
    "core.tensor_map": "TensorMap",
    "tracer.library.compile_time": "checked static_assert unroll",
    "tuning.tuner": "autotune",
}
_HOST_NAMES = {name: f"bytewarp.{module}" for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
_SUBPACKAGES = ("cuda", "cpp", "errors", "extend", "kernels", "torch")
_LAYERS = ("lowering", "runtime", "tracer")


def _public_names() -> dict[str, str]:
    from bytewarp.lowering.intrinsics import PUBLIC

    return {**_HOST_NAMES, **PUBLIC}


def _resolve(name: str) -> Any:
    if name == "__all__":
        return sorted(_public_names())
    if name in _SUBPACKAGES + _LAYERS:
        return importlib.import_module(f"bytewarp.{name}")
    home = None if name.startswith("_") else _HOST_NAMES.get(name) or _public_names().get(name)
    if home is None:
        raise AttributeError(f"module 'bytewarp' has no attribute {name!r}")
    module = importlib.import_module(home)
    value = globals()[name] = getattr(module, name, module)
    return value


def __dir__() -> list[str]:
    return sorted({*_public_names(), "errors", "kernels", "__version__"})


# Type checkers must not see this, or they would accept any misspelt name.
if not TYPE_CHECKING:
    __getattr__ = _resolve
