"""Calls that torch or JAX traces now and makes later, on arrays that do not exist yet."""
