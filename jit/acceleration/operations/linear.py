"""Matrix products and Fourier transforms, through the kernel library. On the CPU, NumPy does them."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from bytewarp import kernels
from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, Unsupported
from bytewarp.acceleration.arrays.orders import Order, miniature, order_like, order_of
from bytewarp.acceleration.operations.elementwise import anywhere
from bytewarp.acceleration.operations.registry import HOST, array_operand, do, handles, on_host, refuse
from bytewarp.errors import LaunchError

TRANSFORM_WEIGHT = 20
_MAX_UNROLLED_DEPTH = 8
_PRODUCTS_PER_WEIGHT = 16
"""The multiplications that a threaded BLAS does in the time of one unit of weight."""


def _into(out: Any, function: Any, *arguments: Any) -> None:
    function(*arguments, out=out)


def library(engine: Engine, function: Any, inputs: list[Array], result: Array, weight: float, *options: Any) -> Array:
    """Fill a new array by a function of `bytewarp.kernels`. `weight` is NumPy's work for each of its elements."""
    views, target = [engine.view(engine.load(array)) for array in inputs], engine.load(result)
    try:
        engine.report.perform(_into, (engine.view(target, overwritten=True), function, *views, *options))
    except LaunchError as error:  # The library has written nothing, and NumPy has an error of its own.
        raise Unsupported(str(error)) from None
    engine.report.weigh(result.size, result.itemsize, weight)
    engine.wrote(target)
    engine.report.note(f"{engine.report.place}: bytewarp.kernels.{function.__name__}")
    return result


def refuse_infinities(engine: Engine, *operands: Array) -> None:
    """Leave infinities to NumPy: which parts of a complex result they make nans depends on the algorithm.

    The search waits for the device, and so would end a replay. It is made only where the host must send elements.
    """
    if any(buffer.external for buffer in engine.buffers.values()):
        return
    for array in operands:
        if array.size < engine.smallest and not engine.is_away(array):
            found = bool(np.isinf(array).any())
        else:
            sent = engine.report.sent
            engine.view(load := engine.load(array))
            found = engine.report.sent > sent and anywhere(engine, nodes.apply(np.isinf, BOOL, load))
        if found:
            raise Unsupported("an operand holds an infinity")


