"""Devices, memory, streams, array exchange, module loading and launch."""
