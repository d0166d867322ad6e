"""Tests a run of checks with one branch, so that the loads among them can be issued together."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Hashable

from bytewarp.lowering.passes.branches import identity
from bytewarp.lowering.passes.check_spans import Spans
from bytewarp.lowering.passes.cursor import clone, conjunction, is_speculable
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Effect, Function, Module, Operation, Value
from bytewarp.tracer.types import BOOL, GLOBAL, LOCAL

_MAX_CHECKS = 64
_MAX_GAP = 64
"""How far apart a run's checks may be once it has written or branched, since its slow path must repeat all that."""
_MAX_LEAD, _MAX_EARLIER_STARTS = 512, 64
"""How many operations, and how many branches, a run may start before its first check so as to come before loads."""
_TOTAL = ops.COMPARISONS | {ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.AND, ops.OR, ops.XOR, ops.SELECT, ops.CONVERT}
"""Unless they are marked `exact`, these mean something for any operands, whichever check has failed."""
_ACCESS = Effect.READ | Effect.WRITE
_TRUE, _FALSE = Constant(BOOL, True), Constant(BOOL, False)

_Path = tuple[tuple[Operation, bool], ...]
"""The branches, each with its outcome, that decide whether a point of a run is reached."""


def merge_checks(module: Module) -> None:
    """Evaluate neighbouring checks first. If one would fail, run a copy of the code that does fail, in order.

    A run goes on through branches, such as the guards of unrolled code, but not round a loop.
    """
    for function in module.functions.values():
        function.blocks = reverse_postorder(function)
        if sum(operation.opcode is ops.CHECK for operation in function.operations()) < 2:
            continue
        far = _far_from_checks(function.blocks)
        entries = collections.Counter(edge.target for block in function.blocks for edge in block.terminator.edges)
        varying, spans = _varying_values(function), Spans(function, module)
        new_run = functools.partial(_Run, entries=entries, varying=varying)
        starts: collections.deque[tuple[Block, int]] = collections.deque(maxlen=_MAX_EARLIER_STARTS)
        for block in list(function.blocks):
            position = 0
            while block.terminator.opcode is not ops.EXIT and position < len(block.operations):
                if block.operations[position].opcode in (ops.CHECK, ops.BRANCH):
                    run = None if block.operations[position] in far else new_run(block, position)
                    if run and run.is_worth_merging():
                        earlier = (new_run(*start, lead=_MAX_LEAD) for start in starts if run.guards_loads)
                        first = next((it for it in earlier if it.adds_loads_to(run)), run)
                        fast, *slow = first.merge(spans)
                        function.blocks += [fast, *slow]
                        block, position = fast if first is run else block, 0
                        starts.clear()
                        continue
                    if block.operations[position].opcode is ops.BRANCH:
                        starts.append((block, position))
                position += 1


def _far_from_checks(blocks: list[Block]) -> set[Operation]:
    """Return the terminators from which no run could reach a check. The blocks are in reverse postorder."""
    distances: dict[Block, float] = {}
    far = set()
    for block in reversed(blocks):
        beyond = min((distances.get(successor, math.inf) for successor in block.successors), default=math.inf)
        if beyond > _MAX_GAP:
            far.add(block.terminator)
        checks = (position for position, it in enumerate(block.operations) if it.opcode is ops.CHECK)
        distances[block] = next(checks, len(block.operations) + beyond)
    return far


def _varying_values(function: Function) -> set[Value]:
    """Return the values that depend on a block's parameter, and so may change in a loop."""
    varying = {value for block in function.blocks[1:] for value in block.parameters}
    for operation in function.operations():
        if not varying.isdisjoint(operation.operands):
            varying.update(operation.results)
    return varying


def _is_global_load(operation: Operation) -> bool:
    return operation.opcode is ops.LOAD and operation.operands[0].type is GLOBAL


