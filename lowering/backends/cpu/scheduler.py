"""Runs the threads of a block, a cluster or a cooperative grid as coroutines. It is device code, compiled once.

A round visits each warp. The warp's runnable lanes each run up to their next wait; lanes that meet each other go on
at once, and the rest wait for a later round. As on a GPU, barriers count whole warps.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.lowering.backends.cpu.native import call_address, call_library, count_busy, is_set, lowest, view, words
from bytewarp.lowering.backends.cpu.records import (
    BARRIERS,
    SHARED_ALIGNMENT,
    SHARED_WINDOW,
    WARP_SIZE,
    BlockField,
    KernelField,
    Reason,
    Spin,
    ThreadField,
    WarpField,
    round_up,
)

IDLE, SPINNING, MOVED = range(3)
"""What a round achieved. The greatest of its threads' counts."""

SPIN_SECONDS = 5
"""When every thread in the process has only spun for this long, nothing is left that could end their loops."""


def run_units(kernel_address: Any, parameters: Any, launch_address: Any, abort: Any, first: Any, last: Any) -> None:
    """Run the work units from `first` up to `last`."""
    kernel, launch = words(kernel_address), view(launch_address, 7, np.uint32)
    threads = int(launch[3]) * int(launch[4]) * int(launch[5])
    warps = (threads + WARP_SIZE - 1) >> 5
    cluster_size = kernel[KernelField.CLUSTER_X] * kernel[KernelField.CLUSTER_Y] * kernel[KernelField.CLUSTER_Z]
    blocks = int(launch[0]) * int(launch[1]) * int(launch[2]) if kernel[KernelField.COOPERATIVE] else cluster_size
    shared_bytes = round_up(kernel[KernelField.STATIC_SHARED] + int(launch[6]), SHARED_ALIGNMENT)
    shared_stride = SHARED_WINDOW if cluster_size > 1 else shared_bytes
    stride = (
        kernel[KernelField.BLOCK_BYTES]
        + warps * kernel[KernelField.WARP_BYTES]
        + threads * kernel[KernelField.THREAD_BYTES]
    )
    size = SHARED_ALIGNMENT + blocks * (shared_stride + stride)
    memory = call_library("malloc", size)
    if not memory:
        kernel[KernelField.REFUSED] = size
        return
    shared = round_up(memory, SHARED_ALIGNMENT)
    records = shared + blocks * shared_stride
    count_busy(1)
    for unit in range(first, last):
        for index in range(blocks):
            block = words(records + index * stride)
            call_library(
                "memset",
                records + index * stride,
                0,
                kernel[KernelField.BLOCK_BYTES] + warps * kernel[KernelField.WARP_BYTES],
            )
            place_block(kernel, launch, block, unit * blocks + index, cluster_size)
            block[BlockField.ABORT] = abort
            block[BlockField.SHARED] = shared + index * shared_stride
            call_library("memset", block[BlockField.SHARED], 0, shared_bytes)
            block[BlockField.CLUSTER_SHARED] = block[BlockField.SHARED] - block[BlockField.CLUSTER_RANK] * shared_stride
            block[BlockField.FIRST] = records
            block[BlockField.WARPS] = records + index * stride + kernel[KernelField.BLOCK_BYTES]
            block[BlockField.WARP_COUNT] = warps
            start_threads(kernel, block, threads)
        if not run_unit(kernel, parameters, records, stride, blocks, cluster_size):
            break
    count_busy(-1)
    call_library("free", memory)


def place_block(kernel: Any, launch: Any, block: Any, number: Any, cluster_size: Any) -> None:
    """Give a block its position. Blocks are numbered cluster by cluster."""
    cluster, rank = number // cluster_size, number % cluster_size
    block[BlockField.CLUSTER_RANK] = rank
    block[BlockField.DYNAMIC_BYTES] = launch[6]
    for axis in range(3):
        extent = kernel[KernelField.CLUSTER_X + axis]
        clusters = int(launch[axis]) // extent
        block[BlockField.X + axis] = cluster % clusters * extent + rank % extent
        block[BlockField.CLUSTER_X + axis] = extent
        block[BlockField.GRID_X + axis] = launch[axis]
        block[BlockField.SIZE_X + axis] = launch[3 + axis]
        cluster //= clusters
        rank //= extent


