"""Memory: where arrays come from, wide and hinted accesses, atomics and fences."""
