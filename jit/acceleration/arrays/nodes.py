"""Expressions for the elements of an array: trees of ufuncs and functions of numbers, which broadcast as NumPy's do."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from bytewarp.acceleration.arrays.buffers import Array, Mirror, Shape, address_of
from bytewarp.tracer.library.vector_loops import truncate

LOAD, SCALAR, CONSTANT, POSITION, TOTAL, COPY, LATE = "load scalar constant position total copy late".split()
INDEX, FLOAT, BOOL = np.dtype(np.int64), np.dtype(np.float64), np.dtype(np.bool_)
DTYPES = frozenset(np.dtype(code) for code in "?bBhHiIlLqQefdFD")
_serials = itertools.count()


class Unsupported(Exception):
    """An operation must run in NumPy. The message says why."""


class Buffer(Mirror):
    """An array's memory, and the expression that will fill it."""

    __slots__ = ("keeper", "named", "pending", "serial")

    def __init__(self, root: Array, private: bool = False) -> None:
        super().__init__(root, private)
        self.pending: Node | None = None
        """The expression for the elements, if they have not been computed."""
        self.serial = next(_serials)
        """Tells it from all others, without keeping it alive."""
        self.named = False
        """A variable holds the array, so the expression may be needed more than once."""
        self.keeper: list[Array] | None = [] if private else None
        """The list that dead variables hold in place of the root. None once the root's address has escaped."""

    def escape(self) -> None:
        """Make the root live as long as in plain Python, before the host can learn its address or identity."""
        if self.keeper is not None:
            self.keeper.append(self.root)
            self.keeper = None


class Node:
    """A node of an expression. `function` is anything that a kernel can call on the arguments, or one of these kinds.

    A LOAD reads `array`, with `strides`, from `address`; its argument, if any, adds to the element's position. A
    POSITION is the dot product of the indices and `strides`. A SCALAR is `value`, passed at each launch, and a CONSTANT
    is `value`, compiled in. TOTAL is what a reduction has found. A COPY is its argument, perhaps with a larger shape.
    LATE is the node that `value(*arguments)` makes, once a kernel needs it.
    """

    __slots__ = (
        *("function", "arguments", "dtype", "shape", "weight", "bulk", "value"),
        *("array", "buffer", "address", "strides"),
    )

    array: Array
    address: int
    strides: Shape

    def __init__(
        self, function: Any, arguments: tuple[Node, ...], dtype: np.dtype[Any], shape: Shape, cost: int = 1
    ) -> None:
        self.function = function
        self.arguments = arguments
        self.dtype = dtype
        self.shape = shape
        bulk = 1
        for argument in arguments:
            cost += argument.weight
            bulk += argument.bulk
        self.bulk: int = bulk
        """An upper bound on the number of nodes in the expression."""
        self.weight: int = cost
        """The work for one element, counting shared parts each time."""
        self.value: Any = None
        self.buffer: Buffer | None = None
        """The buffer that a LOAD reads, or else the buffer that waits for this expression."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def become_load(self, buffer: Buffer) -> None:
        """The expressions that share this one then read its result, and do not compute it again."""
        self.function, self.arguments, self.weight, self.bulk, self.value = LOAD, (), 1, 1, None
        self.array, self.buffer, self.address, self.strides = buffer.root, buffer, buffer.low, buffer.root.strides


def load(array: Array, buffer: Buffer) -> Node:
    node = Node(LOAD, (), array.dtype, array.shape)
    node.array, node.buffer, node.strides = array, buffer, array.strides
    node.address = buffer.low if buffer.private and array is buffer.root else address_of(array)
    return node


def scalar(value: Any, dtype: np.dtype[Any] | None = None) -> Node:
    node = Node(SCALAR, (), np.dtype(type(value)) if dtype is None else dtype, (), 0)
    node.value = value
    return node


def constant(value: Any) -> Node:
    """Return an argument that is compiled in, such as a type, a function or an index."""
    node = Node(CONSTANT, (), INDEX, (), 0)
    node.value = value
    return node


def filled(value: Node, shape: Shape) -> Node:
    return Node(COPY, (value,), value.dtype, shape, 0)


def position(shape: Shape, axis: int | None = None) -> Node:
    """Return each element's index along an axis, or else its place in C's order."""
    node = Node(POSITION, (), INDEX, shape)
    node.strides = tuple(math.prod(shape[n + 1 :]) if axis is None else int(n == axis) for n in range(len(shape)))
    return node


def apply(function: Any, dtype: np.dtype[Any], *given: Any) -> Node:
    """Return the call of a function on nodes and on numbers, which become NumPy scalars.

    Each function object has kernels of its own, so it must not be made afresh for a call.
    """
    arguments = tuple([each if type(each) is Node else scalar(np.array(each)[()]) for each in given])
    shapes = {argument.shape for argument in arguments} - {()}
    return Node(function, arguments, dtype, shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes))


def joined(ufunc: np.ufunc, terms: Iterable[Node]) -> Node:
    """Return terms of one dtype, combined from left to right."""
    return functools.reduce(lambda left, right: apply(ufunc, left.dtype, left, right), terms)


def item(whole: Node, dtype: np.dtype[Any], index: int) -> Node:
    """Return an item of a tuple."""
    return apply(operator.getitem, dtype, whole, constant(index))


def select(condition: Node, if_true: Node, if_false: Any) -> Node:
    return apply(np.where, if_true.dtype, condition, if_true, if_false)


def shifted(node: Node, shift: Node) -> Node:
    """Return a LOAD that adds `shift` to the position of each element."""
    assert node.buffer is not None
    result = load(node.array, node.buffer)
    result.arguments, result.weight, result.bulk = (shift,), shift.weight + 2, shift.bulk + 1
    return result


def gathered(node: Node, places: Node) -> Node:
    """Return the elements at some places, which count from the first element of a LOAD."""
    result = shifted(node, places)
    result.shape, result.strides = places.shape, (0,) * len(places.shape)
    return result


def cast(node: Node, dtype: np.dtype[Any]) -> Node:
    if node.dtype == dtype:
        return node
    if dtype not in DTYPES or (node.dtype.kind == "c" and dtype.kind not in "cb"):
        raise Unsupported(f"kernels do not convert {node.dtype} to {dtype}")
    if node.dtype.kind == "f" and dtype.kind in "iu":
        wide = np.int32 if np.can_cast(dtype, np.int32) else np.int64
        return apply(truncate, dtype, node, constant(np.dtype(dtype.name).type), constant(wide))
    return Node(dtype.type, (node,), dtype, node.shape)


def total_dtype(combine: Any, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which totals are held. Long sums of narrow floats need more bits."""
    return np.promote_types(dtype, np.float64) if combine is np.add and dtype.kind in "fc" else dtype


