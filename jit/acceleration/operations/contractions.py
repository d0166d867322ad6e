"""Sums of products other than `@`: `einsum`, `tensordot`, `inner` and convolutions."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import string
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array, Shape
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import LOAD, Node, Unsupported
from bytewarp.acceleration.arrays.orders import miniature, order_of
from bytewarp.acceleration.operations.elementwise import deliver, has_non_finite
from bytewarp.acceleration.operations.launching import flat, launch
from bytewarp.acceleration.operations.registry import HOST, array_operand, do, handles, on_host

_MIN_MATRIX_EXTENT = 6
_MIN_OUTPUTS = 256


@functools.lru_cache(maxsize=256)
def _parse(subscripts: str, ranks: Shape) -> tuple[tuple[str, ...], str]:
    """Return a letter for every axis of each operand, and of the result. NumPy has checked the subscripts."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(sorted(set(string.ascii_letters) - set(subscripts)))[: max(hidden)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    spelled = (term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True))
    return tuple(spelled), output.replace("...", spare)


def _aligned(array: Array, term: str, letters: str) -> Array:
    """Return a view with an axis for each of the letters."""
    view = np.einsum(f"{term}->{''.join(letter for letter in letters if letter in term)}", array) if term else array
    return view[(*(slice(None) if letter in term else None for letter in letters), ...)]


def _joint(arrays: list[Array]) -> Shape:
    return np.broadcast_shapes(*(array.shape for array in arrays))


def _sum_of_products(engine: Engine, factors: list[Array], axes: Shape, dtype: np.dtype[Any]) -> Array:
    shape = _joint(factors)
    product = nodes.joined(np.multiply, [nodes.cast(engine.node(factor, shape), dtype) for factor in factors])
    if not axes:
        return engine.result(product)
    total = engine.new(tuple(1 if axis in axes else extent for axis, extent in enumerate(shape)), dtype).root
    engine.reduce(nodes.cast(product, nodes.total_dtype(np.add, dtype)), axes, total, np.add)
    engine.report.deferred()
    return total


def _roles(left: Array, right: Array, axes: Shape) -> list[list[int]] | None:
    """Return the batch, row, summed and column axes, if the two are worth multiplying as matrices."""
    roles: list[list[int]] = [[], [], [], []]
    for axis, (own, other) in enumerate(zip(left.shape, right.shape, strict=True)):
        if axis in axes and own != other:
            return None
        roles[2 if axis in axes else 0 if own == other else 1 if other == 1 else 3].append(axis)
    shape = _joint([left, right])
    return roles if all(math.prod(shape[axis] for axis in role) >= _MIN_MATRIX_EXTENT for role in roles[1:]) else None


def _as_matrices(engine: Engine, left: Array, right: Array, roles: list[list[int]], dtype: np.dtype[Any]) -> Array:
    batch, rows, summed, columns = roles
    shape = _joint([left, right])
    count, height, depth, width = (math.prod(shape[axis] for axis in role) for role in roles)
    left = do(engine, np.reshape, left.transpose(batch + rows + summed + columns), (count, height, depth))
    right = do(engine, np.reshape, right.transpose(batch + rows + summed + columns), (count, depth, width))
    product: Array = do(engine, np.matmul, do(engine, np.asarray, left, dtype), do(engine, np.asarray, right, dtype))
    order = batch + rows + columns + summed
    return product.reshape([1 if axis in summed else shape[axis] for axis in order]).transpose(np.argsort(order))


def as_matrix_product(engine: Engine, terms: Node, axes: Shape) -> Array | None:
    """Return the sum of an expression, with its axes kept, if it is a matrix product that is spelled out."""
    if terms.function is not np.multiply or terms.dtype not in (np.float32, np.float64):
        return None
    loads = [node.arguments[0] if node.function is terms.dtype.type else node for node in terms.arguments]
    if any(node.function is not LOAD or node.arguments for node in loads):
        return None
    if any(
        (node.array.shape, node.array.strides, node.array.dtype) != (node.shape, node.strides, node.dtype)
        for node in loads
    ):
        return None
    left, right = (node.array[(*[None] * (len(terms.shape) - len(node.shape)), ...)] for node in loads)
    roles = _roles(left, right, axes)
    return None if roles is None else _as_matrices(engine, left, right, roles, terms.dtype)


