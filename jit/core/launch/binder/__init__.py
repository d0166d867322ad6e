"""Generated functions that launch one variant of a kernel with as little work as Python allows."""