def parts(nodes: Iterable[Node]) -> list[Node]:
    """Return the nodes and all that they are made of, each once."""
    found = list(nodes)
    seen = set(found)
    for node in found:
        for argument in node.arguments:
            if argument not in seen:
                seen.add(argument)
                found.append(argument)
    return found


def viewed(node: Node, shape: Shape, start: Shape, moves: tuple[Shape, ...], done: dict[Node, Node]) -> Node:
    """Return a view of an expression of plain loads and scalars, given where it lies as `layout.locate` says."""
    if node.shape and node not in done:
        if node.function is LOAD and node.buffer is not None:
            spread = [stride * (extent > 1) for extent, stride in zip(node.shape, node.strides, strict=True)]
            strides = [sum(map(operator.mul, move[::-1], spread[::-1])) for move in moves]
            corner = [slice(at * (n > 1), None) for at, n in zip(start[-len(spread) :], node.shape, strict=True)]
            done[node] = load(as_strided(node.array[tuple(corner)], shape, strides), node.buffer)
        else:
            arguments = tuple([viewed(each, shape, start, moves, done) for each in node.arguments])
            done[node] = Node(node.function, arguments, node.dtype, shape)
    return done.get(node, node)


def fingerprint(node: Node) -> tuple[Any, ...]:
    """Return what is equal for two expressions only if they have the same elements now."""
    numbers = {part: number for number, part in enumerate(parts([node]))}

    def own(part: Node) -> Any:
        if part.function is LOAD and part.buffer is not None:
            return part.buffer.serial, part.buffer.version, part.address, part.strides
        if part.function is SCALAR:
            return np.array(part.value).tobytes()
        return part.strides if part.function is POSITION else part.value

    return tuple([(it.function, it.dtype, it.shape, own(it), *map(numbers.get, it.arguments)) for it in numbers])