@handles(np.matmul, operator.matmul)
def _matmul(engine: Engine, a: Any, b: Any, /, out: Any = None) -> Any:
    a, b = array_operand(a), array_operand(b)
    if out is not None:
        product = do(engine, np.matmul, a, b)
        if type(product) is not np.ndarray or (product.shape, product.dtype) != (out.shape, out.dtype):
            raise Unsupported("`out` has another shape or dtype")
        do(engine, operator.setitem, out, ..., product)
        return out
    left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    if left.shape[-1] != right.shape[-2]:
        raise Unsupported("the shapes do not match")
    shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])
    if engine.leaves_to_numpy(math.prod(shape) * left.shape[-1] // 8 or min(a.size, b.size, 1), [a, b]):
        return HOST
    dtype, depth, weight = np.result_type(a, b), left.shape[-1], left.shape[-1] / _PRODUCTS_PER_WEIGHT
    passes = max(1, math.prod(shape) * weight / max(a.size, b.size))
    if a.ndim > 2 and b.ndim == 2 and a.flags.c_contiguous:  # NumPy would make a product of each matrix.
        product = do(engine, np.matmul, a.reshape(-1, depth), b)
        engine.report.weigh(product.size, dtype.itemsize, 4 * weight / a.shape[-2])
        return product.reshape(shape)
    is_stack = min(a.ndim, b.ndim) > 1 and len(shape) > 2 and max(depth, *shape[-2:]) <= _MAX_UNROLLED_DEPTH
    if is_stack and depth and dtype.kind in "iuf" and dtype != np.float16:
        pairs = [(engine.load(a[..., k, None]), engine.load(b[..., k, None, :])) for k in range(depth)]
        terms = [nodes.joined(np.multiply, [nodes.cast(factor, dtype) for factor in pair]) for pair in pairs]
        return engine.result(nodes.joined(np.add, terms), _order_of_product(np.matmul, a, b))
    # BLAS would have the larger operand stored first, and a product with a vector can compute it on the way.
    has_vector = 1 in (left.shape[-2], right.shape[-1])
    fuses = has_vector and dtype.char in "fd" and engine.is_temporary(max(a, b, key=np.size))
    if not (engine.on_gpu or fuses) or engine.is_cheaper_on_host(passes, a, b):
        engine.report.waits += not engine.mirrored  # BLAS's threads spin on, and hold up the next kernels.
        return on_host(engine, a, b)
    if dtype.kind == "c":
        refuse_infinities(engine, a, b)
    order = None if len(shape) < 2 else _order_of_product(np.matmul, a, b)
    if b.ndim == 1:
        product = do(engine, np.sum, do(engine, np.multiply, a, b), -1, dtype)
    elif a.ndim == 1:
        product = do(engine, np.sum, do(engine, np.multiply, a[:, None], b), -2, dtype)
    elif dtype.kind not in "fc" or fuses:
        product = _sum_of_terms(engine, a, b, dtype)
    else:
        inputs = [do(engine, np.asarray, array, dtype) for array in (a, b)]
        return library(engine, kernels.matmul, inputs, engine.new(shape, dtype, order).root, weight)
    return _laid_out(engine, product, order) if shape else product


def _sum_of_terms(engine: Engine, a: Array, b: Array, dtype: np.dtype[Any]) -> Any:
    """Multiply matrices by a reduction. One that meets a single row or column is not viewed, so that it can fuse."""
    if 1 in (a.shape[-2], b.shape[-1]):
        factors, axis = ((a, b.swapaxes(-1, -2)), -1) if b.shape[-1] == 1 else ((a.swapaxes(-1, -2), b), -2)
        return do(engine, np.sum, do(engine, np.multiply, *factors), axis, dtype, keepdims=True)
    return do(engine, np.sum, do(engine, np.multiply, a[..., None], b[..., None, :, :]), -2, dtype)


def _order_of_product(function: Any, *operands: Array) -> Order:
    """Return the order in which NumPy lays out a product."""
    return _modelled_order(function, *[(array.shape, array.strides, array.dtype) for array in operands])


@functools.lru_cache(maxsize=1024)
def _modelled_order(function: Any, *layouts: tuple[Any, ...]) -> Order:
    return order_of(function(*(np.zeros_like(miniature(shape, strides), dtype) for shape, strides, dtype in layouts)))


def _laid_out(engine: Engine, array: Array, order: Order) -> Array:
    return array if order_of(array) == order else engine.result(engine.node(array), order)


@handles(np.dot, "dot")
def _dot(engine: Engine, a: Any, b: Any, out: Any = None) -> Any:
    refuse(out=out)
    a, b = array_operand(a), array_operand(b)
    if not a.ndim or not b.ndim:
        product = do(engine, np.multiply, a, b)
        return product if product.ndim < 2 else _laid_out(engine, product, _order_of_product(np.dot, a, b))
    if a.ndim > 2 or b.ndim > 2:
        return do(engine, np.ascontiguousarray, do(engine, np.tensordot, a, b, (-1, max(b.ndim - 2, 0))))
    return _matmul(engine, a, b)


@handles(np.vdot)
def _vdot(engine: Engine, a: Any, b: Any, /) -> Any:
    a, b = (do(engine, np.ravel, array_operand(array)) for array in (a, b))
    return do(engine, np.matmul, do(engine, np.conjugate, a) if a.dtype.kind == "c" else a, b)


def _transform(
    name: str, engine: Engine, a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None
) -> Any:
    if out is not None and type(out) is not np.ndarray:
        raise Unsupported("`out` is not a plain array")
    a = array_operand(a)
    if engine.leaves_to_numpy(a.size, [a], out):
        return HOST
    if not engine.on_gpu:
        return on_host(engine, a, written=out)
    if a.dtype == np.float16 or (name == "rfft" and a.dtype.kind == "c"):
        raise Unsupported(f"the kernels have no {name} of {a.dtype}")
    refuse_infinities(engine, a)
    dtype = np.result_type(a.dtype if a.dtype.kind in "fc" else float, 1j)
    length = operator.index(n) if n is not None else 2 * (a.shape[axis] - 1) if name == "irfft" else a.shape[axis]
    shape = list(a.shape)
    shape[axis] = length // 2 + 1 if name == "rfft" else length
    if name == "irfft":
        a, dtype = do(engine, np.asarray, a, dtype), np.finfo(dtype).dtype
    if out is not None and (out.shape, out.dtype) != (tuple(shape), dtype):
        raise Unsupported("`out` is not of the result's shape and dtype")
    result = engine.new(tuple(shape), dtype, order_like(a, "K")).root
    result = library(engine, getattr(kernels, name), [a], result, TRANSFORM_WEIGHT, length, axis, norm)
    if out is None:
        return result
    do(engine, np.copyto, out, result)
    return out


for _name in ("fft", "ifft", "rfft", "irfft"):
    handles(getattr(np.fft, _name))(functools.partial(_transform, _name))
