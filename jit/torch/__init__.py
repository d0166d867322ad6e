"""Host functions and kernels as PyTorch operators, which autograd and `torch.compile` understand."""

from bytewarp.torch.operators import custom_op, operator

__all__ = ["custom_op", "operator"]
