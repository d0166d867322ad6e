"""Tensor cores and the asynchronous copies that feed them."""

from bytewarp.lowering.intrinsics.tensor import async_copy, tcgen05, tma, warpgroup, wgmma
from bytewarp.lowering.intrinsics.tensor.barriers import MBarrier, fence_mbarrier_init, mbarrier, mbarriers
from bytewarp.lowering.intrinsics.tensor.fragments import Fragment, load_matrix, store_matrix
from bytewarp.lowering.intrinsics.tensor.tiles import Tile, shared_tile
from bytewarp.lowering.intrinsics.tensor.warp_mma import mma

__all__ = [
    "Fragment", "MBarrier", "Tile", "async_copy", "fence_mbarrier_init", "load_matrix", "mbarrier", "mbarriers", "mma",
    "shared_tile", "store_matrix", "tcgen05", "tma", "warpgroup", "wgmma",
]  # fmt: skip
