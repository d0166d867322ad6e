"""The machine under test and arrays on it: torch tensors on a GPU, NumPy arrays without one."""

import functools
import importlib
import importlib.util
import os
import platform
import re
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

T = TypeVar("T")


def optional(module: str) -> ModuleType | None:
    """Import a peer's package, or return None when it is not installed."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        return None
    if module == "numba.cuda" and not hasattr(np, "row_stack"):
        np.row_stack = np.vstack  # NumPy 2.5 dropped the name, and numba-cuda 0.30 still imports it.
    return importlib.import_module(module)


def _choose_target() -> str:
    wanted = os.environ.get("BYTEWARP_TARGET")
    torch = None if wanted == "cpu" else optional("torch")
    if torch is not None and torch.cuda.is_available():
        return "cuda"
    if wanted == "cuda":
        raise RuntimeError("BYTEWARP_TARGET=cuda, but the GPU benchmarks need a GPU and PyTorch built for CUDA")
    return "cpu"


# Pinned, so that a kernel given NumPy arrays runs where the report says that it ran.
os.environ["BYTEWARP_TARGET"] = _choose_target()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX would leave no memory for the other sides.
gpu = os.environ["BYTEWARP_TARGET"] == "cuda"
xp: Any = importlib.import_module("torch" if gpu else "numpy")
_generator = np.random.default_rng()


@functools.cache
def name(with_host: bool) -> str:
    """Return the card's name, and the processor's if that is timed too."""
    listing = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", listing.read_text() if listing.exists() else "", re.MULTILINE)
    processor = f"{model[1] if model else platform.processor() or platform.machine()}, {os.cpu_count()} threads"
    return xp.cuda.get_device_name() + (f" (host: {processor})" if with_host else "") if gpu else processor


def choose(on_gpu: T, on_cpu: T) -> T:
    """Return the size, or anything else, that suits this machine."""
    return on_gpu if gpu else on_cpu


def dtype_named(dtype: str) -> Any:
    return getattr(xp, dtype) if gpu else np.dtype(getattr(ml_dtypes, dtype, dtype))


def empty(shape: int | tuple[int, ...], dtype: str = "float32") -> Any:
    return xp.empty(shape, dtype=dtype_named(dtype), **choose({"device": "cuda"}, {}))


def random(shape: int | tuple[int, ...], dtype: str = "float32") -> Any:
    """Return fresh, normally distributed numbers."""
    if gpu:
        return xp.randn(shape, dtype=dtype_named(dtype), device="cuda")
    values = _generator.standard_normal(shape)
    if dtype.startswith("complex"):
        values = values + 1j * _generator.standard_normal(shape)
    return values.astype(dtype_named(dtype))


def array(values: Any) -> Any:
    """Return any library's array as this machine's kind, without a copy where it is already there."""
    if not gpu:
        return np.asarray(values.to_host() if hasattr(values, "to_host") else values)
    if isinstance(values, xp.Tensor | np.ndarray) or not hasattr(values, "__dlpack__"):
        return xp.as_tensor(values, device="cuda")
    return xp.from_dlpack(values)


def wide(values: Any) -> Any:
    """Return an array as float64 or complex128, in which to compute a reference."""
    values = array(values)
    if gpu:
        return values.to(xp.complex128 if values.is_complex() else xp.float64)
    return values.astype(np.complex128 if np.iscomplexobj(values) else np.float64)


def poison(values: Any) -> None:
    """Fill an output with what no kernel should leave there."""
    values = array(values)
    values[...] = 113 if "int" in str(values.dtype) or "bool" in str(values.dtype) else float("nan")


def relative_error(result: Any, reference: Any) -> float:
    """Return ‖result − reference‖ / ‖reference‖, or the largest such error over a tuple of results."""
    if isinstance(reference, tuple):
        return float(np.max([relative_error(*pair) for pair in zip(result, reference, strict=True)]))
    result, reference = wide(result), wide(reference)
    if result.shape != reference.shape:
        raise AssertionError(f"the result has shape {tuple(result.shape)}, not {tuple(reference.shape)}")
    return float(xp.linalg.norm((result - reference).ravel())) / float(xp.linalg.norm(reference.ravel()))


def synchronize() -> None:
    if gpu:
        xp.cuda.synchronize()


def release_memory() -> None:
    """Hand torch's cached blocks back, so that parallel runs and other libraries have room."""
    if gpu:
        xp.cuda.empty_cache()
