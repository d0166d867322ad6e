"""Arithmetic that Python has no spelling for."""
