"""Runs several turns of a small loop behind one test, where LLVM's unrolling would leave a branch after each."""

from __future__ import annotations

from bytewarp.lowering.analysis.loops import Counter, find_counter
from bytewarp.lowering.passes.checks import hoist_checks
from bytewarp.lowering.passes.cursor import clone, is_speculable
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Module, Operation, Value
from bytewarp.tracer.types import GLOBAL, LOCAL

_TURNS = 4
_MOST_TURNS = 8
_MOST_OPERATIONS = 320


def batch_loops(module: Module) -> None:
    """Put a faster loop before each that loads with checks, or with a run-time step as a grid-stride loop does.

    It goes on while the next few turns would all run and pass their checks. The original loop then does the rest.
    """
    for function in module.functions.values():
        flow = Flow(function)
        loops = [body for body in flow.loops().values() if len(body) == 2 and body[1].terminator.opcode is ops.JUMP]
        definitions = {value: it for it in function.operations() for value in it.results} if loops else {}
        for header, body in loops:
            counter = find_counter(flow, [header, body], definitions)
            if counter is not None and (turns := _choose_turns(header, body, counter)) > 1:
                (entry,) = (edge for source, edge in flow.incoming[header] if source is not body)
                _batch(function, entry, body, turns, repeats=turns != counter.turns)


def _choose_turns(header: Block, body: Block, counter: Counter) -> int:
    operations = header.operations[:-1] + body.operations[:-1]
    pointers = {value.type for it in operations if it.opcode.effects for value in it.operands}
    opcodes = {operation.opcode for operation in operations}
    # A local array needs LLVM to unroll the whole loop, so that it can live in registers.
    if GLOBAL not in pointers or LOCAL in pointers or any(opcode.convergent for opcode in opcodes):
        return 1
    if ops.LOAD not in opcodes or not all(map(is_speculable, header.operations[:-1])):
        return 1
    if opcodes & {ops.SHARED, ops.LOCAL, ops.MATH} or (ops.CHECK not in opcodes and isinstance(counter.step, Constant)):
        return 1
    turns = counter.turns if counter.turns is not None and counter.turns <= _MOST_TURNS else _TURNS
    return turns if turns * len(operations) <= _MOST_OPERATIONS else 1


def _batch(function: Function, entry: Edge, body: Block, turns: int, repeats: bool) -> None:
    header, back = entry.target, body.terminator.edges[0]
    test, location = header.terminator, header.terminator.location
    parameters = [Value(value.type) for value in header.parameters]
    arguments, operations, tests = parameters, [], []
    for _ in range(turns):
        copies = dict(zip(header.parameters, arguments, strict=True))
        operations += [clone(operation, copies) for operation in header.operations[:-1]]
        tests.append(Operation(ops.CHECK, [copies.get(test.operands[0], test.operands[0])], [], {}, location))
        copies.update((p, copies.get(a, a)) for p, a in zip(body.parameters, test.edges[0].arguments, strict=True))
        operations += [tests[-1], *(clone(operation, copies) for operation in body.operations[:-1])]
        arguments = [copies.get(value, value) for value in back.arguments]
    early, passes, later = hoist_checks(operations)
    if not set(tests).isdisjoint(later):
        return
    guard, fast = Block(parameters), Block([], later)
    ways = Edge(fast), Edge(header, list(parameters))
    guard.operations = [*early, Operation(ops.BRANCH, [passes], [], {"unroll": False}, location, ways)]
    fast.operations.append(Operation(ops.JUMP, [], [], {}, location, (Edge(guard if repeats else header, arguments),)))
    test.attributes["unroll"] = False
    entry.target = guard
    function.blocks += guard, fast
