"""The hardware, as kernels see it. Importing this package loads none of its modules."""

EXPORTS = {
    "position": "thread_idx block_idx block_dim grid_dim global_id global_size",
    "memory.spaces": "shared dynamic_shared local constant",
    "memory.access": "load store prefetch",
    "memory": "atomic",
    "memory.ordering": "fence",
    "collectives.barriers": "sync_threads sync_any sync_all sync_count arrive",
    "collectives": "warp block cluster grid",
    "arithmetic": "fast packed bits",
    "arithmetic.casts": "saturating_cast",
    "arithmetic.float4": "unpack_float4",
    "arithmetic.dot": "dp4a dp2a",
    "arithmetic.philox": "Philox",
    "system": "clock nanoseconds sleep inline_ptx",
    "tensor.tiles": "Tile shared_tile",
    "tensor.barriers": "MBarrier mbarrier mbarriers fence_mbarrier_init",
    "tensor": "async_copy tma wgmma tcgen05 warpgroup",
    "tensor.fragments": "Fragment load_matrix store_matrix",
    "tensor.warp_mma": "mma",
    "tensor.sparse_mma": "sparse_mma",
}
"""The names that `bytewarp` exports from here, by the module from which each is imported."""
