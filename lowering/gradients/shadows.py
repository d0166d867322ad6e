"""The gradients of memory. Each active array has a *shadow* of the same layout, in floats of at least 32 bits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bytewarp.lowering.gradients.activity import Activity, Region, refusal
from bytewarp.lowering.gradients.code import Code, device_operation
from bytewarp.lowering.gradients.rules import gradient_type
from bytewarp.lowering.intrinsic import Expansion
from bytewarp.lowering.intrinsics.arguments import ALL_LANES
from bytewarp.lowering.intrinsics.collectives import warp
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.passes.cursor import clone
from bytewarp.lowering.requests import request_gradient, request_scratch
from bytewarp.lowering.safety.accesses import Access
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Module, Operation, Value
from bytewarp.tracer.types import F32, I32, U64, Type
from bytewarp.tracer.values.abstract import Abstract, Array

RELAXED: dict[str, Any] = {"order": "relaxed", "scope": "device", "steady": False}
_PER_THREAD = frozenset({"thread_idx", "global_id", "warp_lane"})


class ArrayRole(NamedTuple):
    """What differentiation knows of one array argument. One of floats is C-contiguous."""

    element: str | None
    """The name of the float type of its elements, or of their parts."""
    parts: int
    wanted: bool
    """The caller wants the gradient of its contents before the launch."""
    seeded: bool
    """The caller gives the gradient of its contents after the launch."""
    same_as: int
    """The first of the array arguments that is this very array."""

    @property
    def gradient_dtype(self) -> np.dtype[Any]:
        assert self.element is not None
        real = gradient_type(types.named(self.element)).dtype
        return real if self.parts == 1 else np.result_type(real, np.complex64)


def _add_alone(cell: Any, address: Any, value: Any) -> None:
    atomic.add(cell, 0, value)


def _add_together(cell: Any, address: Any, value: Any) -> None:
    """Add once for the warp, if all its lanes are here with one address."""
    if warp.active_mask() == ALL_LANES and warp.all(warp.shuffle(address, 0) == address):
        for step in warp.STEPS:
            value += warp.shuffle_xor(value, step)
        if warp.lane() == 0:
            atomic.add(cell, 0, value)
    else:
        atomic.add(cell, 0, value)


def _clear(words: Any) -> None:
    for index in range(len(words)):
        words[index] = 0


def _as_cell(operation: Operation, operands: list[Abstract]) -> list[Any]:
    pointer, _, value = operation.operands
    return [Array.contiguous(pointer, [1], value.type.dtype), *operands[1:]]


def _as_words(operation: Operation, operands: list[Abstract]) -> list[Any]:
    return [Array.contiguous(operation.operands[0], [operation.attributes["size"] // F32.size], F32.dtype)]


_ADD_TOGETHER = device_operation(
    _add_together,
    effects=Effect.READ | Effect.WRITE | Effect.ORDER,
    writes=[0],
    traits={"atomic"},
    nvptx=Expansion(_add_together, _as_cell),
    cpu=Expansion(_add_alone, _as_cell),
)
_CLEAR = device_operation(
    _clear,
    name="clear_shadow",
    effects=Effect.WRITE,
    nvptx=Expansion(_clear, _as_words),
    cpu=Expansion(_clear, _as_words),
)


def add_from_many(code: Code, pointer: Value, value: Value) -> None:
    """Add atomically at an address that many threads are likely to share."""
    code.append(_ADD_TOGETHER, [pointer, code.convert(pointer, U64), value], **RELAXED)


class Shadows:
    """Gives each pointer into an active region a twin, which the forward sweep computes beside it."""

    def __init__(
        self, module: Module, activity: Activity, roles: Mapping[Value, ArrayRole], shared_bytes: int, is_linear: bool
    ) -> None:
        self._module, self._activity, self._roles, self._shared_bytes = module, activity, roles, shared_bytes
        self._definitions = activity.origins.definitions
        self._widening = {region: max(map(_widening, region.accesses), default=1) for region in activity.regions}
        self._owned = {region for region in activity.regions if is_linear and self._is_owned(region)}
        self._per_thread = self._find_per_thread()
        self.twins: dict[Value, Value] = {}
        self._sizes: dict[Value, int] = {}
        start = Code(Block(), module.kernel.blocks[0].terminator.location)
        for region in activity.regions:
            self._allocate(start, region)
        self._follow_pointers()
        module.kernel.blocks[0].operations[:0] = start.block.operations

    def add(self, code: Code, access: Access, twin: Value, index: int, value: Value) -> None:
        """Add to the gradient of an access's element number `index`."""
        place = self._place(code, access, twin, index)
        if self._is_private(access):
            code.store(place, code.emit(ops.ADD, code.load(place, value.type), value))
        elif access.operation.operands[0] in self._per_thread:
            code.emit(atomic.add, place, value, type=value.type, **RELAXED)
        else:
            add_from_many(code, place, value)

    def read(self, code: Code, access: Access, twin: Value, index: int) -> Value:
        return code.load(self._place(code, access, twin, index), gradient_type(_element(access)))

    def take(self, code: Code, access: Access, twin: Value, index: int) -> Value:
        """Return an element's gradient, and zero it. Of several threads that stored one value, one gets it."""
        place, nothing = self._place(code, access, twin, index), Constant(gradient_type(_element(access)), 0.0)
        if not self._is_private(access):
            return code.emit(atomic.exchange, place, nothing, type=nothing.type, **RELAXED)
        gradient = code.load(place, nothing.type)
        code.store(place, nothing)
        return gradient

    def is_only_access(self, access: Access) -> bool:
        """Say whether nothing else reaches the elements of an access, not even the caller."""
        region = self._activity.region(access.operation.operands[0])
        return (
            region in self._owned
            and len(region.accesses) == 1
            and not any(self._roles[it].wanted for it in region.roots)
        )

    def clear(self, code: Code, allocation: Operation) -> None:
        """Undo the making of a local array, which starts afresh each time."""
        code.append(_CLEAR, [self.twins[allocation.result]], size=self._sizes[allocation.result])

    def _place(self, code: Code, access: Access, twin: Value, index: int) -> Value:
        scale = _element(access).size * self._widening[self._activity.region(access.operation.operands[0])]
        return code.emit(ops.OFFSET, twin, Constant(I32, index), scale=scale) if index else twin

    def _is_private(self, access: Access) -> bool:
        pointer = access.operation.operands[0]
        return pointer.type is types.LOCAL or self._activity.region(pointer) in self._owned

    def _allocate(self, code: Code, region: Region) -> None:
        module, widening, first = self._module, self._widening[region], region.accesses[:1]
        shared: dict[int, Value] = {}
        dynamic: Value | None = None
        for root in region.roots:
            made, role = self._definitions.get(root), self._roles.get(root)
            if made is None:
                for access in region.accesses:
                    if role is None or role.element != _element(access).name:
                        raise refusal(access.operation, "an array that is no float argument, or is viewed as another,")
                if role is not None and role.same_as not in shared:
                    shared[role.same_as] = self._for_argument(root, role)
                self.twins[root] = root if role is None else shared[role.same_as]
            elif made.opcode is ops.TABLE and root.type is types.GLOBAL:
                self.twins[root] = request_scratch(module, len(made.attributes["data"]) * widening, zeroed=True)
            elif made.opcode is ops.TABLE:
                raise refusal(first[0].operation, "a choice between constant memory and an array")
            elif made.opcode in (ops.LOCAL, ops.SHARED):
                self._sizes[root] = size = made.attributes["size"] * widening
                self.twins[root] = code.emit(made.opcode, type=root.type, size=size, alignment=16, zeroed=True)
            else:
                size = self._shared_bytes * widening  # Each use of dynamic shared memory views the same bytes.
                dynamic = dynamic or code.emit(ops.SHARED, type=root.type, size=size, alignment=16, zeroed=True)
                self.twins[root] = dynamic

    def _for_argument(self, pointer: Value, role: ArrayRole) -> Value:
        if role.wanted or role.seeded:
            return request_gradient(self._module, pointer, role.gradient_dtype)
        slots, values = self._module.parameters, self._module.kernel.parameters
        prefix = f"{slots[values.index(pointer)].name}.shape["
        extents = [value for slot, value in zip(slots, values, strict=True) if slot.name.startswith(prefix)]
        return request_scratch(self._module, role.gradient_dtype.itemsize, *extents, zeroed=True)

    def _follow_pointers(self) -> None:
        activity, twins, blocks = self._activity, self.twins, self._module.kernel.blocks
        passed: dict[Block, list[int]] = {}

        def needs_twin(value: Value) -> bool:
            return value.type.is_pointer and value not in twins and activity.region(value) in activity.active

        for block in blocks:
            passed[block] = [at for at, it in enumerate(block.parameters) if block is not blocks[0] and needs_twin(it)]
            for parameter in [block.parameters[at] for at in passed[block]]:
                twins[parameter] = Value(parameter.type)
                block.parameters.append(twins[parameter])
            operations, block.operations = block.operations, []
            for operation in operations:
                block.operations.append(operation)
                if any(map(needs_twin, operation.results)):
                    block.operations.append(twin := clone(operation, twins))
                    if operation.opcode is ops.OFFSET:
                        twin.attributes["scale"] *= self._widening[activity.region(operation.result)]
        for edge in (edge for block in blocks for edge in block.terminator.edges):
            edge.arguments += [twins.get(edge.arguments[at], edge.arguments[at]) for at in passed[edge.target]]

    def _is_owned(self, region: Region) -> bool:
        """Say whether every access is to the element at the thread's `global_id`."""

        def is_own_index(index: Value) -> bool:
            made = self._definitions.get(index)
            if made and made.opcode is ops.SELECT:  # A negative index would count from the end.
                test = self._definitions.get(made.operands[0])
                if test and test.opcode is ops.LESS and test.operands[0] is made.operands[2]:
                    limit = test.operands[1]
                    return isinstance(limit, Constant) and limit.value == 0 and is_own_index(made.operands[2])
            if made and made.opcode is ops.CONVERT and made.result.type.bits == 64:
                return is_own_index(made.operands[0])
            return made is not None and made.opcode.name == "global_id" and made.attributes["axis"] == 0

        scales = set()
        for access in region.accesses:
            made = self._definitions.get(access.operation.operands[0])
            if not (made and made.opcode is ops.OFFSET and made.operands[0] in self._roles):
                return False
            if not is_own_index(made.operands[1]) or access.size > made.attributes["scale"]:
                return False
            scales.add(made.attributes["scale"])
        return len(scales) == 1

    def _find_per_thread(self) -> set[Value]:
        """Return the values that are computed from a thread's position. This only chooses between two right ways."""
        found: set[Value] = set()
        for operation in self._module.kernel.operations():
            if operation.opcode.name in _PER_THREAD or not found.isdisjoint(operation.operands):
                found.update(operation.results)
            for edge in operation.edges:
                found.update(to for to, it in zip(edge.target.parameters, edge.arguments, strict=True) if it in found)
        return found


def _element(access: Access) -> Type:
    return (access.operation.results or access.operation.operands[1:])[0].type


def _widening(access: Access) -> int:
    element = _element(access)
    return gradient_type(element).size // element.size if element.is_float else 1
