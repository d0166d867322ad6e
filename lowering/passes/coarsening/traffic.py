"""A kernel's loads and stores, and the vectors that neighbouring lanes can share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bytewarp.lowering.passes.coarsening.addresses import Access, Addresses, Stream
from bytewarp.lowering.passes.coarsening.paths import Paths, Unprofitable
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Operation


class Traffic:
    """Lanes in lockstep make all their loads before any store. Raises `Unprofitable` if a thread could tell."""

    def __init__(self, paths: Paths, addresses: Addresses) -> None:
        self.paths, self.addresses = paths, addresses
        self.accesses: dict[Operation, Access] = {}
        self.loads: dict[Stream, list[Access]] = {}
        self.stores: list[list[Access]] = []
        """Batches of one stream each, in an order that keeps every store after those that it may overwrite."""
        self.forwarded: dict[Operation, list[Access]] = {}
        """For each load, the earlier stores of its stream, whose values it may have to return."""
        self.block_of = {operation: block for block in paths.blocks for operation in block.operations}
        for operation, block in self.block_of.items():
            if operation.opcode is ops.LOAD or operation.opcode is ops.STORE:
                access = self.accesses[operation] = addresses.access(operation)
                aliased = [batch for batch in self.stores if addresses.may_alias(batch[0].stream, access.stream)]
                if operation.opcode is ops.LOAD:
                    table = paths.tables[block]
                    stores = [it for batch in aliased for it in batch]
                    self._add_load(access, [it for it in stores if paths.tables[self.block_of[it.operation]] & table])
                elif aliased and aliased[-1][0].stream == access.stream:
                    aliased[-1].append(access)
                else:
                    self.stores.append([access])

    def _add_load(self, load: Access, stores: list[Access]) -> None:
        if stores and (self.addresses.step(load.stream) == 0 or any(it.stream != load.stream for it in stores)):
            raise Unprofitable
        self.forwarded[load.operation] = stores
        self.loads.setdefault(load.stream, []).append(load)

    @property
    def varying(self) -> list[Access]:
        """The accesses whose address may differ between lanes."""
        return [it for it in self.accesses.values() if it.operation.operands[0] in self.addresses.varying]

    @property
    def stored_row_bytes(self) -> int:
        """The most bytes that a thread stores with no gap before its neighbour's, or 0."""
        rows = [0]
        for batch in self.stores:
            size = len({offset for access in batch for offset in access.offsets}) * batch[0].stream.type.size
            rows.append(size if size == abs(self.addresses.step(batch[0].stream) or 0) else 0)
        return max(rows)

    def elements(self, accesses: Sequence[Access], lanes: range) -> Iterator[tuple[int, Access, int, int]]:
        """Yield the offset, access, lane and number of each element that neighbouring lanes touch in one stream."""
        step = self.addresses.step(accesses[0].stream) or 0
        for access in accesses:
            for lane in lanes:
                for number, offset in enumerate(access.offsets):
                    yield offset + (lane - lanes.start) * step, access, lane, number

    def vectors(self, accesses: Sequence[Access], width: int) -> list[range]:
        """Return the offsets in each vector that `width` neighbours need for one stream's loads, or for its stores."""
        stream, is_store = accesses[0].stream, accesses[0].operation.opcode is ops.STORE
        offsets = {offset for offset, *_ in self.elements(accesses, range(width))}
        return _vectors(offsets, stream.type.size, self.addresses.alignment(stream, width), exact=is_store)

    def count_vectors(self, accesses: Sequence[Access], width: int) -> int:
        """Return how many instructions `width` neighbours need for these accesses."""
        if self.addresses.step(accesses[0].stream) is None:
            return width * len(self.vectors(accesses, 1))
        return len(self.vectors(accesses, width))


def _vectors(offsets: set[int], size: int, length: int, exact: bool) -> list[range]:
    """Return the fewest aligned vectors of up to `length` bytes that hold the elements, and if `exact` no others."""
    if length <= size or any(offset % size for offset in offsets):
        return [range(offset, offset + size, size) for offset in sorted(offsets)]
    vectors = []
    for start in sorted({offset - offset % length for offset in offsets}):
        whole = range(start, start + length, size)
        inside = offsets.intersection(whole)
        fills = len(inside) == len(whole) if exact else min(inside) < start + length // 2 <= max(inside)
        vectors += [whole] if fills else _vectors(inside, size, length // 2, exact)
    return vectors
