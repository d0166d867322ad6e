"""The JIT itself: kernels, their options, arguments, variants and caches, the fast launch, and record and replay."""
