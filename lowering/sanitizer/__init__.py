"""Finds races, missing waits and fences, unwritten reads and divergent barriers while a kernel runs on the CPU."""
