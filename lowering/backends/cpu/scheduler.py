"""Runs the threads of a block, a cluster or a cooperative grid in turns. It is device code, compiled once.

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
    Block,
    Plan,
    Reason,
    Spin,
    Thread,
    Warp,
    round_up,
)

IDLE, SPINNING, MOVED = range(3)
"""What a round achieved. The greatest of its threads' counts."""

SPIN_SECONDS = 5
"""When every thread in the process has only spun for this long, nothing is left that could end their loops."""


def run_units(plan_address: Any, parameters: Any, launch_address: Any, abort: Any, first: Any, last: Any) -> None:
    """Run the work units from `first` up to `last`."""
    plan, launch = words(plan_address), view(launch_address, 7, np.uint32)
    threads = int(launch[3]) * int(launch[4]) * int(launch[5])
    warps = (threads + WARP_SIZE - 1) >> 5
    cluster_size = plan[Plan.CLUSTER_X] * plan[Plan.CLUSTER_Y] * plan[Plan.CLUSTER_Z]
    blocks = int(launch[0]) * int(launch[1]) * int(launch[2]) if plan[Plan.COOPERATIVE] else cluster_size
    shared_bytes = round_up(plan[Plan.STATIC_SHARED] + int(launch[6]), SHARED_ALIGNMENT)
    shared_stride = SHARED_WINDOW if cluster_size > 1 else shared_bytes
    stride = plan[Plan.BLOCK_BYTES] + warps * plan[Plan.WARP_BYTES] + threads * plan[Plan.THREAD_BYTES]
    size = SHARED_ALIGNMENT + blocks * (shared_stride + stride)
    memory = call_library("malloc", size)
    if not memory:
        plan[Plan.REFUSED] = size
        return
    shared = round_up(memory, SHARED_ALIGNMENT)
    records = shared + blocks * shared_stride
    count_busy(1)
    for unit in range(first, last):
        for index in range(blocks):
            block = words(records + index * stride)
            call_library("memset", records + index * stride, 0, plan[Plan.BLOCK_BYTES] + warps * plan[Plan.WARP_BYTES])
            place_block(plan, launch, block, unit * blocks + index, cluster_size)
            block[Block.ABORT] = abort
            block[Block.SHARED] = shared + index * shared_stride
            call_library("memset", block[Block.SHARED], 0, shared_bytes)
            block[Block.CLUSTER_SHARED] = block[Block.SHARED] - block[Block.CLUSTER_RANK] * shared_stride
            block[Block.FIRST] = records
            block[Block.WARPS] = records + index * stride + plan[Plan.BLOCK_BYTES]
            block[Block.WARP_COUNT] = warps
            start_threads(plan, block, threads)
        if not run_unit(plan, parameters, records, stride, blocks, cluster_size):
            break
    count_busy(-1)
    call_library("free", memory)


def place_block(plan: Any, launch: Any, block: Any, number: Any, cluster_size: Any) -> None:
    """Give a block its position. Blocks are numbered cluster by cluster."""
    cluster, rank = number // cluster_size, number % cluster_size
    block[Block.CLUSTER_RANK] = rank
    block[Block.DYNAMIC_BYTES] = launch[6]
    for axis in range(3):
        extent = plan[Plan.CLUSTER_X + axis]
        clusters = int(launch[axis]) // extent
        block[Block.X + axis] = cluster % clusters * extent + rank % extent
        block[Block.CLUSTER_X + axis] = extent
        block[Block.GRID_X + axis] = launch[axis]
        block[Block.SIZE_X + axis] = launch[3 + axis]
        cluster //= clusters
        rank //= extent


def start_threads(plan: Any, block: Any, threads: Any) -> None:
    records = block[Block.WARPS] + block[Block.WARP_COUNT] * plan[Plan.WARP_BYTES]
    x = y = z = 0
    for rank in range(threads):
        address = records + rank * plan[Plan.THREAD_BYTES]
        thread = words(address)
        thread[Thread.X], thread[Thread.Y], thread[Thread.Z], thread[Thread.RANK] = x, y, z, rank
        thread[Thread.POINT] = thread[Thread.STALLED] = thread[Thread.CLUSTER_ARRIVALS] = thread[Thread.GRID_PHASE] = 0
        thread[Thread.SPIN] = Spin.OUTSIDE
        thread[Thread.WARP] = block[Block.WARPS] + (rank >> 5) * plan[Plan.WARP_BYTES]
        if plan[Plan.THREAD_CLEARED]:
            call_library("memset", address + 8 * Thread.WORDS, 0, plan[Plan.THREAD_CLEARED])
        if rank & 31 == 0:
            warp = words(thread[Thread.WARP])
            warp[Warp.THREADS] = address
            warp[Warp.LIVE] = warp[Warp.RUNNABLE] = (1 << min(threads - rank, WARP_SIZE)) - 1
            block[Block.LIVE_WARPS] |= 1 << (rank >> 5)
        x += 1
        if x == block[Block.SIZE_X]:
            x, y = 0, y + 1
            if y == block[Block.SIZE_Y]:
                y, z = 0, z + 1


