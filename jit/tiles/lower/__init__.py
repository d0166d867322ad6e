"""Turns operations on whole tiles into the code of each thread. `transform` has the order of the steps."""
