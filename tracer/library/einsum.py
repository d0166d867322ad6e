"""`np.einsum` and `np.tensordot`, as a sum over a broadcast product. The subscripts are read on the host."""

from __future__ import annotations

import functools
import string
from typing import Any

import numpy as np

from bytewarp.tracer.library import reduction_rules as rules
from bytewarp.tracer.library.compile_time import static_assert, unroll
from bytewarp.tracer.library.numeric import fold, is_constant
from bytewarp.tracer.library.reductions import deliver
from bytewarp.tracer.library.registry import composite
from bytewarp.tracer.semantics.array_values import asarray, require
from bytewarp.tracer.values.block_array import BlockArray


def _read_subscripts(subscripts: str, ndims: tuple[int, ...]) -> tuple[tuple[str, ...], str, str]:
    """Return a label for each axis of each operand and of the result, and the labels that are summed over.

    The axes that an ellipsis stands for get digits, counted from its end.
    """
    np.einsum(subscripts, *[np.ones((1,) * ndim) for ndim in ndims])  # NumPy says what is wrong with them.
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    hidden = [
        string.digits[: ndim - len(term.replace("...", ""))][::-1] for term, ndim in zip(terms, ndims, strict=True)
    ]
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    inputs = tuple(term.replace("...", digits) for term, digits in zip(terms, hidden, strict=True))
    output = wanted.replace("...", max(hidden, key=len))
    return inputs, output, "".join(label for label in dict.fromkeys("".join(inputs)) if label not in output)


def _first_repeat(labels: str) -> tuple[int, int, str] | None:
    """Return two axes with one label, and the labels of their diagonal."""
    for first, label in enumerate(labels):
        if (second := labels.find(label, first + 1)) > 0:
            return first, second, labels.replace(label, "", 2) + label
    return None


def _alignment(labels: str, wanted: str) -> tuple[tuple[int, ...], tuple[slice | None, ...]]:
    """Return the transposition and then the index that give an operand an axis for each of the wanted labels."""
    order = tuple(labels.index(label) for label in wanted if label in labels)
    return order, tuple(slice(None) if label in labels else None for label in wanted)


def _aligned(array: Any, labels: str, wanted: str) -> Any:
    repeat = fold(_first_repeat, labels)
    if repeat is not None:
        first, second, rest = repeat
        require(array.shape[first] == array.shape[second], f"the axes {labels!r} do not fit the shape {array.shape}")
        return _aligned(np.diagonal(array, 0, first, second), rest, wanted)
    order, index = fold(_alignment, labels, wanted)
    return np.transpose(array, order)[(*index, ...)]


def _matrix_labels(inputs: tuple[str, ...], output: str, summed: str) -> tuple[str, str, str] | None:
    """Return the labels of the two sides and of the result of a matrix product, if that is all there is to do."""
    if len(inputs) != 2 or len(summed) != 1 or any(labels.count(summed) != 1 for labels in inputs):
        return None
    rows, columns = (labels.replace(summed, "") for labels in inputs)
    is_product = len(rows) < 2 > len(columns) and sorted(rows + columns) == sorted(output)
    return (rows + summed, summed + columns, rows + columns) if is_product else None


@composite(np.einsum)
def _einsum(subscripts: Any, *operands: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> Any:
    static_assert(isinstance(subscripts, str) and is_constant(subscripts), "einsum's subscripts must be a string")
    arrays = [asarray(operand) for operand in operands]
    inputs, output, summed = fold(_read_subscripts, subscripts, tuple([array.ndim for array in arrays]))
    matrices = fold(_matrix_labels, inputs, output, summed)
    if matrices is not None and dtype is None and any([isinstance(array, BlockArray) for array in arrays]):
        product = _aligned(arrays[0], inputs[0], matrices[0]) @ _aligned(arrays[1], inputs[1], matrices[1])
        return deliver(_aligned(product, matrices[2], output) if output else product, out)
    factors = [_aligned(arrays[place], inputs[place], output + summed) for place in unroll(len(arrays))]
    if len(factors) == 1 and not summed and dtype is None:
        return deliver(factors[0] if output else factors[0][()], out)
    given = [array.dtype for array in (arrays if out is None else [*arrays, out])]
    result = np.result_type(*given) if dtype is None else np.dtype(dtype)
    working = fold(rules.widened, result)
    product = functools.reduce(np.multiply, [it.astype(working, copy=len(factors) == 1) for it in factors])
    total = product.sum(tuple(range(len(output), product.ndim)), working) if summed else product
    return deliver(total if working == result else total.astype(result), out)


def _contraction(axes: Any, left: int, right: int) -> tuple[str, tuple[tuple[int, int], ...]]:
    """Return `np.tensordot`'s subscripts, and its pairs of axes."""
    np.tensordot(np.ones((1,) * left), np.ones((1,) * right), axes)  # NumPy says what is wrong with the axes.
    sides = (range(left - axes, left), range(axes)) if isinstance(axes, (int, np.integer)) else axes
    pairs = tuple(zip(*(np.ravel(side).astype(int).tolist() for side in sides), strict=True))
    first, second = string.ascii_uppercase[:left], list(string.ascii_lowercase[:right])
    for own, other in pairs:
        second[other] = first[own]
    return f"{first},{''.join(second)}", pairs


@composite(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = asarray(a), asarray(b)
    static_assert(is_constant(axes), "tensordot's axes must be known at compile time")
    subscripts, pairs = fold(_contraction, axes, a.ndim, b.ndim)
    for own, other in pairs:
        require(a.shape[own] == b.shape[other], f"shapes {a.shape} and {b.shape} are not aligned for a product")
    return _einsum(subscripts, a, b)
