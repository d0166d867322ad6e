"""Finds the lazy array values that would see a later store, and the assignments whose two sides may overlap.

A helper is traced without its callers' variables, so this is decided on the finished trace, from markers. `define`
gives each expression a token, which passes through jumps and calls like any value, and each read is a `use` of it. A
token that is live across a write to memory that its expression reads is a hazard. Each function is summarised in terms
of its parameters, so that a helper's calls are told apart.

An allocation of local memory gives the same memory each time that it runs, so a pointer to it that is live across it is
a hazard too. Only here does that show wherever the pointer is held: in a field, a cell or a suspended generator.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from bytewarp.errors import CompileError, Location
from bytewarp.tracer import types
from bytewarp.tracer.context import ASSIGN, DEFINE, REPLACE, TOKEN, USE, Demand, Demands
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Effect, Function, Module, Operation, Value, zero

_MARKERS = (DEFINE, USE, REPLACE, ASSIGN)
_HARMLESS = frozenset({*_MARKERS, *ops.TERMINATORS, ops.PRINT})
_DERIVATIONS = frozenset({ops.OFFSET, ops.CONVERT, ops.SELECT, DEFINE})
_MAYBE_LOCAL = (types.LOCAL, types.GENERIC)


class _Memory(NamedTuple):
    """What a pointer may point into, named by the first pointer to it."""

    pointer: Value
    is_allocation: bool = False
    calls: tuple[Operation, ...] = ()
    """Those through which it was returned, as each call of a helper has allocations of its own."""


class _Site(NamedTuple):
    demand: Demand
    location: Location | None


_Roots = frozenset[_Memory | _Site]
"""What a pointer or token may stand for. A token has its expression's site, and all the memory that it reads."""
_NOTHING: _Roots = frozenset()
_ANYWHERE: _Roots = frozenset({_Memory(Value(types.GENERIC))})


class _Write(NamedTuple):
    kind: Literal["store", "allocate", "replace", "synchronise"]
    """After "synchronise", a thread may see whatever any other thread writes."""
    roots: _Roots = _NOTHING


@dataclass
class _Summary:
    results: list[_Roots]
    writes: set[_Write] = field(default_factory=set)
    used: set[Value] = field(default_factory=set)
    """The parameters that are live tokens or pointers."""
    crossings: set[tuple[_Roots, _Write]] = field(default_factory=set)
    """Each write, with something that is read after it and must not see it."""


def find_demands(module: Module, exclusive: bool) -> tuple[Demands, list[CompileError]]:
    """Remove the markers, and return what they call for and the errors that remain if that is already done.

    If `exclusive`, no written argument overlaps another.
    """
    functions = module.functions
    markers = [it for function in functions.values() for it in function.operations() if it.opcode in _MARKERS]
    joined = (value for it in functions.values() for block in it.blocks[1:] for value in block.parameters)
    carries_locals = any(value.type in _MAYBE_LOCAL for value in joined)
    if not markers and not carries_locals:
        return set(), []
    sites = frozenset(_Site(Demand.KEEP, it.attributes["site"]) for it in markers if it.opcode is DEFINE)
    summary = _Analysis(functions, sites, carries_locals).summary(module.kernel)
    _remove_markers(functions.values(), {it.result for it in markers if it.opcode is DEFINE})
    distinct = set(module.kernel.parameters) if exclusive else set()
    stored = [root for write in summary.writes if write.kind == "store" for root in write.roots]
    visible = frozenset(root for root in stored if isinstance(root, _Memory) and root.pointer.type is not types.LOCAL)

    def may_alias(first: _Memory | _Site, second: _Memory | _Site) -> bool:
        if isinstance(first, _Site) or isinstance(second, _Site):
            return False
        spaces = {first.pointer.type, second.pointer.type}
        are_apart = all(it.is_allocation or it.pointer in distinct for it in (first, second))
        return first == second or (not are_apart and (len(spaces) == 1 or types.GENERIC in spaces))

    demands: Demands = set()
    reused: set[_Memory | _Site] = set()
    for read, write in summary.crossings:
        threatened = {root for root in read if isinstance(root, _Site)}
        written = visible if write.kind == "synchronise" else write.roots
        if write.kind == "replace":
            demands |= threatened & written
        elif threatened and any(itertools.starmap(may_alias, itertools.product(read, written))):
            demands |= threatened
        elif write.kind == "allocate":
            reused |= read & written
    errors = [_reuse_error(root, functions.values()) for root in reused if isinstance(root, _Memory)]
    return demands | {(Demand.CARRY, None) for _ in errors}, sorted(errors, key=str)


