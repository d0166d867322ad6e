"""Proves a kernel free of data races and divergent collectives, and declares the types that help with that."""
