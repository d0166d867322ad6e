"""Chooses how to coarsen a kernel, and puts its new code together."""

from __future__ import annotations

import math
from collections.abc import Iterable

from bytewarp.lowering.passes.coarsening.addresses import Access, Addresses
from bytewarp.lowering.passes.coarsening.lockstep import Lockstep
from bytewarp.lowering.passes.coarsening.paths import Paths, Unprofitable
from bytewarp.lowering.passes.coarsening.positions import Layout, Positions, position_along
from bytewarp.lowering.passes.coarsening.serial import write_serial_loop
from bytewarp.lowering.passes.coarsening.traffic import Traffic
from bytewarp.lowering.passes.coarsening.unrolling import unrolled
from bytewarp.lowering.passes.code import Code
from bytewarp.lowering.passes.dead import sweep
from bytewarp.lowering.requests import VECTOR_BYTES, request_coarsening
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Module, Operation
from bytewarp.tracer.requests import Question
from bytewarp.tracer.types import BOOL

_BYTES_FOR_A_THREAD = 32
"""What a hardware thread should load and store to keep the memory busy. More is a little slower."""
_MAX_STEP = 64
"""Neighbours whose stores are at most this many bytes apart count as contiguous."""
_MIN_LANES, _MAX_LANES, _MAX_RUNS = 4, 16, 8
_MIN_ROW = 48
"""The fewest hardware threads in a row that make up for the slow ones at its ends."""
_MAX_COST = 640
"""The most instructions, roughly, for all lanes together. Beyond it, arithmetic is what takes the time."""
_COSTS = {ops.MATH: 16, ops.DIVIDE: 8, ops.REMAINDER: 8}


def coarsen(module: Module, min_threads: int, max_operations: int) -> None:
    """Coarsen a kernel whose threads are independent, unless that would not pay."""
    kernel = module.kernel
    try:
        traffic = _choose_axis(module, unrolled(kernel, max_operations))
        layout = _choose_layout(module, traffic, _MIN_ROW if min_threads else 0)
    except Unprofitable:
        return
    user_blocks = request_coarsening(module, layout.axis, layout.factor, min_threads)
    body, location = kernel.blocks, kernel.blocks[0].operations[0].location
    entry, serial = Block(kernel.parameters), Block()
    head = Code(entry, location)
    positions = Positions(head, layout, user_blocks)
    Lockstep(traffic, positions).write(head, serial)
    body[0].parameters = []
    write_serial_loop(Code(serial, location), body, positions)
    kernel.blocks = [entry]
    sweep(kernel)


def _choose_axis(module: Module, blocks: list[Block]) -> Traffic:
    """Return the traffic along the first axis on which neighbours store close together, or else along x."""
    candidates = []
    for axis in range(3):
        addresses = Addresses(module, blocks, axis)
        candidates.append(traffic := Traffic(Paths(blocks, addresses), addresses))
        if any(0 < abs(addresses.step(batch[0].stream) or 0) <= _MAX_STEP for batch in traffic.stores):
            return traffic
    return candidates[0]


def _choose_layout(module: Module, traffic: Traffic, min_row: int) -> Layout:
    """Return the best layout that the kernel's arithmetic and the length of its rows allow."""
    addresses, accesses = traffic.addresses, traffic.varying
    if not traffic.stores or not accesses or any(it.length * it.stream.type.size >= VECTOR_BYTES for it in accesses):
        raise Unprofitable
    if (row := traffic.stored_row_bytes) % VECTOR_BYTES and 2 * row > VECTOR_BYTES:
        raise Unprofitable  # Such a thread moves enough by itself, and a warp's stores of several rows each are slow.
    cost = sum(_cost(it) for it in traffic.block_of if not addresses.varying.isdisjoint(it.results))
    most = min(_power_of_two(_MAX_COST // max(cost, 1)), _MAX_LANES)
    while most >= _MIN_LANES:
        layout = _best_layout(traffic, most)
        # Accesses narrower than a vector gain too little to make up for the ends of a short row.
        length = min_row * max(layout.factor, VECTOR_BYTES // max(it.stream.type.size for it in accesses))
        if all(module.requests.ask(Question("large", it, length)) is not False for it in traffic.paths.upper_bounds()):
            return layout
        most = layout.factor // 2
    raise Unprofitable


def _best_layout(traffic: Traffic, most: int) -> Layout:
    addresses, accesses = traffic.addresses, traffic.varying
    width = _choose_width(traffic, most)
    # An array counts once, as a stencil's other loads find its lines in the cache.
    sizes = {(it.stream.base, it.operation.opcode): addresses.step(it.stream) or it.stream.type.size for it in accesses}
    wanted = _power_of_two((2 * _BYTES_FOR_A_THREAD - 1) // sum(map(abs, sizes.values())))
    lanes = min(max(wanted, width, 2), most, width * _MAX_RUNS)
    return Layout(addresses.axis, width, lanes // width)


def _cost(operation: Operation) -> int:
    """Lanes share most of the work on indices, which is marked exact, and on their checks."""
    if operation.opcode is ops.OFFSET or "exact" in operation.attributes or operation.results[0].type is BOOL:
        return 0
    return _COSTS.get(operation.opcode, 1)


def _choose_width(traffic: Traffic, most: int) -> int:
    """Return how many neighbours fill a vector of the widest array, or fewer if unaligned stores make that better."""
    addresses = traffic.addresses
    if any(position_along(addresses.axis, operation) in ("thread_idx", "block_idx") for operation in traffic.block_of):
        return 1  # Neighbours may lie in different blocks, and finding out takes a division.
    steps = [step for access in traffic.varying if (step := addresses.step(access.stream))]
    width = min(most, *(VECTOR_BYTES // math.gcd(step, VECTOR_BYTES) for step in steps)) if steps else 1

    while width > 1 and (width * traffic.stored_row_bytes > VECTOR_BYTES or not _pays(traffic, width)):
        width //= 2
    return width


def _pays(traffic: Traffic, width: int) -> bool:
    """Neighbours must share their stores, since a warp's would otherwise have gaps, or else save many loads."""

    def count(groups: Iterable[list[Access]], lanes: int) -> int:
        return sum(traffic.count_vectors(accesses, lanes) for accesses in groups)

    if count(traffic.stores, width) <= count(traffic.stores, 1):
        return True
    everything = [*traffic.loads.values(), *traffic.stores]
    return width <= _MIN_LANES and 2 * count(everything, width) < width * count(everything, 1)


def _power_of_two(number: int) -> int:
    """Round down."""
    return (1 << number.bit_length()) // 2
