"""Finds the arrays that a kernel only writes, at an affine address that its threads reach under affine conditions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from bytewarp.lowering.analysis.conditions import implied
from bytewarp.lowering.analysis.loops import find_counter
from bytewarp.lowering.overwrites import FUNCTIONS, Overwrite, Step
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Module, Operation, Value
from bytewarp.tracer.requests import Coarsening

_MAX_STEPS = 256
"""Only so much of a kernel's arithmetic is followed, which bounds the time that a launch spends on the proof."""
_AFFINE = (ops.ADD, ops.SUBTRACT, ops.CONVERT, ops.LESS, ops.LESS_EQUAL)
_HARMLESS = (ops.LOAD, ops.STORE, ops.PRINT, ops.ASSUME, ops.LOCAL, ops.SHARED, ops.JUMP, ops.BRANCH)
"""Operations with effects that cannot end a thread."""

_Conditions = frozenset[tuple[int, bool]]
"""Steps, each with the outcome that it must have."""


class _Store(NamedTuple):
    """From some point on, a thread stores `size` bytes at the step `address` if the conditions hold."""

    address: int
    size: int
    conditions: _Conditions


def find_overwrites(module: Module, written: tuple[int, ...]) -> Iterator[Overwrite]:
    """Yield what can be proved about the parameters at the positions `written`."""
    if any(isinstance(extra, Coarsening) for extra in module.requests.extras):
        return  # Its positions are no longer the user's.
    flow, steps = Flow(module.kernel), None
    for position in written:
        if module.parameters[position].exclusive and _is_only_stored_to(flow, module.kernel.parameters[position]):
            steps = steps or _Steps(flow)
            if (store := _certain_store(flow, steps, module.kernel.parameters[position])) is not None:
                yield steps.overwrite(position, store)


def _is_only_stored_to(flow: Flow, parameter: Value) -> bool:
    derived = {parameter}
    for operation in (it for block in flow.blocks for it in block.operations):
        others = operation.operands[operation.opcode in (ops.OFFSET, ops.STORE) :]
        if not all(map(derived.isdisjoint, (others, *(edge.arguments for edge in operation.edges)))):
            return False
        if operation.opcode is ops.OFFSET and operation.operands[0] in derived:
            derived.add(operation.result)
    return True


def _certain_store(flow: Flow, steps: _Steps, parameter: Value) -> _Store | None:
    """Work backwards to the entry. A path that goes round a loop before it stores proves nothing."""
    stores: dict[Block, _Store | None] = {}
    for block in reversed(flow.blocks):
        ways = [stores.get(successor) for successor in block.successors]
        store = _after_branch(steps, block, *ways) if len(ways) == 2 else ways[0] if ways else None
        for operation in reversed(block.operations):
            if operation.opcode is ops.STORE and steps.bases.get(operation.operands[0]) is parameter:
                pointer, *values = operation.operands
                store = _Store(steps.index[pointer], len(values) * values[0].type.size, frozenset())
            elif store is not None:
                store = _requiring(store, steps.to_pass(operation))
        stores[block] = store
    return stores[flow.blocks[0]]


def _after_branch(steps: _Steps, block: Block, taken: _Store | None, other: _Store | None) -> _Store | None:
    condition = block.terminator.operands[0]
    if steps.strided_loop and block is steps.strided_loop[0]:
        # An iteration is reached only if the thread's earlier ones run to their end.
        for operation in (it for inside in steps.strided_loop for it in inside.operations):
            taken = taken and _requiring(taken, steps.to_pass(operation))
        return taken and _requiring(taken, steps.conditions(condition, True))
    if taken and other and taken[:2] == other[:2]:
        return _requiring(taken, other.conditions)
    store = taken or other
    return store and _requiring(store, steps.conditions(condition, taken is not None))


def _requiring(store: _Store, conditions: _Conditions | None) -> _Store | None:
    return None if conditions is None else store._replace(conditions=store.conditions | conditions)


