"""The gradients of memory. Each active array has a *shadow* of the same layout, in float32 or wider if it is summed."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy as np

from bytewarp.lowering.analysis.accesses import Access, is_tile_operation
from bytewarp.lowering.gradients.activity import Activity, Region, refusal
from bytewarp.lowering.gradients.addresses import Addresses
from bytewarp.lowering.gradients.code import Code, Variable, device_operation
from bytewarp.lowering.gradients.gathers import NO_SHIFT, Gather, find_gather
from bytewarp.lowering.gradients.launch import ArrayRole
from bytewarp.lowering.gradients.rules import gradient_type
from bytewarp.lowering.gradients.totals import ACCUMULATE, MAX_TOTALS, RELAXED, Total, add_in_warp
from bytewarp.lowering.intrinsic import Declaration, Expansion, Intrinsic
from bytewarp.lowering.intrinsics.collectives.barriers import sync_threads
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.intrinsics.position import block_size, thread_rank
from bytewarp.lowering.passes.cursor import clone
from bytewarp.lowering.requests import request_gradient, request_scratch
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Function, Module, Operation, Value
from bytewarp.tracer.types import F32, Type
from bytewarp.tracer.values.abstract import Abstract, Array

Primal = Callable[[Value], Value]
_PER_THREAD = frozenset({"thread_idx", "global_id", "warp_lane", "tile_values"})
_MAX_REPEATED = 4000
"""The most operations that a stencil's kernel may have, times its neighbours."""


def _clear(words: Any) -> None:
    for index in range(len(words)):
        words[index] = 0


def _clear_together(words: Any) -> None:
    """The sanitizer takes shared memory that is merely `zeroed` as unwritten."""
    for index in range(thread_rank(), len(words), block_size()):
        words[index] = 0
    sync_threads()


