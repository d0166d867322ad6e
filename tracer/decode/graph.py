"""Graph traversal that does not recurse, since a long function is a deep graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, Self, TypeVar


class _Node(Protocol):
    @property
    def successors(self) -> Sequence[Self]: ...


Node = TypeVar("Node", bound=_Node)


def postorder(entry: Node) -> list[Node]:
    """Return the reachable nodes, each after its successors unless the edge closes a loop."""
    order: list[Node] = []
    seen = {entry}
    path = [(entry, iter(entry.successors))]
    while path:
        node, remaining = path[-1]
        for successor in remaining:
            if successor not in seen:
                seen.add(successor)
                path.append((successor, iter(successor.successors)))
                break
        else:
            order.append(node)
            path.pop()
    return order
