"""Finds races, reads of unwritten shared memory and divergent barriers while a kernel runs on the CPU."""
