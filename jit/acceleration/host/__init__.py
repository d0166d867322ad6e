"""Runs the Python of an accelerated function, and shows each step to a `Run` before it happens."""