class _Run:
    """The code that follows a check or a branch, as far as its checks can be evaluated there."""

    def __init__(
        self, block: Block, first: int, entries: collections.Counter[Block], varying: set[Value], lead: int = _MAX_GAP
    ) -> None:
        self._block, self._first, self._varying = block, first, varying
        self._reach = lead
        """How many operations a costly run may take in before it must find another check."""
        self._checks: dict[Operation, _Path] = {}
        self._visited: list[tuple[Block, Operation]] = []
        self._length = 0
        """How many of those lead up to the last check."""
        self._late: set[Value] = set()
        """The values that cannot be computed early."""
        self._is_costly = False
        arrivals: collections.Counter[Block] = collections.Counter()
        paths: dict[Block, set[_Path]] = collections.defaultdict(set)
        ready: list[tuple[Block, int, _Path]] = [(block, first, ())]
        while ready:
            block, start, path = ready.pop()
            if not all(self._visit(block, it, path) for it in itertools.islice(block.operations, start, None)):
                continue
            last = block.terminator
            for edge, outcome in reversed(list(zip(last.edges, (True, False), strict=False))):
                target = edge.target
                _join(paths[target], (*path, (last, outcome)) if last.opcode is ops.BRANCH else path)
                arrivals[target] += 1
                if arrivals[target] == entries[target] and len(paths[target]) == 1:
                    self._late.update(target.parameters)
                    ready.append((target, 0, paths[target].pop()))

    def _visit(self, block: Block, operation: Operation, path: _Path) -> bool:
        """Take an operation into the run, unless that must end before it."""
        opcode = operation.opcode
        if len(self._checks) == _MAX_CHECKS or (self._is_costly and len(self._visited) > self._reach):
            return False
        if opcode is ops.CHECK:
            conditions = operation.operands[0], *(branch.operands[0] for branch, _ in path)
            if not self._late.isdisjoint(conditions) or block.terminator.opcode is ops.EXIT:
                return False
            self._checks[operation], self._length = path, len(self._visited) + 1
            self._reach = self._length + _MAX_GAP
        elif opcode.convergent or (opcode.effects and not self._may_repeat(operation)):
            return False
        elif not (is_speculable(operation) and self._late.isdisjoint(operation.operands)):
            self._late.update(operation.results)
            self._is_costly |= Effect.WRITE in opcode.effects or opcode is ops.BRANCH
        self._visited.append((block, operation))
        return True

    def _may_repeat(self, operation: Operation) -> bool:
        """Say whether the slow path can have an operation with effects.

        It lies outside its loop. There a local address that changes in the loop would stay a variable after LLVM has
        unrolled that, and keep the array out of registers.
        """
        if any(it.type is LOCAL and it in self._varying for it in operation.operands):
            return False
        return bool(operation.edges) or operation.opcode.effects in _ACCESS

    @property
    def guards_loads(self) -> bool:
        """Whether it has several checks behind branches, and loads."""
        guarded = sum(map(bool, self._checks.values()))
        return guarded > 1 and any(_is_global_load(it) for _, it in self._visited[: self._length])

    def adds_loads_to(self, later: _Run) -> bool:
        """Say whether this is a later run with loads before it, which a test between the two would wait for."""
        if self._checks.keys() != later._checks.keys():
            return False
        start, visited = later._visited[0][1], (operation for _, operation in self._visited)
        lead = list(itertools.takewhile(lambda it: it is not start, visited))
        return any(map(_is_global_load, lead)) and not any(Effect.WRITE in it.opcode.effects for it in lead)

    def is_worth_merging(self) -> bool:
        """Say whether there are several checks. After a branch, some must lie within it and some beyond it."""
        first = self._block.operations[self._first]
        if first.opcode is ops.CHECK:
            return len(self._checks) > 1
        return {bool(path) and path[0][0] is first for path in self._checks.values()} == {True, False}

    def merge(self, spans: Spans) -> list[Block]:
        """Branch on all the checks where the run begins. Return the rest of that block, and then the slow path."""
        head, location = self._block, self._block.operations[self._first].location
        del self._visited[self._length :]
        tested = self._share_tests(spans)
        hoisted = self._conditions_code(tested)
        slow = self._copy([(block, it) for block, it in self._visited if it not in hoisted])
        fast = Block([], head.operations[self._first :])
        for block in {fast if block is head else block for block, _ in self._visited}:
            block.operations = [it for it in block.operations if it not in hoisted and it not in self._checks]
        code = head.operations
        code[self._first :] = [it for _, it in self._visited if it in hoisted]

        def select(*operands: Value) -> Value:
            code.append(Operation(ops.SELECT, list(operands), [Value(BOOL)], {}, location))
            return code[-1].result

        reached: dict[_Path, Value] = {(): _TRUE}

        def is_reached(path: _Path) -> Value:
            if path not in reached:
                branch, outcome = path[-1]
                taken = branch.operands[0] if outcome else select(branch.operands[0], _FALSE, _TRUE)
                reached[path] = select(is_reached(path[:-1]), taken, _FALSE) if path[:-1] else taken
            return reached[path]

        def either(first: Value, second: Value) -> Value:
            return select(first, _TRUE, second)

        conditions = [
            select(functools.reduce(either, map(is_reached, paths)), condition, _TRUE) if all(paths) else condition
            for condition, paths in self._tests(tested, hoisted)
        ]
        passes = conjunction(conditions, code, location)
        code.append(Operation(ops.BRANCH, [passes], [], {}, location, (Edge(fast), Edge(slow[0]))))
        return [fast, *slow]

    def _share_tests(self, spans: Spans) -> dict[Operation, Value]:
        """Return the condition of each check that needs a test. The first of a span answers for the others."""
        tested = {check: check.operands[0] for check in self._checks}
        added: dict[Operation, list[Operation]] = {}
        for (first, *others), code in spans.among(self._checks):
            if tested[first] in self._varying:
                self._varying.update(operation.result for operation in code)
            tested[first], added[first] = code[-1].result, code
            for check in others:
                del tested[check]
        self._visited = [(block, it) for block, last in self._visited for it in (*added.get(last, ()), last)]
        return tested

    def _tests(self, tested: dict[Operation, Value], hoisted: set[Operation]) -> list[tuple[Value, list[_Path]]]:
        """Return each condition, and the paths on which it must hold.

        Unrolled, guarded code repeats some conditions, and has many that no loop changes. Those come first, so that
        LLVM can combine them outside the loop. One that means nothing unless earlier checks hold stays after them.
        """
        if not any(self._checks.values()):
            return [(condition, [()]) for condition in tested.values()]
        keys: dict[Value, Hashable] = {}
        numbers: dict[Hashable, int] = {}
        partial: set[Value] = set()
        for operation in (it for _, it in self._visited if it in hoisted):
            if operation.opcode in _TOTAL and not operation.attributes and partial.isdisjoint(operation.operands):
                key = (
                    operation.opcode,
                    operation.result.type,
                    *(keys.get(it, identity(it)) for it in operation.operands),
                )
                keys[operation.result] = numbers.setdefault(key, len(numbers))
            else:
                partial.update(operation.results)
        steady: list[tuple[Value, list[_Path]]] = []
        shared: dict[Hashable, tuple[Value, list[_Path]]] = {}
        ordered = []
        for check, condition in tested.items():
            path = self._checks[check]
            inputs = condition, *(branch.operands[0] for branch, _ in path)
            if not partial.isdisjoint(inputs):
                ordered.append((condition, [path]))
            elif self._varying.isdisjoint(inputs):
                steady.append((condition, [path]))
            else:
                shared.setdefault(keys.get(condition, condition), (condition, []))[1].append(path)
        return [*steady, *shared.values(), *ordered]

    def _conditions_code(self, tested: dict[Operation, Value]) -> set[Operation]:
        """Return the operations that say whether each check is reached, and whether it holds."""
        needed = set(tested.values())
        needed.update(branch.operands[0] for path in self._checks.values() for branch, _ in path)
        code = set()
        for _, operation in reversed(self._visited):
            if not needed.isdisjoint(operation.results):
                needed.update(operation.operands)
                code.add(operation)
        return code

    def _copy(self, operations: list[tuple[Block, Operation]]) -> list[Block]:
        """Return a copy of the run for a thread that fails in it, and so never takes a way out."""
        values: dict[Value, Value] = {}
        copies, end = {self._block: Block()}, Block()
        for block, operation in operations:
            if block not in copies:
                copies[block] = Block([Value(value.type) for value in block.parameters])
                values.update(zip(block.parameters, copies[block].parameters, strict=True))
            copies[block].operations.append(clone(operation, values))
        blocks = [*copies.values(), end]
        for block in blocks:
            if not block.operations or not block.terminator.edges:
                block.operations.append(Operation(ops.EXIT, [], [], {}, operations[0][1].location))
            for edge in block.terminator.edges:
                if edge.target in copies and edge.target is not self._block:
                    edge.target = copies[edge.target]
                else:
                    edge.target, edge.arguments = end, []
        return blocks if any(end in block.successors for block in blocks) else blocks[:-1]


def _join(paths: set[_Path], path: _Path) -> None:
    """Add a way into a block. Two that differ only in their last branch's outcome become one without that branch."""
    while path and (sibling := (*path[:-1], (path[-1][0], not path[-1][1]))) in paths:
        paths.remove(sibling)
        path = path[:-1]
    paths.add(path)
