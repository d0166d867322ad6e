"""Replaces calls by their callees' bodies. It is part of the core, and runs whatever the list of passes."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from bytewarp.errors import CompileError, Location
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import incoming_edges, reverse_postorder
from bytewarp.tracer.mir.ir import Block, Edge, Effect, Function, Module, Operation, Value

_LARGE_KERNEL, _LARGE_GROWTH = 20_000, 100
"""A kernel that would pass this many operations, and this multiple of its source, keeps its larger helpers as calls."""
_SMALL_FUNCTION = 200
_HUGE_KERNEL = 1_000_000


def inline(module: Module) -> None:
    """Inline every call, except recursive ones and those that would make the kernel grow exponentially."""
    if not any(operation.opcode is ops.CALL for operation in module.kernel.operations()):
        module.functions = {module.kernel.name: module.kernel}
        return
    plan = _Plan(module)
    bodies = {name: _Copier(plan).flatten(module.functions[name]) for name in plan.bodies if name in plan.kept}
    for name, blocks in bodies.items():
        module.functions[name].blocks = blocks
    module.functions = {name: module.functions[name] for name in bodies}
    for name in plan.recursive:
        _refuse_escape(module.functions[name])


def _refuse_escape(function: Function) -> None:
    """Refuse a function that stays a call and returns a pointer into its own stack frame."""
    sources: dict[Value, list[Value]] = collections.defaultdict(list)
    own: dict[Value, Operation] = {}
    returned: list[Value] = []
    for operation in function.operations():
        if operation.opcode is ops.LOCAL:
            own[operation.result] = operation
        elif operation.opcode is ops.RETURN:
            returned += operation.operands
        for result in operation.results:
            sources[result] = operation.operands
        for edge in operation.edges:
            for parameter, argument in zip(edge.target.parameters, edge.arguments, strict=True):
                sources[parameter].append(argument)
    while returned:
        if (value := returned.pop()) in own:
            raise CompileError(
                "a recursive function cannot hand back its own local array, which ends with the call",
                "allocate it in the caller and pass it in, or return a tuple",
                own[value].location,
            )
        if value.type.is_pointer:
            returned += sources.pop(value, ())


class _Body:
    """A function's reachable blocks, and what its copies have in common."""

    def __init__(self, function: Function) -> None:
        self.blocks = reverse_postorder(function)
        incoming = incoming_edges(self.blocks)
        self.continuations = {
            block for block, edges in incoming.items() if len(edges) == 1 and edges[0][0].terminator.opcode is ops.JUMP
        }
        """The blocks that simply go on from another."""
        self.returns = sum(block.terminator.opcode is ops.RETURN for block in self.blocks)
        operations = [operation for block in self.blocks for operation in block.operations]
        self.size = len(operations)
        self.callees = [operation.attributes["callee"] for operation in operations if operation.opcode is ops.CALL]
        opcodes = {operation.opcode for operation in operations} - {ops.CALL, ops.ASSUME}
        self.must_inline = any(opcode.convergent or Effect.ALLOCATE in opcode.effects for opcode in opcodes)


class _Plan:
    """Which functions stay functions."""

    def __init__(self, module: Module) -> None:
        self.bodies: dict[str, _Body] = {}
        self.recursive: set[str] = set()
        """Enough functions that every cycle of calls passes through one."""
        self._order: list[str] = []
        self._visit(module, module.kernel.name, set())
        self.kept = {module.kernel.name} | self.recursive
        source = sum(body.size for body in self.bodies.values())
        if self._measure(False) > max(_LARGE_KERNEL, _LARGE_GROWTH * source) and self._measure(True) > _HUGE_KERNEL:
            raise CompileError(
                f"the kernel has more than {_HUGE_KERNEL} operations once its helpers are inlined",
                "a helper with a barrier, a shuffle or an array of its own is always inlined: call it from a loop",
            )

    def _visit(self, module: Module, name: str, active: set[str]) -> None:
        if name in active:
            self.recursive.add(name)
        if name in self.bodies:
            return
        body = self.bodies[name] = _Body(module.functions[name])
        for callee in dict.fromkeys(body.callees):
            self._visit(module, callee, active | {name})
            body.must_inline |= self.bodies[callee].must_inline
        self._order.append(name)

    def _measure(self, keep_large: bool) -> int:
        calls = collections.Counter(callee for body in self.bodies.values() for callee in body.callees)
        sizes: dict[str, int] = {}
        for name in self._order:
            body = self.bodies[name]
            sizes[name] = body.size + sum(sizes[callee] for callee in body.callees if callee not in self.kept)
            if keep_large and sizes[name] > _SMALL_FUNCTION and calls[name] > 1 and not body.must_inline:
                self.kept.add(name)
        return sum(sizes[name] for name in self.kept)


class _Copier:
    """Builds one function's new body from the top down, so that each operation of the result is made once."""

    def __init__(self, plan: _Plan) -> None:
        self._plan = plan
        self._blocks: list[Block] = []

    def flatten(self, function: Function) -> list[Block]:
        entry = Block([Value(value.type) for value in function.parameters])
        self._blocks = [entry]
        self._copy(function.name, entry, entry.parameters, None)
        return reverse_postorder(Function("", self._blocks))

    def _copy(
        self, name: str, start: Block, arguments: Sequence[Value], call: Operation | None
    ) -> tuple[Block, list[Value]]:
        """Append a function's body to `start`. Return the block that goes on after it, and the results."""
        body = self._plan.bodies[name]
        values = dict(zip(body.blocks[0].parameters, arguments, strict=True))
        copies = {body.blocks[0]: start}
        after = Block([Value(value.type) for value in call.results] if call else [])
        results = after.parameters
        locations: dict[int, Location | None] = {}

        def fresh(originals: list[Value]) -> list[Value]:
            made = []
            for value in originals:
                made.append(copy := Value(value.type))
                values[value] = copy
            return made

        def follow(edge: Edge) -> Edge:
            if edge.target not in copies:
                copies[edge.target] = Block(fresh(edge.target.parameters))
            return Edge(copies[edge.target], [values.get(value, value) for value in edge.arguments])

        for original in body.blocks:
            block = copies[original]
            for operation in original.operations:
                opcode, location = operation.opcode, operation.location
                operands = list(map(values.get, operation.operands, operation.operands))
                if call and call.location:
                    if id(location) not in locations:
                        locations[id(location)] = location.called_from(call.location) if location else call.location
                    location = locations[id(location)]
                if opcode is ops.CALL and (callee := operation.attributes["callee"]) not in self._plan.kept:
                    site = Operation(opcode, [], operation.results, {}, location)
                    block, returned = self._copy(callee, block, operands, site)
                    values.update(zip(operation.results, returned, strict=True))
                elif opcode is ops.JUMP and (edge := operation.edges[0]).target in body.continuations:
                    passed = [values.get(value, value) for value in edge.arguments]
                    values.update(zip(edge.target.parameters, passed, strict=True))
                    copies[edge.target] = block
                elif opcode is ops.RETURN and call and body.returns == 1:
                    after, results = block, operands
                elif opcode is ops.RETURN and call:
                    block.operations.append(Operation(ops.JUMP, [], [], {}, location, (Edge(after, operands),)))
                else:
                    attributes = dict(operation.attributes)
                    if opcode is ops.CALL and callee in self._plan.recursive:
                        attributes["recursive"] = True
                    edges = operation.edges and tuple(map(follow, operation.edges))
                    block.operations.append(
                        Operation(opcode, operands, fresh(operation.results), attributes, location, edges)
                    )
        return after, results