def _is_factored(factors: list[Array]) -> bool:
    """Say whether it is less work to multiply these a pair at a time."""
    return len(factors) > 2 and math.prod(_joint(factors)) > _MIN_MATRIX_EXTENT * max(factor.size for factor in factors)


def _contract(engine: Engine, factors: list[Array], kept: int, dtype: np.dtype[Any]) -> Array:
    """Sum the product of aligned arrays over all axes but the first few, a pair at a time if that is less work."""

    def finished(chosen: tuple[int, ...]) -> Shape:
        shape = _joint([factors[n] for n in chosen])
        others = [factor for n, factor in enumerate(factors) if n not in chosen]
        free = range(kept, len(shape))
        return tuple(axis for axis in free if shape[axis] > 1 and all(other.shape[axis] == 1 for other in others))

    def cost(chosen: tuple[int, ...]) -> tuple[int, int]:
        shape, axes = _joint([factors[n] for n in chosen]), finished(chosen)
        return math.prod(extent for axis, extent in enumerate(shape) if axis not in axes), math.prod(shape)

    chosen = tuple(range(len(factors)))
    if _is_factored(factors):
        chosen = min(itertools.combinations(chosen, 2), key=cost)
    some, axes = [factors[n] for n in chosen], finished(chosen)
    if len(some) == 2 and dtype.kind in "fc" and (roles := _roles(some[0], some[1], axes)):
        result = _as_matrices(engine, some[0], some[1], roles, dtype)
    else:
        result = _sum_of_products(engine, some, axes, dtype)
    others = [factor for n, factor in enumerate(factors) if n not in chosen]
    return _contract(engine, [result, *others], kept, dtype) if others else result


@handles(np.einsum)
def _einsum(engine: Engine, subscripts: str, /, *operands: Any, optimize: Any = False) -> Any:
    if type(subscripts) is not str:
        raise Unsupported("the subscripts are not a string")
    arrays = [array_operand(operand) for operand in operands]
    if max(array.size for array in arrays) ** len(arrays) < engine.smallest and engine.leaves_to_numpy(1, arrays):
        return HOST
    if optimize is not False and not engine.on_gpu:
        return on_host(engine, *arrays)
    path = optimize is not False and np.einsum_path(subscripts, *arrays, optimize=optimize)[0]
    small = [miniature(array.shape, array.strides) for array in arrays]
    model = np.asarray(np.einsum(subscripts, *small, optimize=path))
    terms, output = _parse(subscripts, tuple(array.ndim for array in arrays))
    letters = "".join(dict.fromkeys(output + "".join(terms)))
    if len(arrays) == 1 and letters == output:
        return HOST if arrays[0].ndim else on_host(engine, *arrays)  # NumPy gives a view.
    factors = [_aligned(array, term, letters) for array, term in zip(arrays, terms, strict=True)]
    shape, dtype = _joint(factors), np.result_type(*arrays)
    if engine.leaves_to_numpy(math.prod(shape), arrays):
        return HOST
    summed = tuple(axis for axis in range(len(output), len(shape)) if shape[axis] > 1)
    if not engine.on_gpu and len(factors) < 3 and summed and not _roles(factors[0], factors[-1], summed):
        return on_host(engine, *arrays)
    if dtype in (np.bool_, np.float16) or (optimize is not False and len({array.dtype for array in arrays}) > 1):
        raise Unsupported("the operands are booleans or float16, or their dtype depends on the order of the products")
    result = _contract(engine, factors, len(output), dtype)
    if optimize is False and dtype.kind in "fc" and summed and _is_factored(factors):
        # Factoring a sum changes no finite result, but inf * (2 - 1) is not inf * 2 - inf.
        if has_non_finite(engine, result):
            result = _sum_of_products(engine, factors, summed, dtype)
    if result.shape != shape[: len(output)] or result.base is not None or order_of(model) is not None:
        return deliver(engine, engine.node(result.reshape(shape[: len(output)])), order_of(model))
    return result if output else deliver(engine, engine.node(result), None)


