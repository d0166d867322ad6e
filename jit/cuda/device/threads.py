"""Thread indices, barriers, fences and warp operations, with the types that Numba gives them."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.cuda.semantics.numbers import INT32, cast, primitive
from bytewarp.lowering.intrinsics import position, system
from bytewarp.lowering.intrinsics.arguments import ALL_LANES, choice
from bytewarp.lowering.intrinsics.collectives import barriers, warp
from bytewarp.lowering.intrinsics.memory.ordering import fence
from bytewarp.tracer.context import Context
from bytewarp.tracer.values.abstract import Abstract


@primitive("int32")
def _int32(context: Context, value: Abstract) -> Abstract:
    return cast(context, value, INT32)


def _coordinates(name: str, source: Any) -> Any:
    axes = {
        "x": property(lambda _: _int32(source.x)),
        "y": property(lambda _: _int32(source.y)),
        "z": property(lambda _: _int32(source.z)),
        "__str__": lambda self: f"({self.x}, {self.y}, {self.z})",
    }
    return type(name, (), {**axes, "__slots__": (), "__module__": __name__, "__doc__": source.__doc__})()


threadIdx = _coordinates("threadIdx", position.thread_idx)
blockIdx = _coordinates("blockIdx", position.block_idx)
blockDim = _coordinates("blockDim", position.block_dim)
gridDim = _coordinates("gridDim", position.grid_dim)
warpsize = np.int32(32)


class _LaneId:
    """Stands for the thread's place in its warp. A kernel that reads it from a module gets the number."""

    def __kernel_value__(self) -> Any:
        return _int32(warp.lane())


laneid = _LaneId()


def _per_axis(name: str, read: Any) -> Any:
    @primitive(name)
    def rule(context: Context, ndim: Abstract) -> Any:
        values = [context.call(read, [axis]) for axis in range(choice(context, ndim, "ndim", (1, 2, 3)))]
        return values[0] if len(values) == 1 else tuple(values)

    return rule


grid = _per_axis("grid", position.global_id)
gridsize = _per_axis("gridsize", position.global_size)


def syncthreads() -> None:
    barriers.sync_threads()


def syncthreads_count(predicate: Any) -> Any:
    return _int32(barriers.sync_count(predicate))


def syncthreads_and(predicate: Any) -> Any:
    return _int32(barriers.sync_all(predicate))


def syncthreads_or(predicate: Any) -> Any:
    return _int32(barriers.sync_any(predicate))


def syncwarp(mask: Any = ALL_LANES) -> None:
    warp.sync(mask)


def threadfence() -> None:
    fence("device")


def threadfence_block() -> None:
    fence("block")


def threadfence_system() -> None:
    fence("system")


def nanosleep(ns: Any) -> None:
    system.sleep(ns)


def shfl_sync(mask: Any, value: Any, src_lane: Any) -> Any:
    return warp.shuffle(value, _int32(src_lane), mask)


def shfl_up_sync(mask: Any, value: Any, delta: Any) -> Any:
    return warp.shuffle_up(value, _int32(delta), mask)


def shfl_down_sync(mask: Any, value: Any, delta: Any) -> Any:
    return warp.shuffle_down(value, _int32(delta), mask)


def shfl_xor_sync(mask: Any, value: Any, lane_mask: Any) -> Any:
    return warp.shuffle_xor(value, _int32(lane_mask), mask)


def all_sync(mask: Any, predicate: Any) -> Any:
    return warp.all(predicate, mask)


def any_sync(mask: Any, predicate: Any) -> Any:
    return warp.any(predicate, mask)


def eq_sync(mask: Any, predicate: Any) -> Any:
    return warp.all(predicate, mask) | warp.all(not predicate, mask)


def ballot_sync(mask: Any, predicate: Any) -> Any:
    return _int32(warp.ballot(predicate, mask))


def match_any_sync(mask: Any, value: Any) -> Any:
    return _int32(warp.match_any(value, mask))


def match_all_sync(mask: Any, value: Any) -> Any:
    alike = warp.match_all(value, mask)
    lanes = ballot_sync(mask, True)
    return lanes if alike else _int32(0), alike


def activemask() -> Any:
    return warp.active_mask()


def lanemask_lt() -> Any:
    return warp.lanes_below()
