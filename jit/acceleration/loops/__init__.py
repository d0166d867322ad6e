"""Compiles `for` loops over elements: as a grid where the iterations are independent, else as one native loop."""
