"""A decoder-only transformer, which is given its norm, attention, loss and optimiser."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from examples.transformer import layers


class Parts(NamedTuple):
    norm: Callable
    attention: Callable
    """Causal, on arrays of (batch, head, position, depth)."""
    loss: Callable
    optimiser: Callable


PLAIN = Parts(
    norm=lambda x, weight: functional.rms_norm(x, weight.shape, weight, layers.EPSILON),
    attention=functools.partial(functional.scaled_dot_product_attention, is_causal=True),
    loss=functional.cross_entropy,
    optimiser=functools.partial(torch.optim.Adam, fused=True),
)
KERNELS = Parts(
    norm=layers.rms_norm,
    attention=layers.causal_attention,
    loss=layers.cross_entropy,
    optimiser=layers.Adam,
)


class Size(NamedTuple):
    vocabulary: int
    length: int
    width: int
    heads: int
    depth: int


class Block(nn.Module):
    def __init__(self, size, parts):
        super().__init__()
        self.size, self.parts, width = size, parts, size.width
        self.before_attention, self.before_mlp = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        size, norm = self.size, self.parts.norm
        heads = self.qkv(norm(x, self.before_attention)).view(-1, size.length, 3, size.heads, size.width // size.heads)
        attended = self.parts.attention(*(part.transpose(1, 2) for part in heads.unbind(2)))
        x = x + self.mix(attended.transpose(1, 2).reshape(x.shape))
        return x + self.down(functional.gelu(self.up(norm(x, self.before_mlp))))


class Transformer(nn.Module):
    def __init__(self, size, parts):
        super().__init__()
        self.parts = parts
        self.words = nn.Parameter(0.02 * torch.randn(size.vocabulary, size.width))
        self.positions = nn.Parameter(0.02 * torch.randn(size.length, size.width))
        self.blocks = nn.Sequential(*(Block(size, parts) for _ in range(size.depth)))
        self.before_logits = nn.Parameter(torch.ones(size.width))

    def forward(self, tokens):
        """Return the loss of predicting each token of (batch, length + 1) from those before it."""
        x = self.blocks((functional.embedding(tokens[:, :-1], self.words) + self.positions).flatten(0, 1))
        logits = functional.linear(self.parts.norm(x, self.before_logits), self.words)
        return self.parts.loss(logits, tokens[:, 1:].flatten())


def trainer(size, parts, device, *, autocast=False, compiler=lambda function: function):
    """Return a function that takes one step on a batch, and returns its loss. The first weights are always the same."""
    torch.manual_seed(0)
    with torch.device(device):
        model = Transformer(size, parts)
    optimiser = parts.optimiser(model.parameters(), lr=1e-3)
    forward = compiler(model)

    def step(tokens):
        optimiser.zero_grad()
        with torch.autocast(device, dtype=torch.bfloat16, enabled=autocast):
            loss = forward(tokens)
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


def counting(size, batch, device):
    """Return sequences that count upwards from random starts, which a model soon learns."""
    starts = torch.randint(size.vocabulary, (batch, 1), device=device)
    return (starts + torch.arange(size.length + 1, device=device)) % size.vocabulary