def _reuse_error(memory: _Memory, functions: Iterable[Function]) -> CompileError:
    allocation = next(it for function in functions for it in function.operations() if memory.pointer in it.results)
    places = [it.location for it in (allocation, *memory.calls) if it.location]
    return CompileError(
        "an array that is made here is kept from one iteration to the next, which allocates the same memory again",
        "update it in place, as in `x[:] = ...`, or allocate two arrays before the loop and swap them",
        next((place for place in places if not place.internal), None),
    )


def _remove_markers(functions: Iterable[Function], tokens: set[Value]) -> None:
    for block in (block for function in functions for block in function.blocks):
        block.operations = [operation for operation in block.operations if operation.opcode not in _MARKERS]
        for operation in block.operations if tokens else ():
            for values in (operation.operands, *(edge.arguments for edge in operation.edges)):
                values[:] = [zero(TOKEN) if value in tokens else value for value in values]


class _Analysis:
    def __init__(self, functions: Mapping[str, Function], sites: _Roots, carries_locals: bool) -> None:
        self._functions, self._sites = functions, sites
        self._tracked = (TOKEN, *_MAYBE_LOCAL) if carries_locals else (TOKEN,) if sites else ()
        """The types of the values whose liveness matters."""
        self._summaries: dict[Function, _Summary] = {}
        self._roots: dict[Value, _Roots] = collections.defaultdict(frozenset)

    def summary(self, function: Function) -> _Summary:
        if function not in self._summaries:
            self._summaries[function] = self._worst_case(function)
            self._find_roots(function)
            self._summaries[function] = self._summarise(function)
        return self._summaries[function]

    def _worst_case(self, function: Function) -> _Summary:
        """Return what a recursive call is taken to do."""
        writes = {_Write("store", _ANYWHERE), _Write("replace", self._sites)}
        tokens = {parameter for parameter in function.parameters if parameter.type is TOKEN}
        results = [_ANYWHERE | (self._sites if type is TOKEN else _NOTHING) for type in function.result_types]
        read: list[_Roots] = [frozenset({_Memory(token)}) for token in tokens]
        used = {parameter for parameter in function.parameters if parameter.type in self._tracked}
        return _Summary(results, writes, used, set(itertools.product(read, writes)))

    def _roots_of(self, values: Iterable[Value]) -> _Roots:
        return _NOTHING.union(*(self._roots[value] for value in values if value.type.is_pointer))

    def _callee(self, call: Operation) -> tuple[_Summary, dict[Value, Value]]:
        """Return the summary of a called function, and the argument for each of its parameters."""
        callee = self._functions[call.attributes["callee"]]
        return self.summary(callee), dict(zip(callee.parameters, call.operands, strict=True))

    def _in_caller(self, roots: _Roots, call: Operation, arguments: Mapping[Value, Value]) -> _Roots:
        found: set[_Memory | _Site] = set()
        for root in roots:
            if isinstance(root, _Memory) and root.pointer in arguments:
                found |= self._roots[arguments[root.pointer]]
            elif isinstance(root, _Memory) and root.is_allocation:
                found.add(root._replace(calls=(*root.calls, call)))
            else:
                found.add(root)
        return frozenset(found)

    def _definitions(self, operation: Operation) -> Iterator[tuple[Value, _Roots]]:
        """Yield the pointers and tokens to which an operation gives a value, with the roots found so far."""
        opcode = operation.opcode
        for edge in operation.edges:
            pairs = zip(edge.target.parameters, edge.arguments, strict=True)
            yield from ((parameter, self._roots[value]) for parameter, value in pairs if value.type.is_pointer)
        for place, result in enumerate(operation.results):
            if not result.type.is_pointer or opcode is ops.TABLE:
                continue
            if opcode is ops.CALL:
                summary, arguments = self._callee(operation)
                yield result, self._in_caller(summary.results[place], operation, arguments)
            elif opcode is DEFINE:
                yield result, self._roots_of(operation.operands) | {_Site(Demand.KEEP, operation.attributes["site"])}
            elif Effect.READ not in opcode.effects and any(value.type.is_pointer for value in operation.operands):
                yield result, self._roots_of(operation.operands)
            else:
                yield result, frozenset({_Memory(result, opcode in (ops.LOCAL, ops.SHARED))})

    def _find_roots(self, function: Function) -> None:
        self._roots.update((it, frozenset({_Memory(it)})) for it in function.parameters if it.type.is_pointer)
        changed = True
        while changed:
            changed = False
            for value, roots in (found for it in function.operations() for found in self._definitions(it)):
                if not roots <= self._roots[value]:
                    self._roots[value], changed = self._roots[value] | roots, True

    def _writes(self, operation: Operation) -> Iterator[_Write]:
        opcode = operation.opcode
        if opcode is ops.CALL:
            summary, arguments = self._callee(operation)
            yield from (_Write(kind, self._in_caller(roots, operation, arguments)) for kind, roots in summary.writes)
        elif opcode is REPLACE:
            yield _Write("replace", self._roots_of(operation.operands))
        elif opcode is ops.LOCAL:
            yield _Write("allocate", self._roots_of(operation.results))
        elif opcode not in _HARMLESS:
            if Effect.WRITE in opcode.effects:
                has_pointers = any(value.type.is_pointer for value in operation.operands)
                yield _Write("store", self._roots_of(operation.operands) if has_pointers else _ANYWHERE)
            if Effect.ORDER in opcode.effects:
                yield _Write("synchronise")

    def _live_before(self, operation: Operation, live: set[Value], live_in: Mapping[Block, set[Value]]) -> set[Value]:
        """Return the tokens and pointers that may yet be used before an operation, given those after it."""
        for edge in operation.edges:
            given = dict(zip(edge.target.parameters, edge.arguments, strict=True))
            live = live | {given.get(token, token) for token in live_in[edge.target]}
        used: Iterable[Value] = ()
        if operation.opcode is ops.CALL:
            summary, arguments = self._callee(operation)
            used = [arguments[parameter] for parameter in summary.used]
        elif operation.opcode is not REPLACE and (
            operation.opcode not in _DERIVATIONS or not live.isdisjoint(operation.results)
        ):
            used = [value for value in operation.operands if value.type in self._tracked]
        return live.difference(operation.results).union(used)

    def _live_in(self, function: Function) -> dict[Block, set[Value]]:
        live_in: dict[Block, set[Value]] = collections.defaultdict(set)
        changed = bool(self._tracked)
        while changed:
            changed = False
            for block in reversed(function.blocks):
                live: set[Value] = set()
                for operation in reversed(block.operations):
                    live = self._live_before(operation, live, live_in)
                changed |= live != live_in[block]
                live_in[block] = live
        return live_in

    def _summarise(self, function: Function) -> _Summary:
        live_in = self._live_in(function)
        returns = [operation.operands for operation in function.operations() if operation.opcode is ops.RETURN]
        results = [self._roots_of(it[place] for it in returns) for place in range(len(function.result_types))]
        summary = _Summary(results, used=live_in[function.blocks[0]].intersection(function.parameters))
        for block in function.blocks:
            live: set[Value] = set()
            for operation in reversed(block.operations):
                writes = set(self._writes(operation))
                summary.writes |= writes
                for value, write in itertools.product(live.difference(operation.results) if writes else (), writes):
                    if value.type is TOKEN or write.kind == "allocate":
                        summary.crossings.add((self._roots[value], write))
                summary.crossings.update(self._crossings_within(operation))
                live = self._live_before(operation, live, live_in)
        return summary

    def _crossings_within(self, operation: Operation) -> Iterator[tuple[_Roots, _Write]]:
        if operation.opcode is ASSIGN:
            count, site = operation.attributes["targets"], _Site(Demand.CHECK_OVERLAP, operation.attributes["site"])
            written, read = self._roots_of(operation.operands[:count]), self._roots_of(operation.operands[count:])
            yield frozenset(root for root in read if isinstance(root, _Memory)) | {site}, _Write("store", written)
        elif operation.opcode is ops.CALL:
            summary, arguments = self._callee(operation)
            for read, (kind, written) in summary.crossings:
                write = _Write(kind, self._in_caller(written, operation, arguments))
                yield self._in_caller(read, operation, arguments), write
