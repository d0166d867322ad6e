"""Repeats the launches of an earlier call on other device arrays, without running the function."""
