"""bytewarp compiles ordinary Python functions into CUDA kernels.

Each name is imported on first use, so that importing the package loads neither the compiler nor the driver. Type
checkers read `__init__.pyi`, which `make generate` writes from the table here.
"""

import importlib.util
from typing import Any

from bytewarp.lowering import intrinsics as _intrinsics

__version__ = "0.1.0"

_EXPORTS = {
    "core.decorator": "kernel",
    "core.kernel": "Kernel",
    "core.arguments.annotations": "Const",
    "core.arguments.notation": "argument_type",
    "core.tensor_map": "TensorMap",
    "dtypes": "bfloat16 float8_e4m3fn float8_e5m2",
    "tuning.tuner": "autotune",
    "lowering.passes": "DEFAULT_PASSES",
    "runtime": "DeviceArray to_device asarray empty zeros pinned pin Stream current_stream Event Graph synchronize "
    "Device gpus get_device set_device current_device Call",
    "backward": "gradients",
    "lowering.gradients.markers": "derivative stop_gradient",
    "lowering.gradients.tangents": "value_and_derivative",
    "acceleration.decorator": "accelerate",
    "acceleration.loops.nest": "prange",
    "acceleration.vectorize": "vectorize",
    "errors": "Error CompileError SafetyError LaunchError KernelError PerformanceWarning PrecisionWarning",
    "tracer.library.compile_time": "unroll static_assert checked fastmath",
    "lowering.safety.ownership": "DisjointSlice ThreadIndex thread_index unsafe",
    **{f"lowering.intrinsics.{module}": names for module, names in _intrinsics.EXPORTS.items()},
}
"""Every public name, by the module from which it is imported."""

_HOMES = {name: f"{__name__}.{module}" for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        value = globals()[name] = getattr(__import__(_HOMES[name], fromlist=[name]), name)
        return value
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "errors", "kernels", "__version__"]