def warp_of(plan: Any, block: Any, index: Any) -> Any:
    return words(block[Block.WARPS] + index * plan[Plan.WARP_BYTES])


def lane_of(plan: Any, warp: Any, lane: Any) -> Any:
    return words(warp[Warp.THREADS] + lane * plan[Plan.THREAD_BYTES])


def run_unit(plan: Any, parameters: Any, records: Any, stride: Any, blocks: Any, cluster_size: Any) -> bool:
    """Run resident blocks to their end. Return False if the launch must stop."""
    spinning, finished, deadline, seen = False, False, 0, 0
    while not finished and not is_set(words(records)[Block.ABORT]):
        outcome, live, at_cluster = IDLE, 0, 0
        for number in range(blocks):
            block = words(records + number * stride)
            for index in range(block[Block.WARP_COUNT]):
                warp = warp_of(plan, block, index)
                if warp[Warp.RUNNABLE]:
                    outcome = max(outcome, run_warp(plan, parameters, block, warp, index))
                at_cluster |= warp[Warp.AT_CLUSTER]
            live |= block[Block.LIVE_WARPS]
        finished = not live
        if at_cluster:
            for number in range(0, blocks, cluster_size):
                outcome = max(outcome, release_cluster(plan, records + number * stride, stride, cluster_size))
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
            report_deadlock(plan, parameters, records, stride, blocks)
            break
    if spinning:
        count_busy(1)
    return finished


def run_warp(plan: Any, parameters: Any, block: Any, warp: Any, index: Any) -> Any:
    outcome, ready = IDLE, warp[Warp.RUNNABLE]
    warp[Warp.RUNNABLE] = 0
    while ready:
        lane = lowest(ready)
        bit = 1 << lane
        ready ^= bit
        thread = lane_of(plan, warp, lane)
        reason = thread[Thread.REASON] = call_address(plan[Plan.STEP], parameters, thread, block)
        achieved = MOVED
        if thread[Thread.SPIN] != Spin.OUTSIDE:
            achieved = SPINNING if thread[Thread.SPIN] == Spin.INSIDE else MOVED
            thread[Thread.SPIN] = Spin.INSIDE
        if reason == Reason.BARRIER or reason == Reason.ARRIVAL:
            warp[Warp.AT_BARRIER] |= bit
        elif reason == Reason.WARP:
            warp[Warp.MEETING] |= bit
        elif reason == Reason.DONE:
            warp[Warp.LIVE] ^= bit
        elif reason == Reason.CLUSTER:
            warp[Warp.AT_CLUSTER] |= bit
        else:
            warp[Warp.RUNNABLE] |= bit
            if reason == Reason.BLOCKED:
                achieved = IDLE if thread[Thread.STALLED] else MOVED
                thread[Thread.STALLED] = 1
        outcome = max(outcome, achieved)
        # All lanes that have met run before any meet again, so none finds the values that it came for overwritten.
        if not ready and warp[Warp.MEETING]:
            ready = meet(plan, warp)
    if not warp[Warp.LIVE]:
        block[Block.LIVE_WARPS] ^= 1 << index
        for barrier in range(BARRIERS):
            if block[Block.WAITING + barrier]:
                release_barrier(plan, block, barrier)
    elif warp[Warp.AT_BARRIER] == warp[Warp.LIVE]:
        arrive(plan, block, warp, index)
    return outcome


