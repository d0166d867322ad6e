"""What CPU behaviours in device Python are built from.

The threads of a block, cluster or cooperative grid share one worker, and it changes threads only at a `suspend`. So
between two of those, plain loads and stores are atomic.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.lowering.backends.cpu.records import (
    SHARED_WINDOW,
    USER_BARRIERS,
    BlockField,
    Reason,
    ThreadField,
    WarpField,
)
from bytewarp.lowering.intrinsic import Effect, intrinsic
from bytewarp.lowering.intrinsics.arguments import ALL_LANES, choice
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.types import GENERIC, SHARED, U32, U64
from bytewarp.tracer.values.abstract import Abstract, Array, Scalar, from_ssa

_RECORDS = {"thread": ThreadField.WORDS, "warp": WarpField.WORDS, "block": BlockField.WORDS}
_SCOPES = ("thread", "warp", "warpgroup", "block")


# Memory.


def _shape(context: Context, shape: Abstract) -> tuple[int, ...]:
    given = context.static(shape, "a shape")
    return tuple(map(int, given)) if isinstance(given, tuple) else (int(given),)


def _is_pointer(value: Abstract) -> bool:
    return isinstance(value, Scalar) and value.type.is_pointer


@Primitive
def view(context: Context, start: Abstract, shape: Abstract, dtype: Abstract) -> Array:
    """Return a contiguous array at a pointer or an address."""
    if isinstance(start, Scalar) and start.type.is_pointer:
        first = start.ssa
    else:
        first = context.cast(context.cast(context.scalar(start), U64), GENERIC)
    return Array.contiguous(first, _shape(context, shape), context.dtype(dtype))


@intrinsic(name="cpu_record", traits={"scheduled"}, cpu=lambda emitter, it: emitter.record(it.attributes["scope"]))
def record(context: Context, scope: Abstract) -> Array:
    """Return the words of the scheduler's record for this "thread", "warp" or "block"."""
    name = choice(context, scope, "the scope", _RECORDS)
    return Array.contiguous(context.emit(record, [], [GENERIC], scope=name)[0], (_RECORDS[name],), np.dtype(np.int64))


@intrinsic(
    name="cpu_scratch",
    traits={"scheduled"},
    cpu=lambda emitter, it: emitter.offset(emitter.record(it.attributes["scope"]), it.attributes["offset"]),
)
def scratch(context: Context, scope: Abstract, name: Abstract, shape: Abstract, dtype: Abstract) -> Array:
    """Return memory that starts zeroed. One name is the same memory throughout a thread, warp, warpgroup or block."""
    extents, element = _shape(context, shape), context.dtype(dtype)
    attributes = {"scope": choice(context, scope, "the scope", _SCOPES), "name": context.static(name, "a name")}
    (first,) = context.emit(scratch, [], [GENERIC], **attributes, size=math.prod(extents) * element.itemsize)
    return Array.contiguous(first, extents, element)


@Primitive
def shared_address(context: Context, place: Abstract) -> Abstract:
    """Return the cluster-wide address of a pointer to shared memory: its block's rank * 2**18, plus its offset."""
    value = context.scalar(place)
    return from_ssa(context.cast(context.cast(context.cast(value, SHARED), U64) if _is_pointer(place) else value, U32))


@Primitive
def shared_pointer(context: Context, address: Abstract) -> Scalar:
    """Return the pointer for a cluster-wide address."""
    return Scalar(context.cast(context.cast(context.scalar(address), U64), SHARED))


@Primitive
def _address(context: Context, pointer: Abstract) -> Abstract:
    """Return a pointer's address within its own space."""
    return from_ssa(context.cast(context.scalar(pointer), U64))


def is_aligned(pointer: Any, size: int) -> Any:
    return _address(pointer) % size == 0


def _in_block(place: Any, rank: Any) -> Any:
    return np.uint32(int(rank) * SHARED_WINDOW + int(shared_address(place)) % SHARED_WINDOW)


def own_shared(offset: Any) -> Any:
    """Return the pointer for an offset in this block's shared memory."""
    return shared_pointer(_in_block(offset, cluster_rank()))


@Primitive
def peer(context: Context, place: Abstract, rank: Abstract) -> Abstract:
    """Return a shared pointer or address, moved to another block of the cluster."""
    address = context.call(_in_block, [place, rank])
    return context.call(shared_pointer, [address]) if _is_pointer(place) else address


# Position.


def thread_rank() -> int:
    return int(record("thread")[ThreadField.RANK]) & 1023


def lane() -> int:
    return thread_rank() & 31


def cluster_rank() -> int:
    return int(record("block")[BlockField.CLUSTER_RANK])


# Waiting.


@intrinsic(name="cpu_suspend", effects=Effect.READ | Effect.WRITE | Effect.ORDER, convergent=True, traits={"scheduled"})
def suspend(context: Context, reason: Abstract) -> None:
    """Hand control to the scheduler, for a `Reason`."""
    context.emit(suspend, reason=context.static(reason, "the reason"))


def pause() -> None:
    """Let every other thread run once."""
    suspend(Reason.PAUSE)


def wait_until(condition: Callable[[], Any]) -> None:
    """Wait until another thread makes `condition()` true. If none is left that could, that is a deadlock."""
    while not condition():
        suspend(Reason.BLOCKED)
    record("thread")[ThreadField.STALLED] = 0


def meet(mask: Any, offer: Any = 0) -> Any:
    """Wait for the live lanes of `mask`, and return this thread's record. `offered` then gives what each brought."""
    thread = record("thread")
    thread[ThreadField.MASK] = np.int64(mask)
    thread[ThreadField.VALUE] = np.int64(offer)
    suspend(Reason.WARP)
    return thread


def offered(source: Any) -> Any:
    """Return, as an int64, what a lane brought to the last `meet`."""
    return record("warp")[WarpField.VALUES + (int(source) & 31)]


def sync_warp(mask: Any = ALL_LANES) -> None:
    meet(mask)


def barrier(number: Any, count: Any, vote: Any = 0, reason: int = Reason.BARRIER) -> None:
    """Wait at, or just arrive at, a barrier of the block for `count` threads. 0 stands for all."""
    thread = record("thread")
    thread[ThreadField.BARRIER] = np.int64(number)
    thread[ThreadField.COUNT] = np.int64(count)
    thread[ThreadField.VALUE] = np.int64(vote)
    suspend(reason)


def sync_warpgroup() -> None:
    barrier(USER_BARRIERS + (thread_rank() >> 7), 128)