class _Steps:
    """The values that a launch can compute from its parameters and a thread's position."""

    def __init__(self, flow: Flow) -> None:
        self._definitions = {value: it for block in flow.blocks for it in block.operations for value in it.results}
        self._steps: dict[Step, int] = {}
        self._varies: list[bool] = []
        self.index: dict[Value, int] = {}
        """The step of each value. A pointer's is its offset in bytes from the parameter in `bases`."""
        self.bases: dict[Value, Value] = {}
        self.strided_loop: list[Block] = []
        """The blocks of the first grid-stride loop. Its counter takes the place of `global_id` along its axis."""
        self._strided_axis: int | None = None
        for position, value in enumerate(flow.blocks[0].parameters):
            if value.type.is_pointer:
                self.index[value], self.bases[value] = self._add("constant", "i64", 0), value
            elif value.type.is_integer:
                self.index[value] = self._add("parameter", value.type.name, position)
        self._find_strided_loop(flow)
        for block in flow.blocks:
            for operation in block.operations:
                if len(operation.results) == 1 and len(self._steps) < _MAX_STEPS:
                    self._follow(operation)

    def _add(self, name: str, type: str, *operands: int) -> int:
        step = Step(name, type, operands)
        if step not in self._steps:
            self._steps[step] = len(self._steps)
            self._varies.append(name == "global_id" or name in FUNCTIONS and any(self._varies[it] for it in operands))
        return self._steps[step]

    def _follow(self, operation: Operation) -> None:
        opcode, result = operation.opcode, operation.result
        if opcode.name == "global_id" and operation.attributes["axis"] != self._strided_axis:
            self.index[result] = self._add("global_id", result.type.name, operation.attributes["axis"])
        for value in operation.operands:
            if isinstance(value, Constant) and value.type.is_integer:
                self.index[value] = self._add("constant", value.type.name, value.value)
        if not all(value in self.index for value in operation.operands):
            return
        operands = [self.index[value] for value in operation.operands]
        if opcode is ops.OFFSET:
            distance = self._add(
                "multiply", "i64", operands[1], self._add("constant", "i64", operation.attributes["scale"])
            )
            self.index[result] = self._add("add", "i64", operands[0], distance)
            self.bases[result] = self.bases[operation.operands[0]]
        elif opcode.name in FUNCTIONS and all(value.type.is_integer for value in operation.operands):
            varying = sum(self._varies[operand] for operand in operands)
            is_affine = opcode in _AFFINE or varying <= (1 if opcode is ops.MULTIPLY else 0)
            if is_affine and not (result.type.is_float or result.type.is_pointer):
                self.index[result] = self._add(opcode.name, result.type.name, *operands)

    def _find_strided_loop(self, flow: Flow) -> None:
        """Accept the first loop, if it strides over the grid, has one way out, and keeps its counter to itself."""
        body = next(iter(flow.loops().values()), None)
        if body is None or (counter := find_counter(flow, body, self._definitions)) is None:
            return
        axis, inside = self._axis(counter.first, "global_id"), set(body)
        if axis is None or axis != self._axis(counter.step, "global_size"):
            return
        own = {counter.value, *(value for it in body[0].operations for value in it.results)}
        outside = (it for block in flow.blocks if block not in inside for it in block.operations)
        if all(inside.issuperset(it.successors) for it in body[1:]) and all(
            own.isdisjoint(it.operands) for it in outside
        ):
            self.index[counter.value] = self._add("global_id", counter.value.type.name, axis)
            self.strided_loop, self._strided_axis = body, axis

    def _axis(self, value: Value, name: str) -> int | None:
        """Return the axis along which a value is the position that has this name."""
        while (made := self._definitions.get(value)) and made.opcode is ops.CONVERT:
            value = made.operands[0]
            if not made.result.type.is_integer or made.result.type.bits < value.type.bits:
                return None
        return made.attributes["axis"] if made and made.opcode.name == name else None

    def conditions(self, value: Value, outcome: bool, depth: int = 8) -> _Conditions | None:
        """Return comparisons that give a bool this outcome if all hold, or None if there are none."""
        if isinstance(value, Constant):
            return frozenset() if value.value == outcome else None
        if value in self.index:
            return frozenset({(self.index[value], outcome)})
        parts = implied(self._definitions[value], outcome) if depth and value in self._definitions else []
        found = [self.conditions(part, wanted, depth - 1) for part, wanted in parts]
        return frozenset().union(*filter(None, found)) if found and None not in found else None

    def to_pass(self, operation: Operation) -> _Conditions | None:
        """Return the conditions under which a thread gets past an operation."""
        opcode = operation.opcode
        if opcode is ops.CHECK:
            return self.conditions(operation.operands[0], True)
        return frozenset() if opcode in _HARMLESS or not opcode.effects & ~Effect.READ else None

    def overwrite(self, position: int, store: _Store) -> Overwrite:
        """Return a proof with only the steps that it needs."""
        steps, needed = list(self._steps), {store.address, *(step for step, _ in store.conditions)}
        for index, step in reversed(list(enumerate(steps))):
            if index in needed and step.name in FUNCTIONS:
                needed.update(step.operands)
        moved = {old: new for new, old in enumerate(sorted(needed))}
        kept = [steps[old] for old in moved]
        kept = [
            it._replace(operands=tuple(moved[n] for n in it.operands)) if it.name in FUNCTIONS else it for it in kept
        ]
        true, false = (
            tuple(sorted(moved[step] for step, outcome in store.conditions if outcome is wanted))
            for wanted in (True, False)
        )
        return Overwrite(position, store.size, tuple(kept), moved[store.address], true, false, self._strided_axis)
