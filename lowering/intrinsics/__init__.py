"""The hardware, as kernels see it. Importing this package loads none of its modules."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bytewarp.lowering.intrinsics.arithmetic import *  # noqa: F403
    from bytewarp.lowering.intrinsics.collectives import *  # noqa: F403
    from bytewarp.lowering.intrinsics.memory import *  # noqa: F403
    from bytewarp.lowering.intrinsics.position import *  # noqa: F403
    from bytewarp.lowering.intrinsics.system import *  # noqa: F403
    from bytewarp.lowering.intrinsics.tensor import *  # noqa: F403

_EXPORTS = {
    "position": "thread_idx block_idx block_dim grid_dim global_id global_size",
    "memory": "shared dynamic_shared local constant load store prefetch atomic fence",
    "collectives": "sync_threads sync_any sync_all sync_count arrive warp block cluster grid",
    "arithmetic": "fast packed bits Philox",
    "system": "clock nanoseconds sleep inline_ptx",
    "tensor": "Tile shared_tile MBarrier mbarrier mbarriers fence_mbarrier_init async_copy tma wgmma tcgen05 Fragment "
    "load_matrix store_matrix mma warpgroup",
}

PUBLIC = {name: f"{__name__}.{module}" for module, names in _EXPORTS.items() for name in names.split()}
"""Each name that `bytewarp` exports for use in kernels, and the module that has it as an attribute."""
