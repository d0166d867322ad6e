"""CUDA C++ in both directions: call its device functions from kernels, and hand it Python's functions and kernels."""

from bytewarp.cpp.calls import Library
from bytewarp.cpp.exports import Export
from bytewarp.cpp.functions import export_function
from bytewarp.cpp.kernels import export_kernel
from bytewarp.cpp.layout import ConstPointer, Pointer, dtype

__all__ = ["ConstPointer", "Export", "Library", "Pointer", "dtype", "export_function", "export_kernel"]