def meet(plan: Any, warp: Any) -> Any:
    """Complete every meeting of lanes that lacks nobody, and return the lanes that can go on."""
    pending, released = warp[Warp.MEETING], 0
    while pending:
        leader = lane_of(plan, warp, lowest(pending))
        mask = leader[Thread.MASK]
        group = ballot = 0
        rest = pending
        while rest:
            lane = lowest(rest)
            rest &= rest - 1
            thread = lane_of(plan, warp, lane)
            if thread[Thread.MASK] == mask and (mask != 0 or thread[Thread.POINT] == leader[Thread.POINT]):
                group |= 1 << lane
                ballot |= int(thread[Thread.VALUE] != 0) << lane
        pending ^= group
        if mask == 0 or group == mask & warp[Warp.LIVE]:
            released |= group
            rest = group
            while rest:
                lane = lowest(rest)
                rest &= rest - 1
                thread = lane_of(plan, warp, lane)
                thread[Thread.GROUP], thread[Thread.BALLOT] = group, ballot
                warp[Warp.VALUES + lane] = thread[Thread.VALUE]
    warp[Warp.MEETING] ^= released
    return released


def arrive(plan: Any, block: Any, warp: Any, index: Any) -> None:
    """Count a warp whose lanes are all at a barrier. If they disagree on which, they stay there for ever."""
    rest = warp[Warp.LIVE]
    leader = lane_of(plan, warp, lowest(rest))
    barrier = leader[Thread.BARRIER]
    votes = voters = 0
    while rest:
        thread = lane_of(plan, warp, lowest(rest))
        rest &= rest - 1
        if thread[Thread.BARRIER] != barrier or thread[Thread.REASON] != leader[Thread.REASON]:
            return
        votes += thread[Thread.VALUE]
        voters += 1
    warp[Warp.AT_BARRIER] = 0
    block[Block.ARRIVED + barrier] += WARP_SIZE
    block[Block.EXPECTED + barrier] = leader[Thread.COUNT]
    block[Block.VOTES + barrier] += votes
    block[Block.VOTERS + barrier] += voters
    if leader[Thread.REASON] == Reason.ARRIVAL:
        warp[Warp.RUNNABLE] = warp[Warp.LIVE]
    else:
        block[Block.WAITING + barrier] |= 1 << index
    release_barrier(plan, block, barrier)


def release_barrier(plan: Any, block: Any, barrier: Any) -> None:
    """Let the warps at a barrier go on, if it is complete."""
    waiting, expected = block[Block.WAITING + barrier], block[Block.EXPECTED + barrier]
    if block[Block.ARRIVED + barrier] < expected if expected else waiting != block[Block.LIVE_WARPS]:
        return
    while waiting:
        warp = warp_of(plan, block, lowest(waiting))
        waiting &= waiting - 1
        warp[Warp.RUNNABLE] = warp[Warp.LIVE]
        warp[Warp.VOTES], warp[Warp.VOTERS] = block[Block.VOTES + barrier], block[Block.VOTERS + barrier]
    block[Block.WAITING + barrier] = block[Block.ARRIVED + barrier] = 0
    block[Block.VOTES + barrier] = block[Block.VOTERS + barrier] = 0


def thread_count(block: Any) -> Any:
    return block[Block.SIZE_X] * block[Block.SIZE_Y] * block[Block.SIZE_Z]


def release_cluster(plan: Any, records: Any, stride: Any, blocks: Any) -> Any:
    """Let those threads of a cluster go on whose arrival every live thread has matched."""
    outcome, least = IDLE, 1 << 62
    for releasing in range(2):
        for number in range(blocks):
            block = words(records + number * stride)
            for rank in range(thread_count(block)):
                warp, bit = warp_of(plan, block, rank >> 5), 1 << (rank & 31)
                arrivals = lane_of(plan, warp, rank & 31)[Thread.CLUSTER_ARRIVALS]
                if not releasing and warp[Warp.LIVE] & bit:
                    least = min(least, arrivals)
                if releasing and warp[Warp.AT_CLUSTER] & bit and 0 < arrivals <= least:
                    warp[Warp.AT_CLUSTER] ^= bit
                    warp[Warp.RUNNABLE] |= bit
                    outcome = MOVED
    return outcome


def report_deadlock(plan: Any, parameters: Any, records: Any, stride: Any, blocks: Any) -> None:
    """Record the threads that wait, but for those that wait where the one before them does."""
    previous = 0
    for number in range(blocks):
        block = words(records + number * stride)
        for rank in range(thread_count(block)):
            warp = warp_of(plan, block, rank >> 5)
            thread = lane_of(plan, warp, rank & 31)
            if warp[Warp.LIVE] >> (rank & 31) & 1 and thread[Thread.POINT] != previous:
                block[Block.REPORTED] = previous
                if not call_address(plan[Plan.REPORT], parameters, thread, block) and not previous:
                    return
                previous = thread[Thread.POINT]
