"""Allocations, the arrays that view them, and copies."""
