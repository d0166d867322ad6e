"""Refuses the programs that could tell that a view of a tile is a copy: those that update one side in place."""

from __future__ import annotations

import collections

from bytewarp.errors import CompileError
from bytewarp.lowering.analysis.written import transfers
from bytewarp.lowering.passes.cursor import rewrite
from bytewarp.tiles import operations as tile_ops
from bytewarp.tracer.mir.ir import Block, Constant, Module, Operation, Value


def _later_use(block: Block, start: int, token: Value) -> Operation | None:
    """Return an operation that can use a token from some point on, before the token is made again."""
    waiting, seen = [block.operations[start:]], set[Block]()
    while waiting:
        for operation in waiting.pop():
            if token in operation.operands or any(token in edge.arguments for edge in operation.edges):
                return operation
            if token in operation.results:
                break
            for target in (edge.target for edge in operation.edges):
                if target not in seen and token not in target.parameters:
                    seen.add(target)
                    waiting.append(target.operations)
    return None


def resolve_views(module: Module) -> None:
    """Refuse the use of a tile after an update of another that NumPy would give the same elements. Drop the markers."""
    viewed: dict[Value, list[Value]] = collections.defaultdict(list)
    sources: dict[Value, list[Value]] = collections.defaultdict(list)
    for operation in module.kernel.operations():
        if operation.opcode is tile_ops.VIEW:
            viewed[operation.result].append(operation.operands[1])
            viewed[operation.operands[1]].append(operation.result)
        for target, source in transfers(operation, module) if operation.edges else ():
            sources[target] += [] if isinstance(source, Constant) else [source]
    for block in module.kernel.blocks if viewed else ():
        for place, update in enumerate(block.operations):
            if update.opcode is not tile_ops.UPDATE:
                continue
            same = update.operands[:]
            for token in same:  # Each list grows.
                same += set(sources[token]).difference(same)
            aliases = same[:]
            for token in aliases:
                aliases += [other for other in viewed[token] if other not in aliases]
            for token in aliases[len(same) :]:
                if use := _later_use(block, place + 1, token):
                    cause = (
                        "this updates a tile in place while a view of it, or the tile that it views, is still in use"
                    )
                    related = [("that is used here", use.location)] if use.location else []
                    raise CompileError(
                        cause, "write `x = x + y` or `x[i] = x[i] + y`, or copy() the view", update.location, related
                    )
    for at in rewrite(module):
        if at.operation.opcode in (tile_ops.VIEW, tile_ops.UPDATE):
            at.replace(*at.operation.operands[: len(at.operation.results)])
