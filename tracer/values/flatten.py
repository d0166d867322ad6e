"""Splits abstract values, with the objects that they reach, into a hashable shape and run-time leaves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bytewarp.tracer.context import fresh_key
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.values.abstract import (
    Abstract,
    Aggregate,
    Entry,
    Generator,
    Heap,
    Reference,
    Scalar,
    Static,
    constant_key,
)


class Flat(NamedTuple):
    shape: tuple[Hashable, ...]
    """Everything known at compile time, which objects are the same included."""
    leaves: list[Value]
    keys: list[int]
    """The objects reached, in order."""


def flatten(roots: Iterable[Abstract], heap: Heap) -> Flat:
    shape: list[Any] = []
    leaves: list[Value] = []
    numbers: dict[int, int] = {}
    stack = [*roots][::-1]
    while stack:
        value = stack.pop()
        if type(value) is Scalar:
            shape.append((value.ssa.type, value.weak))
            leaves.append(value.ssa)
        elif type(value) is Static:
            shape.append(constant_key(value.value))
        elif isinstance(value, Aggregate):
            shape.append((type(value), len(value.items), value.tag))
            stack += value.items[::-1]
        elif isinstance(value, Reference):
            known = value.key in numbers
            shape.append(numbers.setdefault(value.key, len(numbers)))
            if not known:
                shape.append(heap[value.key].ambiguous)
                stack.append(heap[value.key].content)
        else:
            shape.append(None)
    return Flat(tuple(shape), leaves, list(numbers))


def copy(
    roots: Iterable[Abstract],
    heap: Heap,
    replace: Callable[[Value], Value],
    keys: Mapping[int, int] | None = None,
    resolve: Callable[[Abstract], Abstract] | None = None,
) -> tuple[list[Abstract], Heap]:
    """Copy values and the objects that they reach, replacing leaves in the order of `flatten`.

    An object takes its key from `keys`, or else a fresh one. `resolve` first replaces each value.
    """
    copier = _Copier(heap, replace, keys or {}, resolve)
    return list(map(copier.visit, roots)), copier.copied


@dataclass(slots=True)
class _Copier:
    heap: Heap
    replace: Callable[[Value], Value]
    keys: Mapping[int, int]
    resolve: Callable[[Abstract], Abstract] | None
    copied: Heap = field(default_factory=dict)
    references: dict[int, Reference] = field(default_factory=dict)

    def visit(self, value: Abstract) -> Abstract:
        if self.resolve:
            value = self.resolve(value)
        if type(value) is Scalar:
            return Scalar(self.replace(value.ssa), value.weak)
        if type(value) is Static:
            return value
        if isinstance(value, Aggregate):
            return value.with_items([self.visit(item) for item in value.items])
        if isinstance(value, Reference):
            if value.key not in self.references:
                key = self.keys[value.key] if value.key in self.keys else fresh_key()
                self.references[value.key] = Reference(key)
                content, ambiguous = self.heap[value.key]
                self.copied[key] = Entry(self.visit(content), ambiguous)
            return self.references[value.key]
        return value


def with_fresh_leaves(value: Abstract) -> Abstract:
    """Return a value of the same shape whose own leaves are new. It refers to the same objects."""
    if isinstance(value, Scalar):
        return Scalar(Value(value.type), value.weak)
    return value.with_items(map(with_fresh_leaves, value.items)) if isinstance(value, Aggregate) else value


def private_to_generators(roots: Iterable[Abstract], heap: Heap) -> set[int]:
    """Return the objects that can be reached only through the frame of one suspended generator."""
    owners: dict[int, set[int | None]] = {}

    def visit(value: Abstract, owner: int | None) -> None:
        if isinstance(value, Reference):
            seen = owners.setdefault(value.key, set())
            if owner not in seen:
                seen.add(owner)
                content = heap[value.key].content
                visit(content, value.key if isinstance(content, Generator) else owner)
        elif isinstance(value, Aggregate) and value.holds_references:
            for item in value.items:
                visit(item, owner)

    for root in roots:
        visit(root, None)
    return {key for key, seen in owners.items() if len(seen) == 1 and None not in seen}
