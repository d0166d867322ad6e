"""Memory: where arrays come from, wide and hinted accesses, atomics and fences."""

from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.intrinsics.memory.access import load, prefetch, store
from bytewarp.lowering.intrinsics.memory.ordering import fence
from bytewarp.lowering.intrinsics.memory.spaces import constant, dynamic_shared, local, shared

__all__ = ["shared", "dynamic_shared", "local", "constant", "load", "store", "prefetch", "fence", "atomic"]
