"""The kernel for some expressions: it has the tracer call their functions, on one element of each array.

A kernel takes each buffer as one flat vector, and offsets and scalars as numbers, so that new ones compile nothing.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.acceleration.arrays.memory import BufferTable
from bytewarp.acceleration.arrays.nodes import CONSTANT, COPY, LATE, LOAD, POSITION, SCALAR, TOTAL, Node
from bytewarp.core.cache.keys import digest
from bytewarp.kernels.algorithms.lines import Options
from bytewarp.kernels.algorithms.strided import Layout, fold_elements, map_elements
from bytewarp.lowering.passes import DEFAULT_PASSES, fuse_multiply_add
from bytewarp.tracer.context import Context
from bytewarp.tracer.fingerprints import fingerprint
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.values.abstract import Abstract

Assignment = tuple[Node, Node]
"""A LOAD that names the target, and the value."""
Step = tuple[Any, ...]
"""A function or COPY and the steps that give its arguments; (SCALAR, argument), (CONSTANT, value), (TOTAL,) or
(POSITION, layout); or (_PLACE, layout, argument) and perhaps a step, whose sum is an index. All go by their numbers."""
_PLACE = "place"

PASSES = tuple(each for each in DEFAULT_PASSES if each is not fuse_multiply_add)
"""NumPy rounds each product, and an expression must give the same bits in every kernel that repeats it."""


class Linearizer:
    """Lists the nodes of some expressions in order. What is compiled in goes in `steps`, and the rest beside."""

    def __init__(self, memory: BufferTable) -> None:
        self.steps: list[Step] = []
        self.arguments: list[Any] = []
        self.layouts: dict[Layout, int] = {}
        self.itemsize = 1
        """That of the widest array."""
        self._memory = memory
        self._numbers: dict[Any, int] = {}

    def value(self, node: Node) -> int:
        number = self._numbers.get(node)
        if number is not None:
            return number
        function = node.function
        if function is LOAD:
            step: Step = operator.getitem, *self._locate(node, False)
        elif function is SCALAR:
            step = SCALAR, len(self.arguments)
            self.arguments.append(node.value)
        elif function is LATE:
            step = COPY, self.value(node.value(*node.arguments))
        elif function is CONSTANT:
            step = CONSTANT, node.value
        elif function is POSITION:
            step = POSITION, self.layouts.setdefault((node.shape, node.strides, 1), len(self.layouts))
        else:
            step = function, *[self.value(argument) for argument in node.arguments]
        number = self._numbers[node] = len(self.steps)
        self.steps.append(step)
        return number

    def store(self, assignments: Sequence[Assignment]) -> None:
        """Every load comes before every store, so a thread may write the elements that it has read."""
        values = [self.value(value) for _, value in assignments]
        for (target, _), value in zip(assignments, values, strict=True):
            self.steps.append((operator.setitem, *self._locate(target, True), value))

    def take(self) -> tuple[Step, ...]:
        """Return the steps so far. Later ones share the arguments and the layouts, but cannot refer to these."""
        steps, self.steps, self._numbers = self.steps, [], {}
        return tuple(steps)

    def _locate(self, node: Node, overwritten: bool) -> tuple[int, int]:
        """Return the steps that give a LOAD's vector, and the element's place in it."""
        vector, numbers, steps = self._memory.vector(node, overwritten), self._numbers, self.steps
        itemsize = node.dtype.itemsize
        if vector not in numbers:
            numbers[vector], self.itemsize = len(steps), max(self.itemsize, itemsize)
            steps.append((SCALAR, len(self.arguments)))
            self.arguments.append(vector)
        layout = self.layouts.setdefault((node.shape, node.strides, itemsize), len(self.layouts))
        if (key := (vector, node.address, layout, node.arguments)) not in numbers:
            assert node.buffer is not None
            shift = [self.value(node.arguments[0])] if node.arguments else ()
            numbers[key] = len(steps)
            steps.append((_PLACE, layout, len(self.arguments), *shift))
            self.arguments.append((node.address - node.buffer.low) // itemsize)
        return numbers[vector], numbers[key]


@Primitive
def _evaluate(context: Context, slots: Any, given: Any, strides: Any, steps: Any, index: Any, total: Any = None) -> Any:
    """Trace the steps at an index, of which the last axes may be left out, and return the value of the last."""
    arguments, strides, index = map(context.unpack, (given, strides, index))
    add = functools.partial(functools.reduce, functools.partial(context.operate, "add"))

    @functools.cache
    def position(layout: int) -> Any:
        pairs = zip(index, context.static(context.unpack(slots)[layout], "a layout"), strict=False)
        terms = [at if slot == 1 else context.operate("mul", at, strides[slot]) for at, slot in pairs if slot]
        return add(terms or [strides[0]])

    values: list[Abstract] = []
    for function, *operands in map(context.unpack, context.unpack(steps)):
        kind = getattr(function, "value", None)
        numbers = [] if kind is CONSTANT else [context.static(each, "a step") for each in operands]
        if kind is SCALAR:
            value = arguments[numbers[0]]
        elif kind is _PLACE:
            terms = arguments[numbers[1]], position(numbers[0]), *[values[number] for number in numbers[2:]]
            value = context.call(np.uint64, [add(terms)])  # An unsigned index never counts from the end.
        elif kind is POSITION:
            value = context.call(np.int64, [position(numbers[0])])
        elif kind in (CONSTANT, TOTAL, COPY):
            value = values[numbers[0]] if kind is COPY else total if kind is TOTAL else operands[0]
        else:
            value = context.call(function, [values[number] for number in numbers])
        values.append(value)
    return values[-1]


@functools.lru_cache(maxsize=1024)
def kernel_of(count: int, pattern: Any, steps: Any, combine: Any, last_steps: Any, options: Options) -> bw.Kernel:
    """Return the kernel of `count` arguments and then the pattern's numbers. With `combine`, it is a reduction."""
    program = count, pattern, steps, combine, last_steps

    def fused(*given: Any) -> None:
        count, pattern, steps, combine, last_steps = program
        numbers = given[count:]
        evaluate = functools.partial(_evaluate, pattern.slots, given, (0, 1, *numbers))
        if combine is None:
            map_elements(pattern, numbers, functools.partial(evaluate, steps))
        else:
            element, store = functools.partial(evaluate, steps), functools.partial(evaluate, last_steps)
            fold_elements(pattern, numbers, element, combine, store)

    fused.__qualname__ = f"fused_{digest(fingerprint(program))}"  # The disk cache keeps few kernels of one name.
    settings: dict[str, Any] = {"passes": PASSES, **dict(options), "boundscheck": False}
    return bw.kernel(fused, **settings)
