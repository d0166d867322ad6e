"""The filters of `scipy.ndimage`, as reductions over the windows of a padded array. On the CPU, SciPy does them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, FLOAT, Node, Unsupported
from bytewarp.acceleration.operations.elementwise import has_non_finite
from bytewarp.acceleration.operations.registry import HOST, Handler, array_operand, do, handles_scipy, is_for_numpy

_MIN_SIGMA = 1e-15
_PADDING = {
    "reflect": "symmetric", "grid-mirror": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap",
    "grid-wrap": "wrap", "constant": "constant", "grid-constant": "constant",
}  # fmt: skip
"""The mode of `np.pad` for each of ndimage's."""


def refuse_non_finite(engine: Engine, array: Array) -> None:
    """Leave to the library an array whose nans and infinities would spread in a way that depends on its algorithm."""
    if array.dtype.kind == "f" and has_non_finite(engine, array):
        raise Unsupported("an operand holds a nan or an infinity")


def output_dtype(array: Array, output: Any, kinds: str = "f") -> np.dtype[Any]:
    """Return the dtype that ndimage's `output` asks for. Integers would show the order in which a sum is added."""
    model = array if output is None else output
    dtype: np.dtype[Any] = model.dtype if type(model) is np.ndarray else np.dtype(model)
    if array.dtype.kind not in "biuf" or dtype.kind not in kinds or np.float16 in (array.dtype, dtype):
        raise Unsupported(f"kernels do not filter {array.dtype} into {dtype}")
    if type(output) is np.ndarray and np.may_share_memory(array, output):
        raise Unsupported("`output` overlaps the input")
    return dtype


def into_output(engine: Engine, result: Array, output: Any) -> Array:
    if type(output) is not np.ndarray:
        return result
    if output.shape != result.shape:
        raise Unsupported("`output` has another shape")
    do(engine, operator.setitem, output, ..., result)
    return output


def fold_windows(
    engine: Engine, padded: Array, window: Array, term: Callable[[Node, Node], Node], ufunc: np.ufunc, dtype: Any
) -> Array:
    """Fold `term(element, window's element)` over each place at which the window fits in an array."""
    views = sliding_window_view(padded, window.shape)
    result = engine.new(views.shape[: padded.ndim], np.dtype(dtype)).root
    terms, axes = term(engine.load(views), engine.load(window)), tuple(range(padded.ndim, views.ndim))
    engine.reduce(terms, axes, result, ufunc)
    engine.report.deferred()
    return result


def product(element: Node, weight: Node) -> Node:
    return nodes.apply(np.multiply, FLOAT, nodes.cast(element, FLOAT), nodes.cast(weight, FLOAT))


def _product_unless_tiny(element: Node, weight: Node) -> Node:
    """A filter in several dimensions skips the weights that are about zero, and with them any nan."""
    counts = nodes.apply(np.greater, BOOL, nodes.apply(np.absolute, weight.dtype, weight), np.finfo(FLOAT).eps)
    return nodes.select(counts, product(element, weight), 0.0)


