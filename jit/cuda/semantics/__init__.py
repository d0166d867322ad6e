"""What Python means in a Numba kernel: its types, operators, built-in functions and calls."""
