"""The GPUs and the CPU, behind one interface."""
