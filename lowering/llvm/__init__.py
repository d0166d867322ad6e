"""LLVM IR as text, with typed pointers so that both llvmlite and libNVVM can read it."""
