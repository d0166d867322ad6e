"""A kernel's tile operations, each with its region cut out, and the rules that they must keep."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from bytewarp.errors import CompileError
from bytewarp.lowering.analysis.accesses import access_of, is_tile_operation, made_in
from bytewarp.lowering.analysis.symbols import Subject
from bytewarp.lowering.analysis.uniformity import Uniformity, post_dominators, reachable
from bytewarp.lowering.analysis.written import written_parameters
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.intrinsics.collectives import block as block_library
from bytewarp.lowering.intrinsics.collectives import warp
from bytewarp.lowering.intrinsics.tensor import warpgroup
from bytewarp.lowering.passes.cursor import is_speculable
from bytewarp.tiles import operations as tile_ops
from bytewarp.tiles.lower.layouts import WARP, Shape
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow, reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Function, Module, Operation, Value
from bytewarp.tracer.types import Type


class TileType(NamedTuple):
    shape: Shape
    type: Type


class _Agreement(Uniformity):
    """Among the threads that share a tile."""

    def __init__(self, subject: Subject, threads: int | None) -> None:
        self._indices = {WARP: warp.__file__, warpgroup.THREADS: warpgroup.__file__}.get(threads or 0)
        super().__init__(subject, ())

    def _agree_on(self, operation: Operation) -> bool:
        place = operation.location
        is_owner = place is not None and place.internal and (place.file, place.function) == (self._indices, "index")
        return is_owner or made_in(operation, block_library.__file__, "reduce") or super()._agree_on(operation)


class Graph:
    """After this is built, a map or a reduction is one operation that gives tiles, and `regions` has its function."""

    def __init__(self, module: Module) -> None:
        self._module, self.kernel = module, module.kernel
        self.regions: dict[Operation, Function] = {}
        subject = Subject(module)
        self._origins, self.uniformity = subject.origins, _Agreement(subject, self._read_owners())
        for block in self.kernel.blocks:
            for operation in filter(is_tile_operation, block.operations):
                self._require_uniform(operation, block)
        waiting, seen = [self.kernel.blocks[0]], {self.kernel.blocks[0]}
        while waiting:
            self._cut_regions(block := waiting.pop())
            waiting += [successor for successor in dict.fromkeys(block.successors) if successor not in seen]
            seen.update(block.successors)
        self.refresh()
        self.types: dict[Value, TileType] = {}
        self._infer_types()

    def _read_owners(self) -> int | None:
        """Set `machine` and `owners`, and return the threads of an owner that is less than the block."""
        first, *others = filter(is_tile_operation, self.kernel.operations())
        self.machine: tuple[int, str, str] = first.attributes["machine"]
        for other in others:
            if other.attributes["machine"] != self.machine:
                related = [("another is here", first.location)] if first.location else []
                hint = "use tiles only within functions that have the same tiles.owned_by"
                raise CompileError("all tiles of a kernel have one kind of owner", hint, other.location, related)
        marks = [it.attributes for it in self.kernel.operations() if it.opcode is tile_ops.OWNERS]
        self.owners: int = next((it["count"] for it in marks if it["threads"] == self.machine[0]), 1)
        self._owner = "block" if self.owners == 1 else "warp" if self.machine[0] == WARP else "warpgroup"
        return self.machine[0] if self.owners > 1 else None

    def refresh(self) -> None:
        """Take in the changes that have been made to the kernel."""
        self.flow = Flow(self.kernel)
        self.kernel.blocks = self.flow.blocks[:]
        self.loops, self._after = self.flow.loops(), post_dominators(self.flow)
        self.homes = {it: block for block in self.flow.blocks for it in block.operations}
        self.operations = list(filter(is_tile_operation, self.homes))
        self.definitions = {result: operation for operation in self.homes for result in operation.results}
        self.users: dict[Value, list[Operation]] = collections.defaultdict(list)
        """Once for each use."""
        for operation in self.homes:
            for value in used_by(operation):
                self.users[value].append(operation)

    def insert(self, operation: Operation, before: Operation) -> None:
        """Add an operation. Only `homes` knows of it until the next `refresh`."""
        block = self.homes[operation] = self.homes[before]
        block.operations.insert(block.operations.index(before), operation)

    def _require_uniform(self, operation: Operation, block: Block) -> None:
        if (branch := self.uniformity.parted.get(block)) is not None:
            related = [("they may part here", branch.location)] if branch.location else []
            hint = "move it out of the branch or loop, and return only after it; for elements, use np.where"
            raise CompileError(
                f"only some threads of the {self._owner} may reach this tile", hint, operation.location, related
            )
        if operation.opcode not in (tile_ops.COLLECT, tile_ops.FROM_VALUES):
            self._require_common(operation, operation.operands)

    def _require_common(self, operation: Operation, values: list[Value]) -> None:
        if not self.uniformity.divergent.isdisjoint(values):
            cause = f"the whole {self._owner} does a tile operation, but here its threads may disagree on an operand"
            hint = "to make a tile of each thread's own numbers, use tiles.from_values"
            raise CompileError(cause, hint, operation.location)

    def _cut_regions(self, block: Block) -> None:
        waiting, block.operations = block.operations[::-1], []
        while waiting:
            operation = waiting.pop()
            if operation.opcode in tile_ops.REGIONS:
                region = self.regions[operation] = Function("region", [Block(operation.results, waiting[::-1])])
                end, *rest = _close(region, operation)
                operation.results, operation.attributes = end.results, operation.attributes | end.attributes
                block.operations += _hoist_invariants(region)
                self._require_common(operation, _captured(region))
                _require_pure(region)
                waiting = rest[::-1]
            block.operations.append(operation)

    def copies(self) -> Iterator[tuple[Value, Value]]:
        """Yield each value that an edge passes on, and the block parameter that it becomes."""
        for operation in self.homes:
            for edge in operation.edges:
                yield from zip(edge.arguments, edge.target.parameters, strict=True)

    def _infer_types(self) -> None:
        for operation in filter(is_tile_operation, self.homes):
            for result, name in zip(operation.results, operation.attributes.get("types", ()), strict=False):
                if operation.opcode is not tile_ops.STREAM:
                    self.types[result] = TileType(operation.attributes["shape"], types.named(name))
        copies = list(self.copies())
        while found := {to: self.types[it] for it, to in copies if it in self.types and to not in self.types}:
            self.types |= found

    def last_convergent(self, block: Block) -> Block:
        """Return the nearest block on the way to this one, itself included, that all threads run together."""
        while block in self.uniformity.parted and block is not self.flow.parent[block]:
            block = self.flow.parent[block]
        return block

    def repeats(self, block: Block) -> bool:
        """Say whether a block can run after itself, or after one that is listed after it."""
        return bool(self._loops_spanning(block))

    def _loops_spanning(self, block: Block) -> list[list[Block]]:
        """Return the loops that hold a block, or whose bodies are listed on both sides of it, as of an exit."""
        rank = self.flow.rank
        return [body for body in self.loops.values() if rank[body[0]] <= rank[block] <= rank[body[-1]]]

    def loops_around(self, block: Block) -> set[Block]:
        return {header for header, body in self.loops.items() if block in body}

    def is_parted(self, block: Block) -> bool:
        """Say whether only some threads may run a block."""
        return block in self.uniformity.parted

    def is_uniform(self, operation: Operation) -> bool:
        """Say whether all threads run an operation, with the same operands."""
        return not self.is_parted(self.homes[operation]) and self.uniformity.divergent.isdisjoint(operation.operands)

    def only_fails(self, block: Block) -> bool:
        """Say whether every way from a block ends in a failed check, with no tile operation before it."""
        return block not in self._after and not any(
            is_tile_operation(operation) for it in reachable([block]) for operation in it.operations
        )

    def meeting(self, block: Block) -> Block | None:
        """Return the first block that every way from this one to a return passes."""
        return max(self._after.get(block, set()) - {block}, key=lambda it: len(self._after[it]), default=None)

    def precedes(self, one: Operation, other: Operation) -> bool:
        """Say whether every way to the other operation passes this one."""
        above, below = self.homes[one], self.homes[other]
        if above is below:
            return above.operations.index(one) < above.operations.index(other)
        return self.flow.dominates(above, below)

    def leads(self, start: Operation, goals: Collection[Operation], stops: Collection[Operation]) -> bool:
        """Say whether some way from an operation comes to a goal before any of the stops."""
        home = self.homes[start]
        waiting, seen = [home.operations[home.operations.index(start) + 1 :]], set[Block]()
        while waiting:
            for operation in itertools.takewhile(lambda it: it not in stops, waiting.pop()):
                if operation in goals:
                    return True
                waiting += [edge.target.operations for edge in operation.edges if edge.target not in seen]
                seen.update(edge.target for edge in operation.edges)
        return False

    # Accesses to the same memory.

    @functools.cached_property
    def accesses(self) -> dict[Operation, list[Value]]:
        """The pointers through which each operation reads or writes, in the order of the code."""
        found = {}
        for operation in self.operations:
            body = self.regions[operation].operations() if operation in self.regions else [operation]
            if pointers := [it.operands[0] for it in body if access_of(it)]:
                found[operation] = pointers
        return found

    def _is_distinct(self, root: Value) -> bool:
        if root in self.kernel.parameters:
            return self._module.parameters[self.kernel.parameters.index(root)].exclusive
        return self._origins.kind(root) in ("shared", "local", "table")

    def may_alias(self, one: Value, other: Value) -> bool:
        pairs = ((a, b) for a in self._origins.of(one) for b in self._origins.of(other))
        return any(a is b or not (self._is_distinct(a) or self._is_distinct(b)) for a, b in pairs)

    @functools.cached_property
    def _written(self) -> list[Value]:
        return [self.kernel.parameters[position] for position in written_parameters(self._module)]

    def is_steady(self, pointer: Value) -> bool:
        """Say whether the kernel never writes the global memory behind a pointer."""
        return not any(self.may_alias(pointer, other) for other in self._written)

    def follows_conflict(self, access: Operation) -> bool:
        """Say whether another thread may still be at an earlier tile access that this one must wait for."""
        bodies = self._loops_spanning(self.homes[access])
        order = list(self.accesses)
        earlier = order[: order.index(access)] + [it for it in order if any(self.homes[it] in body for body in bodies)]
        return any(
            self.may_alias(one, other)
            for it in earlier
            if not (
                {it.opcode, access.opcode}.isdisjoint(tile_ops.WRITES) or it.opcode is access.opcode is tile_ops.ADD
            )
            for one, other in itertools.product(self.accesses[it], self.accesses[access])
        )


def can_fail(operation: Operation) -> bool:
    return Effect.FAIL in operation.opcode.effects or operation.attributes.get("overflow") == "fail"


def used_by(operation: Operation) -> list[Value]:
    return [*operation.operands, *(value for edge in operation.edges for value in edge.arguments)]


def _close(region: Function, begin: Operation) -> list[Operation]:
    """Make a region return where it collects, and return the operations from there on."""
    waiting, seen, rest = region.blocks[:], set(region.blocks), []
    while waiting:
        block = waiting.pop()
        for place, operation in enumerate(block.operations):
            if operation.opcode is tile_ops.COLLECT:
                rest = block.operations[place:]
                block.operations[place:] = [Operation(ops.RETURN, operation.operands, [], {}, operation.location)]
                break
            if is_tile_operation(operation):
                raise CompileError(
                    "a function of elements cannot use tiles", "pass them to tiles.map", operation.location
                )
        waiting += [successor for successor in dict.fromkeys(block.successors) if successor not in seen]
        seen.update(block.successors)
    if not rest:
        raise CompileError("this function of elements never returns", "", begin.location)
    region.blocks = reverse_postorder(region)
    return rest


def _hoist_invariants(region: Function) -> list[Operation]:
    """Take out and return what does not depend on the elements. Code after the region may share its results."""
    flow, hoisted = Flow(region), []
    end = next(block for block in flow.blocks if block.terminator.opcode is ops.RETURN)
    varying: set[Value] = set()
    for block in flow.blocks:
        varying.update(block.parameters)
        operations, block.operations = block.operations, []
        for operation in operations:
            is_first = block is flow.blocks[0] and operation.opcode.effects in (Effect.NONE, Effect.FAIL)
            may_move = is_first or (is_speculable(operation) and flow.dominates(block, end))
            if may_move and not operation.opcode.convergent and varying.isdisjoint(operation.operands):
                hoisted.append(operation)
            else:
                block.operations.append(operation)
                varying.update(operation.results)
    return hoisted


def _captured(region: Function) -> list[Value]:
    own = {value for block in region.blocks for value in block.parameters}
    own.update(result for operation in region.operations() for result in operation.results)
    return [it for each in region.operations() for it in used_by(each) if not (it in own or isinstance(it, Constant))]


def _require_pure(region: Function) -> None:
    """Several threads may compute the same element, so a write would be repeated."""
    for operation in region.operations():
        opcode = operation.opcode
        writes = Effect.WRITE in opcode.effects and not any(it.type is types.LOCAL for it in operation.operands[:1])
        if opcode is not ops.CALL and (writes or (isinstance(opcode, Intrinsic) and opcode.convergent)):
            cause = "a function of elements cannot write to an array or work with other threads"
            raise CompileError(cause, "loop over the tile's values and positions()", operation.location)
