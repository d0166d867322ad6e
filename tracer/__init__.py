"""The front end: bytecode in, typed SSA out."""
