"""Expressions for the elements of an array. They broadcast as NumPy's arrays do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.buffers import Array, Mirror, Shape, address_of

LOAD, SCALAR, POSITION = "load", "scalar", "position"
INDEX, BOOL = np.dtype(np.int64), np.dtype(np.bool_)
DTYPES = frozenset(np.dtype(code) for code in "?bBhHiIlLqQefdFD")


class Unsupported(Exception):
    """An operation must run in NumPy. The message says why."""


class Buffer(Mirror):
    """An array's memory, and the expression that will fill it."""

    __slots__ = ("keeper", "named", "pending")

    def __init__(self, root: Array, private: bool = False) -> None:
        super().__init__(root, private)
        self.pending: Node | None = None
        """The expression for the elements, if they have not been computed."""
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
    """A node of an expression. `formula` is device Python with a `{}` for each argument, or a kind of leaf.

    A LOAD reads `array`, with `strides`, from `address`; its argument, if any, adds to the element's position. A
    POSITION is the dot product of the indices and `strides`. A SCALAR is `value`, which is passed at each launch.
    """

    __slots__ = (
        "formula",
        "arguments",
        "dtype",
        "shape",
        "weight",
        "bulk",
        "value",
        "array",
        "buffer",
        "address",
        "strides",
    )

    array: Array
    address: int
    strides: Shape

    def __init__(
        self, formula: str, arguments: tuple[Node, ...], dtype: np.dtype[Any], shape: Shape, cost: int = 1
    ) -> None:
        self.formula = formula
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
        """A SCALAR's number, or the device function that a formula calls `{function}`."""
        self.buffer: Buffer | None = None
        """The buffer that a LOAD reads, or else the buffer that waits for this expression."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def become_load(self, buffer: Buffer) -> None:
        """The expressions that share this one then read its result, and do not compute it again."""
        self.formula, self.arguments, self.weight, self.bulk, self.value = LOAD, (), 1, 1, None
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


def position(shape: Shape, strides: Shape) -> Node:
    node = Node(POSITION, (), INDEX, shape)
    node.strides = strides
    return node


def apply(formula: str, dtype: np.dtype[Any], *arguments: Node, function: Callable[..., Any] | None = None) -> Node:
    shapes = {argument.shape for argument in arguments} - {()}
    node = Node(formula, arguments, dtype, shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes))
    node.value = function
    return node


def total(terms: Sequence[Node]) -> Node:
    return apply(" + ".join(f"{{{n}}}" for n in range(len(terms))) or "0", INDEX, *terms)


def shifted(node: Node, shift: Node) -> Node:
    """Return a LOAD that adds `shift` to the position of each element."""
    assert node.buffer is not None
    result = load(node.array, node.buffer)
    result.arguments, result.weight, result.bulk = (shift,), shift.weight + 2, shift.bulk + 1
    return result


def _truncate(x: Any, wide: Any) -> Any:
    """Convert as x86 does, and so NumPy: what does not fit becomes the lowest integer."""
    return wide(x) if abs(np.float64(x)) < -float(np.iinfo(wide).min) else wide(np.iinfo(wide).min)


def cast(node: Node, dtype: np.dtype[Any]) -> Node:
    if node.dtype == dtype:
        return node
    if dtype not in DTYPES or (node.dtype.kind == "c" and dtype.kind not in "cb"):
        raise Unsupported(f"kernels do not convert {node.dtype} to {dtype}")
    if dtype.kind == "b":
        return Node("np.bool_({0} != 0)", (node,), dtype, node.shape)
    formula, function = f"np.{dtype.name}({{0}})", None
    if node.dtype.kind == "f" and dtype.kind in "iu":
        wide = "int32" if np.can_cast(dtype, np.int32) else "int64"
        formula, function = formula.format(f"{{function}}({{0}}, np.{wide})"), _truncate
        if dtype == np.uint64:
            formula = f"np.uint64({{0}}) if {{0}} >= 0 else {formula}"
    result = Node(formula, (node,), dtype, node.shape)
    result.value = function
    return result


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
