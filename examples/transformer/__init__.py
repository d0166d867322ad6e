"""A small transformer whose norm, loss and Adam step are kernels. Train it with `python -m examples.transformer`."""
