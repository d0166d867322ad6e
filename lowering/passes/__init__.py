"""MIR-to-MIR passes, and the API for writing one. A pass is a function that changes a module in place."""

from bytewarp.lowering.options import Pass
from bytewarp.lowering.passes.batching import batch_loops
from bytewarp.lowering.passes.checks import merge_checks
from bytewarp.lowering.passes.cleanup import simplify
from bytewarp.lowering.passes.coarsening import coarsen_threads
from bytewarp.lowering.passes.conditions import merge_conditions
from bytewarp.lowering.passes.cursor import Cursor, rewrite
from bytewarp.lowering.passes.dead import remove_dead_code
from bytewarp.lowering.passes.differences import share_differences
from bytewarp.lowering.passes.fusion import fuse_multiply_add
from bytewarp.lowering.passes.narrowing import apply_ranges
from bytewarp.lowering.passes.versioning import version_loops

DEFAULT_PASSES: tuple[Pass, ...] = (
    simplify,
    apply_ranges,
    simplify,
    share_differences,
    fuse_multiply_add,
    merge_conditions,
    coarsen_threads,
    version_loops,
    batch_loops,
    merge_checks,
    remove_dead_code,
)

__all__ = [
    "DEFAULT_PASSES",
    "Cursor",
    "Pass",
    "apply_ranges",
    "batch_loops",
    "coarsen_threads",
    "fuse_multiply_add",
    "merge_checks",
    "merge_conditions",
    "remove_dead_code",
    "rewrite",
    "share_differences",
    "simplify",
    "version_loops",
]
