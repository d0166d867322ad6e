"""A dialect in which a kernel has exactly the results of Python and NumPy on the host, or else fails."""