class _Filter:
    """One call of a filter. Each of its passes stores the output's dtype, as SciPy's do."""

    def __init__(self, engine: Engine, array: Array, output: Any, cval: float, kinds: str = "f") -> None:
        self.engine, self.dtype, self.cval = engine, output_dtype(array, output, kinds), float(cval)
        self._input, self._output = array, output

    def finish(self, result: Array) -> Array:
        if result is self._input:
            result = do(self.engine, np.array, result, self.dtype, order="C")
        return into_output(self.engine, result, self._output)

    def padded(self, array: Array, extents: Sequence[int], origins: Sequence[int], mode: str) -> Array:
        widths = [(n // 2 + origin, (n - 1) // 2 - origin) for n, origin in zip(extents, origins, strict=True)]
        if _PADDING[mode] != "constant":
            return do(self.engine, np.pad, array, widths, _PADDING[mode])  # type: ignore[no-any-return]
        with np.errstate(all="ignore"):
            if float(np.float64(self.cval).astype(array.dtype)) != self.cval:
                array = do(self.engine, np.asarray, array, FLOAT)
        return do(self.engine, np.pad, array, widths, constant_values=self.cval)  # type: ignore[no-any-return]

    def along(self, array: Array, weights: Any, axis: int, mode: str, origin: int = 0) -> Array:
        """Correlate with a vector."""
        window, origins = _on_axes(array, np.asarray(weights), (axis,), [origin])
        padded = self.padded(array, window.shape, origins, mode)
        return fold_windows(self.engine, padded, window, product, np.add, self.dtype)

    def mean(self, array: Array, extent: int, axis: int, mode: str, origin: int) -> Array:
        """Average by a running sum of what enters and leaves the window. A nan then spreads as it does in SciPy."""
        window, origins = _on_axes(array, np.empty(extent), (axis,), [origin])
        engine, lines = self.engine, self.padded(array, window.shape, origins, mode).swapaxes(0, axis)
        changes = do(engine, np.subtract, lines[extent:], lines[:-extent], dtype=FLOAT)
        changes = do(engine, np.concatenate, [lines[:extent], changes])
        totals = do(engine, np.cumsum, changes, 0)[extent - 1 :].swapaxes(0, axis)
        means = nodes.apply(np.divide, FLOAT, engine.load(totals), float(extent))
        return engine.result(nodes.cast(means, self.dtype))

    def extreme(self, ufunc: np.ufunc, array: Array, footprint: Array, origins: Sequence[int], mode: str) -> Array:
        padded = self.padded(array, footprint.shape, origins, mode)
        if padded.dtype != array.dtype and self.dtype.kind != "f" or np.isnan(self.cval):
            raise Unsupported("`cval` does not fit the dtype")
        neutral = nodes.scalar(np.float64(np.inf if ufunc is np.minimum else -np.inf))

        def term(element: Node, inside: Node) -> Node:
            return nodes.select(inside, nodes.cast(element, FLOAT), neutral)

        return fold_windows(self.engine, padded, footprint, term, ufunc, self.dtype)


def _on_axes(array: Array, window: Array, axes: Sequence[int], origins: Sequence[int]) -> tuple[Array, list[int]]:
    """Return a window and its origins with an entry for every axis of an array, given those for some ascending axes."""
    axes = normalize_axis_tuple(axes, array.ndim)
    if window.ndim != len(axes) or not window.size or window.dtype.kind not in "biuf" or [*axes] != sorted(axes):
        raise Unsupported("the window is not of real numbers, with an extent for each of some ascending axes")
    given = dict(zip(axes, map(operator.index, origins), strict=True))
    index = tuple(slice(None) if axis in given else None for axis in range(array.ndim))
    return window[index], [given.get(axis, 0) for axis in range(array.ndim)]


def _per_axis(array: Array, axes: Any, *settings: Any) -> Iterator[tuple[Any, ...]]:
    """Pair each axis with its settings, each of which is one value for all axes or a sequence."""
    axes = range(array.ndim) if axes is None else normalize_axis_tuple(axes, array.ndim)
    return zip(axes, *(each if np.ndim(each) else [each] * len(axes) for each in settings), strict=True)


def _register(name: str, handler: Handler, *bound: Any) -> None:
    """Register a filter, which is then given only inputs that are worth kernels."""

    @handles_scipy(f"ndimage.{name}")
    def checked(engine: Engine, input: Any, *settings: Any, **keywords: Any) -> Any:
        array, given = array_operand(input), (*settings, *keywords.values())
        if any(type(item) is np.ndarray for value in given if type(value) in (list, tuple) for item in value):
            raise Unsupported("a setting is a sequence of arrays")
        others = [value for value in given if type(value) is np.ndarray]
        if is_for_numpy(engine, array, *others):
            for other in others:
                if other.shape == array.shape:  # It may be the output.
                    engine.expose(other, written=True)
            return HOST
        for other in others:
            if other.ndim == 1 and other.size <= array.ndim:  # It may hold a setting for each axis.
                engine.expose(other)
        return handler(*bound, engine, array, *settings, **keywords)


def _correlate(
    flips: bool, engine: Engine, array: Array, weights: Any, output: Any = None, mode: str = "reflect",
    cval: float = 0.0, origin: Any = 0, *, axes: Any = None,
) -> Array:  # fmt: skip
    passes = _Filter(engine, array, output, cval)
    window, origins = _on_axes(array, array_operand(weights), *zip(*_per_axis(array, axes, origin), strict=True))
    if flips:
        window, origins = np.flip(window), [n % 2 - 1 - each for n, each in zip(window.shape, origins, strict=True)]
    padded = passes.padded(array, window.shape, origins, mode)
    return passes.finish(fold_windows(engine, padded, window, _product_unless_tiny, np.add, passes.dtype))


def _correlate_1d(
    flips: bool, engine: Engine, array: Array, weights: Any, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: float = 0.0, origin: int = 0,
) -> Array:  # fmt: skip
    passes, weights = _Filter(engine, array, output, cval), array_operand(weights)
    if flips:
        weights, origin = weights[::-1], len(weights) % 2 - 1 - origin
    return passes.finish(passes.along(array, weights, axis, mode, origin))


def _gaussian_weights(sigma: float, order: int, radius: int) -> Array:
    """The derivatives of a Gaussian are its products with Hermite polynomials."""
    if order < 0 or radius < 0:
        raise Unsupported("the order or the radius is negative")
    x = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-0.5 * x * x)
    weights: Array = np.polynomial.hermite_e.hermeval(x, [0] * order + [sigma**-order]) * bell / bell.sum()
    return weights


def _gaussian(
    engine: Engine, array: Array, sigma: Any, order: Any = 0, output: Any = None, mode: Any = "reflect",
    cval: float = 0.0, truncate: float = 4.0, *, radius: Any = None, axes: Any = None,
) -> Array:  # fmt: skip
    passes = _Filter(engine, array, output, cval)
    for axis, width, derivative, border, reach in _per_axis(array, axes, sigma, order, mode, radius):
        if width > _MIN_SIGMA:
            reach = int(truncate * float(width) + 0.5) if reach is None else operator.index(reach)
            array = passes.along(array, _gaussian_weights(float(width), derivative, reach), axis, border)
    return passes.finish(array)


def _gaussian_1d(engine: Engine, array: Array, sigma: float, axis: int = -1, *settings: Any, **keywords: Any) -> Array:
    if not float(sigma) > _MIN_SIGMA:
        raise Unsupported("sigma is not positive")
    return _gaussian(engine, array, sigma, *settings, **keywords, axes=operator.index(axis))


def _uniform(
    engine: Engine, array: Array, size: Any = 3, output: Any = None, mode: Any = "reflect", cval: float = 0.0,
    origin: Any = 0, *, axes: Any = None,
) -> Array:  # fmt: skip
    passes = _Filter(engine, array, output, cval)
    for axis, extent, border, shift in _per_axis(array, axes, size, mode, origin):
        if extent > 1:
            array = passes.mean(array, operator.index(extent), axis, border, shift)
    return passes.finish(array)


def _edges(
    smoothing: Sequence[float], engine: Engine, array: Array, axis: int = -1, output: Any = None,
    mode: Any = "reflect", cval: float = 0.0,
) -> Array:  # fmt: skip
    passes, modes, axis = (
        _Filter(engine, array, output, cval),
        dict(_per_axis(array, None, mode)),
        range(array.ndim)[axis],
    )
    array = passes.along(array, (-1.0, 0.0, 1.0), axis, modes.pop(axis))
    for other, border in modes.items():
        array = passes.along(array, smoothing, other, border)
    return passes.finish(array)


def _laplace(
    engine: Engine, array: Array, output: Any = None, mode: Any = "reflect", cval: float = 0.0, *, axes: Any = None
) -> Array:
    passes = _Filter(engine, array, output, cval)
    terms = [passes.along(array, (1.0, -2.0, 1.0), axis, border) for axis, border in _per_axis(array, axes, mode)]
    return passes.finish(functools.reduce(functools.partial(do, engine, np.add), terms))


def _extreme(
    ufunc: np.ufunc, engine: Engine, array: Array, size: Any = None, footprint: Any = None, output: Any = None,
    mode: Any = "reflect", cval: float = 0.0, origin: Any = 0, *, axes: Any = None,
) -> Array:  # fmt: skip
    passes = _Filter(engine, array, output, cval, "biuf")
    if (size is None) == (footprint is None) or (passes.dtype != array.dtype and passes.dtype.kind != "f"):
        raise Unsupported("kernels take either a size or a footprint, and keep the dtype of integers")
    refuse_non_finite(engine, array)
    if footprint is not None:
        engine.expose(footprint := array_operand(footprint))
        if not footprint.any():
            raise Unsupported("the footprint is empty")
        window, origins = _on_axes(array, footprint != 0, *zip(*_per_axis(array, axes, origin), strict=True))
        return passes.finish(passes.extreme(ufunc, array, window, origins, mode))
    for axis, extent, border, shift in _per_axis(array, axes, size, mode, origin):
        if extent > 1:
            array = passes.extreme(ufunc, array, *_on_axes(array, np.ones(extent, bool), (axis,), [shift]), border)
    return passes.finish(array)


_register("correlate", _correlate, False)
_register("convolve", _correlate, True)
_register("correlate1d", _correlate_1d, False)
_register("convolve1d", _correlate_1d, True)
_register("gaussian_filter", _gaussian)
_register("gaussian_filter1d", _gaussian_1d)
_register("uniform_filter", _uniform)
_register("sobel", _edges, (1.0, 2.0, 1.0))
_register("prewitt", _edges, (1.0, 1.0, 1.0))
_register("laplace", _laplace)
_register("minimum_filter", _extreme, np.minimum)
_register("maximum_filter", _extreme, np.maximum)
