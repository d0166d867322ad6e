"""The kernels that show this package's declarations, and through which a test assembles each of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.lowering.intrinsic import Example, Intrinsic
from bytewarp.lowering.intrinsics.tensor import async_copy, barriers, fragments, tcgen05, tma, warpgroup, wgmma
from bytewarp.lowering.intrinsics.tensor.fragments import Fragment, load_matrix, store_matrix
from bytewarp.lowering.intrinsics.tensor.sparse_mma import sparse_mma
from bytewarp.lowering.intrinsics.tensor.tiles import shared_tile
from bytewarp.lowering.intrinsics.tensor.warp_mma import mma
from bytewarp.tracer.signature import BlobType, ConstantType, StructType


def _array() -> tuple[Any]:
    return (np.ones(64, np.float32),)


def _tensor_map() -> tuple[Any]:
    constants = {"shape": (24, 32), "box": (8, 32), "swizzle": 128, "dtype": np.dtype(np.float32)}
    fields = (("descriptor", BlobType(128, 64)), *((name, ConstantType(value)) for name, value in constants.items()))
    return (StructType(object, fields),)


def _shows(*declared: Intrinsic, arguments: Callable[[], Any] = _array, **options: Any) -> Callable[[Any], None]:
    def register(kernel: Any) -> None:
        for intrinsic in declared:
            intrinsic.example = Example(kernel, arguments, 128, tuple(options.items()))

    return register


def _barrier() -> Any:
    barrier = barriers.mbarrier()
    barrier.init(1)
    return barrier


def _tile(rows: int) -> Any:
    return shared_tile((rows, 64), np.float16, 128)


@_shows(barriers.init, barriers.arrive, barriers.test, barriers.invalidate)
def _phases(x: Any) -> None:
    barrier = _barrier()
    barrier.arrive()
    barrier.wait(0)
    x[0] = barrier.test(1)
    barrier.invalidate()


@_shows(async_copy.start, async_copy.commit, async_copy.wait, async_copy.arrive)
def _copy(x: Any) -> None:
    async_copy.start(shared_tile(4, x.dtype), 0, x, 0, 4, len(x))
    async_copy.arrive(_barrier())
    async_copy.commit()
    async_copy.wait()


@_shows(load_matrix, fragments.round_pair, mma)
def _warp_product(x: Any) -> None:
    x[0] = mma(load_matrix(_tile(8), (0, 0)), Fragment.of((x[0], x[1], x[2], x[3]), np.float16), (0, 0, 0, 0))[0]


@_shows(sparse_mma)
def _sparse_product(x: Any) -> None:
    operand = load_matrix(_tile(8), (0, 0))
    x[0] = sparse_mma(operand, operand, (0, 0, 0, 0), 0x44444444)[0]


@_shows(store_matrix)
def _store(x: Any) -> None:
    store_matrix(_tile(8), (0, 0), Fragment.of((x[0], x[1]), np.float16))


@_shows(barriers.fence_mbarrier_init, *(getattr(tma, name) for name in tma.__all__), arguments=_tensor_map)
def _boxes(tensor_map: Any) -> None:
    tile, barrier = shared_tile(tensor_map.box, tensor_map.dtype, tensor_map.swizzle), _barrier()
    barriers.fence_mbarrier_init()
    tma.prefetch(tensor_map)
    barrier.arrive(expect_bytes=tile.nbytes)
    tma.load(tile, tensor_map, (0, 0), barrier)
    barrier.wait(0)
    tma.fence()
    tma.store(tensor_map, (8, 0), tile)
    tma.reduce(tensor_map, (16, 0), tile)
    tma.commit()
    tma.wait()


@_shows(wgmma.fence, wgmma.multiply, wgmma.commit, wgmma.wait)
def _warpgroup_product(x: Any) -> None:
    total = wgmma.Accumulator(8)
    wgmma.fence(total)
    wgmma.multiply(total, _tile(64), _tile(8).T)
    wgmma.commit()
    wgmma.wait(0, total)
    x[0] = total.values[0]


@_shows(warpgroup.release_registers, warpgroup.claim_registers, block=384, min_blocks=1)
def _trade(x: Any) -> None:
    if warpgroup.index() == 0:
        warpgroup.release_registers(40)
    else:
        warpgroup.claim_registers(232)


@_shows(*(value for value in vars(tcgen05).values() if isinstance(value, Intrinsic)))
def _tensor_memory(x: Any) -> None:
    memory, done = tcgen05.tensor_memory(32), _barrier()
    memory.allocate()
    memory.store(0, (x[0], x[1]))
    tcgen05.fence_before_sync()
    tcgen05.multiply(memory, _tile(128), _tile(32).T)
    tcgen05.commit(done)
    done.wait(0)
    tcgen05.fence_after_sync()
    x[0], x[1] = memory.load(0, 2)
    memory.free()
