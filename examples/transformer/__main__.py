"""Trains the model with torch's parts and with the kernels, and prints both losses."""

import bytewarp as bw
from examples.transformer.model import KERNELS, PLAIN, Size, counting, trainer

size, device = Size(vocabulary=64, length=16, width=64, heads=2, depth=2), bw.current_device().target
plain, kernels = trainer(size, PLAIN, device), trainer(size, KERNELS, device)
for step in range(20):
    tokens = counting(size, 4, device)
    print(f"step {step:2}: torch {plain(tokens):.4f}, bytewarp {kernels(tokens):.4f}")
