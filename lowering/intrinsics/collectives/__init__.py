"""What threads do together: in a warp, a block, a cluster and a grid."""

from bytewarp.lowering.intrinsics.collectives import block, cluster, grid, warp
from bytewarp.lowering.intrinsics.collectives.barriers import arrive, sync_all, sync_any, sync_count, sync_threads

__all__ = ["sync_threads", "sync_any", "sync_all", "sync_count", "arrive", "warp", "block", "cluster", "grid"]