def _as_words(operation: Operation, operands: list[Abstract]) -> list[Any]:
    return [Array.contiguous(operation.operands[0], [operation.attributes["size"] // F32.size], F32.dtype)]


def _clearing(function: Callable[[Any], None], **declared: Unpack[Declaration]) -> Intrinsic:
    expansion = Expansion(function, _as_words)
    return device_operation(function, **declared | {"nvptx": expansion, "cpu": expansion})


_CLEAR = _clearing(_clear, name="clear_shadow", effects=Effect.WRITE)
_CLEAR_TOGETHER = _clearing(_clear_together, effects=Effect.WRITE | Effect.ORDER, convergent=True)


def _shared(code: Code, size: int) -> Value:
    pointer = code.emit(ops.SHARED, type=types.SHARED, size=size, alignment=16)
    code.append(_CLEAR_TOGETHER, [pointer], size=size)
    return pointer


def element_of(access: Access) -> Type:
    if is_tile_operation(access.operation):
        return types.named(access.operation.attributes["element"])
    return (access.operation.results or access.operation.operands[1:])[0].type


def is_sum(access: Access) -> bool:
    """Say whether an access adds to its element, whose gradient is then the same before it and after."""
    return access.operation.opcode.name in ("atomic_add", "atomic_sub", "tile_add")


class Shadows:
    """Chooses how each access reaches its shadow. Each pointer into an active region gets a twin that points there."""

    def __init__(
        self, module: Module, activity: Activity, addresses: Addresses, roles: Mapping[Value, ArrayRole]
    ) -> None:
        self._module, self._activity, self._addresses, self._roles = module, activity, addresses, roles
        self._definitions = dict(activity.origins.definitions)
        self._private: set[Access] = set()
        self._once: set[Access] = set()
        """Those that alone reach their elements, whose shadows start as zeros or are not needed afterwards."""
        self.gathers: dict[Region, Gather] = {}
        self._choose()
        self._widening = {region: self._widening_of(region) for region in activity.regions}
        self._per_thread = self._find_per_thread()
        self.totals: dict[object, Any] = {}
        self._total_count = 0
        self._in_warp: dict[object, tuple[Value, int, list[tuple[int, Value]]]] = {}
        self.twins: dict[Value, Value] = {}
        self._sizes: dict[Value, int] = {}
        start = Code(Block(), module.kernel.blocks[0].terminator.location)
        for region in activity.regions:
            self._allocate(start, region)
        for function in activity.functions:
            self._follow_pointers(function)
        module.kernel.blocks[0].operations[:0] = start.block.operations

    # What the reverse sweep does with an access. `index` counts its elements.

    def accumulate(self, code: Code, access: Access, index: int, value: Value) -> bool:
        """Add to a load's gradient in a register that is written when the thread ends, if that is possible."""
        pointer, region = access.operation.operands[0], self._region(access)
        if gather := self.gathers.get(region):
            shift, total = gather.terms[access.operation, index]
            code.append(ACCUMULATE, [value], total=total, shift=shift)
        elif self.is_fixed(access, [pointer]) and self._total_count < MAX_TOTALS:
            self._total_count += 1
            key, offset = self._split(access, index)
            first = self._split(access, 0)[1]

            def address(code: Code) -> Value:
                return code.offset(self.recompute(code, self.twins[pointer]), -first, value.type.size)

            sums = self.totals.setdefault(key, Total(address, {})).sums
            code.append(ACCUMULATE, [value], total=sums.setdefault(offset, Variable(value.type)))
        else:
            return False
        return True

    def add(self, code: Code, access: Access, twin: Value, index: int, value: Value) -> None:
        """Add to the gradient of a load. Call `end_block` afterwards."""
        type = self.type_of(access)
        place = code.offset(twin, index, type.size)
        if access in self._once:
            code.store(place, code.convert(value, type))
        elif self.is_private(access):
            code.store(place, code.add(code.load(place, type), value))
        elif access.operation.operands[0] in self._per_thread:
            code.emit(atomic.add, place, value, type=type, **RELAXED)
        elif self._region(access).is_written:
            add_in_warp(code, place, [(0, value)])
        else:
            key, offset = self._split(access, index)
            _, first, terms = self._in_warp.setdefault(key, (place, offset, []))
            terms.append((offset - first, value))

    def end_block(self, code: Code) -> None:
        """Make the adds that were put off, so that neighbouring elements share their shuffles."""
        for place, _, terms in self._in_warp.values():
            add_in_warp(code, place, terms)
        self._in_warp.clear()

    def take(self, code: Code, access: Access, twin: Value, index: int) -> Value:
        """Return the gradient of what was written. Of several threads that stored one value, one gets it."""
        type = self.type_of(access)
        place, nothing = code.offset(twin, index, type.size), Constant(type, 0.0)
        if self.clears(access) and not self.is_private(access):
            return code.emit(atomic.exchange, place, nothing, type=type, **RELAXED)
        gradient = code.load(place, type)
        if self.clears(access):
            code.store(place, nothing)
        return code.convert(gradient, gradient_type(type))

    def clear(self, code: Code, allocation: Operation) -> None:
        """Undo the making of a local array, which starts afresh each time."""
        code.append(_CLEAR, [self.twins[allocation.result]], size=self._sizes[allocation.result])

    def clears(self, access: Access) -> bool:
        """Say whether the reverse of a write must zero the gradient of what it overwrote."""
        return not (is_sum(access) or access in self._once)

    def is_private(self, access: Access) -> bool:
        return access.operation.operands[0].type is types.LOCAL or access in self._private

    def is_once(self, access: Access) -> bool:
        return access in self._once

    def is_fixed(self, access: Access, operands: list[Value]) -> bool:
        """Say whether all threads load the same elements of an unchanging array."""
        is_steady = access.operation in self._addresses.blocks and not self._region(access).is_written
        return is_steady and access not in self._once and all(map(self._addresses.is_invariant, operands))

    def type_of(self, access: Access) -> Type:
        """Return the type of the shadow's elements."""
        return element_of(access) if self._widening[self._region(access)] == 1 else F32

    def recompute(self, code: Code, value: Value) -> Value:
        """Compute a value that is the same throughout the launch, or its twin."""
        return code.recompute(value, self._definitions, {})

    def _region(self, access: Access) -> Region:
        return self._activity.region(access.operation.operands[0])

    def _split(self, access: Access, index: int) -> tuple[object, int]:
        """Return a key for the part of an address that is not constant, and the rest in elements."""
        pointer, size, terms, offset = access.operation.operands[0], element_of(access).size, [], index
        while (made := self._definitions.get(pointer)) and made.opcode is ops.OFFSET:
            (pointer, count), (scale, rest) = made.operands, divmod(made.attributes["scale"], size)
            if rest:
                return access, index
            step = self._definitions.get(count)
            for term in step.operands if step and step.opcode is ops.ADD and "exact" in step.attributes else [count]:
                offset += term.value * scale if isinstance(term, Constant) else 0
                terms += [] if isinstance(term, Constant) else [(term, scale)]
        return ((pointer, size, *terms), offset) if abs(offset) < 1 << 20 else (access, index)

    # Choices.

    def _choose(self) -> None:
        for region in self._activity.regions:
            roles = [self._roles.get(root) for root in region.roots]
            if not all(roles):
                continue
            if self._addresses.kind.may_gather and not region.is_written:
                if gather := find_gather(self._addresses, region.accesses):
                    self.gathers[region] = gather
                    if gather.shifts == {NO_SHIFT}:
                        continue
            if self._addresses.are_private(region.accesses):
                self._private.update(region.accesses)
                is_output = not (region.is_read or any(role and role.wanted for role in roles))
                if (is_output or not region.is_written) and self._addresses.are_disjoint(region.accesses):
                    self._once.update(region.accesses)
        shifts = set().union(*(gather.shifts for gather in self.gathers.values()))
        if not self._can_repeat(len(shifts)):
            self.gathers = {region: it for region, it in self.gathers.items() if it.shifts == {NO_SHIFT}}

    def _can_repeat(self, times: int) -> bool:
        """Say whether a thread can do another's work too, which it can if that work reads nothing that it writes."""
        activity, operations = self._activity, list(self._module.kernel.operations())
        writes = (it for region in activity.regions for it in region.accesses if it.writes)
        return (
            times * len(operations) <= _MAX_REPEATED
            and not (self._addresses.subject.loops or activity.rereads or any(map(self.clears, writes)))
            and activity.is_relocatable(("global_id", "global_size"))
            and not any(it.opcode.convergent for it in operations)
        )

    def _widening_of(self, region: Region) -> int:
        floats = [element_of(it) for it in region.accesses if element_of(it).is_float]
        if all(role and role.narrow for role in map(self._roles.get, region.roots)):
            is_only_read = not region.is_read and not any(map(self.clears, region.accesses))
            if region in self.gathers or is_only_read or self._once.issuperset(region.accesses):
                return 1
        return max((gradient_type(it).size // it.size for it in floats), default=1)

    def _find_per_thread(self) -> set[Value]:
        """Return the values that are computed from a thread's position. This only chooses between two right ways."""
        kernel, *others = self._activity.functions
        found = {value for function in others for value in function.parameters}
        for operation in (it for function in (kernel, *others) for it in function.operations()):
            if operation.opcode.name in _PER_THREAD or not found.isdisjoint(operation.operands):
                found.update(operation.results)
            for edge in operation.edges:
                found.update(to for to, it in zip(edge.target.parameters, edge.arguments, strict=True) if it in found)
        return found

    # Twins.

    def _allocate(self, code: Code, region: Region) -> None:
        module, widening, first = self._module, self._widening[region], region.accesses[:1]
        shared: dict[int, Value] = {}
        dynamic: Value | None = None
        for root in region.roots:
            made, role = self._definitions.get(root), self._roles.get(root)
            if made is None:
                for access in region.accesses:
                    if role is None or role.element != element_of(access).name:
                        raise refusal(access.operation, "an array that is no float argument, or is viewed as another,")
                if role is not None and region.accesses and role.same_as not in shared:
                    array, dtype = list(self._roles)[role.same_as], self._dtype(region, role)
                    shared[role.same_as] = request_gradient(module, array, dtype, **self._promises(region))
                self.twins[root] = shared.get(role.same_as, root) if role else root
            elif made.opcode is ops.TABLE and root.type is types.GLOBAL:
                self.twins[root] = request_scratch(module, len(made.attributes["data"]) * widening, zeroed=True)
            elif made.opcode is ops.TABLE:
                raise refusal(first[0].operation, "a choice between constant memory and an array")
            elif made.opcode is ops.LOCAL:
                self._sizes[root] = size = made.attributes["size"] * widening
                self.twins[root] = code.emit(ops.LOCAL, type=root.type, size=size, alignment=16, zeroed=True)
            elif made.opcode is ops.SHARED:
                self.twins[root] = _shared(code, made.attributes["size"] * widening)
            else:  # Each use of dynamic shared memory views the same bytes.
                self.twins[root] = dynamic = dynamic or _shared(code, self._addresses.kind.shared_bytes * widening)

    def _dtype(self, region: Region, role: ArrayRole) -> np.dtype[Any]:
        real = self.type_of(region.accesses[0]).dtype
        return real if role.parts == 1 else np.result_type(real, np.complex64)

    def _promises(self, region: Region) -> dict[str, Any]:
        """Return which elements of a shadow the kernel is sure to write, as the fields of a `GradientOf`."""
        if gather := self.gathers.get(region):
            reach = gather.reach(self._addresses.kind.block)
            return {"axes": gather.axes, "reach": reach, "gathers": gather.shifts != {NO_SHIFT}}
        return {}

    def _follow_pointers(self, function: Function) -> None:
        activity, twins, blocks = self._activity, self.twins, function.blocks
        passed: dict[Block, list[int]] = collections.defaultdict(list)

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
                    self._definitions[twin.result] = twin
                    if operation.opcode is ops.OFFSET:
                        twin.attributes["scale"] *= self._widening[activity.region(operation.result)]
        for edge in (edge for block in blocks for edge in block.terminator.edges):
            edge.arguments += [twins.get(edge.arguments[at], edge.arguments[at]) for at in passed[edge.target]]
