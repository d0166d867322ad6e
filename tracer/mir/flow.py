"""The shape of a function's control flow: order, dominance and loops."""

from __future__ import annotations

from bytewarp.tracer.mir.ir import Block, Edge, Function


def reverse_postorder(function: Function) -> list[Block]:
    """Return the reachable blocks, each after all that dominate it, and a branch's first way before its second."""
    entry = function.blocks[0]
    order, seen = [], {entry}
    stack = [(entry, entry.successors)]
    while stack:
        block, successors = stack[-1]
        if not successors:
            order.append(stack.pop()[0])
        elif (successor := successors.pop()) not in seen:
            seen.add(successor)
            stack.append((successor, successor.successors))
    return order[::-1]


def incoming_edges(blocks: list[Block]) -> dict[Block, list[tuple[Block, Edge]]]:
    """Return, for each block, the edges that lead to it and the blocks that they leave."""
    incoming: dict[Block, list[tuple[Block, Edge]]] = {block: [] for block in blocks}
    for block in blocks:
        for edge in block.operations[-1].edges:
            incoming[edge.target].append((block, edge))
    return incoming


class Flow:
    """A function's graph and dominator tree, valid until an edge changes."""

    def __init__(self, function: Function) -> None:
        self.blocks = reverse_postorder(function)
        self.rank = {block: rank for rank, block in enumerate(self.blocks)}
        self.incoming = incoming_edges(self.blocks)
        self.parent = self._immediate_dominators()
        """Each block's immediate dominator. The entry's is itself."""
        self.children: dict[Block, list[Block]] = {block: [] for block in self.blocks}
        for block in self.blocks[1:]:
            self.children[self.parent[block]].append(block)
        self.preorder: list[Block] = []
        """The dominator tree, depth first. Apart from back edges, a block still follows its predecessors."""
        stack = self.blocks[:1]
        while stack:
            self.preorder.append(stack.pop())
            stack += self.children[self.preorder[-1]][::-1]
        self._first = {block: index for index, block in enumerate(self.preorder)}
        self._last = dict(self._first)
        for block in reversed(self.preorder):
            self._last[self.parent[block]] = max(self._last[self.parent[block]], self._last[block])

    def _immediate_dominators(self) -> dict[Block, Block]:
        """Cooper, Harvey and Kennedy's iteration."""
        rank, parent = self.rank, {self.blocks[0]: self.blocks[0]}
        changed = True
        while changed:
            changed = False
            for block in self.blocks[1:]:
                common, *others = (source for source, _ in self.incoming[block] if source in parent)
                for other in others:
                    while common is not other:
                        if rank[common] > rank[other]:
                            common = parent[common]
                        else:
                            other = parent[other]
                if parent.get(block) is not common:
                    parent[block], changed = common, True
        return parent

    def dominates(self, above: Block, below: Block) -> bool:
        """Say whether every path to `below` passes `above`. A block dominates itself."""
        return self._first[above] <= self._first[below] <= self._last[above]

    def back_edges(self, header: Block) -> list[tuple[Block, Edge]]:
        """Return the edges that close a cycle at this block."""
        return [(source, edge) for source, edge in self.incoming[header] if self.rank[source] >= self.rank[header]]

    def loops(self) -> dict[Block, list[Block]]:
        """Return the blocks of each loop in order, by its header, outer loops first."""
        loops = {}
        for header in self.blocks:
            stack = [source for source, _ in self.back_edges(header)]
            if not stack:
                continue
            body = {header}
            while stack:
                if (block := stack.pop()) not in body and self.rank[block] > self.rank[header]:
                    body.add(block)
                    stack += [source for source, _ in self.incoming[block]]
            loops[header] = sorted(body, key=self.rank.__getitem__)
        return loops
