"""Follows `wgmma`. A product uses its tiles and registers from its start until a wait that covers it.

A group of products belongs to the whole warpgroup, so one thread's wait finds all of it complete, and comes after each
thread's commit. A warp may start before the others, and reads all of B and its own rows of A.
"""

from __future__ import annotations

import collections
import functools
from dataclasses import dataclass, field

from bytewarp.lowering.backends.cpu.records import WARP_SIZE, BlockField
from bytewarp.lowering.intrinsics.tensor.descriptors import locate
from bytewarp.lowering.intrinsics.tensor.formats import DEPTH_BYTES
from bytewarp.lowering.intrinsics.tensor.warpgroup import THREADS
from bytewarp.lowering.sanitizer.clocks import BlockState, Clock, Completion, Stamp, ThreadState, details, gather
from bytewarp.lowering.sanitizer.events import ProductDetails
from bytewarp.lowering.sanitizer.memory import Memory
from bytewarp.lowering.sanitizer.problems import Fault, ProductProblem
from bytewarp.lowering.sanitizer.shadow import CHUNK_BITS, BulkAccess

_WARP_ROWS = 16


@dataclass
class _Group:
    done: Completion = field(default_factory=Completion)
    products: list[tuple[int, ThreadState, ProductDetails]] = field(default_factory=list)
    """As the first thread to start each one did."""
    commits: list[Stamp] = field(default_factory=list)

    @functools.cached_property
    def committed(self) -> Clock:
        """The emulation's wait lets no thread on before all have committed."""
        stamps, self.commits = self.commits, []
        return gather(stamps)


@dataclass
class _Issuer:
    """One thread's part in the products."""

    committed: int = 0
    awaited: int = 0
    started: int = 0
    """The products since the last commit."""
    has_fenced: bool = False
    unfenced: dict[int, int] = field(default_factory=dict)
    """By set of registers, the site of the last use since the last fence."""
    fragments: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By set of registers, the group and the site of the last product that took them as A."""


class Products:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._issuers: dict[ThreadState, _Issuer] = collections.defaultdict(_Issuer)
        self._groups: dict[tuple[BlockState, int, int], _Group] = collections.defaultdict(_Group)

    def _group(self, thread: ThreadState, number: int) -> _Group:
        return self._groups[thread.block, thread.rank // THREADS, number]

    def on_product_fence(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        issuer = self._issuers[thread]
        issuer.has_fenced = True
        issuer.unfenced.clear()

    def on_registers(self, site: int, thread: ThreadState, address: int, registers: int) -> None:
        issuer = self._issuers[thread]
        issuer.unfenced[registers] = site
        if (last := issuer.fragments.get(registers)) and last[0] >= issuer.awaited:
            raise Fault(ProductProblem.IN_FLIGHT, site, thread, last[1], thread)

    def on_product(self, site: int, thread: ThreadState, read_site: int, address: int) -> None:
        issuer, product = self._issuers[thread], ProductDetails(*details(address))
        for registers in (product.sums, product.fragment):
            if registers in issuer.unfenced:
                raise Fault(ProductProblem.UNFENCED, site, thread, issuer.unfenced[registers], thread)
        if not issuer.has_fenced:
            raise Fault(ProductProblem.FIRST, site, thread)
        issuer.fragments[product.fragment] = issuer.committed, site

        group = self._group(thread, issuer.committed)
        if issuer.started == len(group.products):
            group.products.append((site, thread, product))
        first_site, first_thread, first = group.products[issuer.started]
        if (site, product) != (first_site, first):
            raise Fault(ProductProblem.DIVERGENT, site, thread, first_site, first_thread)
        issuer.started += 1

        warp, lane = divmod(thread.rank % THREADS, WARP_SIZE)
        if lane == 0:
            access, shared = BulkAccess(thread, read_site, False, group.done), thread.block.record[BlockField.SHARED]
            operands = [(product.b, range(product.columns), product.b_transposed)]
            if product.fragment < 0:
                operands.append((product.a, range(warp * _WARP_ROWS, (warp + 1) * _WARP_ROWS), product.a_transposed))
            for operand in operands:
                self._memory.bulk_access(access, _chunks(shared, product.element_size, *operand))

    def on_product_commit(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        issuer = self._issuers[thread]
        if issuer.started:  # An empty group is complete without the other warps.
            self._group(thread, issuer.committed).commits.append(thread.stamp())
        issuer.committed, issuer.started = issuer.committed + 1, 0

    def on_product_wait(self, site: int, thread: ThreadState, address: int, pending: int) -> None:
        issuer = self._issuers[thread]
        while issuer.awaited < issuer.committed - pending:
            group = self._group(thread, issuer.awaited)
            group.done.observe(thread)
            thread.learn(group.committed)
            issuer.awaited += 1


@functools.lru_cache(maxsize=1024)
def _chunks(shared: int, size: int, descriptor: int, positions: range, transposed: bool) -> list[int]:
    """Return the chunks that one instruction reads of an operand, for these of its rows or columns."""
    run, depths = (1 << CHUNK_BITS) // size, range(DEPTH_BYTES // size)
    positions, depths = (positions[::run], depths) if transposed else (positions, depths[::run])
    unsigned = descriptor % (1 << 64)
    return [
        shared + locate(unsigned, position, k, size, transposed) >> CHUNK_BITS for position in positions for k in depths
    ]
