"""`bytewarp.accelerate` and `bytewarp.vectorize`: ordinary NumPy code, run as kernels.

Every value in an accelerated function is the real Python object, and every array a real `numpy.ndarray`. Only an
array's *elements* may be late: still an expression, or on the device. `host` shows each step of the function to a
`Run` before it happens, `operations` turns NumPy's into expressions, `arrays` tracks the elements and launches the
kernels, and `loops` compiles loops over elements.
"""
