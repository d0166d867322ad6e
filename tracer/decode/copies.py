"""Merges the copies that CPython makes of small exit blocks and of `while` conditions.

A barrier or shuffle that is written once must stay one operation: two copies on different sides of a divergent branch
would never meet. Two steps are copies when they come from one place and do the same from there on, for ever. Merging
such steps cannot change what a single thread computes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from bytewarp.tracer.decode.graph import postorder
from bytewarp.tracer.decode.steps import Step

_NEVER_FIRST = frozenset({"BRANCH", "END_FOR", "ENTER_TRY", "IS_NONE", "NOP", "POP_ITER", "POP_TOP", "TO_BOOL"})
"""Merging from one of these would join values that the source only tests or drops."""
_BORROWED_SPAN = _NEVER_FIRST | {"LOAD_CONST", "LOAD_FAST", "RETURN_VALUE", "STORE_FAST", "SWAP"}
"""These can take their span from a neighbour, so it may differ between copies."""


def merge_copies(entry: Step) -> None:
    """Redirect every edge that leads to a copy to the original."""
    steps = postorder(entry)
    has_columns = any(step.span[2] is not None for step in steps)
    origins = None if has_columns else _stack_origins(steps)
    equivalence = _Equivalence()
    originals: dict[Step, Step] = {}
    for group in _candidates(steps):
        kept: list[Step] = []
        for step in sorted(group, key=lambda step: step.offset):
            for original in kept:
                if (origins is None or _same_expression(step, original, origins)) and equivalence.prove(step, original):
                    originals[step] = original
                    break
            else:
                kept.append(step)
    if originals:
        for step in steps:
            step.successors = [originals.get(successor, successor) for successor in step.successors]


def _label(step: Step) -> Hashable:
    argument = id(step.argument) if step.name == "LOAD_CONST" else step.argument
    return step.name, argument, step.handler, None if step.name in _BORROWED_SPAN else step.span


def _candidates(steps: list[Step]) -> list[list[Step]]:
    """Group the steps that come from one place and look alike as far as the next loop header."""
    rank = {step: index for index, step in enumerate(steps)}
    headers = {successor for step in steps for successor in step.successors if rank[successor] >= rank[step]}
    digests = dict.fromkeys(headers, 0)
    groups: defaultdict[Hashable, list[Step]] = defaultdict(list)
    for step in steps:
        digest = hash((_label(step), *[digests[successor] for successor in step.successors]))
        digests.setdefault(step, digest)
        if step.name not in _NEVER_FIRST:
            # A load that was fused with the operation before it has only its line right.
            groups[digest, step.span[0] if step.name == "LOAD_FAST" else step.span].append(step)
    return [group for group in groups.values() if len(group) > 1]


class _Equivalence:
    """Which steps are known to behave alike, as a union-find forest."""

    def __init__(self) -> None:
        self.parents: dict[Step, Step] = {}

    def find(self, step: Step) -> Step:
        while step in self.parents:
            step = self.parents[step]
        return step

    def prove(self, first: Step, second: Step) -> bool:
        """Walk on from both steps together. A pair that is met again holds, which is what closes loops."""
        assumed: set[tuple[Step, Step]] = set()
        pending = [(first, second)]
        while pending:
            left, right = pair = pending.pop()
            if pair in assumed or self.find(left) is self.find(right):
                continue
            if _label(left) != _label(right):
                return False
            assumed.add(pair)
            pending.extend(zip(left.successors, right.successors, strict=True))
        for left, right in assumed:
            if self.find(left) is not self.find(right):
                self.parents[self.find(left)] = self.find(right)
        return True


@dataclass(eq=False, slots=True)
class _Slot:
    """The top of a stack. Each step that deepens the stack makes new slots, so a slot's identity is its origin."""

    below: _Slot | None


def _apply(top: _Slot, effect: int) -> _Slot:
    for _ in range(effect):
        top = _Slot(top)
    for _ in range(-effect):
        top = top.below or top
    return top


def _stack_origins(steps: list[Step]) -> dict[Step, _Slot]:
    origins = {steps[-1]: _Slot(None)}
    for step in reversed(steps):
        for index, successor in enumerate(step.successors):
            effect = step.argument if index and step.name in ("FOR_ITER", "SEND") else step.effect
            origins.setdefault(successor, _apply(origins[step], effect))
    return origins


def _same_expression(first: Step, second: Step, origins: dict[Step, _Slot]) -> bool:
    """Without columns, tell the copies in `f(a if c else b)` from the two calls in `f(a) if c else g(b)`.

    Copies work on slots that were made before their paths parted; for a call, the callee's slot is enough.
    """
    effect = first.effect if first.name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") else 0
    return _apply(origins[first], effect) is _apply(origins[second], effect)
