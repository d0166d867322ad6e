"""The transforms of `scipy.fft`, and the convolutions of `scipy.signal`. On the CPU, SciPy does them."""

from __future__ import annotations

import functools
import operator
import sys
from typing import Any

import numpy as np

from bytewarp import kernels
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.operations.filters import fold_windows, product
from bytewarp.acceleration.operations.linear import TRANSFORM_WEIGHT, library, refuse_infinities
from bytewarp.acceleration.operations.registry import HOST, array_operand, do, handles_scipy, is_for_numpy, refuse
from bytewarp.kernels.fourier.shapes import Transform, convolution_result


def _integers(values: Any) -> tuple[int, ...] | None:
    """SciPy takes one number for a sequence of one."""
    if type(values) is np.ndarray:
        raise Unsupported("the lengths or the axes are an array")
    return None if values is None else tuple(map(operator.index, values if np.ndim(values) else [values]))


def _has_repeats(axes: tuple[int, ...] | None, array: Array) -> bool:
    return axes is not None and len({axis % array.ndim for axis in axes}) < len(axes)


def _transform(
    name: str, engine: Engine, x: Any, s: Any = None, axes: Any = None, norm: Any = None, overwrite_x: bool = False,
    workers: Any = None, *, plan: Any = None,
) -> Any:  # fmt: skip
    refuse(plan=plan)
    x, s, axes = array_operand(x), _integers(s), _integers(axes)
    if is_for_numpy(engine, x):
        engine.expose(x, written=bool(overwrite_x))
        return HOST
    if x.dtype == np.float16 or _has_repeats(axes, x) or workers == 0:
        raise Unsupported(f"the kernels have no {name} with these arguments")
    refuse_infinities(engine, x)
    shape, dtype = Transform(name.startswith("i"), "r" in name).result(x, s, axes)
    if name == "irfft":
        x = do(engine, np.asarray, x, np.result_type(dtype, 1j))
    result = engine.new(shape, dtype).root
    return library(engine, getattr(kernels, f"{name}n"), [x], result, TRANSFORM_WEIGHT, s, axes, norm)


def _transform_1d(name: str, engine: Engine, x: Any, n: Any = None, axis: int = -1, *rest: Any, **keywords: Any) -> Any:
    if n is not None and operator.index(n) < 1:
        raise Unsupported("the length is not positive")
    return _transform(name, engine, x, n, operator.index(axis), *rest, **keywords)


def _transform_2d(
    name: str, engine: Engine, x: Any, s: Any = None, axes: Any = (-2, -1), *rest: Any, **keywords: Any
) -> Any:
    return _transform(name, engine, x, s, axes, *rest, **keywords)


for _name in ("fft", "ifft", "rfft", "irfft"):
    for _suffix, _handler in (("", _transform_1d), ("2", _transform_2d), ("n", _transform)):
        handles_scipy(f"fft.{_name}{_suffix}")(functools.partial(_handler, _name))


def _shift(sign: int, engine: Engine, x: Any, axes: Any = None) -> Any:
    x = array_operand(x)
    axes = tuple(range(x.ndim)) if axes is None else _integers(axes)
    return do(engine, np.roll, x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


handles_scipy("fft.fftshift")(functools.partial(_shift, 1))
handles_scipy("fft.ifftshift")(functools.partial(_shift, -1))


def _is_for_scipy(engine: Engine, x: Array, y: Array) -> bool:
    return is_for_numpy(engine, *sorted((x, y), key=lambda array: (array.size, engine.is_away(array)), reverse=True))


@handles_scipy("signal.fftconvolve", "signal.oaconvolve")
def _fft_convolve(engine: Engine, in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    x, y, axes = array_operand(in1), array_operand(in2), _integers(axes)
    if _is_for_scipy(engine, x, y):
        return HOST
    lengths = [min(x.shape[axis], y.shape[axis]) for axis in (range(x.ndim) if axes is None else axes)]
    # Where no axis needs a transform, SciPy only multiplies, which keeps integers.
    if np.float16 in (x.dtype, y.dtype) or _has_repeats(axes, x) or max(lengths) < 2:
        raise Unsupported("the kernels have no convolution with these arguments")
    refuse_infinities(engine, x, y)
    result = engine.new(*convolution_result(x, y, mode, axes)).root
    return library(engine, kernels.convolve, [x, y], result, 3 * TRANSFORM_WEIGHT, mode, axes)


def _convolve(correlates: bool, engine: Engine, in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """The method is SciPy's choice, since it decides how errors of rounding, and nans, spread."""
    x, y = array_operand(in1), array_operand(in2)
    if _is_for_scipy(engine, x, y):
        return HOST
    dtype = np.result_type(x, y)
    if dtype.kind not in "fc" or dtype == np.float16 or x.ndim != y.ndim:
        raise Unsupported("kernels convolve floats and complex numbers, in arrays with as many axes")
    if correlates:
        y = do(engine, np.conjugate, np.flip(y)) if y.dtype.kind == "c" else np.flip(y)
    if method == "auto":
        models = np.broadcast_to(0.0, x.shape), np.broadcast_to(0.0, y.shape)
        method = sys.modules["scipy.signal"].choose_conv_method(*models, mode)
    if method == "fft":
        return do(engine, np.asarray, _fft_convolve(engine, x, y, mode), dtype)
    if method != "direct" or dtype.kind == "c" or any(map(operator.lt, x.shape, y.shape)):
        raise Unsupported("kernels convolve directly only real arrays, of which the second is the smaller")
    widths = [{"full": (n - 1, n - 1), "same": (n // 2, (n - 1) // 2), "valid": (0, 0)}[mode] for n in y.shape]
    padded = x if mode == "valid" else do(engine, np.pad, x, widths)
    return fold_windows(engine, padded, np.flip(y), product, np.add, dtype)


handles_scipy("signal.convolve")(functools.partial(_convolve, False))
handles_scipy("signal.correlate")(functools.partial(_convolve, True))