def start_threads(kernel: Any, block: Any, threads: Any) -> None:
    records = block[BlockField.WARPS] + block[BlockField.WARP_COUNT] * kernel[KernelField.WARP_BYTES]
    x = y = z = 0
    for rank in range(threads):
        address = records + rank * kernel[KernelField.THREAD_BYTES]
        thread = words(address)
        thread[ThreadField.X], thread[ThreadField.Y], thread[ThreadField.Z], thread[ThreadField.RANK] = x, y, z, rank
        thread[ThreadField.POINT] = thread[ThreadField.STALLED] = thread[ThreadField.CLUSTER_ARRIVALS] = thread[
            ThreadField.GRID_PHASE
        ] = 0
        thread[ThreadField.SPIN] = Spin.OUTSIDE
        thread[ThreadField.WARP] = block[BlockField.WARPS] + (rank >> 5) * kernel[KernelField.WARP_BYTES]
        if kernel[KernelField.THREAD_CLEARED]:
            call_library("memset", address + 8 * ThreadField.WORDS, 0, kernel[KernelField.THREAD_CLEARED])
        if rank & 31 == 0:
            warp = words(thread[ThreadField.WARP])
            warp[WarpField.THREADS] = address
            warp[WarpField.LIVE] = warp[WarpField.RUNNABLE] = (1 << min(threads - rank, WARP_SIZE)) - 1
            block[BlockField.LIVE_WARPS] |= 1 << (rank >> 5)
        x += 1
        if x == block[BlockField.SIZE_X]:
            x, y = 0, y + 1
            if y == block[BlockField.SIZE_Y]:
                y, z = 0, z + 1


def warp_of(kernel: Any, block: Any, index: Any) -> Any:
    return words(block[BlockField.WARPS] + index * kernel[KernelField.WARP_BYTES])


def lane_of(kernel: Any, warp: Any, lane: Any) -> Any:
    return words(warp[WarpField.THREADS] + lane * kernel[KernelField.THREAD_BYTES])


def run_unit(kernel: Any, parameters: Any, records: Any, stride: Any, blocks: Any, cluster_size: Any) -> bool:
    """Run resident blocks to their end. Return False if the launch must stop."""
    spinning, finished, deadline, seen = False, False, 0, 0
    while not finished and not is_set(words(records)[BlockField.ABORT]):
        outcome, live, at_cluster = IDLE, 0, 0
        for number in range(blocks):
            block = words(records + number * stride)
            for index in range(block[BlockField.WARP_COUNT]):
                warp = warp_of(kernel, block, index)
                if warp[WarpField.RUNNABLE]:
                    outcome = max(outcome, run_warp(kernel, parameters, block, warp, index))
                at_cluster |= warp[WarpField.AT_CLUSTER]
            live |= block[BlockField.LIVE_WARPS]
        finished = not live
        if at_cluster:
            for number in range(0, blocks, cluster_size):
                outcome = max(outcome, release_cluster(kernel, records + number * stride, stride, cluster_size))
        if outcome == SPINNING:
            now, busy = call_library("bytewarp_time", 0), count_busy(0 if spinning else -1)
            if busy != seen or busy & 0xFFFFFFFF:
                deadline = now + SPIN_SECONDS
            spinning, seen = True, busy
            if now > deadline:
                outcome = IDLE
            call_library("bytewarp_yield")
        elif spinning:
            spinning = False
            count_busy(1)
        if outcome == IDLE:
            report_deadlock(kernel, parameters, records, stride, blocks)
            break
    if spinning:
        count_busy(1)
    return finished


def run_warp(kernel: Any, parameters: Any, block: Any, warp: Any, index: Any) -> Any:
    outcome, ready = IDLE, warp[WarpField.RUNNABLE]
    warp[WarpField.RUNNABLE] = 0
    while ready:
        lane = lowest(ready)
        bit = 1 << lane
        ready ^= bit
        thread = lane_of(kernel, warp, lane)
        reason = thread[ThreadField.REASON] = call_address(kernel[KernelField.STEP], parameters, thread, block)
        achieved = MOVED
        if thread[ThreadField.SPIN] != Spin.OUTSIDE:
            achieved = SPINNING if thread[ThreadField.SPIN] == Spin.INSIDE else MOVED
            thread[ThreadField.SPIN] = Spin.INSIDE
        if reason == Reason.BARRIER or reason == Reason.ARRIVAL:
            warp[WarpField.AT_BARRIER] |= bit
        elif reason == Reason.WARP:
            warp[WarpField.MEETING] |= bit
        elif reason == Reason.DONE:
            warp[WarpField.LIVE] ^= bit
        elif reason == Reason.CLUSTER:
            warp[WarpField.AT_CLUSTER] |= bit
        else:
            warp[WarpField.RUNNABLE] |= bit
            if reason == Reason.BLOCKED:
                achieved = IDLE if thread[ThreadField.STALLED] else MOVED
                thread[ThreadField.STALLED] = 1
        outcome = max(outcome, achieved)
        # All lanes that have met run before any meet again, so none finds the values that it came for overwritten.
        if not ready and warp[WarpField.MEETING]:
            ready = meet(kernel, warp)
    if not warp[WarpField.LIVE]:
        block[BlockField.LIVE_WARPS] ^= 1 << index
        for barrier in range(BARRIERS):
            if block[BlockField.WAITING + barrier]:
                release_barrier(kernel, block, barrier)
    elif warp[WarpField.AT_BARRIER] == warp[WarpField.LIVE]:
        arrive(kernel, block, warp, index)
    return outcome


