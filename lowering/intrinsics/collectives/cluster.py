"""Blocks that run together and can reach each other's shared memory. `kernel(cluster=...)` gives their number."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.backends.cpu.records import BlockField, Reason, ThreadField
from bytewarp.lowering.intrinsic import Effect, Expansion, Intrinsic, Needs, intrinsic
from bytewarp.lowering.intrinsics import emulation as cpu
from bytewarp.lowering.intrinsics.arguments import Int, choice, example, weak_int
from bytewarp.lowering.intrinsics.memory.spaces import shared
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import Operation
from bytewarp.tracer.types import I32
from bytewarp.tracer.values.abstract import Abstract, Array, Scalar

__all__ = ["rank", "size", "index", "count", "sync", "arrive", "wait", "map"]

_HOPPER = Needs(90, 78)


def _register(name: str, register: str, bounds: tuple[int, int], behaviour: Any, doc: str) -> Intrinsic:
    def whole(context: Context) -> Int:
        return weak_int(context, context.emit(declared, [], [I32])[0])

    def by_axis(context: Context, axis: Any = 0) -> Int:
        letter = "xyz"[choice(context, axis, "the axis", (0, 1, 2))]
        return weak_int(context, context.emit(declared, [], [I32], axis=letter)[0])

    rule: Any = by_axis if "$axis" in register else whole
    rule.__name__, rule.__doc__ = name, doc
    declared: Intrinsic = Intrinsic(
        rule,
        name=f"cluster_{name}",
        needs=_HOPPER,
        bounds=bounds,
        nvptx=f"mov.u32 $0, %{register};",
        cpu=Expansion(behaviour),
        example=example(lambda _: declared(), cluster=1),
    )
    return declared


def _size_on_cpu() -> Any:
    block = cpu.record("block")
    return block[BlockField.CLUSTER_X] * block[BlockField.CLUSTER_Y] * block[BlockField.CLUSTER_Z]


def _in_clusters(field: int) -> Any:
    def behaviour(axis: str) -> Any:
        block, number = cpu.record("block"), 0 if axis == "x" else 1 if axis == "y" else 2
        return block[field + number] // block[BlockField.CLUSTER_X + number]

    return behaviour


rank = _register("rank", "cluster_ctarank", (0, 15), cpu.cluster_rank, "Return the block's place in its cluster.")
size = _register("size", "cluster_nctarank", (1, 16), _size_on_cpu, "Return the number of blocks in a cluster.")
index = _register(
    "index",
    "clusterid.$axis",
    (0, 2**31 - 2),
    _in_clusters(BlockField.X),
    "Return the cluster's place along an axis of the grid.",
)
count = _register(
    "count",
    "nclusterid.$axis",
    (1, 2**31 - 1),
    _in_clusters(BlockField.GRID_X),
    "Return the number of clusters along an axis of the grid.",
)


def _arrive_on_cpu(order: str) -> None:
    cpu.record("thread")[ThreadField.CLUSTER_ARRIVALS] += 1


@intrinsic(
    name="cluster_arrive",
    effects=Effect.ORDER,
    convergent=True,
    needs=Needs(90, 80),
    traits={"cluster_barrier"},
    nvptx="barrier.cluster.arrive.$order;",
    cpu=Expansion(_arrive_on_cpu),
    example=example(lambda _: sync(), cluster=1),
)
def arrive(context: Context, order: Any = "release") -> None:
    """Arrive at the cluster's barrier, and go on. Each thread must `wait` before it arrives again.

    With the order "relaxed", the thread's earlier writes are not published.
    """
    context.emit(arrive, order=choice(context, order, "the order", ("release", "relaxed")))


@intrinsic(
    name="cluster_wait",
    effects=Effect.ORDER,
    convergent=True,
    needs=_HOPPER,
    traits={"cluster_barrier"},
    nvptx="barrier.cluster.wait;",
    cpu=Expansion(lambda: cpu.suspend(Reason.CLUSTER)),
    example=example(lambda _: sync(), cluster=1),
)
def wait(context: Context) -> None:
    """Wait until every thread of the cluster has arrived or returned, and see what they published."""
    context.emit(wait)


def sync() -> None:
    """Wait for all threads of the cluster, and see all that they wrote before."""
    arrive()
    wait()


def _map_on_gpu(emitter: Any, _: Operation, pointer: Operand, peer: Operand) -> Any:
    own = emitter.cast("addrspacecast", pointer, types.GENERIC)
    return emitter.asm("mapa.u64 $other, $own, $peer;", {"other": types.GENERIC}, own=own, peer=peer)


@intrinsic(
    name="cluster_map", needs=_HOPPER, nvptx=_map_on_gpu, cpu=Expansion(lambda pointer, rank: cpu.peer(pointer, rank))
)
def map(context: Context, array: Abstract, rank: Abstract) -> Array:
    """Return a shared array as the block of this rank has it.

    That block must have started and must not end during an access, so put a `sync` before the first and after the last.
    """
    own = context.array(array, "what is mapped")
    if own.pointer.type is not types.SHARED:
        raise CompileError(f"cluster.map needs an array in shared memory, not in {own.pointer.type.space} memory")
    peer, blocks = context.index(rank, "the rank"), context.call(size)
    valid = context.call(_is_rank, [weak_int(context, peer), blocks])
    message = "rank {} is out of range for a cluster of {} blocks"
    context.check(context.truth(valid), IndexError, message, peer, context.scalar(blocks), kind="index")
    return own.with_item(0, Scalar(context.emit(map, [own.pointer, context.cast(peer, I32)], [types.GENERIC])[0]))


map.example = example(lambda _: map(shared(4, np.uint32), 0)[0], cluster=1)


def _is_rank(rank: int, blocks: int) -> bool:
    return (rank >= 0) & (rank < blocks)