@handles(np.tensordot)
def _tensordot(engine: Engine, a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = array_operand(a), array_operand(b)
    if type(axes) is int and axes >= 0:
        axes = list(range(-axes, 0)), list(range(axes))
    if any(type(value) is np.ndarray for value in (axes, *axes)):
        raise Unsupported("the axes are an array")
    own, other = (
        [range(array.ndim)[operator.index(axis)] for axis in ([side] if type(side) is int else side)]
        for array, side in zip((a, b), axes, strict=True)
    )
    depth = [a.shape[axis] for axis in own]
    if depth != [b.shape[axis] for axis in other]:
        raise Unsupported("the shapes do not match")
    if engine.leaves_to_numpy(a.size * b.size // max(math.prod(depth), 1), [a, b]):
        return HOST
    left = a.transpose([axis for axis in range(a.ndim) if axis not in own] + own)
    right = b.transpose(other + [axis for axis in range(b.ndim) if axis not in other])
    matrices = (
        do(engine, np.reshape, left, (-1, math.prod(depth))),
        do(engine, np.reshape, right, (math.prod(depth), -1)),
    )
    return do(engine, np.dot, *matrices).reshape(left.shape[: a.ndim - len(own)] + right.shape[len(own) :])


@handles(np.inner)
def _inner(engine: Engine, a: Any, b: Any, /) -> Any:
    a, b = array_operand(a), array_operand(b)
    if a.ndim == b.ndim == 1:
        return do(engine, np.dot, a, b)
    return _tensordot(engine, a, b, (-1, -1))


@bw.kernel(boundscheck=False)
def _convolve(signal: Any, taps: Any, out: Any, first: int, total: Any) -> None:
    """Element `first` of the full convolution is the first of `out`. Each sum starts from `total`."""
    i = bw.global_id()
    if i < len(out):
        for tap in range(max(first + i + 1 - len(signal), 0), min(first + i + 1, len(taps))):
            total += signal[first + i - tap] * taps[tap]
        out[i] = total


def _convolution(correlates: bool, engine: Engine, a: Any, v: Any, mode: str) -> Any:
    a, v = array_operand(a), array_operand(v)
    if engine.leaves_to_numpy(a.size * v.size and max(a.size, v.size, a.size * v.size // 8), [a, v]):
        return HOST
    if not engine.on_gpu:
        return on_host(engine, a, v)
    dtype, (short, long) = np.result_type(a, v), sorted((len(a), len(v)))
    if a.ndim != 1 or v.ndim != 1 or dtype in (np.bool_, np.float16):
        raise Unsupported("kernels convolve vectors that are not booleans or float16")
    middle = short // 2 if correlates and len(v) > len(a) else (short - 1) // 2
    spans = {"full": (0, long + short - 1), "same": (middle, long), "valid": (short - 1, long - short + 1)}
    first, count = spans[mode]
    if count < _MIN_OUTPUTS < short:
        raise Unsupported("a few long sums leave little to do in parallel")
    if correlates:
        v = do(engine, np.conjugate, v[::-1]) if v.dtype.kind == "c" else v[::-1]
    result, zero = engine.new((count,), dtype).root, nodes.total_dtype(np.add, dtype).type(0)
    launch(engine, _convolve, count, [flat(engine, a, dtype), flat(engine, v, dtype)], [result], first, zero)
    return result


handles(np.convolve)(lambda engine, a, v, mode="full": _convolution(False, engine, a, v, mode))
handles(np.correlate)(lambda engine, a, v, mode="valid": _convolution(True, engine, a, v, mode))