def meet(kernel: Any, warp: Any) -> Any:
    """Complete every meeting of lanes that lacks nobody, and return the lanes that can go on."""
    pending, released = warp[WarpField.MEETING], 0
    while pending:
        leader = lane_of(kernel, warp, lowest(pending))
        mask = leader[ThreadField.MASK]
        group = ballot = 0
        rest = pending
        while rest:
            lane = lowest(rest)
            rest &= rest - 1
            thread = lane_of(kernel, warp, lane)
            if thread[ThreadField.MASK] == mask and (
                mask != 0 or thread[ThreadField.POINT] == leader[ThreadField.POINT]
            ):
                group |= 1 << lane
                ballot |= int(thread[ThreadField.VALUE] != 0) << lane
        pending ^= group
        if mask == 0 or group == mask & warp[WarpField.LIVE]:
            released |= group
            rest = group
            while rest:
                lane = lowest(rest)
                rest &= rest - 1
                thread = lane_of(kernel, warp, lane)
                thread[ThreadField.GROUP], thread[ThreadField.BALLOT] = group, ballot
                warp[WarpField.VALUES + lane] = thread[ThreadField.VALUE]
    warp[WarpField.MEETING] ^= released
    return released


def arrive(kernel: Any, block: Any, warp: Any, index: Any) -> None:
    """Count a warp whose lanes are all at a barrier. If they disagree on which, they stay there for ever."""
    rest = warp[WarpField.LIVE]
    leader = lane_of(kernel, warp, lowest(rest))
    barrier = leader[ThreadField.BARRIER]
    votes = voters = 0
    while rest:
        thread = lane_of(kernel, warp, lowest(rest))
        rest &= rest - 1
        if thread[ThreadField.BARRIER] != barrier or thread[ThreadField.REASON] != leader[ThreadField.REASON]:
            return
        votes += thread[ThreadField.VALUE]
        voters += 1
    warp[WarpField.AT_BARRIER] = 0
    block[BlockField.ARRIVED + barrier] += WARP_SIZE
    block[BlockField.EXPECTED + barrier] = leader[ThreadField.COUNT]
    block[BlockField.VOTES + barrier] += votes
    block[BlockField.VOTERS + barrier] += voters
    if leader[ThreadField.REASON] == Reason.ARRIVAL:
        warp[WarpField.RUNNABLE] = warp[WarpField.LIVE]
    else:
        block[BlockField.WAITING + barrier] |= 1 << index
    release_barrier(kernel, block, barrier)


def release_barrier(kernel: Any, block: Any, barrier: Any) -> None:
    """Let the warps at a barrier go on, if it is complete."""
    waiting, expected = block[BlockField.WAITING + barrier], block[BlockField.EXPECTED + barrier]
    if block[BlockField.ARRIVED + barrier] < expected if expected else waiting != block[BlockField.LIVE_WARPS]:
        return
    while waiting:
        warp = warp_of(kernel, block, lowest(waiting))
        waiting &= waiting - 1
        warp[WarpField.RUNNABLE] = warp[WarpField.LIVE]
        warp[WarpField.VOTES], warp[WarpField.VOTERS] = (
            block[BlockField.VOTES + barrier],
            block[BlockField.VOTERS + barrier],
        )
    block[BlockField.WAITING + barrier] = block[BlockField.ARRIVED + barrier] = 0
    block[BlockField.VOTES + barrier] = block[BlockField.VOTERS + barrier] = 0


def thread_count(block: Any) -> Any:
    return block[BlockField.SIZE_X] * block[BlockField.SIZE_Y] * block[BlockField.SIZE_Z]


def release_cluster(kernel: Any, records: Any, stride: Any, blocks: Any) -> Any:
    """Let those threads of a cluster go on whose arrival every live thread has matched."""
    outcome, least = IDLE, 1 << 62
    for releasing in range(2):
        for number in range(blocks):
            block = words(records + number * stride)
            for rank in range(thread_count(block)):
                warp, bit = warp_of(kernel, block, rank >> 5), 1 << (rank & 31)
                arrivals = lane_of(kernel, warp, rank & 31)[ThreadField.CLUSTER_ARRIVALS]
                if not releasing and warp[WarpField.LIVE] & bit:
                    least = min(least, arrivals)
                if releasing and warp[WarpField.AT_CLUSTER] & bit and 0 < arrivals <= least:
                    warp[WarpField.AT_CLUSTER] ^= bit
                    warp[WarpField.RUNNABLE] |= bit
                    outcome = MOVED
    return outcome


def report_deadlock(kernel: Any, parameters: Any, records: Any, stride: Any, blocks: Any) -> None:
    """Record the threads that wait, but for those that wait where the one before them does."""
    previous = 0
    for number in range(blocks):
        block = words(records + number * stride)
        for rank in range(thread_count(block)):
            warp = warp_of(kernel, block, rank >> 5)
            thread = lane_of(kernel, warp, rank & 31)
            if warp[WarpField.LIVE] >> (rank & 31) & 1 and thread[ThreadField.POINT] != previous:
                block[BlockField.REPORTED] = previous
                if not call_address(kernel[KernelField.REPORT], parameters, thread, block) and not previous:
                    return
                previous = thread[ThreadField.POINT]
