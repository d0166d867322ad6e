"""A small transformer whose norm, attention, loss and Adam step are kernels. Run `python -m examples.transformer`."""
