"""The state of the trace along one path, and the joining of paths into a new block."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from bytewarp.errors import Location
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Edge, Function, Operation, Value
from bytewarp.tracer.semantics.rules import Rules
from bytewarp.tracer.values.abstract import Abstract, Heap
from bytewarp.tracer.values.flatten import Flat, flatten
from bytewarp.tracer.values.merge import Merger, Sides, source_value


@dataclass(eq=False, slots=True)
class Path:
    """A block that has no terminator yet, and the values at its end. Paths that meet have the same registers."""

    block: Block
    registers: dict[str, Abstract]
    heap: Heap
    origins: dict[str, Location] = field(default_factory=dict)
    """Where each register was set."""
    location: Location | None = None

    def continued_in(self, block: Block) -> Path:
        return Path(block, dict(self.registers), dict(self.heap), dict(self.origins), self.location)

    def flat(self) -> Flat:
        return flatten(self.registers.values(), self.heap)


Pending = dict[int, list[Path]]
"""The paths that wait at each decoded block."""


def merge(context: Context, paths: Sequence[Path], rules: Rules | None = None) -> tuple[Path, dict[Value, Sides]]:
    """Return the state that covers all of `paths`, in a new block, and what each path gives its new SSA values."""
    merger = Merger(rules or context.rules, [path.heap for path in paths], context.demands)
    registers = {}
    for name, first in paths[0].registers.items():
        sides = [path.registers[name] for path in paths]
        if not first.holds_references and sides.count(first) == len(sides):
            registers[name] = first
        else:
            merger.locations = [path.origins.get(name, path.location) for path in paths]
            registers[name] = merger.merge(sides)
    heap = merger.finish(paths[0].location)
    return Path(Block(), registers, heap, dict(paths[0].origins), paths[0].location), merger.sources


def connect(context: Context, paths: Iterable[Path], target: Block, sources: Mapping[Value, Sides]) -> None:
    """End each path with a jump to `target`, whose parameters are the keys of `sources`."""
    target.parameters = list(sources)
    for position, path in enumerate(paths):
        context.block, context.heap, context.location = path.block, path.heap, path.location
        arguments = [source_value(context, sides[position], parameter.type) for parameter, sides in sources.items()]
        path.block.operations.append(Operation(ops.JUMP, [], [], {}, path.location, (Edge(target, arguments),)))


def join(context: Context, function: Function, paths: Sequence[Path], rules: Rules | None = None) -> Path:
    if len(paths) == 1:
        return paths[0]
    joined, sources = merge(context, paths, rules)
    function.blocks.append(joined.block)
    connect(context, paths, joined.block, sources)
    return joined
