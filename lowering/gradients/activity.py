"""Finds the values and the memory that carry a gradient, and refuses what cannot be replayed or differentiated."""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from bytewarp.errors import CompileError
from bytewarp.lowering.analysis.accesses import Access, Origins, access_of, is_ours
from bytewarp.lowering.analysis.uniformity import is_warp_collective
from bytewarp.lowering.gradients import rules
from bytewarp.lowering.gradients.collectives import SHUFFLED, is_mirrored
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Effect, Function, Module, Operation, Value

_ALLOCATIONS = ("", "table", "shared", "dynamic_shared", "local")
_DIFFERENTIABLE_ATOMICS = ("atomic_add", "atomic_sub", "atomic_store", "tile_add")


def refusal(operation: Operation, what: str) -> CompileError:
    hint = "give it a derivative with bw.derivative, cut the path with bw.stop_gradient, or write the backward kernel"
    return CompileError(f"{what} has no derivative", hint, operation.location)


@dataclass(eq=False)
class Region:
    """Arrays that one pointer may stand for. They carry a gradient, or not, together."""

    roots: list[Value]
    accesses: list[Access] = field(default_factory=list)
    is_read: bool = False
    is_written: bool = False


class Activity:
    """A value or a region is *active* if it depends on an input, and an output depends on it."""

    def __init__(
        self,
        module: Module,
        aliases: Mapping[Value, Value],
        inputs: list[Value],
        outputs: list[Value],
        parts: Collection[Function] = (),
    ) -> None:
        """`aliases` maps a parameter to another that is the same array. `inputs` and `outputs` are parameters.

        `parts` have been cut out of the kernel, and may use its values.
        """
        self.functions = [module.kernel, *parts]
        functions = [*dict.fromkeys([*module.functions.values(), *self.functions])]
        self.origins = Origins(
            Module(module.kernel, [], {f"{at}": it for at, it in enumerate(parts)} | module.functions)
        )
        self._regions: dict[Value, Region] = {}
        operations = [it for function in self.functions for it in function.operations()]
        for pair in aliases.items():
            self._unite(pair)
        self._unite(it for it in self.origins.definitions if self.origins.kind(it) == "dynamic_shared")
        passed = (it for operation in operations for edge in operation.edges for it in edge.target.parameters)
        for value in (*module.kernel.parameters, *passed, *self.origins.definitions):
            if value.type.is_pointer:
                self._unite(self.origins.of(value))
        self._uses: dict[Hashable, list[Hashable]] = collections.defaultdict(list)
        self._sources: dict[Hashable, list[Hashable]] = collections.defaultdict(list)
        for operation in operations:
            self._connect(operation)
        varied = _reach(map(self._node, inputs), self._uses)
        self.active = varied & _reach(map(self._node, outputs), self._sources)
        self.regions = [region for region in dict.fromkeys(self._regions.values()) if region in self.active]
        """The active ones."""
        self.rereads = any(region.is_read and region.is_written for region in self._regions.values())
        """The kernel may read what it has written."""
        everywhere = [it for function in functions for it in function.operations()]
        self._used = {value for it in everywhere for value in it.operands}
        self._used.update(value for it in everywhere for edge in it.edges for value in edge.arguments)
        inlined = set(operations)
        for operation in everywhere:
            self._check_replay(operation)
            if is_mirrored(operation) and operation not in inlined:
                raise refusal(operation, "a barrier in a recursive function")
        for operation in operations:
            self._check_rule(operation)

    def region(self, pointer: Value) -> Region:
        roots = self.origins.of(pointer)
        return self._regions[roots[0]] if roots else Region([])

    def is_constant_load(self, operation: Operation) -> bool:
        """Say whether an operation loads from memory that the kernel never writes."""
        access = access_of(operation)
        return access is not None and not access.atomic and not self.region(operation.operands[0]).is_written

    def can_repeat(self, operation: Operation) -> bool:
        """Say whether an operation gives the same results whenever it runs again."""
        return not (operation.opcode.effects or operation.opcode.convergent) or self.is_constant_load(operation)

    def is_relocatable(self, positions: Collection[str]) -> bool:
        """Say whether a thread could stand in for another, if only it were given these of the other's positions."""
        for operation in (it for function in self.functions for it in function.operations()):
            opcode = operation.opcode
            if opcode in (ops.LOCAL, ops.SHARED, ops.CALL) or not is_ours(operation):
                return False
            if isinstance(opcode, Intrinsic) and "tile" not in opcode.traits:
                if "inline_ptx" in opcode.traits or not (operation.operands or opcode.name in positions):
                    return False
        return True

    def _unite(self, roots: Iterable[Value]) -> None:
        regions = list(dict.fromkeys(self._regions.setdefault(root, Region([root])) for root in roots))
        for other in regions[1:]:
            regions[0].roots += other.roots
            self._regions.update(dict.fromkeys(other.roots, regions[0]))

    def _node(self, value: Value) -> Hashable:
        return self.region(value) if value.type.is_pointer else value

    def _link(self, sources: Iterable[Hashable], targets: list[Hashable]) -> None:
        for source in sources:
            self._uses[source] += targets
            for target in targets:
                self._sources[target].append(source)

    def _connect(self, operation: Operation) -> None:
        """Integers are followed too, since one may hold the bits of a float."""
        for edge in operation.edges:
            for argument, parameter in zip(edge.arguments, edge.target.parameters, strict=True):
                self._link([argument], [parameter])
        operands, effects = operation.operands, operation.opcode.effects
        sources: list[Hashable] = [operands[at] for at in rules.carriers(operation)]
        targets: list[Hashable] = [it for it in operation.results if it.type.kind not in ("bool", "pointer")]
        access = access_of(operation)
        for region in (self.region(it) for it in operands if it.type.is_pointer):
            if access:
                region.accesses.append(access)
            if Effect.READ in effects and not (access and access.writes):
                region.is_read = True
                sources.append(region)
            if Effect.WRITE in effects:
                region.is_written = True
                targets.append(region)
        self._link(sources, targets)

    def _check_replay(self, operation: Operation) -> None:
        """The backward kernel first repeats the launch, which must then take the same course."""
        opcode, access = operation.opcode, access_of(operation)
        if opcode.effects & (Effect.READ | Effect.WRITE):
            roots = (root for it in operation.operands if it.type.is_pointer for root in self.origins.of(it))
            if any(self.origins.kind(root) not in _ALLOCATIONS for root in roots):
                raise refusal(operation, "an access through a computed address")
        if access and access.atomic and not self._used.isdisjoint(operation.results):
            raise refusal(operation, f"the result of {opcode.name}, which depends on the order of the threads,")
        if isinstance(opcode, Intrinsic) and not (access or is_mirrored(operation) or is_warp_collective(operation)):
            has_effects = opcode.effects & (Effect.WRITE | Effect.ORDER) and "fence" not in opcode.traits
            if has_effects or opcode.convergent or opcode.transform:
                raise refusal(operation, opcode.name)

    def _check_rule(self, operation: Operation) -> None:
        opcode, access = operation.opcode, access_of(operation)
        values = [it for it in (*operation.results, *operation.operands) if it in self.active]
        touches = any(it.type.is_pointer and self.region(it) in self.active for it in operation.operands)
        if access:
            if any(not it.type.is_float for it in values):
                raise refusal(operation, "an access to the bits of a float")
            if touches and access.atomic and opcode.name not in _DIFFERENTIABLE_ATOMICS:
                raise refusal(operation, opcode.name)
        elif not self.active.isdisjoint(operation.results) or (touches and Effect.WRITE in opcode.effects):
            if opcode is ops.CALL:
                raise refusal(operation, "a call that is recursive, or too large to inline,")
            if opcode is ops.BITCAST or (is_ours(operation) and any(not it.type.is_float for it in values)):
                raise refusal(operation, "computing with the bits of a float")
            if not (opcode is SHUFFLED or rules.has_rule(operation)):
                raise refusal(operation, rules.name_of(operation))


def _reach(starts: Iterable[Hashable], edges: Mapping[Hashable, list[Hashable]]) -> set[Hashable]:
    found, stack = set(), list(starts)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += edges.get(node, ())
    return found
